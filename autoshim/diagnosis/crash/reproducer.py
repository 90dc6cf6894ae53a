"""Writing a script that repeats one call without autoshim, for a bug report. It holds no data of the user's."""

from __future__ import annotations

import math
import subprocess
import sys
from typing import Any

import torch

from autoshim import ops
from autoshim.backends import descriptors
from autoshim.diagnosis.isolation.spec import CallSpec, TensorSpec

_SECONDS = 120
_ANY_BACKEND = "privateuseone"  # PyTorch accepts this name for any out-of-tree device, even a renamed one.


def script(call: CallSpec, backend: str, reads_back: bool = False) -> str:
    """Return the source of a script that repeats the call.

    With `reads_back`, it ends with a read from the device, which fails if the call lost the device.
    """
    op = ops.get(call.op)
    namespace, _, name = op.name.partition("::")
    modules = dict.fromkeys(["torch", backend, namespace])
    lines = [f"import {module}" for module in modules if module != "aten" and module not in descriptors.OPT_IN]
    lines += ["", f'device = torch.device("{backend if backend in descriptors.OPT_IN else _ANY_BACKEND}", 0)']

    def source(parameter: str, value: Any, variable: str) -> str:
        if isinstance(value, TensorSpec):
            lines.append(f"{variable} = {_tensor(value, parameter)}")
            return variable
        if isinstance(value, list):
            return f"[{', '.join(source(parameter, item, f'{variable}_{i}') for i, item in enumerate(value))}]"
        if isinstance(value, torch.device):
            return '"cpu"' if value.type == "cpu" else "device"
        is_literal = not isinstance(value, float | complex) or math.isfinite(abs(value))
        return repr(value) if is_literal else f'{type(value).__name__}("{value}")'

    arguments = []
    for parameter in op.parameters:
        value = call.arguments[parameter.name]
        if parameter.keyword_only and value == parameter.default:
            continue
        text = source(parameter.name, value, "x" if parameter.name == "self" else parameter.name)
        if parameter.type == "Tensor" and isinstance(value, int | float | complex) and not op.takes_numbers:
            text = f"torch.tensor({text})"
        arguments.append(f"{parameter.name}={text}" if parameter.keyword_only else text)
    lines.append(f"torch.ops.{namespace}.{name if '.' in name else name + '.default'}({', '.join(arguments)})")
    if reads_back:
        lines.append("torch.ones(1).to(device).cpu()")
    return "\n".join(lines) + "\n"


def _tensor(tensor: TensorSpec, parameter: str) -> str:
    shape = list(tensor.memory_shape)
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        text = f"torch.rand({shape})"
    else:
        low, high = tensor.limits(parameter)
        text = f"torch.randint({int(low)}, {int(high) + 1}, {shape})"
    if tensor.dtype not in (torch.float32, torch.int64):
        text += f".to({tensor.dtype})"
    if tensor.on_device:
        text += ".to(device)"
    if not tensor.is_plain:
        text += f".as_strided({list(tensor.shape)}, {list(tensor.stride)}, {tensor.offset})"
    return text


def status_of(source: str) -> int | None:
    """Run the script in a new Python process and return its exit status, or None if it hangs."""
    try:
        command = [sys.executable, "-"]
        return subprocess.run(command, input=source.encode(), capture_output=True, timeout=_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return None
