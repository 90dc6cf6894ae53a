"""The `when` of a rule: a table of named conditions, all of which must hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim.backends.base import TRAITS, Backend
from autoshim.errors import PolicyError
from autoshim.ops.call import MAX_ATTENTION_WORK, Call, attention_work, score_bytes, tensors_in
from autoshim.policy import values

#: A condition's answer is cached with the plan, so it may depend only on what is in the plan's key.
Condition = Callable[[Call], bool]
DeviceTest = Callable[[Backend, torch.device], bool]


def _mixed_dtypes(call: Call) -> bool:
    operands = call.operands
    return bool(operands) and {tensor.dtype for tensor in operands} != {call.common_dtype}


def _scalar_first(call: Call) -> bool:
    return any(
        _is_host_scalar(call.arguments[name]) for name in call.operand_names[:1] if name == call.op.positional[0]
    )


def _scalar_operand(call: Call) -> bool:
    return any(_is_host_scalar(call.arguments[name]) for name in call.operand_names)


def _cpu_operand(call: Call) -> bool:
    return any(tensor.is_cpu for tensor in call.operands)


def _is_host_scalar(value: Any) -> bool:
    return value.is_cpu if isinstance(value, Tensor) else isinstance(value, int | float | complex)


def _other_out_dtype(call: Call) -> bool:
    outs = call.tensors(call.op.outs[:1])
    return bool(outs and call.operands) and outs[0].dtype not in (call.common_dtype, torch.bool)


def _broadcast(call: Call) -> bool:
    return len({tensor.shape for tensor in call.inputs if not tensor.is_cpu}) > 1


def _negative_dim(call: Call) -> bool:
    return any(dim < 0 for name in ("dim", "dims") for dim in _numbers(call.arguments.get(name)))


def _partial_index(call: Call) -> bool:
    """The index of a gather or scatter is smaller than another input on an axis other than `dim`."""
    index, dim = call.arguments["index"], call.arguments["dim"] % max(call.rank, 1)
    others = [tensor.shape[:dim] + tensor.shape[dim + 1 :] for tensor in call.inputs]
    source = call.arguments.get("src")
    return len(set(others)) > 1 or (isinstance(source, Tensor) and source.shape != index.shape)


def _uneven_scale(call: Call) -> bool:
    """An adaptive pool does not shrink by a whole factor, or a resize does not enlarge by one."""
    arguments, family = call.arguments, call.op.family
    if "adaptive" not in family and "upsample" not in family:
        return False
    new = arguments.get("output_size") or arguments["grad_output"].shape[-2:]
    old = (arguments.get("input_size") or arguments["self"].shape)[-len(new) :]
    pairs = zip(old, new, strict=True) if "adaptive" in family else zip(new, old, strict=True)
    factors = [value for name, value in arguments.items() if name.startswith("scales") and value]
    return any(small == 0 or large % small for large, small in pairs) or any(factor % 1 for factor in factors)


def _one_channel(call: Call) -> bool:
    return any(tensor.shape[1:2] == (1,) for tensor in call.inputs[:1])


def _kernel_spans_input(call: Call) -> bool:
    """A convolution's weight is as high and as wide as its input."""
    image, weight = call.arguments.get("input"), call.arguments.get("weight")
    return image is not None and weight is not None and image.shape[2:] == weight.shape[2:]


def _long_dim(call: Call) -> bool:
    """The first input has more than 256 elements along `dim`."""
    dim, rank = call.arguments.get("dim"), call.inputs[0].dim() if call.inputs else 0
    return isinstance(dim, int) and -rank <= dim < rank and call.inputs[0].shape[dim] > 256


def _large_scores(call: Call) -> bool:
    """The attention scores are too slow for one kernel or exceed 1/12 of device memory (1/32 with autograd)."""
    query, key = call.arguments.get("query"), call.arguments.get("key")
    if query is None or key is None or (size := score_bytes(query, key)) < 1 << 20:
        return False
    if attention_work(query, key) > MAX_ATTENTION_WORK:
        return True
    is_kept = call.needs_grad
    return size > min(call.backend.capacity(call.device) / (32 if is_kept else 12), call.backend.max_tensor_size / 2)


def _inexact_number(call: Call) -> bool:
    """A scalar argument is NaN, has a magnitude of 2**24 or more, or is fractional while no input is a float."""
    numbers = _numbers(list(call.arguments.values()))
    integers = not any(tensor.is_floating_point() for tensor in call.inputs)
    return any(not abs(number) < 2**24 or (integers and number % 1) for number in numbers)


def requires_grad(call: Call) -> bool:
    """Autograd records the call."""
    return call.needs_grad


def _numbers(value: Any) -> list[float]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, int | float)]


#: Conditions that are true or false of a call.
FLAGS: dict[str, Condition] = {
    "mixed_dtypes": _mixed_dtypes,
    "scalar_first": _scalar_first,
    "scalar_operand": _scalar_operand,
    "cpu_operand": _cpu_operand,
    "bool_number": lambda call: any(type(number) is bool for number in call.numbers),
    "zero_dim": lambda call: any(t.dim() == 0 and not t.is_cpu for t in call.inputs),
    "empty": lambda call: any(t.numel() == 0 for t in call.inputs),
    "contiguous": lambda call: all(t.is_contiguous() for t in call.inputs),
    "empty_out": lambda call: any(t.numel() == 0 for t in call.tensors(call.op.outs)),
    "contiguous_out": lambda call: all(t.is_contiguous() for t in call.tensors(call.op.written)),
    "other_out_dtype": _other_out_dtype,
    "requires_grad": requires_grad,
    "broadcast": _broadcast,
    "negative_dim": _negative_dim,
    "long_dim": _long_dim,
    "large_scores": _large_scores,
    "partial_index": lambda call: {"index", "dim"} <= call.arguments.keys() and _partial_index(call),
    "uneven_scale": _uneven_scale,
    "one_channel": _one_channel,
    "kernel_spans_input": _kernel_spans_input,
    "inexact_number": _inexact_number,
}


def _flag(name: str, value: Any) -> Condition:
    test, wanted = FLAGS[name], values.flag(value)
    return lambda call: test(call) == wanted


def _dtype(value: Any) -> Condition:
    wanted = values.dtypes(value)

    def holds(call: Call) -> bool:
        tensors = [tensor for tensor in call.operands if not tensor.is_cpu] or call.tensors(call.op.outs)
        return call.arguments.get("dtype") in wanted or any(tensor.dtype in wanted for tensor in tensors)

    return holds


def _min_rank(value: Any) -> Condition:
    bound = values.rank(value)
    return lambda call: call.rank >= bound


def _max_rank(value: Any) -> Condition:
    bound = values.rank(value)
    return lambda call: call.rank <= bound


#: Tests of one argument: how to read the policy's value, and how to compare the argument with it.
_ARGUMENT_TESTS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], bool]]] = {
    "is": (values.listed, lambda given, options: _is_one_of(given, options)),
    "not": (values.listed, lambda given, options: not _is_one_of(given, options)),
    "below": (values.number, lambda given, bound: any(item < bound for item in _numbers(given))),
    "above": (values.number, lambda given, bound: any(item > bound for item in _numbers(given))),
    "given": (values.flag, lambda given, wanted: _is_given(given) == wanted),
    "dtype": (values.dtypes, lambda given, wanted: any(t.dtype in wanted for t in tensors_in([given]))),
    "min_rank": (values.rank, lambda given, bound: any(t.dim() >= bound for t in tensors_in([given]))),
    "max_rank": (values.rank, lambda given, bound: any(t.dim() <= bound for t in tensors_in([given]))),
}


def _is_given(value: Any) -> bool:
    """Whether an optional argument was given. None and an empty list, as in `sum(dim=[])`, both mean the default."""
    return bool(value) if isinstance(value, list) else value is not None


def _is_one_of(given: Any, options: list[Any]) -> bool:
    """A list argument matches a value if all of its items do, so `padding = 0` matches `[0, 0]`."""
    items = given if isinstance(given, list | tuple) else [given]
    return all(not isinstance(item, Tensor) and item in options for item in items)


def _arguments(value: Any) -> Condition:
    if not isinstance(value, dict):
        raise PolicyError(f"expected arguments by name, such as arg.reduction = 0, not {value!r}")
    tests = []
    for name, wanted in value.items():
        for kind, setting in values.table(
            wanted if isinstance(wanted, dict) else {"is": wanted}, _ARGUMENT_TESTS
        ).items():
            read, test = _ARGUMENT_TESTS[kind]
            tests.append((name.lower(), test, read(setting)))

    def holds(call: Call) -> bool:
        names = _by_lower_case(call.op)
        return all(name in names and test(call.arguments[names[name]], setting) for name, test, setting in tests)

    return holds


@functools.cache
def _by_lower_case(op: ops.Op) -> dict[str, str]:
    return {name.lower(): name for name in op.defaults}


def _traits(value: Any) -> DeviceTest:
    wanted = {name: values.flag(item) for name, item in values.table(value, TRAITS, "device trait").items()}
    return lambda backend, device: all(backend.has_trait(name, device) == item for name, item in wanted.items())


def _version(version_of: Callable[[Backend], str], value: Any) -> DeviceTest:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # Few policies need it, and it is slow to import.

    try:
        allowed = SpecifierSet(values.text(value), prereleases=True)
    except InvalidSpecifier:
        raise PolicyError(f'expected a version range such as ">=0.2,<0.3", not {value!r}') from None
    return lambda backend, device: allowed.contains(version_of(backend))


#: Conditions on the device, and on the versions of the backend and of torch.
DEVICE_CONDITIONS: dict[str, Callable[[Any], DeviceTest]] = {
    "device": _traits,
    "backend_version": functools.partial(_version, lambda backend: backend.version),
    "torch_version": functools.partial(_version, lambda backend: str(torch.__version__)),
}


def _on_device(name: str, value: Any) -> Condition:
    test = DEVICE_CONDITIONS[name](value)
    return lambda call: test(call.backend, call.device)


CONDITIONS: dict[str, Callable[[Any], Condition]] = {
    "dtype": _dtype,
    "min_rank": _min_rank,
    "max_rank": _max_rank,
    "arg": _arguments,
    **{name: functools.partial(_flag, name) for name in FLAGS},
    **{name: functools.partial(_on_device, name) for name in DEVICE_CONDITIONS},
}


def parse(when: Any, known: dict[str, Callable[[Any], Any]] = CONDITIONS) -> tuple[Any, ...]:
    """Turn a `when` table into its tests."""
    parsed = []
    for name, value in values.table(when, known, "condition").items():
        try:
            parsed.append(known[name](value))
        except PolicyError as error:
            raise PolicyError(f"when.{name}: {error}") from None
    return tuple(parsed)
