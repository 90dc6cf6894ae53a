"""Matrix products and attention. DirectML's `bmm` takes a kernel for each matrix, and its `baddbmm` one for all."""

from __future__ import annotations

import contextlib
import functools
import math

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.backends.directml import native
from autoshim.backends.directml.records import is_native
from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.ops.call import Call, broadcast_sizes
from autoshim.policy.conditions import FLAGS
from autoshim.rewrites import attention
from autoshim.rewrites.basics import constant

_HELD = (torch.float16, torch.float32)
_HOST_BOUND = 1 << 20  # Up to this many attention scores, the host overhead can exceed the GPU's time.

_PARTS = [ops.get(name) for name in ("baddbmm.out", "_softmax.out", "bmm.out")]
_baddbmm, _softmax = (dispatch.backend_kernel(op.overload, "PrivateUse1") for op in _PARTS[:2])


def may_split(terms: int, results: int) -> bool:
    """Whether DirectML may cut a product's or a convolution's sums into parts, which it rounds to the result's dtype.

    It does so for very long sums, and to keep the GPU busy when there are few results. Where it starts depends on the
    vendor and on the size of its tiles, so these bounds have a margin.
    """
    return terms > 10_000 or (terms >= 32 and results <= min(1024 * terms, 1 << 19))


SPLITS = "Avoids a long sum being made of float16 parts, which overflow or lose the digits of terms that cancel."


def _is_a_long_float16_product(call: Call) -> bool:
    """float16 matrices, with sums that are long for the size of the result."""
    first, second = call.arguments["self"], call.arguments["mat2"]
    is_valid = first.dim() == second.dim() == (2 if call.op.family == "mm" else 3)
    is_half = first.dtype == second.dtype == torch.float16 and not call.has_empty_operand
    return is_valid and is_half and may_split(first.shape[-1], first.shape[-2] * second.shape[-1])


@implements("mm", "bmm", when=_is_a_long_float16_product, backend="directml", reason=SPLITS)
def unsplit_product(first: Tensor, second: Tensor) -> Tensor:
    """Subtract zero. DirectML splits no product that has a factor other than 1."""
    return _add_product(constant(0, first), first, second, beta=-1)


def _is_a_batch_of_matrices(call: Call) -> bool:
    """A batch of float matrices, neither of which is a vector."""
    first, second = call.arguments["self"], call.arguments["mat2"]
    is_valid = first.dim() == second.dim() == 3 and first.dtype == second.dtype
    return is_valid and first.dtype in _HELD and min(*first.shape[:2], second.shape[2]) > 1


@implements("bmm", when=_is_a_batch_of_matrices, backend="directml", reason="Avoids a kernel for each matrix.")
def batched_product(first: Tensor, second: Tensor) -> Tensor:
    return torch.baddbmm(constant(0, first), first, second)


def _add_product(addend: Tensor, first: Tensor, second: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return (torch.addmm if first.dim() == 2 else torch.baddbmm)(addend, first, second, beta=beta, alpha=alpha)


def _adds_to_one_float16_matrix(call: Call) -> bool:
    """A single float16 matrix, with `alpha` and `beta` equal to 1."""
    is_single = all(math.prod(each.shape[:-2]) == 1 for each in call.inputs)
    return is_single and call.common_dtype == torch.float16 and call.arguments["alpha"] == call.arguments["beta"] == 1


_ROUNDS_EARLY = "Avoids rounding a float16 product, perhaps to infinity, before all its terms and its bias are added."


@implements("addmm", "baddbmm", when=_adds_to_one_float16_matrix, backend="directml", reason=_ROUNDS_EARLY)
def add_before_rounding(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    """Subtract the negated addend. With any factor but 1, DirectML adds in the product's own kernel, in float32."""
    return _add_product(addend.neg(), first, second, beta=-1)


def rounds_early(call: Call) -> bool:
    """A single float16 matrix, with a bias or with sums that are long for the size of the result."""
    x, weight, bias = (call.arguments[name] for name in ("input", "weight", "bias"))
    if x.dtype != torch.float16 or weight.dim() != 2 or math.prod(x.shape[:-2]) != 1:
        return False
    return bias is not None or may_split(weight.shape[1], math.prod(x.shape[:-1]) * len(weight))


@implements("linear", when=rounds_early, backend="directml", reason=_ROUNDS_EARLY)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    factors = x.reshape(-1, x.shape[-1]), weight.t()
    return (torch.mm(*factors) if bias is None else torch.addmm(bias, *factors)).view(*x.shape[:-1], -1)


def _only_scales(call: Call) -> bool:
    """Floats, with `beta` equal to 0 and `alpha` other than 1."""
    return call.common_dtype in _HELD and call.arguments["beta"] == 0 and call.arguments["alpha"] not in (0, 1)


@implements("addmm", "baddbmm", when=_only_scales, backend="directml")
def scaled_product(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    return _add_product(constant(0, first), first, second, alpha=alpha)


def _is_inference(call: Call) -> bool:
    """No gradient and no dropout."""
    return not call.needs_grad and not call.arguments["dropout_p"] and not call.has_empty_operand


def _is_short_inference(call: Call) -> bool:
    """Attention with no gradient and no dropout, whose score matrix is small enough for one call."""
    return _is_inference(call) and not FLAGS["large_scores"](call)


def _is_long_inference(call: Call) -> bool:
    """Attention with no gradient and no dropout, whose score matrix is too large for one call."""
    return _is_inference(call) and FLAGS["large_scores"](call)


def _stacked(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Broadcast to `batch`, and flatten the batch to one axis. The result is a view if the strides allow."""
    matrix = tensor.shape[-2:]
    return (tensor if tensor.shape[:-2] == batch else tensor.expand(*batch, *matrix)).reshape(-1, *matrix)


def _addend(mask: Tensor, batch: tuple[int, ...], query: Tensor) -> Tensor:
    """An additive mask in a shape that broadcasts to the stacked scores."""
    mask = mask.to(query.dtype).view(1, -1) if mask.dim() < 2 else mask.to(query.dtype)
    return mask.view(mask.shape[-2:]) if math.prod(mask.shape[:-2]) == 1 else _stacked(mask, batch)


def _weighted_values(addend: Tensor | None, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """`softmax(query @ key * scale + addend) @ value`. Scaling precedes rounding, to avoid overflow in float16."""
    zero = constant(0, query)
    # A single matrix has to pass the hooks if it has a mask or is float16, since it may otherwise be rounded early.
    needs_hooks = len(query) == 1 and (addend is not None or query.dtype == torch.float16)
    addend, shape = zero if addend is None else addend, (len(query), query.shape[1], key.shape[2])
    if math.prod(shape) <= _HOST_BOUND and not needs_hooks and _may_skip_the_hooks(addend, query, key, value):
        with contextlib.suppress(RuntimeError):  # The hooks then retry the call, or explain the error.
            new = functools.partial(native.empty, dtype=query.dtype, device=query.device)
            scores = _baddbmm(addend, query, key, alpha=scale, out=new(shape))
            weights = _softmax(scores, 2, False, out=new(shape))
            return _baddbmm(zero, weights, value, out=new((*shape[:2], value.shape[2])))
    return torch.baddbmm(addend, query, key, alpha=scale).softmax(2).bmm(value)


def _may_skip_the_hooks(*tensors: Tensor) -> bool:
    """Whether attention may call the plugin's kernels directly.

    A growing key-value cache has new shapes at each token, so the hooks would plan each op again. They can be skipped
    whenever a replay could skip them, unless a user's rule applies to these ops.
    """
    installation = native.installations[-1] if native.has_hooks() else None
    if installation is None or installation.replayer is None or dispatch.is_transformed():
        return False
    are_plain = all(type(each) is Tensor and is_native(each) and not each.is_neg() for each in tensors)
    return are_plain and not any(map(installation.router.resolver.users_rules, _PARTS))


def attend(
    is_sliced: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
) -> Tensor:
    """Attention as `baddbmm` (with the scale and the mask), `softmax` and a second product.

    `is_sliced` runs it on slices of the queries.
    """
    attention.require_valid(query, key, value, mask, is_causal)
    dtype, length, width = query.dtype, *query.shape[-2:]
    batch = broadcast_sizes(each.shape[:-2] for each in (query, key, value))
    if batch is None or width != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise Unservable("the shapes do not match")
    shape = (*batch, length, key.shape[-2])
    if mask is not None and broadcast_sizes([mask.shape, shape]) != shape:
        raise Unservable("the mask does not suit the scores")
    if dtype not in _HELD or attention.has_a_wider_mask(query, mask):  # The result is then rounded once.
        query, key, value = query.float(), key.float(), value.float()
    queries, keys, values = _stacked(query, batch), _stacked(key, batch).transpose(1, 2), _stacked(value, batch)
    factor = width**-0.5 if scale is None else scale

    def of_rows(rows: range) -> Tensor:
        added = attention.additive_mask(query, key, mask, is_causal, rows)
        part = queries[:, rows.start : rows.stop] if len(rows) < length else queries
        addend = added if added is None else _addend(added, batch, query)
        return _weighted_values(addend, part, keys, values, factor)

    result = attention.in_slices(of_rows, query, key) if is_sliced else of_rows(range(length))
    return result.view(*batch, length, -1).to(dtype)


for _when, _is_sliced in ((_is_short_inference, False), (_is_long_inference, True)):
    implements("scaled_dot_product_attention", when=_when, backend="directml")(functools.partial(attend, _is_sliced))
