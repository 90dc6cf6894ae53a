"""Adding advice to the errors that arise outside the router: in allocations, copies and the autograd engine."""

from __future__ import annotations

import functools
from typing import Any

import torch

from autoshim._torch import autograd, dispatch
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops.call import Call
from autoshim.policy import to_toml
from autoshim.routing import advice
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level

_IN_USE = "Device memory in use:"


def install(installation: Installation) -> None:
    backend = installation.backend

    def explain(error: Exception, call: Call) -> Exception:
        is_known = isinstance(error, UnicodeDecodeError) or advice.message_for(error, backend).meaning
        if not is_known or isinstance(error, AutoshimError | Unservable):
            return error
        return typed(advice.explained(error, call), call.device)

    def typed(error: Exception, device: torch.device) -> Exception:
        """Convert an out-of-memory error to `torch.cuda.OutOfMemoryError`, which applications catch to retry."""
        if not advice.is_out_of_memory(error, backend) or _IN_USE in str(error) or backend.key != "PrivateUse1":
            return error
        words = "".join([advice.own_words(error), *str(error).partition(advice.MARK)[1:]])
        return torch.cuda.OutOfMemoryError(f"{words}\n{_memory_in_use(installation, device)}")

    installation.explain = explain
    # Hook allocations, so that running out of memory is explained. Other memory ops are called too often to hook.
    for op in installation.table.own:
        if op.name in backend.original_kernels() and op.family.startswith("empty"):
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
            if advice.MARK not in str(error) and (message := advice.message_for(error, backend)).meaning:
                advice.extended(error, f"in backward on {backend}\n{message.meaning}\n{message.advice}".rstrip())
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
                f"this to autoshim.toml:\n{to_toml({'dtype': dtype, 'store': 'float16'}, 'stand_in').rstrip()}"
            )
    return "\n".join(lines)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
