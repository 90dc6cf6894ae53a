"""`ShimTensor`: what `wrap()` returns, and the stand-in for a tensor that a device cannot hold.

`shim` is the subclass, and `dispatcher` caches a plan for each of its calls. `selection` chooses that plan from
`device`, `packed_ops`, `pairs`, `host`, `views` or `copies`. `packing`, `rounding` and `bits` convert between float32
and the narrow floats. `factories` has the layers that make stand-ins, and `scope` applies a policy without hooks.
`shortcuts` skips PyTorch's dispatcher where it can.
"""

from autoshim.tensor.dispatcher import ShimDispatcher
from autoshim.tensor.shim import ShimTensor

__all__ = ["ShimDispatcher", "ShimTensor"]
