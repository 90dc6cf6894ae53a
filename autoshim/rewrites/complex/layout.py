"""Ops that fill, move or add up complex numbers, and so treat the two parts alike."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim.errors import Unservable
from autoshim.ops import Op, families
from autoshim.rewrites.basics import wrap_dim
from autoshim.rewrites.complex.basics import (
    Operand,
    as_complex,
    as_real,
    formula,
    from_parts,
    pairs_of,
    parts,
    promoted_pairs,
)

_BY_PARTS = families.names("""
    roll flip repeat tril triu trace im2col col2im unfold_backward select_backward diag_embed pixel_shuffle
    pixel_unshuffle constant_pad_nd gather take put scatter.src scatter.value scatter_add index_add index_copy
    index_fill.int_Scalar index_fill.int_Tensor masked_fill.Scalar masked_fill.Tensor masked_scatter _index_put_impl
    slice_scatter select_scatter diagonal_scatter diagonal_copy unfold_copy narrow_copy nan_to_num
""") | {
    f"{kind}_pad{rank}d{direction}"
    for kind in ("reflection", "replication")
    for rank in (1, 2, 3)
    for direction in ("", "_backward")
}


def _by_parts(op: Op, /, *args: Any, **kwargs: Any) -> Tensor:
    """The op itself on the real parts of its operands, and again on the imaginary ones."""
    of_real, of_imag = (dict(zip(op.positional, args, strict=True)) | kwargs for _ in range(2))
    if isinstance(of_real.get("alpha"), complex):
        raise Unservable("a complex factor mixes the parts")
    for name in {*op.tensor_inputs, "value"}.intersection(of_real) - families.SELECTORS:
        value = of_real[name]
        if not isinstance(value, Tensor):
            of_real[name], of_imag[name] = value.real, value.imag
        elif value.is_complex():
            of_real[name], of_imag[name] = parts(value)
        elif name == "value":
            of_imag[name] = torch.zeros_like(value)
        else:
            raise Unservable("it does not promote its operands")
    count = len(args)
    return from_parts(*(op(*[*each.values()][:count], **dict([*each.items()][count:])) for each in (of_real, of_imag)))


for _name in _BY_PARTS:
    formula(_name)(functools.partial(_by_parts, ops.get(_name)))


@formula("cat")
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    # `cat` skips 1-D empty tensors, whatever the rank of the others.
    kept = [tensor.shape != (0,) for tensor in tensors]
    pairs = [each for each, is_kept in zip(promoted_pairs(*tensors), kept, strict=True) if is_kept or not any(kept)]
    return as_complex(torch.cat(pairs, dim % (pairs[0].dim() - 1)))


@formula("index.Tensor")
def index(tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
    return as_complex(torch.ops.aten.index(as_real(tensor), indices))


@formula("index_select")
def index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    if not tensor.dim():
        raise Unservable("it has no axis")
    return as_complex(as_real(tensor).index_select(wrap_dim(dim, tensor), index))


@formula("_index_put_impl_")
def index_put_(tensor: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool) -> Tensor:
    if values.dtype != tensor.dtype:
        raise Unservable("it does not promote its operands")
    pairs = as_real(tensor)
    torch.ops.aten.index_put_(pairs, indices, pairs_of(values, pairs.dtype, pairs.device), accumulate)
    return tensor


@formula("fill_.Scalar", "fill_.Tensor")
def fill_(tensor: Tensor, value: Operand) -> Tensor:
    if not tensor.is_complex():
        raise Unservable("a real tensor takes no complex number")
    pairs = as_real(tensor)
    pairs.copy_(pairs_of(value, pairs.dtype, pairs.device))
    return tensor


@formula("zero_")
def zero_(tensor: Tensor) -> Tensor:
    as_real(tensor).zero_()
    return tensor


@formula("normal_")
def normal_(tensor: Tensor, mean: float, std: float, generator: torch.Generator | None) -> Tensor:
    as_real(tensor).normal_(mean, std / math.sqrt(2), generator=generator)
    return tensor


@formula("uniform_")
def uniform_(tensor: Tensor, start: float, end: float, generator: torch.Generator | None) -> Tensor:
    as_real(tensor).uniform_(start, end, generator=generator)
    return tensor
