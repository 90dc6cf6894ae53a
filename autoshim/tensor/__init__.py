"""`ShimTensor`: the second door to the router, and the stand-in for what a device cannot hold.

shim      the subclass          wrapping  `wrap()`              births  the layers that make stand-ins
triage    sorts each call       device, host, views, copies     the ways to serve one
keeper    a policy's stand-ins  scope     the policy without hooks
"""

from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.shims import Shims

__all__ = ["ShimTensor", "Shims"]
