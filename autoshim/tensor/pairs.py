"""Complex tensors that the device keeps as pairs of real numbers, laid out as `view_as_real` shows them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim import ops, rewrites
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.implementations import Implementation
from autoshim.dispatch.reroute import Reroute
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.routing.resolver import Candidate
from autoshim.routing.routes import results
from autoshim.tensor import host, shim
from autoshim.tensor.shim import Content, ShimTensor
from autoshim.tensor.stand_ins import StandIns


def plan(stand_ins: StandIns, call: Call, involved: list[StandIn]) -> Kernel | None:
    """Plan a call on complex stand-ins by the op's complex formula. None if it has no such operand or formula."""
    paired = next((stand_in for stand_in in involved if stand_in.is_paired), None)
    if paired is None or involved[0].store is None or any(map(shim.is_on_host, tensors_in(call.arguments.values()))):
        return None
    if not (formulas := rewrites.find(call)):
        return None
    rule = next((rule for rule in stand_ins.router.resolver.rules(call.op) if rule.matches(call)), None)
    is_double = any(tensor.dtype == torch.float64 and tensor.dim() for tensor in call.inputs)
    stays = not is_double and (rule is None or rule.route != "cpu")
    return by_formulas(stand_ins, call, paired, formulas if stays else ())


def by_formulas(stand_ins: StandIns, call: Call, stand_in: StandIn, formulas: Sequence[Implementation]) -> Kernel:
    """A kernel that tries the formulas, and then the CPU."""
    call.require_one_device()
    rule = stand_ins.rule_for(stand_in)
    candidates = [Candidate("rewrite", rule, tuple(formulas))] if formulas else []

    def on_cpu(call: Call, rule: Rule, reroute: Reroute) -> Any:
        result = host.run(stand_ins, call, rule, reroute)
        reroute.note = "autoshim has no formula for this call on complex numbers."
        return result

    return stand_ins.router.first_that_serves(call, [*candidates, Candidate("cpu", rule)], on_cpu)


def with_conj_and_neg_resolved(call: Call) -> Any:
    """Serve an op such as `copy_` or `mm`, for which PyTorch leaves the conjugate and negative bits unresolved."""
    if call.op.name == "aten::clone":
        source = call.arguments["self"]
        result = _with_flags_applied(source, _unflagged(source))
        # The result stays a ShimTensor, because PyTorch redispatches the call that needed the clone to Python.
        inside = Content(result, shim.content(source).dispatcher)
        return result if isinstance(result, ShimTensor) else shim.make(inside, source.dtype, source.device)
    pending = {id(tensor): tensor for tensor in tensors_in(call.arguments.values()) if shim.is_conj_or_neg(tensor)}
    values = {key: _with_flags_applied(tensor, _unflagged(tensor)) for key, tensor in pending.items()}
    resolve = functools.partial(map_tensors, lambda tensor: values.get(id(tensor), tensor))
    result = call.replace(**{name: resolve(value) for name, value in call.arguments.items()}).run()
    for tensor in filter(shim.is_conj_or_neg, call.tensors(call.op.written)):
        _unflagged(tensor).copy_(_with_flags_applied(tensor, values[id(tensor)]))
    return results.returned(call, result)


def _unflagged(tensor: Any) -> Tensor:
    return shim.make(shim.content(tensor)._replace(is_conj=False, is_neg=False), tensor.dtype, tensor.device)


def _with_flags_applied(owner: Tensor, values: Tensor) -> Tensor:
    values = values.conj_physical() if owner.is_conj() else values
    return values.neg() if owner.is_neg() else values


def real_geometry(size: Sequence[int], stride: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes and strides of the pairs behind a complex tensor."""
    return [*size, 2], [*(2 * step for step in stride), 1]


def view(stand_ins: StandIns, call: Call) -> Kernel | None:
    """Plan a view of a complex stand-in, or a complex view of a float32 tensor. None for any other view."""
    op, source = call.op, call.inputs[0]
    keeps_pairs = stand_ins.keeps_pairs(torch.complex64, source.device)
    if op.family in ("_conj", "_neg_view") and (keeps_pairs or shim.is_packed(source)):
        return functools.partial(_toggled, "is_conj" if op.family == "_conj" else "is_neg")
    if not keeps_pairs:
        return None
    dtype = torch.complex64 if op.family == "view_as_complex" else call.arguments.get("dtype", source.dtype)
    is_paired = shim.is_paired(source)
    if dtype not in (torch.complex64, torch.float32) or not (is_paired or (source.dtype, dtype) == _AS_PAIRS):
        return None
    if op.family in ("as_strided", "prims::as_strided"):
        return _as_strided
    # A meta tensor gives the view's geometry, or PyTorch's own error.
    like = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta")
    like = like.conj() if source.is_conj() else like
    views = call.replace(self=like).apply(ops.get("view") if op.family == "_unsafe_view" else op)
    if not is_paired:
        return functools.partial(_as_complex, stand_ins.adopter(dtype, source.device), views)
    if isinstance(views, Tensor):
        return lambda source, *args, **kwargs: _shaped(source, views)
    return lambda source, *args, **kwargs: [_shaped(source, each) for each in views]


_AS_PAIRS = torch.float32, torch.complex64


def _toggled(bit: str, source: ShimTensor) -> Tensor:
    inside = shim.content(source)
    changes: dict[str, Any] = {"inner": inside.inner.detach(), bit: not getattr(inside, bit)}
    return shim.make(inside._replace(**changes), source.dtype, source.device)


def _as_complex(adopt: Kernel, like: Tensor, source: Tensor, *args: Any) -> Tensor:
    values = shim.unwrapped(source)
    if values.storage_offset() % 2:
        raise RuntimeError("Tensor must have a storage_offset divisible by 2")
    result = adopt(values.as_strided(*real_geometry(like.shape, like.stride())))
    return _toggled("is_neg", result) if source.is_neg() else result


def _shaped(source: ShimTensor, like: Tensor) -> Tensor:
    """Apply to `source` the view that made `like` from a meta tensor with the source's sizes and strides."""
    if like.is_complex():
        shift = like.storage_offset()
        return _as_strided(source, like.shape, like.stride(), source.storage_offset() + shift if shift else None)
    inside = shim.content(source)
    inner = inside.inner.as_strided(like.shape, like.stride())
    return shim.make(inside._replace(inner=inner, storage=None), like.dtype, source.device)


def _as_strided(source: ShimTensor, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> Tensor:
    inside = shim.content(source)
    inner = inside.inner.as_strided(*real_geometry(size, stride), None if offset is None else 2 * offset)
    return shim.make(inside._replace(inner=inner), source.dtype, source.device)


def reshape_in_place(call: Call) -> Tensor:
    """Run an op that changes a complex stand-in's shape or strides in place, such as `t_` or `resize_`."""
    tensor, arguments = call.arguments["self"], call.arguments
    if call.op.family in ("resize", "resize_as"):
        size = arguments["size"] if "size" in arguments else arguments["the_template"].shape
        shim.unwrapped(tensor).resize_(*size, 2)
        shim.sync_metadata(tensor)
        if arguments["memory_format"] not in (None, torch.contiguous_format):
            like = torch.empty(size, device="meta", memory_format=arguments["memory_format"])
            tensor.as_strided_(size, like.stride())
        return tensor
    functional = call.as_functional()
    assert functional is not None
    shim.set_inner(tensor, shim.content(functional.run()), tensor.dtype, tensor.device)
    return tensor
