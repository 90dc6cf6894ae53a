"""Sparing some kernels the hook on `_reshape_alias`, through which they reshape their own operands.

That hook is on BackendSelect, and only a window needs it. It would quadruple the host time of a batch norm.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autoshim._torch import dispatch, door
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml.aliasing import has_windows
from autoshim.backends.directml.records import is_window
from autoshim.ops.call import Call, tensors_in
from autoshim.ops.families import names

_REDUCTIONS = names("aten::mean.out aten::sum.IntList_out aten::linalg_vector_norm.out")


def unhooked(call: Call, kernel: Kernel) -> Kernel:
    """Run the plugin's kernel with BackendSelect off, if `_reshape_alias` is the only op that it will dispatch."""
    plugins = door.behind(kernel)
    if plugins is kernel or not _only_reshapes(call):
        return kernel

    def below_the_hook(*args: Any, **kwargs: Any) -> Any:
        with dispatch.no_backend_select():
            return plugins(*args, **kwargs)

    launch = door.launch(below_the_hook, call.op.name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        for each in args if has_windows() else ():
            if isinstance(each, Tensor) and is_window(each):
                return kernel(*args, **kwargs)
        return launch(*args, **kwargs)

    return choose


def _only_reshapes(call: Call) -> bool:
    arguments = call.arguments
    if call.op.name in _REDUCTIONS:
        is_simple = arguments["keepdim"] and arguments["dtype"] is None and call.has_new_outs
    else:
        is_simple = call.op.name == "aten::native_batch_norm" and not arguments["training"]
    if not is_simple or len({(each.dtype, each.device) for each in tensors_in(arguments.values())}) > 1:
        return False
    return all(each.is_floating_point() and each.is_contiguous() and each.numel() for each in call.inputs)
