"""Division on a GPU that multiplies by the divisor's reciprocal, as Direct3D allows.

Past 2**126 that reciprocal is denormal and is flushed, so `3e38 / 2e38` would be 0.
"""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.backends.base import Backend
from autoshim.backends.directml import native
from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively, unreported
from autoshim.ops.call import Call
from autoshim.rewrites import arithmetic
from autoshim.rewrites.basics import Operand, constant, promote, where

_LARGE = 2.0**124


#: By device, whether it has that fault.
_flushing: dict[torch.device, bool] = {}


def _flushes_reciprocals(backend: Backend, device: torch.device) -> bool:
    """Ask the device, once. The second quotient shows that shaders run at all, which they do not in dry mode."""
    if device not in _flushing:
        divide = dispatch.backend_kernel(ops.get("div.out").overload, backend.key)  # Past the hook that is asking.
        with dispatch.no_torch_function(), dispatch.below_autograd(), unreported(backend):
            operands = (torch.tensor(each, dtype=torch.float32, device="cpu") for each in ([3e38, 3], [2e38, 2]))
            out = native.empty((2,), torch.float32, device)
            quotients = divide(*(backend.to_device(each, device) for each in operands), out=out)
            _flushing[device] = backend.to_host(quotients)[0].tolist() == [0, 1.5]
    return _flushing[device]


def _may_have_a_huge_divisor(call: Call) -> bool:
    """float32, on a GPU that gives 0 for a divisor above 2**126."""
    divisor = call.arguments["tensor2" if "tensor2" in call.arguments else "other"]
    # A scalar up to 2**24 is safe. The plan's key does not distinguish larger floats, so those all count as huge.
    if not isinstance(divisor, Tensor) and abs(divisor) <= 2**24:
        return False
    is_single = call.device.type == native.DEVICE_TYPE and call.common_dtype == torch.float32
    return is_single and _flushes_reciprocals(call.backend, call.device)


_REASON = "Avoids 0 for a divisor above 2**126."


@implements("div.Tensor", when=_may_have_a_huge_divisor, backend="directml", reason=_REASON)
def div(dividend: Operand, divisor: Operand) -> Tensor:
    """Divide after scaling both operands down by a power of two, where the divisor is huge."""
    a, b = promote(dividend, divisor, floating=True)
    scale = where(b.abs() > constant(_LARGE, b), constant(2.0**-4, b), 1)
    return natively("div.Tensor", a * scale, b * scale)


implements("addcdiv", when=_may_have_a_huge_divisor, backend="directml", reason=_REASON)(arithmetic.addcdiv)
