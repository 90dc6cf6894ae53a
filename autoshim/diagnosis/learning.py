"""From calls that went wrong to policy entries, and from those to the user's file."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from autoshim import files, ops
from autoshim.call import dtype_name
from autoshim.diagnosis.spec import CallSpec
from autoshim.diagnosis.trial import Target, open_device
from autoshim.diagnosis.worker import Died
from autoshim.errors import PolicyError
from autoshim.policy import reader, to_toml
from autoshim.policy.model import FORMAT

_HELD_BY_ANY_DEVICE = (torch.float32, torch.int64, torch.bool)


def narrowest(calls: Sequence[CallSpec], target: Target) -> list[str]:
    """Entries as TOML, for the calls whose failure can be brought about again with made-up data."""
    unheld = _unheld({dtype for call in calls for dtype in _dtypes(call)}, target)
    others = [call for call in calls if _dtypes(call).isdisjoint(unheld)]
    return [*map(_stand_in, unheld), *_inferred(others, target)]


def _inferred(calls, target):
    return []


def bluntest(call: CallSpec, problem: str) -> str | None:
    """For a failure that depends on more than the call shows: the CPU, for this op at these dtypes and this rank."""
    op = ops.get(call.op)
    if op.is_view or op.family.startswith("empty"):  # No route can replace these.
        return None
    inputs = dataclasses.replace(call, arguments={name: call.arguments[name] for name in op.tensor_inputs}).tensors
    rank = max((len(tensor.shape) for tensor in inputs or call.tensors), default=0)
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in inputs if tensor.on_device})
    when = {"min_rank": rank, "max_rank": rank} | ({"dtype": dtypes} if dtypes else {})
    return to_toml({"op": op.label, "when": when, "route": "cpu", "reason": problem, "evidence": "learned"})


def _dtypes(call: CallSpec) -> set[torch.dtype]:
    named = {value for value in call.arguments.values() if isinstance(value, torch.dtype)}
    return named | {tensor.dtype for tensor in call.tensors}


def _unheld(dtypes: set[torch.dtype], target: Target) -> list[torch.dtype]:
    """The dtypes of which the device, under the target's policies, cannot make a tensor."""
    suspects = sorted(dtypes.difference(_HELD_BY_ANY_DEVICE), key=str)
    if not suspects:
        return []
    unheld = []
    with target.worker() as worker:
        for dtype in suspects:
            try:
                if not worker.call(_can_hold, target, dtype):
                    unheld.append(dtype)
            except Died:
                unheld.append(dtype)
    return unheld


def _can_hold(target: Target, dtype: torch.dtype) -> bool:
    device = open_device(target)
    try:
        torch.empty(1, dtype=dtype, device=device)
    except Exception:
        return False
    return True


def _stand_in(dtype: torch.dtype) -> str:
    fits_float32 = dtype.is_floating_point and dtype.itemsize < 4
    table = {
        "dtype": dtype_name(dtype),
        "store": "float32" if fits_float32 else "host",
        "reason": f"The device cannot hold {dtype_name(dtype)}.",
        "evidence": "learned",
    }
    return to_toml(table, "stand_in")


def add_to_file(path: Path, entries: Sequence[str]) -> list[str]:
    """Append the entries that the file lacks, and return those. What it says already stays, comments included."""
    text = files.read_text(path, reader.MAX_BYTES, PolicyError) if path.exists() else f"format = {FORMAT}\n"
    new = [entry for entry in dict.fromkeys(entries) if entry.strip() not in text]
    if new:
        text = "\n".join([text.rstrip("\n") + "\n", *new])
        try:
            reader.parse(text, str(path))
        except PolicyError as error:
            raise PolicyError(f"{error}\nSo the file is unchanged. Add this by hand:\n\n" + "\n".join(new)) from None
        files.write_text(path, text)
    return new
