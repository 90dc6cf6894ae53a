"""What a call would return, by PyTorch's meta kernels, which also find a program's own mistakes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim.call import Call, map_tensors
from autoshim.errors import Unservable

Dtypes = tuple[torch.dtype | None, ...]

_MAX_REMEMBERED = 2048
_remembered: dict[Any, Dtypes] = {}


def outline(call: Call) -> Dtypes:
    """The dtype of each result, or nothing if only data could tell. Raises `Unservable` if the call is invalid."""
    key = (call.op, *map(_shape_of, call.arguments.values()))
    dtypes = _remembered.get(key)
    if dtypes is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        dtypes = _remembered[key] = _ask_meta(call)
    return dtypes


def _shape_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    if isinstance(value, list | tuple):
        return tuple(map(_shape_of, value))
    # A learning rate changes at every step and decides nothing.
    return type(value) if isinstance(value, float | complex | torch.Generator) else (type(value), value)


def _ask_meta(call: Call) -> Dtypes:
    if call.op.has_tag(torch.Tag.dynamic_output_shape) or call.op.has_tag(torch.Tag.data_dependent_output):
        return ()
    changes = {name: map_tensors(_without_data, call.arguments[name]) for name in call.op.tensor_inputs}
    if "device" in call.arguments:
        changes["device"] = torch.device("meta")
    try:
        result = call.replace(**changes).run()
    except NotImplementedError:
        return ()
    except Exception as error:
        raise Unservable(f"the call looks invalid: {error}") from error
    return tuple(getattr(item, "dtype", None) for item in (result if isinstance(result, tuple) else (result,)))


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
