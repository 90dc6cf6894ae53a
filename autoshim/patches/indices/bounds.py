"""The values that each op allows for its indices, probabilities and integer divisors."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim.ops.call import Call
from autoshim.ops.families import names


class Kind(enum.Enum):
    INDEX = enum.auto()  #: An integer within the bounds.
    REAL = enum.auto()  #: A float within the bounds, and so not NaN.
    DIVISOR = enum.auto()  #: An integer outside the bounds.


class Bounds(NamedTuple):
    low: float
    high: float  #: Both ends are within the bounds.
    message: str
    ignored: int | None = None
    kind: Kind = Kind.INDEX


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
_DIVISIONS = names("div floor_divide remainder fmod")
#: The families in which the values of an operand are checked.
OF_OPERANDS = _DIVISIONS | {"binary_cross_entropy"}

_NONZERO = Bounds(0, 0, "ZeroDivisionError in a division of integers", kind=Kind.DIVISOR)


def of(call: Call) -> list[Check]:
    """The checks for a call's tensors that are on the device. The routes check those on the CPU at once."""
    if call.op.family in OF_OPERANDS:
        return _of_operands(call)

    def is_on_the_device(name: str, item: int | None) -> bool:
        index = call.arguments[name] if item is None else call.arguments[name][item]
        return not index.is_cpu and index.numel() > 0 and index.dtype in (torch.int64, torch.int32, torch.uint8)

    return [check for check in _checks(call) if is_on_the_device(*check[:2])]


def _of_operands(call: Call) -> list[Check]:
    arguments = call.arguments
    if not all(tensor.numel() for tensor in call.inputs):
        return []
    if call.op.family in _DIVISIONS:
        divisor = arguments["other"]
        if not isinstance(divisor, Tensor) or divisor.is_cpu or divisor.is_floating_point():
            return []
        is_true_division = call.op.family == "div" and arguments.get("rounding_mode") is None
        dtype = call.common_dtype
        return [] if is_true_division or dtype.is_floating_point or dtype.is_complex else [("other", None, _NONZERO)]
    if not all(tensor.is_floating_point() and not tensor.is_cpu for tensor in call.inputs):
        return []
    # The device may round to just past 1 where the CPU gives 1, as in a resized mask.
    margin = 4 * torch.finfo(arguments["self"].dtype).eps
    message = "all elements of input and target should be between 0 and 1 in binary_cross_entropy"
    return [(name, None, Bounds(-margin, 1 + margin, message, kind=Kind.REAL)) for name in ("self", "target")]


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
