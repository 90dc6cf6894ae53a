"""Elementwise ops, each defined by one C expression that covers all of its overloads, strides and dtypes.

In an expression, `a`, `b`, ... are the op's arguments in schema order. They are converted to the compute type `T`,
which is `float` for 16-bit floats. A mask stays a bool.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.backends.dlprim.kernels.copies import dense, miniature, writer
from autoshim.backends.dlprim.kernels.planning import kernel, require
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import (
    NARROW,
    TYPES,
    Launch,
    Number,
    Operand,
    compiled,
    converted,
    example,
    rounded,
    widened,
)
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import Op, families
from autoshim.ops.call import Call, broadcast_shape, map_tensors
from autoshim.tensor import precision

#: A C expression, or a function that takes the op's arguments and returns one.
Expression = str | Callable[..., str]

_ORDER = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBRARY = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log1p sqrt erf"
_QUOTIENTS = {None: "a / b", "trunc": "trunc(a / b)", "floor": "floored_quotient(a, b)"}
_POWER = "float_power(a, b)"
_POWERS = {2: "a * a", 3: "a * a * a", 0.5: "sqrt(a)", -0.5: "1 / sqrt(a)", -1: "1 / a", -2: "1 / (a * a)"}
_GELU = {"none": "0.5f * a * (1 + erf(a * M_SQRT1_2_F))", "tanh": "a * gelu_gate(a)"}
_GELU_SLOPE = {
    "none": "a * (0.5f * (1 + erf(b * M_SQRT1_2_F)) + b * 0.3989422804f * exp(-0.5f * b * b))",
    "tanh": "a * gelu_gate(b) * (1 + b * (1 - gelu_gate(b)) * 1.5957691216f * (1 + 0.134145f * b * b))",
}
_FLOORED = "b == 0 ? FAIL : truncated_quotient(a, b) - rounds_down(a, b)"
_SHIFT_FITS = "b >= 0 && b < 8 * sizeof(T)"


def _clamp(tensor: Any, low: Any, high: Any) -> str:
    raised = "a" if low is None else "MAX(a, b)"
    return raised if high is None else f"MIN({raised}, c)"


def _nan_to_num(tensor: Any, nan: Any, high: Any, low: Any) -> str:
    largest = f"{torch.finfo(tensor.dtype).max.hex()}f"
    nan, high, low = "b" if nan else "0", largest if high is None else "c", f"-{largest}" if low is None else "d"
    return f"a != a ? {nan} : a == INFINITY ? {high} : a == -INFINITY ? {low} : a"


#: Ops whose result is a bool, whatever dtype they compute in.
PREDICATES: dict[str, Expression] = {
    **{name: f"a {sign} b" for name, sign in _ORDER.items()},
    "logical_not": "a == 0",
    "logical_and": "a != 0 && b != 0",
    "logical_or": "a != 0 || b != 0",
    "logical_xor": "(a != 0) != (b != 0)",
    "isnan": "a != a",
    "isinf": "isinf((float)a)",
    "isposinf": "a == INFINITY",
    "isneginf": "a == -INFINITY",
    "signbit": "signbit((float)a)",
}

FOR_ANY_DTYPE: dict[str, Expression] = {
    "add": "a + c * b",
    "sub": "a - c * b",
    "rsub": "b - c * a",
    "mul": "a * b",
    "neg": "-a",
    "sign": "(a > 0) - (a < 0)",
    "sgn": "(a > 0) - (a < 0)",
    "maximum": "MAX(a, b)",
    "minimum": "MIN(a, b)",
    "fmax": "a > b || b != b ? a : b",
    "fmin": "a < b || b != b ? a : b",
    "clamp": _clamp,
    "clamp_min": "MAX(a, b)",
    "clamp_max": "MIN(a, b)",
    "where": "a ? b : c",
    "masked_fill": "b ? c : a",
    "fill": "b",
    "zero": "0",
    "relu": "a < 0 ? 0 : a",
    "heaviside": "a == 0 ? b : a > 0",
}

FOR_FLOATS: dict[str, Expression] = {
    **{name: f"{name}(a)" for name in f"{_LIBRARY} erfc lgamma floor ceil trunc".split()},
    **{name: f"{name}(a, b)" for name in ("atan2", "hypot", "copysign", "nextafter", "fmod")},
    "abs": "fabs(a)",
    "round": "rint(a)",
    "frac": "a - trunc(a)",
    "reciprocal": "1 / a",
    "rsqrt": "1 / sqrt(a)",
    "sinc": "a == 0 ? 1 : sinpi(a) / (M_PI_F * a)",
    "erfinv": "inverse_erf(a)",
    "div": lambda first, second, rounding=None: _QUOTIENTS[rounding],
    "floor_divide": _QUOTIENTS["floor"],
    "remainder": "floored_remainder(a, b)",
    "log10": "common_log(a)",
    "pow": lambda base, power: _POWER if isinstance(power, Tensor) else _POWERS.get(power, _POWER),
    "addcmul": "fma(d * b, c, a)",
    "addcdiv": "a + d * b / c",
    "lerp": "fabs(c) < 0.5f ? a + c * (b - a) : b - (b - a) * (1 - c)",
    "logaddexp": "isinf(a) && a == b ? a : MAX(a, b) + log1p(exp(-fabs(a - b)))",
    "logaddexp2": "isinf(a) && a == b ? a : MAX(a, b) + log1p(exp2(-fabs(a - b))) * M_LOG2E_F",
    "xlogy": "b != b ? b : a == 0 ? 0 : a * log(b)",
    "special_xlog1py": "b != b ? b : a == 0 ? 0 : a * log1p(b)",
    "special_entr": "a > 0 ? -a * log(a) : a == 0 ? 0 : a < 0 ? -INFINITY : a",
    "nan_to_num": _nan_to_num,
    "native_dropout_backward": "a * b * c",
    "sigmoid": "sigmoid(a)",
    "sigmoid_backward": "a * (1 - b) * b",
    "tanh_backward": "a * fma(-b, b, 1)",
    "silu": "a / (1 + exp(-a))",
    "silu_backward": "a * sigmoid(b) * (1 + b * (1 - sigmoid(b)))",
    "gelu": lambda tensor, approximate: _GELU[approximate],
    "gelu_backward": lambda grad, tensor, approximate: _GELU_SLOPE[approximate],
    "mish": "a * tanh(softplus(a))",
    "softplus": "a * b > c ? a : softplus(a * b) / b",
    "softplus_backward": "b * c > d ? a : a * sigmoid(b * c)",
    "elu": "a > 0 ? a * c : expm1(a * d) * b * c",
    "leaky_relu": "a > 0 ? a : a * b",
    "threshold": "a <= b ? c : a",
    "threshold_backward": "b <= c ? 0 : a",
    "hardtanh": "MIN(MAX(a, b), c)",
    "hardtanh_backward": "b <= c || b >= d ? 0 : a",
    "hardsigmoid": "MIN(MAX(a + 3, 0), 6) / 6",
    "hardswish": "a * MIN(MAX(a + 3, 0), 6) / 6",
}

FOR_INTEGERS: dict[str, Expression] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "a"),
    "abs": "a < 0 ? -a : a",
    "div": lambda first, second, rounding: _FLOORED if rounding == "floor" else "b ? truncated_quotient(a, b) : FAIL",
    "floor_divide": _FLOORED,
    "remainder": "b == 0 ? FAIL : truncated_remainder(a, b) + (rounds_down(a, b) ? b : 0)",
    "fmod": "b == 0 ? FAIL : truncated_remainder(a, b)",
    "pow": "integer_power(a, b)",
    "addcmul": "a + d * b * c",
    "bitwise_and": "a & b",
    "bitwise_or": "a | b",
    "bitwise_xor": "a ^ b",
    "bitwise_not": lambda tensor: "!a" if tensor.dtype == torch.bool else "~a",
    "bitwise_left_shift": f"{_SHIFT_FITS} ? (ulong)a << b : 0",
    "bitwise_right_shift": f"{_SHIFT_FITS} ? a >> b : -(a < 0)",
}

FAMILIES = frozenset({*PREDICATES, *FOR_ANY_DTYPE, *FOR_FLOATS, *FOR_INTEGERS})

_ON_THE_CPU = Backend("cpu", "cpu", "CPU")


class Formula(NamedTuple):
    """What a call computes for each element."""

    expression: str
    dtype: torch.dtype  #: The dtype to which the op converts its arguments.
    small: Tensor  #: The CPU's result for tiny operands, which has the real result's dtype and order of strides.
    op: Op

    def arguments(self) -> dict[str, tuple[int, torch.dtype]]:
        """For each letter in the expression, the argument's position and the dtype to which it is converted."""
        letters = set(re.findall(r"\b[a-h]\b", self.expression))
        found: dict[str, tuple[int, torch.dtype]] = {}
        for at, (letter, name) in enumerate(zip(ascii_lowercase, self.op.defaults, strict=False)):
            # A 16-bit op keeps its other arguments in float32, so `x * 1e5` can be finite in float16.
            is_rounded = self.op.family in precision.CONVERTING and name in precision.CONVERTED_ARGUMENTS
            dtype = torch.bool if name in families.SELECTORS else self.dtype if is_rounded else widened(self.dtype)
            found |= {letter: (at, dtype)} if letter in letters else {}
        return found

    def statements(self, values: Mapping[str, tuple[str, torch.dtype]], result: str) -> str:
        """A C block that sets the variable `result`. `values` gives the C expression and the dtype for each letter."""
        lines = [f"typedef {TYPES[self.dtype]} T;"]
        for letter, (_, dtype) in self.arguments().items():
            lines.append(f"const {TYPES[dtype]} {letter} = {converted(*values[letter], dtype)};")
        return f"{{ {' '.join(lines)} {result} = {rounded(self.expression, self.small.dtype)}; }}"

    def result(self, shape: Sequence[int]) -> Tensor:
        small = self.small
        return example(shape, small.dtype) if small.is_contiguous() else dense(shape, small.dtype, small.stride())


def formula_of(op: Op, values: Sequence[Any]) -> tuple[Formula, tuple[int, ...]]:
    """The formula and the result's shape, for a call with meta tensors in place of device tensors."""
    call = Call(_ON_THE_CPU, op, (), dict(zip(op.defaults, values, strict=True)))
    inputs = values[: len(values) - len(op.outs)]
    shape = broadcast_shape(call.inputs)
    require(shape is not None and all(abs(each) < 2**63 for each in inputs if type(each) is int))
    assert shape is not None
    small = _in_miniature(call)
    dtype = call.common_dtype if op.family in PREDICATES else small.dtype
    require(dtype in TYPES and not (dtype in NARROW and op.family in precision.BITWISE_IN_FLOATS))
    table = FOR_FLOATS if dtype.is_floating_point else FOR_INTEGERS
    entry = PREDICATES.get(op.family) or FOR_ANY_DTYPE.get(op.family) or table.get(op.family)
    if entry is None:
        raise Unservable("there is no expression for this dtype")
    return Formula(entry if isinstance(entry, str) else entry(*inputs), dtype, small, op), shape


def pointwise(op: Op, queue: Queue, *values: Any) -> Kernel:
    formula, shape = formula_of(op, values)
    inputs, is_written = values[: len(values) - len(op.outs)], op.is_in_place and not op.outs

    def make(result: Tensor, *examples: Any) -> Launch:
        """Compile the launch. An in-place op reads its operand `a` from the result."""
        arguments, names = [result] * is_written + [*examples], [f"x{at}" for at in range(len(inputs))]
        names[0] = "y" if is_written else names[0]
        operands: dict[str, Operand] = {"y": result} | dict.fromkeys(names[is_written:])
        loaded = {}
        for letter, (at, dtype) in formula.arguments().items():
            is_on_the_device = isinstance(arguments[at], Tensor) and not arguments[at].is_cpu
            operands[names[at]] = operand = arguments[at] if is_on_the_device else Number(widened(dtype))
            loaded[letter] = names[at], operand.dtype
        dtype = formula.small.dtype
        body = f"{TYPES[dtype]} value; {formula.statements(loaded, 'value')}"
        body += f"SET(y, {converted('value', dtype, result.dtype)});"
        error = (AutoshimError, "ZeroDivisionError") if "FAIL" in body else None
        return compiled(queue, body, shape, operands, error=error, writes=["y"])

    if op.outs or op.is_in_place:
        destination, *read = (values[-1], *inputs) if op.outs else values
        require(destination.shape == shape)
        write = writer(queue, (destination, *read), make)

        def into_out(*values: Any) -> Tensor:
            write(values[-1], *values[:-1])
            return values[-1]

        def in_place(*values: Any) -> Tensor:
            write(*values)
            return values[0]

        return into_out if op.outs else in_place

    result = formula.result(shape)
    new, launch = queue.allocator(result), make(result, *inputs)

    def functional(*values: Any) -> Tensor:
        launch(result := new(), *values)
        return result

    return functional


def _in_miniature(call: Call) -> Tensor:
    """Run the call on tiny CPU tensors, to validate it and to get the dtype and layout of its functional result."""

    def shrunk(tensor: Tensor) -> Tensor:
        return torch.ones_like(tensor) if tensor.is_cpu else miniature(tensor)

    small = call.replace(**{name: map_tensors(shrunk, value) for name, value in call.arguments.items()})
    try:
        result = (small.as_functional() or small).run()
        if call.op.functional is not call.op:
            small.run()
    except Exception as error:
        raise Unservable(f"the call looks invalid: {error}") from error
    return result


def _is_served(op: Op) -> bool:
    is_plain = op.returns_a_tensor and len(op.outs) <= 1 and not any("List" in p.type for p in op.parameters)
    return is_plain and bool(op.tensor_inputs) and "decimals" not in op.defaults


for _family in FAMILIES:
    for _op in filter(_is_served, ops.family(_family)):
        kernel(_op.name)(functools.partial(pointwise, _op))
