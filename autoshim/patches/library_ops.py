"""Running other libraries' custom ops on a device for which they have no kernel.

An op runs its default kernel on the device. Without one it runs its Python kernel for "cuda" if the device is presented
as CUDA, and otherwise its CPU kernel. An op with no derivative gets the autograd fallback that it has on the CPU.

The dispatcher has no callback for new ops. So an op gets its kernels when Python first looks it up or a TorchScript
module is loaded, and again whenever Python code registers a kernel for it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, libraries
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch import hooks
from autoshim.dispatch.reroute import Reroute
from autoshim.errors import AutoshimError
from autoshim.ops import Op
from autoshim.ops.call import Call, map_tensors, needs_grad, tensors_in
from autoshim.policy import Rule
from autoshim.routing.installation import Installation
from autoshim.routing.routes import cpu, results
from autoshim.tensor.shim import ShimTensor

#: Under `as_cuda`: a function that takes an op and its CPU route, and returns a kernel that tries the op's CUDA kernel
#: first.
cuda_kernels: dict[Installation, Callable[[Op, Kernel], Kernel]] = {}

_RULE = Rule("cpu", "Its library has no kernel that can run on the device.", source="found in the dispatcher")


def install(installation: Installation) -> None:
    served = _ServedOps(installation)

    def look_up(wrapped: Any, namespace: Any, args: Any, kwargs: Any) -> Any:
        packet = wrapped(*args, **kwargs)
        if callable(packet) and libraries.is_from_a_library(namespace.name):
            served.add(libraries.overloads_of(packet))
        return packet

    def register(wrapped: Any, library: torch.library.Library, args: Any, kwargs: Any) -> Any:
        with served.withdrawn([libraries.registered_name(library, *args, **kwargs)]):
            return wrapped(*args, **kwargs)

    def load_script(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        served.add(filter(libraries.is_from_a_library, dispatch.op_names()))
        return wrapped(*args, **kwargs)

    def show_to_the_router(module: Any) -> None:
        """Have the router cache a library's kernel table while this patch's kernels are removed.

        The router would otherwise mistake this patch's kernels for the backend's.
        """
        with served.withdrawn(name for name in dispatch.op_names() if name.startswith(f"{module.__name__}::")):
            installation.router.resolver.table(module.__name__)

    installation.undo.callback(served.close)
    installation.patch(*libraries.LOOKUP, look_up)
    installation.patch(torch.library.Library, "impl", register)
    installation.patch(torch.jit, "load", load_script)
    named = {selector.namespace for rule in installation.policy.rules for selector in rule.ops}
    for namespace in (named | {"torchvision", "torchaudio"}) - {"aten"}:
        installation.after_import(namespace, show_to_the_router)
    served.add(libraries.looked_up())


class _ServedOps:
    """The kernels that autoshim has added to libraries' ops."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._backend = installation.backend
        self._registrations: dict[str, ExitStack] = {}
        self._lock = threading.RLock()

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                if name not in self._registrations and (schema := libraries.dispatched_schema(name)):
                    # Build a new Op rather than use the cache, since a program may redefine an op with another schema.
                    self._registrations[name] = self._register(Op(name, schema))

    def withdrawn(self, names: Iterable[str]) -> ExitStack:
        """A context that removes autoshim's kernels from these ops, and on exit adds those that are still needed."""
        context = ExitStack()
        with self._lock:
            known = [name for name in names if name in self._registrations]
            for name in known:
                self._registrations.pop(name).close()
        context.callback(self.add, known)
        return context

    def close(self) -> None:
        with self._lock:
            while self._registrations:
                self._registrations.popitem()[1].close()

    def _register(self, op: Op) -> ExitStack:
        def has(*keys: str) -> bool:
            return any(dispatch.has_kernel(op.name, each) for each in keys)

        undo, key = ExitStack(), self._backend.key
        register = hooks.Hooks(self._backend, undo).register
        if not has(key, dispatch.EXPLICIT, dispatch.STRUCTURED):
            if has(dispatch.IMPLICIT):
                return undo
            register(op.name, self._device_kernel(op), key)
        if not has(f"Autograd{key}", dispatch.AUTOGRAD):
            register(op.name, self._autograd_kernel(op), f"Autograd{key}")
        return undo

    def _device_kernel(self, op: Op) -> Kernel:
        installation, backend = self._installation, self._backend

        def serve(reroute: Reroute, args: Any, kwargs: Any) -> tuple[str, Any]:
            return "cpu", _run_on_the_cpu(Call(backend, op, args, kwargs), reroute)

        on_the_cpu = installation.router.with_accounting(op, _RULE, serve)
        chosen: Kernel | None = None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal chosen
            if chosen is None:
                tries_cuda = installation in cuda_kernels and libraries.has_python_kernel(op.name, "CUDA")
                chosen = cuda_kernels[installation](op, on_the_cpu) if tries_cuda else on_the_cpu
            return chosen(*args, **kwargs)

        return kernel

    def _autograd_kernel(self, op: Op) -> Kernel:
        """PyTorch's autograd fallback, which records the ops that the kernel calls and warns in the backward pass."""
        installation, key = self._installation, self._backend.key

        def kernel(*args: Any, **kwargs: Any) -> Any:
            tensors = tensors_in((*args, *kwargs.values()))
            # Bypass `__torch_dispatch__` for stand-ins that need gradients, since autograd is off inside it.
            is_direct = (
                needs_grad(tensors) and _has_only_stand_ins(tensors) and ops.find(op.name) not in installation.hooked
            )
            if is_direct and libraries.key_for_any_tensor(op.name, key):
                return libraries.autograd_then_backend(op.overload, key)(*args, **kwargs)
            with dispatch.no_torch_function():
                return dispatch.kernel_at(op.overload, libraries.FALLBACK_AUTOGRAD)(*args, **kwargs)

        return kernel


def _has_only_stand_ins(tensors: list[Tensor]) -> bool:
    """Whether ShimTensor is the one subclass or mode that would see a call."""
    return set(map(type, tensors)) - {Tensor, torch.nn.Parameter} == {ShimTensor} and not dispatch.is_transformed()


def _run_on_the_cpu(call: Call, reroute: Reroute) -> Any:
    """Run a library's op on CPU copies, and copy back every input that changed.

    A library's schema often fails to declare which arguments the op mutates.
    """
    op = call.op
    if not libraries.runs_on_the_cpu(op.name):
        raise AutoshimError(
            f"{call} cannot run on {call.backend}: its library has no default kernel, nor one for the CPU"
        )
    if op.is_view:
        raise AutoshimError(f"{call} has only a CPU kernel, and returns a view, which a copy there cannot replace")
    cpu.require_allowed(call, _RULE, reroute)
    originals = {id(tensor): tensor for tensor in tensors_in(call.arguments.values()) if not tensor.is_cpu}
    device = next((tensor.device for tensor in originals.values()), None) or call.device
    copies = {key: reroute.to_host(tensor) for key, tensor in originals.items()}
    declared = set(map(id, call.tensors(op.written)))
    before = {key: _bytes(copy).clone() for key, copy in copies.items() if key not in declared}

    def to_cpu(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == device.type:
            return torch.device("cpu")
        return map_tensors(lambda tensor: copies.get(id(tensor), tensor), value)

    result = call.replace(**{name: to_cpu(value) for name, value in call.arguments.items()}).run()
    for key, copy in copies.items():
        if key in declared or not torch.equal(_bytes(copy), before[key]):
            reroute.write(originals[key], copy)
    return results.returned(call, result, lambda value, _: map_tensors(lambda x: reroute.to_device(x, device), value))


def _bytes(tensor: Tensor) -> Tensor:
    """A CPU tensor's storage as uint8, for a bitwise comparison in which NaN equals NaN."""
    empty = torch.empty(0, dtype=torch.uint8, device="cpu")
    return empty.set_(tensor.untyped_storage()) if tensor.layout == torch.strided else empty
