"""The range that each op allows for its indices."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim.ops.call import Call
from autoshim.ops.families import names


class Bounds(NamedTuple):
    low: int
    high: int  #: The greatest valid index.
    message: str
    ignored: int | None = None


#: An argument's name, the index's place in it if it is a list, and its bounds.
Check = tuple[str, int | None, Bounds]

_ALONG_A_DIM = names(
    "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce index_fill"
)
_SUBSCRIPTS = names("index _index_put_impl")
_FLAT = names("take put")
_EMBEDDINGS = names("embedding embedding_renorm _embedding_bag _embedding_bag_forward_only")
_LOSSES = names("nll_loss_forward nll_loss2d_forward multi_margin_loss")
_UNPOOLS = names("max_unpool2d max_unpool3d")

FAMILIES = _ALONG_A_DIM | _SUBSCRIPTS | _FLAT | _EMBEDDINGS | _LOSSES | _UNPOOLS


def of(call: Call) -> list[Check]:
    """The checks for a call's indices that are on the device. The routes check those on the CPU at once."""

    def is_on_the_device(name: str, item: int | None) -> bool:
        index = call.arguments[name] if item is None else call.arguments[name][item]
        return not index.is_cpu and index.numel() > 0 and index.dtype in (torch.int64, torch.int32, torch.uint8)

    return [check for check in _checks(call) if is_on_the_device(*check[:2])]


def _checks(call: Call) -> list[Check]:
    family, arguments, tensor = call.op.family, call.arguments, call.inputs[0]
    shape = tensor.shape or (1,)
    if family in _SUBSCRIPTS:
        return _subscripts(family, tensor, arguments["indices"])
    if family in _EMBEDDINGS:
        low = -shape[0] if family == "embedding_renorm" else 0
        return [("indices", None, Bounds(low, shape[0] - 1, f"index out of range in an embedding of {shape[0]} rows"))]
    if family in _LOSSES:
        classes = shape[min(len(shape) - 1, 1)]
        message = f"Target is out of bounds in a loss over {classes} classes"
        return [("target", None, Bounds(0, classes - 1, message, arguments.get("ignore_index")))]
    if family in _UNPOOLS:
        return [("indices", None, _within(family, math.prod(arguments["output_size"]), wraps=False))]
    if family in _FLAT:
        return [("index", None, _within(family, tensor.numel(), wraps=True))]
    dim = arguments["dim"] % len(shape)
    if family != "index_select" and 0 in (*shape[:dim], *shape[dim + 1 :]):
        return []  # The CPU checks an index as it moves an element, and there are none to move.
    return [("index", None, _within(family, shape[dim], wraps=family == "index_fill"))]


def _subscripts(family: str, tensor: Tensor, indices: list[Tensor | None]) -> list[Check]:
    checks: list[Check] = []
    if not all(each.numel() for each in (tensor, *indices) if each is not None):
        return checks  # No element moves. PyTorch's shape checks refuse an index into an empty axis.
    dim = 0
    for item, index in enumerate(indices):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dim < tensor.dim():
            checks.append(
                ("indices", item, _within(family.strip("_").removesuffix("_impl"), tensor.size(dim), wraps=True))
            )
        dim += index.dim() if index is not None and is_mask else 1
    return checks


def _within(family: str, size: int, wraps: bool) -> Bounds:
    """The bounds of an index into `size` elements. With `wraps`, a negative index counts from the end."""
    return Bounds(-size if wraps else 0, size - 1, f"index is out of bounds for size {size} in {family}")
