"""Telling a backend's errors apart, and making them readable."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from autoshim._torch import autograd, dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backend import Backend
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing import messages
from autoshim.routing.plan import Layer, Level

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

_MARK = "\nautoshim: "
_IN_USE = "Device memory in use:"


def is_fatal(error: Exception, backend: Backend) -> bool:
    """Out of memory and a lost device are not gaps to route around."""
    message = _message(error, backend)
    return message is not None and message.fatal


def is_out_of_memory(error: Exception, backend: Backend) -> bool:
    message = _message(error, backend)
    return message is not None and message.out_of_memory


def summary(error: Exception, backend: Backend) -> str:
    """An error on one line, with its meaning where that is known."""
    message = _message(error, backend)
    line = _own_words(error).strip().partition("\n")[0][:160] or "(no text)"
    return f"{type(error).__name__}: {line}" + (f" ({message.meaning})" if message else "")


def explained(error: Exception, call: Call, advice: str = "") -> Exception:
    """The same error, which now also names the op and its arguments, and says what it means and what to do."""
    if _MARK in str(error):  # The call that failed was made for this one.
        return error if str(call) in str(error) else _extended(error, f"that was part of {call}")
    lines = [f"in {call}"]
    if isinstance(error, UnicodeDecodeError):
        lines.append(f'The backend\'s message is not UTF-8. It reads: "{_own_words(error)}"')
    if message := _message(error, call.backend):
        lines += [message.meaning, advice or message.advice]
    else:
        lines.append(advice)
    return _extended(error, "\n".join(filter(None, lines)))


def install(installation: Installation) -> None:
    """Explain the errors that arise where the router does not look: in allocations, copies and the autograd engine."""
    backend = installation.backend

    def explain(error: Exception, call: Call) -> Exception:
        is_known = isinstance(error, UnicodeDecodeError) or _message(error, backend)
        if not is_known or isinstance(error, AutoshimError | Unservable):
            return error
        return typed(explained(error, call), call.device)

    def typed(error: Exception, device: torch.device) -> Exception:
        """Running out of memory is CUDA's error, which applications catch to work in tiles or to try again."""
        if not is_out_of_memory(error, backend) or _IN_USE in str(error) or backend.key != "PrivateUse1":
            return error
        words = "".join([_own_words(error), *str(error).partition(_MARK)[1:]])
        return torch.cuda.OutOfMemoryError(f"{words}\n{_memory_in_use(installation, device)}")

    installation.explain = explain
    # Plumbing is called too often for a hook of its own. Allocation is the exception, as memory runs out there.
    for op in installation.table.own:
        if op.name in backend.twins() and op.family.startswith("empty"):
            installation.hook(op, lambda call, inner: inner, Level.PROGRAM)

    engine = getattr(torch.autograd, dispatch.BACKWARD_ENTRY)
    has_thread = functools.cache(functools.partial(autograd.has_device_thread, backend.device_type))

    @functools.wraps(engine)  # A wrapper from wrapt would add 2% to a small training step on the CPU.
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            if has_thread():
                return engine(*args, **kwargs)
            with torch.autograd.set_multithreading_enabled(False):
                return engine(*args, **kwargs)
        except RuntimeError as error:
            if _MARK not in str(error) and (message := _message(error, backend)):
                _extended(error, f"in backward on {backend}\n{message.meaning}\n{message.advice}".rstrip())
                raise typed(error, backend.device()).with_traceback(error.__traceback__) from None
            raise

    installation.replace(torch.autograd, dispatch.BACKWARD_ENTRY, run_backward)


def _memory_in_use(installation: Installation, device: torch.device) -> str:
    backend = installation.backend
    device = device if device.type == backend.device_type and device.index is not None else backend.device()
    in_use, total = backend.memory_in_use(device), backend.total_memory(device)
    lines = [f"{_IN_USE} {_mib(in_use[0]) if in_use else 'not known'}{f' of {_mib(total)}' if total else ''}."]
    for (dtype, store), extra in installation.router.ledger.held().items():
        if store != "host":
            lines.append(
                f"{_mib(extra)} of it is there because {dtype} is kept as {store}. To spare that, use float16, or add "
                f'this to autoshim.toml:\n[[stand_in]]\ndtype = "{dtype}"\nstore = "float16"'
            )
    return "\n".join(lines)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def on_error(react: Callable[[Op, Any, Any, Exception], object]) -> Layer:
    """A layer that calls `react(op, args, kwargs, error)` when a kernel raises. autoshim's own errors pass by."""

    def layer(call: Call, inner: Kernel) -> Kernel:
        op = call.op

        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                return inner(*args, **kwargs)
            except (AutoshimError, Unservable):
                raise
            except Exception as error:
                react(op, args, kwargs, error)
                raise

        return kernel

    return layer


def _own_words(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return messages.decode(bytes(error.object))
    return str(error).partition(_MARK)[0]


def _message(error: Exception, backend: Backend) -> messages.Message | None:
    return messages.find(f"{type(error).__name__}: {_own_words(error)}", backend.folder)


def _extended(error: Exception, text: str) -> Exception:
    """Add to an error's text in place, so that its type and traceback stay and whoever catches it still does."""
    if isinstance(error, UnicodeError) and hasattr(error, "reason"):
        error.reason += _MARK + text
    else:
        error.args = (f"{error}{_MARK}{text}",)
    return error
