"""Indices that are out of range, reported at the next copy to the host as on CUDA, so that nothing waits for them."""

from __future__ import annotations

import contextlib
from collections import deque

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim.backends.directml import native

_MAX_PENDING = 16
_FAILED = 0x5AFE5 * 2.0**-40  # Not 1, which a buffer that no shader has written may well hold.

#: For each check, one float32 on the device that is 0 or `_FAILED`, and the errors that it stands for.
pending: deque[tuple[Tensor, tuple[str, ...]]] = deque()
failures = 0


def add(index: Tensor, size: int, ignored: int | None, message: str) -> None:
    """Queue the check that each index, but for the ignored one, is from 0 to `size - 1`."""
    with dispatch.no_torch_function(), dispatch.below_autograd():
        # float32 is exact for a table of up to 2**23 rows. A larger one gets a margin, so that no alarm is false.
        middle, values = (size - 1) / 2, index.reshape(-1).float()
        outside = (values - middle).abs() > middle + (size >> 23) * 2
        if ignored is not None:
            outside &= values != ignored
        pending.append((_flag(outside.float()), (message,)))
        if len(pending) > _MAX_PENDING:  # A program may never read anything back.
            flags, messages = zip(*_taken(index.device), strict=True)
            pending.append((_flag(torch.cat(flags)), tuple(dict.fromkeys(sum(messages, ())))))


def _flag(failures: Tensor) -> Tensor:
    return failures.sum(0, keepdim=True).sign() * _FAILED


def raise_if_any_failed(device: torch.device) -> None:
    """To be called once the program has waited for the device."""
    global failures
    for flag, messages in _taken(device):
        if native.copy(torch.empty(0, dtype=torch.float32, device="cpu"), flag).item() == _FAILED:
            failures += 1
            raise IndexError(
                f"{' or '.join(messages)}. As on CUDA, this is raised at the next copy to the host: "
                "run with `autoshim run --verify` to stop at the op itself."
            )


def _taken(device: torch.device) -> list[tuple[Tensor, tuple[str, ...]]]:
    taken = []
    with contextlib.suppress(IndexError):  # Another thread may take the last.
        while True:
            taken.append(pending.popleft())
    pending.extend(entry for entry in taken if entry[0].device != device)
    return [entry for entry in taken if entry[0].device == device]
