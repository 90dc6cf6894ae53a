"""Makes the cases and the CPU's answers. This runs in a worker of its own, which never loads the shim."""

from __future__ import annotations

import functools
import re

import torch

from autoshim._torch import opinfo
from autoshim._torch.subclass import nested_tensors
from autoshim.diagnosis.comparison.compare import Tolerance, tolerance_for
from autoshim.diagnosis.probe.case import Case, OnHost
from autoshim.diagnosis.probe.columns import COLUMNS

# The ops that are left out. Their results are uninitialised or depend on storage that a transfer does not keep, or they
# need CUDA or sparse tensors.
_LEFT_OUT = re.compile(r"(new_)?empty.*|resize_(as_)?|as_strided.*|to|jiterator.*|.*sparse.*")


def catalogue() -> dict[str, str]:
    """Map the name of each OpInfo entry that the probe runs to the name of its function."""
    return {name: function for name, function in opinfo.names().items() if not _LEFT_OUT.fullmatch(function)}


def count(op: str, column: str, seed: int) -> int:
    return len(_cases(op, column, seed))


def solve(op: str, column: str, seed: int, index: int) -> tuple[str, bytes] | None:
    """A description of one case, and the case packed with its answer; None if the CPU refuses it."""
    unsolved = _cases(op, column, seed)[index]
    torch.manual_seed(seed + index)
    case = unsolved.solved()
    return (case.describe(), case.pack()) if case else None


@functools.lru_cache(maxsize=1)
def _cases(op: str, name: str, seed: int) -> list[Case]:
    entry, column = opinfo.Entry(op), COLUMNS[name]
    function = entry.function(in_place=column.form == "in-place")
    backward = column.form == "backward"
    if function is None or (backward and not entry.differentiable):
        return []
    if column.form in ("out", "out-empty") and not entry.takes_out:
        return []
    cases = []
    for number, sample in enumerate(entry.samples(column.dtype, backward, seed)):
        tensors = nested_tensors(sample)
        if any(tensor.layout != torch.strided for tensor in tensors):
            continue
        if not tensors and (column.variation or "device" not in sample[1]):
            continue
        for args, kwargs in column.variation(entry, sample, number) if column.variation else [sample]:
            if op == "tensor_split" and isinstance(args[1], torch.Tensor):  # PyTorch wants these indices on the CPU
                args = (args[0], OnHost(args[1]), *args[2:])
            tolerance = column.tolerance or (None if entry.binary else _loosest_for(nested_tensors((args, kwargs))))
            cases.append(Case(function, args, kwargs, column.form, column.layout, tolerance))
    # A variation can turn different samples into the same call, so drop the duplicates.
    return list({case.describe(): case for case in cases}.values()) if column.variation else cases


def _loosest_for(tensors: list[torch.Tensor]) -> Tolerance:
    """The tolerance of the least precise input, since a composite op may compute some steps in that dtype."""
    return max(tolerance_for(tensor.dtype) for tensor in tensors)
