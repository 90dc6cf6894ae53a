"""Telling a backend's errors apart, and making them readable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autoshim._torch.dispatch import Kernel
from autoshim.backends import messages
from autoshim.backends.base import Backend
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing.plan import Layer

MARK = "\nautoshim: "


def is_fatal(error: Exception, backend: Backend) -> bool:
    """Whether an error is one that no other route can avoid, such as running out of memory or a lost device."""
    return message_for(error, backend).fatal


def is_out_of_memory(error: Exception, backend: Backend) -> bool:
    return message_for(error, backend).out_of_memory


def is_device_lost(error: Exception, backend: Backend) -> bool:
    return message_for(error, backend).device_lost


def summary(error: Exception, backend: Backend) -> str:
    """An error on one line, with its meaning where that is known."""
    meaning = message_for(error, backend).meaning
    line = own_words(error).strip().partition("\n")[0][:160] or "(no text)"
    return f"{type(error).__name__}: {line}" + (f" ({meaning})" if meaning else "")


def explained(error: Exception, call: Call, advice: str = "") -> Exception:
    """Add the op, its arguments, and the error's meaning and remedy to an error's text, and return the error."""
    if MARK in str(error):  # The error is already explained, by an inner call that this call made.
        return error if str(call) in str(error) else extended(error, f"that was part of {call}")
    lines, message = [f"in {call}"], message_for(error, call.backend)
    if isinstance(error, UnicodeDecodeError):
        lines.append(f'The backend\'s message is not UTF-8. It reads: "{own_words(error)}"')
    lines += [message.meaning, advice or message.advice]
    return extended(error, "\n".join(filter(None, lines)))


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


def own_words(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return messages.decode(bytes(error.object))
    return str(error).partition(MARK)[0]


def message_for(error: Exception, backend: Backend) -> messages.Message:
    """What the backend means by an error. Its `meaning` is empty if the error is not a known one."""
    return messages.find(f"{type(error).__name__}: {own_words(error)}", backend.folder) or messages.Message("")


def extended(error: Exception, text: str) -> Exception:
    """Append to an error's text in place, which keeps its type and traceback."""
    if isinstance(error, UnicodeError) and hasattr(error, "reason"):
        error.reason += MARK + text
    else:
        error.args = (f"{error}{MARK}{text}",)
    return error
