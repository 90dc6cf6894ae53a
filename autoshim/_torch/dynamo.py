"""The private parts of Dynamo. This module does not import Dynamo before the program does, as that takes seconds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from autoshim._torch import memory
from autoshim._torch.lookup import private

#: A patch target, as (owner, attribute name).
DESCRIBER = private("torch._subclasses.meta_utils:MetaTensorDescriber"), "describe_tensor"
#: The patch targets for `fallback_on_the_cpu`.
FALLBACKS = [(private(f"torch._subclasses:{name}"), "run_fallback_kernel") for name in ("fake_tensor", "fake_impls")]

IS_BEFORE_2_5 = torch.__version__ < "2.5"
# Make parameters graph inputs, so that a graph sees a replaced parameter. From torch 2.5 that is the default.
_SETTINGS = {"inline_inbuilt_nn_modules": True} if IS_BEFORE_2_5 else {}
_LINKS_TO_THE_BACKEND = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn")
_WRITES = "autoshim_writes"
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


has_storage = torch._C._has_storage


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether its arguments have these tensors' classes, dtypes, devices, layouts and flags."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_history(tensor: Tensor) -> bool:
    """Whether autograd has recorded the op that made a tensor. A view that is made under `no_grad` has no history."""
    return tensor.grad_fn is not None


def geometry(tensor: Tensor) -> tuple[Any, ...]:
    """A fake tensor's sizes, strides and offset."""
    is_dense = tensor.layout == torch.strided
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if is_dense else tensor.shape


def is_symbolic(number: Any) -> bool:
    """Whether a number is symbolic. A symbol that tracing has specialized to one value is not."""
    return isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(number.node.expr.free_symbols)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two sizes are known to be equal. Unlike `==`, this adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(first == second)


def is_erased(node: Node) -> bool:
    return node._erased


def frame_converter(dynamo: Any) -> tuple[type, str]:
    """The method that traces one frame and calls the backend."""
    return dynamo.convert_frame.ConvertFrameAssert, "__call__"


def backend_of(converter: Any) -> Any:
    """The backend that a frame converter calls, without Dynamo's wrappers."""
    while inner := next(filter(None, (getattr(converter, name, None) for name in _LINKS_TO_THE_BACKEND)), None):
        converter = inner
    return converter


def settings(dynamo: Any) -> Any:
    """A context with the settings that autoshim traces with."""
    return dynamo.config.patch(_SETTINGS)


def skipping_the_frame(dynamo: Any, error: Exception) -> Exception:
    """The exception that makes Dynamo run a frame eagerly, without logging anything."""
    skip = dynamo.exc.Unsupported(str(error))
    skip.logged = True
    return skip


@functools.cache  # Cached, since Dynamo refuses a duplicate backend name and cannot unregister one.
def register_backend(dynamo: Any, name: str, backend: Callable[..., Any]) -> None:
    dynamo.register_backend(backend, name)


def inlining_rule(dynamo: Any) -> tuple[Any, str]:
    """The function that says whether Dynamo follows a call into a file whose frames it skips, given the file's name."""
    return dynamo.trace_rules, "is_torch_inline_allowed"


def tensor_attribute(dynamo: Any, name: str) -> tuple[type, str]:
    """The method that gives the traced program a tensor's attribute."""
    return dynamo.variables.tensor.TensorVariable, f"method_attr_{name}"


def constant(dynamo: Any, value: Any) -> Any:
    return dynamo.variables.ConstantVariable.create(value)


def traced_module(translator: Any) -> str:
    """The name of the module whose code is being traced."""
    return str(translator.output.current_tx.f_globals.get("__name__"))


def inductor(mode: str | None, options: Any, dynamic: bool | None) -> Callable[..., Any]:
    """PyTorch's default backend."""
    return torch._TorchCompileInductorWrapper(mode, options, dynamic)


def example_of(node: Node, default: Any = None) -> Any:
    """A node's example value from tracing, with fake tensors and symbolic sizes."""
    return node.meta.get("example_value", default)


@contextlib.contextmanager
def tracing_the_composite(overload: Any, key: str, kernel: Any = None) -> Iterator[None]:
    """Put an op's composite kernel, or another, at a key of the Python dispatcher, which only Dynamo turns on."""
    at = torch._C._parse_dispatch_key(key)
    overload.py_kernels[at] = kernel or overload.decompose
    overload._dispatch_cache.clear()
    try:
        yield
    finally:
        del overload.py_kernels[at]
        overload._dispatch_cache.clear()


def examples_of(nodes: list[Node]) -> list[Tensor]:
    """The fake tensors among the nodes' example values."""
    return [leaf for leaf in tree_leaves([example_of(node) for node in nodes]) if isinstance(leaf, Tensor)]


def memory_of(example: Tensor) -> int:
    """A number that a fake tensor shares with its aliases."""
    return memory.storage_address(example) if has_storage(example) else id(example)


def note_writes(
    dynamo: Any, written: Callable[[Any, Any, Any], list[Tensor]], patch: Callable[[Any, str, Any], None]
) -> None:
    """Have Dynamo note whether each node's ops write to its operands. `written` takes an overload and its arguments."""
    thread = threading.local()

    def dispatch(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if (seen := getattr(thread, "written", None)) is not None:
            if len(args) == 4 and isinstance(args[0], torch._ops.OpOverload):
                seen += written(args[0], args[2], args[3] or {})
            else:  # A higher-order op may write anything.
                seen += [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        return wrapped(*args, **kwargs)

    def run_node(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        outer, thread.written = getattr(thread, "written", None), []
        try:
            result = wrapped(*args, **kwargs)
            operands = {memory_of(each) for each in tree_leaves(args[2:4]) if isinstance(each, Tensor)}
            args[1].meta[_WRITES] = not operands.isdisjoint(map(memory_of, thread.written))
            return result
        finally:
            thread.written = outer

    patch(FakeTensorMode, "dispatch", dispatch)
    patch(dynamo.utils, "run_node", run_node)


def writes(node: Node) -> bool | None:
    """What `note_writes` has seen of a node, or None if Dynamo has not run it."""
    return node.meta.get(_WRITES)


def trace_as_tensor(dynamo: Any, kind: type[Tensor]) -> None:
    """Have Dynamo trace a subclass as a plain tensor. Its `__torch_function__` then runs when the graph does."""
    builder, variables = dynamo.variables.builder.VariableBuilder, dynamo.variables

    def wrap(self: Any, tensor: Tensor) -> Any:
        listed = {"traceable_tensor_subclasses": {kind}} if IS_BEFORE_2_5 else {}
        with dynamo.config.patch(listed):
            variable = builder.wrap_tensor(self, tensor)
        if isinstance(variable, variables.TensorVariable):
            variable.__class__ = variables.TensorVariable
            variable.class_type = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else Tensor
        return variable

    builder._type_dispatch()[kind] = wrap


def trace_recurrent_layers(dynamo: Any, device_type: str, patch: Callable[[Any, str, Any], None]) -> None:
    """Have Dynamo trace `nn.RNN`, `nn.LSTM` and `nn.GRU` on a device. By default each of them ends a graph."""

    def wrap_module(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        weights = args[0].parameters() if isinstance(args[0], torch.nn.RNNBase) else ()
        if all(each.device.type != device_type for each in weights):
            return wrapped(*args, **kwargs)
        with dynamo.config.patch(allow_rnn=True):
            return wrapped(*args, **kwargs)

    def run_node(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Find the results' shapes from one step. Unrolling the sequence is slow, and ties a graph to its length."""
        tracer, node, operands, options, module = args
        # The fourth argument is a list if the sequence is packed.
        is_recurrent = node.target in _RECURRENT and not options and type(operands[3]) is bool
        if not is_recurrent or operands[0].device.type != device_type:
            return wrapped(*args, **kwargs)
        sequence, time = operands[0], int(operands[-1])  # The last argument is `batch_first`.
        step, *states = wrapped(tracer, node, (sequence.narrow(time, 0, 1), *operands[1:]), options, module)
        return step.transpose(0, time).repeat(sequence.shape[time], 1, 1).transpose(0, time), *states

    patch(dynamo.variables.builder.VariableBuilder, "wrap_module", wrap_module)
    patch(dynamo.utils, "run_node", run_node)


def fallback_on_the_cpu(device_type: str, fallback: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Wrap FakeTensorMode's fallback, which finds an op's result shapes by running it on real zeros.

    It turns subclasses off, so the device's kernels would take a stand-in for a real tensor.
    """
    mode, overload, operands, *others = args
    devices = [each.device if isinstance(each, Tensor) else each for each in operands]
    ours = [each for each in devices if isinstance(each, torch.device) and each.type == device_type]
    if not ours:
        return fallback(*args, **kwargs)

    def to_cpu(operand: Any) -> Any:
        if isinstance(operand, torch.device):
            return torch.device("cpu")
        return operand.cpu() if isinstance(operand, FakeTensor) else operand

    with mode:
        moved = tree_map(to_cpu, operands)
    results = fallback(mode, overload, moved, *others, **kwargs)
    originals = dict(zip(map(id, moved), operands, strict=True))
    with mode:
        return tree_map_only(Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(ours[-1]), results)


def described_without_storage(describe: Callable[..., Any], describer: Any, tensor: Tensor, **options: Any) -> Any:
    """Describe a tensor that has no real storage to Dynamo, using a meta tensor with the same layout and aliasing."""
    storage = tensor.untyped_storage()
    storages = vars(describer).setdefault("_meta_storages", {})
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._InferenceMode(False):
        twin = torch.empty(0, dtype=tensor.dtype, device="meta")
        if storage.data_ptr() not in storages or not storage.data_ptr():
            storages[storage.data_ptr()] = torch.UntypedStorage(storage.nbytes(), device="meta")
        twin.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
        vars(twin).update({name: value for name, value in vars(tensor).items() if name.startswith("_dynamo")})
        return dataclasses.replace(
            describe(twin, **options),
            id=describer.get_tensor_id(tensor),
            device=tensor.device,
            requires_grad=tensor.requires_grad,
            is_leaf=tensor.is_leaf,
            is_parameter=isinstance(tensor, torch.nn.Parameter),
            is_conj=tensor.is_conj(),
            is_neg=tensor.is_neg(),
        )
