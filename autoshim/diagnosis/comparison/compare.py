"""Whether a device's answer is the CPU's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from autoshim.diagnosis.comparison.ties import Ties, bind, ties_of
from autoshim.ops.call import dtype_name, tensors_in

CPU = torch.device("cpu")


class Tolerance(NamedTuple):
    rtol: float
    atol: float


@dataclass(frozen=True)
class Difference:
    """The first way in which two answers differ."""

    kind: Literal["structure", "device", "dtype", "shape", "value"]
    detail: str

    def __str__(self) -> str:
        return f"wrong {self.kind}: {self.detail}"


_TOLERANCES = {
    torch.float16: Tolerance(2e-2, 5e-2),
    torch.complex32: Tolerance(2e-2, 5e-2),
    torch.bfloat16: Tolerance(5e-2, 2e-1),
    torch.float64: Tolerance(1e-9, 1e-9),
    torch.complex128: Tolerance(1e-9, 1e-9),
    torch.complex64: Tolerance(1e-3, 1e-3),
}

# Ops whose outputs after the first are scratch data for the backward pass, which may differ between backends.
_SCRATCH_AFTER_FIRST = (
    "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "_batch_norm_with_update",
    "_batch_norm_no_update", "native_layer_norm", "native_group_norm", "nll_loss_forward", "nll_loss2d_forward",
    "log_sigmoid_forward", "multilabel_margin_loss_forward", "_embedding_bag", "_embedding_bag_forward_only",
    "_ctc_loss",
)  # fmt: skip
# The position of the singular values or eigenvalues in each op's output. Only those are compared, since the signs of
# the vectors are arbitrary.
_SPECTRA = {"_linalg_svd": 1, "_linalg_eigh": 0}
_UNINITIALISED = ("empty", "new_empty", "resize", "_resize_output")


def tolerance_for(dtype: torch.dtype) -> Tolerance:
    """How far a result computed in `dtype` may stray. Integers and bools are always compared exactly."""
    return _TOLERANCES.get(dtype, Tolerance(1e-3, 1e-4))


def compare(
    actual: Any,
    expected: Any,
    tolerance: Tolerance | Callable[[torch.Tensor], Tolerance] | None = None,
    *,
    values: bool = True,
    ties: Ties | None = None,
    device: torch.device | None = None,
) -> Difference | None:
    """Compare two nested structures of tensors and numbers. `expected` is the CPU's.

    `tolerance` may be a function of the expected tensor, and by default depends on its dtype. With `values=False` only
    structure, dtype and shape count. With `device`, each tensor of `actual` must be on that device.
    """
    if isinstance(expected, (list, tuple)):
        if not isinstance(actual, (list, tuple)) or len(actual) != len(expected):
            return Difference("structure", _versus(_structure(actual), _structure(expected)))
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            if found := compare(*pair, tolerance, values=values, ties=ties, device=device):
                return Difference(found.kind, f"{found.detail} in output {position}") if len(expected) > 1 else found
        return None
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        if device is not None and actual.device.type != device.type:
            return Difference("device", f"{actual.device} in place of {device}")
    elif type(actual) is not type(expected):
        return Difference("structure", _versus(_structure(actual), _structure(expected)))
    elif isinstance(expected, (float, complex)):
        tolerance = tolerance or tolerance_for(torch.float32)
        actual, expected = (torch.tensor(x, dtype=torch.complex128, device="cpu") for x in (actual, expected))
    else:
        return Difference("value", _versus(repr(actual), repr(expected))) if values and actual != expected else None

    if actual.dtype != expected.dtype:
        return Difference("dtype", _versus(dtype_name(actual.dtype), dtype_name(expected.dtype)))
    if actual.shape != expected.shape:
        return Difference("shape", _versus(list(actual.shape), list(expected.shape)))
    if not values or expected.numel() == 0:
        return None
    limit = tolerance(expected) if callable(tolerance) else tolerance or tolerance_for(expected.dtype)
    actual, expected = actual.detach().cpu(), expected.detach()
    if actual.shape != expected.shape:
        return Difference("shape", f"once read back, {_versus(list(actual.shape), list(expected.shape))}")
    found = _compare_values(actual, expected, limit)
    return None if found and ties and _equally_good(actual, expected, limit, ties) else found


def compare_call(op: Any, args: tuple, kwargs: dict[str, Any], actual: Any, expected: Any) -> Difference | None:
    """Compare what one overload returned on the device and on the CPU, given its CPU arguments from before the call.

    The tolerance scales with the magnitudes of the inputs and outputs, since a real program's data has any scale.
    """
    name = op.overloadpacket.__name__
    if name in _SCRATCH_AFTER_FIRST or name in _SPECTRA:
        actual, expected = actual[_SPECTRA.get(name, 0)], expected[_SPECTRA.get(name, 0)]
    elif isinstance(expected, tuple) and isinstance(actual, tuple) and len(actual) == len(expected):
        # A backward kernel may return anything for a gradient that was not asked for.
        asked = bind(op, args, kwargs).get("output_mask") or [True] * len(expected)
        wanted = [i for i, flag in enumerate(asked) if flag and expected[i] is not None]
        actual, expected = [actual[i] for i in wanted], [expected[i] for i in wanted]
    inputs = [tensor for tensor in tensors_in([args, *kwargs.values()]) if _inexact(tensor)]
    return compare(
        actual,
        expected,
        lambda output: _rounding(output, inputs),
        values=not (is_random(op, args, kwargs) or name.startswith(_UNINITIALISED)),
        ties=ties_of(op, args, kwargs),
    )


def is_random(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = bind(op, args, kwargs)
    return not (named.get("dropout_p") == 0 or named.get("train") is False or named.get("training") is False)


def _inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return dense.to(torch.complex128 if dense.is_complex() else torch.float64) if _inexact(dense) else dense


def _magnitude(tensor: torch.Tensor) -> float:
    return _widen(tensor.detach()).abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0


def _rounding(output: torch.Tensor, inputs: list[torch.Tensor]) -> Tolerance:
    """A tolerance relative to the largest output, widened for cancellation in a long sum of the inputs."""
    if not _inexact(output):
        return Tolerance(0, 0)
    coarsest = max((tensor.dtype for tensor in (output, *inputs)), key=lambda dtype: torch.finfo(dtype).eps)
    rtol, atol = tolerance_for(coarsest)
    terms = max((tensor.numel() for tensor in inputs), default=1) / output.numel()
    cancelled = 16 * torch.finfo(coarsest).eps * max(map(_magnitude, inputs), default=0) * math.sqrt(max(terms, 1))
    # Cap the tolerance, or one huge input, such as an attention mask, would let any result pass.
    return Tolerance(rtol, rtol * _magnitude(output) + min(cancelled, atol * math.sqrt(max(terms, 1))))


def _compare_values(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Difference | None:
    actual, expected = _widen(actual), _widen(expected)
    wrong = ~torch.isclose(actual, expected, *tolerance, equal_nan=True) if _inexact(expected) else actual != expected
    if not wrong.any():
        return None
    where = tuple(wrong.nonzero()[0].tolist())
    style = "" if not _inexact(expected) else ".12g" if tolerance.rtol < 1e-6 else ".6g"
    got, wanted = (format(tensor[where].item(), style) for tensor in (actual, expected))
    extent = f" at {list(where)}, {int(wrong.sum())} of {wrong.numel()} differ" if where else ""
    return Difference("value", _versus(got, wanted) + extent)


def _equally_good(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, ties: Ties) -> bool:
    if not ties.ordered and not _compare_values(ties.arrange(actual), ties.arrange(expected), tolerance):
        return True
    if expected.dtype != torch.int64:
        return False
    got, wanted = ties.pick(actual), ties.pick(expected)
    return got is not None and wanted is not None and not _compare_values(got, wanted, Tolerance(0, 0))


def _versus(got: object, wanted: object) -> str:
    return f"{got} where the CPU gives {wanted}"


def _structure(value: Any) -> str:
    return f"{len(value)} outputs" if isinstance(value, (list, tuple)) else type(value).__name__
