"""Random numbers. A call with an explicit generator falls back to the CPU, since such a generator is a CPU one."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import mapping, preserving
from autoshim.backends.dlprim.kernels.ordering import topk
from autoshim.backends.dlprim.kernels.planning import kernel, require, require_floats, require_writable
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.reductions import reducer
from autoshim.backends.dlprim.kernels.template import Number, Operand, Position, compiled, example, rounded
from autoshim.backends.dlprim.random_state import state
from autoshim.errors import AutoshimError

_BITS = "philox(seed, stream, element)"
_INVALID = AutoshimError, "multinomial: a probability is negative, infinite or NaN, or a row's are all zero"
_MOST_KEYS = 2**30  # With replacement, each sample looks at every class.


def _stream(shape: Any, generator: Any) -> dict[str, Operand]:
    """The operands of `_BITS`. They come last, and `_drawing` gives their values."""
    require(generator is None and state.first_seed)
    number = Number(torch.int64)
    return {"seed": number, "stream": number, "element": Position(example(shape, torch.bool).stride())}


def _drawing(function: Kernel) -> Kernel:
    return door.launch(lambda *values: function(*values, *state.next_stream()))


def _filler(queue: Queue, tensor: Tensor, generator: Any, body: str, **constants: float) -> Kernel:
    require_writable(tensor)
    limit = torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float32).max
    require(all(abs(value) <= limit for value in constants.values()))
    operands = {"y": tensor, **_stream(tensor.shape, generator)}
    numbers = {name: float(value) for name, value in constants.items()}
    draw = _drawing(compiled(queue, f"const uint4 bits = {_BITS}; {body}", tensor.shape, operands, numbers))

    def run(tensor: Tensor, *_: Any) -> Tensor:
        draw(tensor)
        return tensor

    return run


@kernel("uniform_")
def uniform_(queue: Queue, tensor: Tensor, low: float, high: float, generator: Any) -> Kernel:
    require(tensor.is_floating_point() and low <= high)
    # Rounding can carry a draw up to the end of its range, which is excluded.
    body = f"const float value = {rounded('low + width * unit_uniform(bits.s0)', tensor.dtype)};"
    body += f"SET(y, value < {rounded('high', tensor.dtype)} ? value : low);"
    return _filler(queue, tensor, generator, body, low=low, high=high, width=high - low)


@kernel("normal_")
def normal_(queue: Queue, tensor: Tensor, mean: float, std: float, generator: Any) -> Kernel:
    require(tensor.is_floating_point() and std >= 0)
    body = "SET(y, mean + std * sqrt(2 * unit_exponential(bits.s0)) * cos(2 * M_PI_F * unit_uniform(bits.s1)));"
    return _filler(queue, tensor, generator, body, mean=mean, std=std)


@kernel("exponential_")
def exponential_(queue: Queue, tensor: Tensor, rate: float, generator: Any) -> Kernel:
    require(tensor.is_floating_point() and rate > 0)
    # Avoid an underflow to zero in float16, since programs divide by the result.
    least = 2.0**-24 * (tensor.dtype == torch.float16)
    body = "SET(y, fmax(unit_exponential(bits.s0) / rate, least));"
    return _filler(queue, tensor, generator, body, rate=rate, least=least)


@kernel("bernoulli_.float")
def bernoulli_(queue: Queue, tensor: Tensor, p: float, generator: Any) -> Kernel:
    require(0 <= p <= 1)
    return _filler(queue, tensor, generator, "SET(y, unit_uniform(bits.s0) < p);", p=p)


@kernel("native_dropout")
def dropout(queue: Queue, x: Tensor, p: float, train: bool | None) -> Kernel:
    require_floats(x)
    require(0 <= p <= 1)
    kept, result, mask = 1.0 if train is False else 1.0 - p, preserving(x), preserving(x, torch.bool)
    body = f"mask = unit_uniform({_BITS}.s0) < kept; SET(y, x * mask * scale);"
    operands = {"y": result, "mask": mask, "x": x, **_stream(x.shape, None)}
    draw = _drawing(compiled(queue, body, x.shape, operands, {"kept": kept, "scale": 1 / kept if kept else 0.0}))
    new, new_mask = queue.allocator(result), queue.allocator(mask)

    def run(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        draw(*(results := (new(), new_mask())), x)
        return results

    return run


@kernel("multinomial")
def multinomial(queue: Queue, weights: Tensor, count: int, replacement: bool, generator: Any) -> Kernel:
    """Each class gets the key log(weight) plus Gumbel noise, and the greatest keys are the samples."""
    require_floats(weights)
    require(weights.dim() in (1, 2) and count > 0 and weights.shape[-1] <= 2**24)
    key = f"(x == 0 ? -INFINITY : log(x) - log(unit_exponential({_BITS}.s0)))"
    if not replacement and count > 1:
        operands = {"x": weights, **_stream(weights.shape, generator)}
        keys = example(weights.shape, torch.float32)
        body = f"float top = -INFINITY; EACH {{ y = {key}; top = MAX(top, y); }} REDUCE(float, top, MAX);"
        body += "if (leads && !isfinite(top)) FAIL;"
        draw_keys = _drawing(mapping(queue, body, keys, operands, along=[keys.dim() - 1], error=_INVALID))
        greatest = topk(queue, keys, count, -1, True, True)
        return lambda weights, *_: greatest(draw_keys(weights))[1]
    shape = (*weights.shape[:-1], count, weights.shape[-1])
    require(math.prod(shape) <= _MOST_KEYS)
    # One reduction finds both the greatest key, in the upper half of a `long`, and its class in the lower.
    term = f"upsample(order_of({key}), (uint)j)"
    finish = "(total >> 32 > order_of(-INFINITY) && total >> 32 < order_of(INFINITY) ? (uint)total : (FAIL, 0))"
    operands = {"x": weights.unsqueeze(-2).expand(shape), **_stream(shape, generator)}
    options: dict[str, Any] = {"combine": "MAX", "dtype": torch.int64, "finish": finish, "error": _INVALID}
    draw = _drawing(reducer(queue, term, operands, [len(shape) - 1], shape[:-1], **options))
    return lambda weights, *_: draw(weights)
