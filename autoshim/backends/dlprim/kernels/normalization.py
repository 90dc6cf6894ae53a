"""Softmax and the norms. Variances are summed from deviations, since the backend's sum of squares loses precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import mapping
from autoshim.backends.dlprim.kernels.planning import axis, kernel, require, require_float32, require_floats
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.reductions import lanes_and_parts, mean_of, reducer
from autoshim.backends.dlprim.kernels.template import Launch, Number, Position, compiled, example

_FLOAT = torch.float32
_AFFINE = {(True, True): " * weight + bias", (True, False): " * weight", (False, True): " + bias", (False, False): ""}
_SUMMED = "float {0} = 0; EACH {0} += {1}; REDUCE(float, {0}, SUM);"
_SUMMED_IN_PART = _SUMMED.replace("EACH", "EACH_OF_PART")
# A mean's `error` is measured and removed, since a norm of equal values would divide it by `sqrt(eps)`.
_CORRECTED = "if (isfinite(error)) {0} += error / {1};"


def _softmax(value: str, queue: Queue, tensor: Tensor, dim: int, widen: Any) -> Kernel:
    require_floats(tensor)
    require(widen in (None, False, tensor.dtype))
    body = "float top = -INFINITY; EACH top = MAX(top, x); REDUCE(float, top, MAX);"
    body += f"{_SUMMED.format('total', 'exp(x - top)')} EACH SET(y, {value});"
    return mapping(queue, body, example(tensor.shape, tensor.dtype), {"x": tensor}, along=[axis(dim, tensor)])


kernel("_softmax")(functools.partial(_softmax, "exp(x - top) / total"))
kernel("_safe_softmax")(functools.partial(_softmax, "top == -INFINITY ? 0 : exp(x - top) / total"))
kernel("_log_softmax")(functools.partial(_softmax, "x - top - log(total)"))


def _softmax_backward(
    term: str, value: str, queue: Queue, grad: Tensor, output: Tensor, dim: int, dtype: Any
) -> Kernel:
    require_floats(grad, output)
    require(grad.shape == output.shape and dtype == grad.dtype)
    body, operands = f"{_SUMMED.format('total', term)} EACH SET(y, {value});", {"grad": grad, "x": output}
    return mapping(queue, body, example(grad.shape, dtype), operands, along=[axis(dim, grad)])


kernel("_softmax_backward_data")(functools.partial(_softmax_backward, "grad * x", "x * (grad - total)"))
kernel("_log_softmax_backward_data")(functools.partial(_softmax_backward, "grad", "grad - exp(x) * total"))


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """As on the CPU, statistics have the parameters' dtype, which may be float32 beside a 16-bit input."""
    dtype, *others = {each.dtype for each in parameters if each is not None} or {x.dtype}
    require(x.is_floating_point() and not others and dtype in (x.dtype, _FLOAT))
    return dtype


def _layer(x: Tensor, shape: list[int], *parameters: Tensor | None) -> tuple[range, Tensor]:
    """The normalized axes, and a meta tensor with the shape and dtype of the mean and of rstd."""
    dtype = _statistics_dtype(x, *parameters)
    require(shape and [*x.shape[-len(shape) :]] == shape and all(p is None or [*p.shape] == shape for p in parameters))
    return range(x.dim() - len(shape), x.dim()), example((*x.shape[: -len(shape)], *[1] * len(shape)), dtype)


@kernel("native_layer_norm")
def layer_norm(queue: Queue, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Kernel:
    (dims, statistic), result = _layer(x, shape, weight, bias), example(x.shape, x.dtype)
    body = f"""
        {_SUMMED.format("centre", "x")} centre /= places;
        {_SUMMED.format("error", "x - centre")} {_CORRECTED.format("centre", "places")}
        {_SUMMED.format("squares", "(x - centre) * (x - centre)")}
        const float scale = 1 / sqrt(squares / places + eps);
        EACH SET(y, (x - centre) * scale{_AFFINE[weight is not None, bias is not None]});
        if (leads) SET(mean, centre), SET(rstd, scale);"""
    operands = {"x": x, "weight": weight, "bias": bias, "y": result, "mean": statistic, "rstd": statistic}
    launch = compiled(queue, body, x.shape, operands, {"eps": float(eps)}, dims)
    new, new_statistic = queue.allocator(result), queue.allocator(statistic)

    def run(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
        launch(x, weight, bias, *(results := (new(), new_statistic(), new_statistic())))
        return results

    return run


@kernel("native_layer_norm_backward")
def layer_norm_backward(
    queue: Queue,
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    bias: Any,
    wanted: Any,
) -> Kernel:
    dims, statistic = _layer(x, shape, weight, bias)
    require_floats(grad, x)
    require_floats(statistic, mean, rstd)
    require(grad.shape == x.shape and dims[0] > 0)
    require(all(each.numel() == statistic.numel() and each.is_contiguous() for each in (mean, rstd)))
    operands = {"grad": grad, "x": x, "mean": statistic, "rstd": statistic}
    scaled, normal = "grad" if weight is None else "grad * weight", "(x - mean) * rstd"
    body = _SUMMED.format("shift", scaled) + _SUMMED.format("slope", f"{scaled} * {normal}")
    body += f"EACH SET(y, rstd * ({scaled} - (shift + {normal} * slope) / places));"
    steps = (
        wanted[0] and mapping(queue, body, example(x.shape, x.dtype), operands | {"weight": weight}, along=dims),
        wanted[1] and reducer(queue, f"grad * {normal}", operands, range(dims[0]), shape, dtype=statistic.dtype),
        wanted[2] and reducer(queue, "grad", {"grad": grad}, range(dims[0]), shape, dtype=statistic.dtype),
    )

    def run(grad: Tensor, x: Tensor, _: Any, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any) -> tuple[Any, ...]:
        given = (grad, x, mean, rstd, weight), (grad, x, mean, rstd), (grad,)
        return tuple(step(*values) if step else None for step, values in zip(steps, given, strict=True))

    return run


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    require(x.dim() >= 2 and all(each is None or each.shape == x.shape[1:2] for each in vectors))
    return [each if each is None else each.view(-1, *[1] * (x.dim() - 2)) for each in vectors]


@kernel("native_group_norm")
def group_norm(
    queue: Queue, x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> Kernel:
    require_float32(x, weight, bias)
    affine = _per_channel(x, weight, bias)
    require(x.shape[:2] == (batch, channels) and math.prod(x.shape[2:]) == area and groups > 0 == channels % groups)
    result = example(x.shape, _FLOAT)
    rows, into = (each.unflatten(1, (groups, -1)) for each in (x, result))
    weight, bias = (each if each is None else each.unflatten(0, (groups, -1)) for each in affine)
    dims, statistic = range(2, rows.dim()), example((batch, groups, *[1] * (rows.dim() - 2)), _FLOAT)
    mean = mean_of(queue, "x", {"x": rows}, dims, (batch, groups))
    spread = reducer(
        queue,
        "(x - mean) * (x - mean)",
        {"x": rows, "mean": statistic},
        dims,
        (batch, groups),
        finish="1 / sqrt(total / divisor + eps)",
        divisor=float(channels // groups * area),
        eps=float(eps),
    )
    body = f"y = (x - mean) * rstd{_AFFINE[weight is not None, bias is not None]};"
    operands = {"y": into, "x": rows, "mean": statistic, "rstd": statistic, "weight": weight, "bias": bias}
    new, launch = queue.allocator(result), compiled(queue, body, rows.shape, operands)

    def run(x: Tensor, weight: Any, bias: Any, *_: Any) -> tuple[Tensor, ...]:
        launch(result := new(), x, centre := mean(x), rstd := spread(x, centre), weight, bias)
        return result, centre, rstd

    return run


def _over_channels(
    queue: Queue, operands: dict[str, Any], partial: str, names: Sequence[str], totals: dict[str, str], finish: str
) -> Launch:
    """A launch that sums over each channel of the operand `x`, and then goes over the channel again.

    A channel may be split into parts. The code `partial` computes the floats in `names` for one part. `totals` maps new
    names to expressions of those floats, which are summed over the parts. The code `finish` then uses the totals. That
    takes two kernels, or one if a channel has a single part.
    """
    x = operands["x"]
    dims = [0, *range(2, x.dim())]
    lanes, parts = lanes_and_parts(queue, x, dims)
    whole = (parts, *x.shape)

    def make(body: str, **more: Tensor) -> Launch:
        everything = {**operands, **more, "part": Position.on(0, whole)}
        return compiled(queue, body, whole, everything, {"parts": parts}, [dim + 1 for dim in dims], lanes)

    if parts == 1:
        return make(partial + "".join(f"const float {name} = {term};" for name, term in totals.items()) + finish)
    sums, slot = example((x.shape[1], len(names) * parts), _FLOAT), "(&sums)[{} * parts + {}]".format
    store = ", ".join(f"{slot(at, 'part')} = {name}" for at, name in enumerate(names))
    load = ", ".join(f"{name} = {slot(at, 'k')}" for at, name in enumerate(names))
    combine = "".join(
        f"float {name} = 0; for (I k = lane; k < parts; k += lanes) {{ const float {load}; {name} += {term}; }}"
        f"REDUCE(float, {name}, SUM);"
        for name, term in totals.items()
    )
    (laid,), new = _per_channel(x, sums[:, 0]), queue.allocator(sums)
    first, second = make(f"{partial} if (leads) {store};", sums=laid), make(combine + finish, sums=laid)

    def launch(*values: Any) -> None:
        first(*values, sums := new())
        second(*values, sums)

    return launch


@kernel("native_batch_norm")
def batch_norm(
    queue: Queue,
    x: Tensor,
    weight: Any,
    bias: Any,
    means: Any,
    variances: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Kernel:
    dtype = _statistics_dtype(x, weight, bias, means, variances)
    weight, bias, means, variances = _per_channel(x, weight, bias, means, variances)
    require((means is None) == (variances is None) and (training or means is not None))
    result, vector, affine = example(x.shape, x.dtype), x.shape[1:2], _AFFINE[weight is not None, bias is not None]
    operands: dict[str, Any] = {"x": x, "weight": weight, "bias": bias}
    if not training:
        body, nothing = f"SET(y, (x - mean) / sqrt(variance + eps){affine});", queue.allocator(example([0], dtype))
        operands |= {"mean": means, "variance": variances}
        normalize = mapping(queue, body, result, operands, constants={"eps": float(eps)})
        return lambda *values: (normalize(*values), nothing(), nothing())

    (statistic,) = _per_channel(x, example(vector, dtype))
    require(x.numel() > x.shape[1])
    partial = f"""
        float seen = 0, middle = 0; EACH_OF_PART seen++, middle += x;
        REDUCE(float, seen, SUM); REDUCE(float, middle, SUM); middle /= seen;
        {{ {_SUMMED_IN_PART.format("error", "x - middle")} {_CORRECTED.format("middle", "seen")} }}
        {_SUMMED_IN_PART.format("squares", "(x - middle) * (x - middle)")}"""
    centre = "(rough + (isfinite(error) ? error : 0))"
    totals = {
        "rough": "middle * (seen / places)",
        "error": "(middle - rough) * (seen / places)",
        "spread": f"squares + seen * (middle - {centre}) * (middle - {centre})",
    }
    running = "SET(means, (1 - rate) * means + rate * centre);"
    running += "SET(variances, (1 - rate) * variances + rate * (spread / (places - 1)));"
    finish = f"""
        const float centre = {centre}, scale = 1 / sqrt(spread / places + eps);
        EACH_OF_PART SET(y, (x - centre) * scale{affine});
        if (leads && part == 0) {{ SET(mean, centre), SET(rstd, scale); {running * (means is not None)} }}"""
    operands |= {"means": means, "variances": variances, "rate": Number(_FLOAT), "eps": Number(_FLOAT)}
    operands |= {"y": result, "mean": statistic, "rstd": statistic}
    launch = _over_channels(queue, operands, partial, ("seen", "middle", "squares"), totals, finish)
    new, new_vector = queue.allocator(result), queue.allocator(example(vector, dtype))

    def run(x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, _: bool, rate: float, eps: float) -> Any:
        launch(x, weight, bias, means, variances, rate, eps, *(results := (new(), new_vector(), new_vector())))
        return results

    return run


@kernel("native_batch_norm_backward")
def batch_norm_backward(
    queue: Queue,
    grad: Tensor,
    x: Tensor,
    weight: Any,
    means: Any,
    variances: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Kernel:
    require_floats(grad, x)
    dtype = _statistics_dtype(x, weight, mean, rstd)
    require(training and grad.shape == x.shape and mean is not None and rstd is not None)
    result, vector, normal = example(x.shape, x.dtype), example(x.shape[1:2], dtype), "(x - mean) * rstd"
    weight, mean, rstd, statistic = _per_channel(x, weight, mean, rstd, vector)
    partial = f"""
        float plain = 0, tilted = 0; EACH_OF_PART plain += grad, tilted += grad * {normal};
        REDUCE(float, plain, SUM); REDUCE(float, tilted, SUM);"""
    value = f"(grad - (shift + {normal} * slope) / places) * rstd{_AFFINE[weight is not None, False]}"
    finish = f"EACH_OF_PART SET(y, {value});" * wanted[0]
    finish += "if (leads && part == 0) SET(of_weight, slope), SET(of_bias, shift);"
    operands = {"x": x, "grad": grad, "weight": weight, "mean": mean, "rstd": rstd, "y": result if wanted[0] else None}
    operands |= {"of_weight": statistic, "of_bias": statistic}
    launch = _over_channels(
        queue, operands, partial, ("plain", "tilted"), {"shift": "plain", "slope": "tilted"}, finish
    )
    new, new_vector = queue.allocator(result), queue.allocator(vector)

    def run(grad: Tensor, x: Tensor, weight: Any, _: Any, __: Any, mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
        launch(x, grad, weight, mean, rstd, *(results := (new() if wanted[0] else None, new_vector(), new_vector())))
        return results[0], results[1] if wanted[1] else None, results[2] if wanted[2] else None

    return run
