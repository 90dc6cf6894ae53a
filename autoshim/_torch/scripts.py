"""Running TorchScript so that some of its nodes call `torch.ops` from Python, where a patch can see them.

The program's own graphs never change, so what it saves, traces or exports has only PyTorch's nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import _C, Tensor, jit

from autoshim._torch import subclass, tracer
from autoshim.errors import AutoshimError

#: The classes through which Python calls TorchScript.
CALLABLES = _C.ScriptFunction, _C.ScriptMethod

_REDIRECTED = "_autoshim_redirected"
_CALL_ON_AN_INTERFACE = "prim::CallMethod"  # Inlining removes the other method calls.
_CPP_CLASSES = "__torch__.torch.classes."  # Their methods have no graph.
_c: Any = _C

BINDINGS = _C
#: The functions of `BINDINGS` that read an archive into a compilation unit, which is their first argument.
LOADERS = "import_ir_module", "import_ir_module_from_buffer"
#: The names of the methods in those loaded archives that have a node to redirect.
_loaded_methods: set[str] = set()
_REFUSED = object()


def load(kinds: Collection[str], wrapped: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """A wrapper of `LOADERS`. A module does not tell which other classes came with it, so they are noted here."""
    module, functions = wrapped(*args, **kwargs), args[0].get_functions()
    if any(each.graph.findNode(kind) for each in functions for kind in kinds):
        _loaded_methods.update(each.name for each in functions)
    return module


def call(kinds: Collection[str], wrapped: Callable[..., Any], script: Any, args: Any, kwargs: Any) -> Any:
    """A wrapper of `__call__` for `CALLABLES`. It redirects the nodes of these kinds, such as `aten::as_strided`."""
    if script is None:  # As in `ScriptFunction.__call__(script, ...)`.
        return args[0](*args[1:], **kwargs)
    if _REDIRECTED not in vars(script):
        vars(script)[_REDIRECTED] = _redirected(script, kinds)
    function = vars(script)[_REDIRECTED]
    if function is _REFUSED and not all(each.is_cpu for each in subclass.nested_tensors((args, kwargs))):
        raise AutoshimError(
            "This loaded script uses strides or offsets, and calls a class through an interface, where autoshim cannot "
            "translate them. Script the model from its source, or run it on the CPU."
        )
    if function in (None, _REFUSED) or (inputs := _inputs(script, args, kwargs)) is None:
        return wrapped(*args, **kwargs)
    result = function(*inputs)
    if tracer.is_tracing():
        _trace_the_original(script, result)
    return result


def _redirected(script: Any, kinds: Collection[str]) -> Any:
    """A copy of a script function or method in which the nodes are redirected. None if it has no such nodes.

    `_REFUSED` if it may call such a node on an object of a loaded class, which TorchScript cannot hand to Python.
    """
    if isinstance(script, _c.ScriptMethod) and script.owner._type().qualified_name().startswith(_CPP_CLASSES):
        return None
    graph = script.inlined_graph
    _c._jit_pass_inline(graph)  # A second pass takes the calls on an interface whose class the first has revealed.
    called = {node.s("name") for _, node in _nodes(graph, [_CALL_ON_AN_INTERFACE])}
    if not all(_methods_of_modules(name, script) for name in called & _loaded_methods):
        return _REFUSED
    may_reach = functools.cache(lambda name: _may_reach(name, script, kinds))
    nodes = [(owner, node) for owner, node in _nodes(graph, [_CALL_ON_AN_INTERFACE]) if may_reach(node.s("name"))]
    nodes += _nodes(graph, kinds)
    for owner, node in nodes:
        _replace(owner, node, _function_of(node))
    return _c._create_function_from_graph(script.name, graph) if nodes else None


def _methods_of_modules(name: str, script: Any) -> list[Any]:
    """The methods of this name on a script method's module and its submodules."""
    if not isinstance(script, _C.ScriptMethod):
        return []
    modules: list[Any] = [each._c for each in jit._recursive.wrap_cpp_module(script.owner).modules()]
    return [each._get_method(name) for each in modules if each._has_method(name)]


def _nodes(graph: Any, kinds: Collection[str]) -> Iterator[tuple[Any, Any]]:
    """The nodes of some kinds, each with its graph. The graphs of forks are inlined and searched too."""
    for kind in kinds:
        yield from ((graph, node) for node in graph.findAllNodes(kind))
    for fork in *graph.findAllNodes("prim::fork"), *graph.findAllNodes("prim::awaitable"):
        _c._jit_pass_inline(fork.g("Subgraph"))
        yield from _nodes(fork.g("Subgraph"), kinds)


def _may_reach(name: str, script: Any, kinds: Collection[str], seen: tuple[str, ...] = ()) -> bool:
    """Whether a method of this name, on any class that this process has compiled or on a submodule, has such nodes."""
    unit: Any = jit._state._python_cu
    methods = [each for each in unit.get_functions() if each.name == name] + _methods_of_modules(name, script)
    graphs, seen = [each.inlined_graph for each in methods], (*seen, name)
    called = {node.s("name") for graph in graphs for _, node in _nodes(graph, [_CALL_ON_AN_INTERFACE])}
    has_nodes = any(any(_nodes(graph, kinds)) for graph in graphs)
    return has_nodes or any(_may_reach(each, script, kinds, seen) for each in called.difference(seen))


def _function_of(node: Any) -> Callable[..., Any]:
    if node.kind() == _CALL_ON_AN_INTERFACE:
        name = node.s("name")
        return lambda module, *args: getattr(module, name)(*args)
    packet = getattr(torch.ops.aten, node.kind().removeprefix("aten::"))
    if any(each.kwarg_only for each in _C.parse_schema(node.schema()).arguments):
        return lambda *args: packet(*args[:-1], out=args[-1])
    return packet


def _replace(graph: Any, node: Any, function: Callable[..., Any]) -> None:
    """Replace a node with a call of a Python function. Only the compiler can make such a call's node."""

    def in_python(args: Any) -> Any:
        return function(*map(tracer.from_constant, args))

    in_python.__annotations__ = {"args": Any, "return": Any}
    unit, names = _c.CompilationUnit(), {"in_python": jit.ignore(in_python), "Any": Any}
    unit.define("def template(args: Any):\n    return in_python(args)\n", names.get)
    with graph.insert_point_guard(node):
        args = graph.insertNode(graph.create("prim::TupleConstruct", [*node.inputs()])).output()
        args.setType(_c.TupleType([each.type() for each in node.inputs()]))
        (result,) = graph.insertGraph(unit.template.graph, [args])
    node.output().replaceAllUsesWith(result.setType(node.output().type()))
    node.destroy()


def _inputs(script: Any, args: Any, kwargs: Any) -> list[Any] | None:
    """A call's arguments by position, with the defaults and a method's `self`. None if they do not fit the schema."""
    inputs, kwargs = [script.owner, *args] if isinstance(script, _C.ScriptMethod) else [*args], dict(kwargs)
    for argument in script.schema.arguments[len(inputs) :]:
        if argument.name not in kwargs and not argument.has_default_value():
            return None
        inputs.append(kwargs.pop(argument.name, argument.default_value))
    return None if kwargs else inputs


def _trace_the_original(script: Any, result: Any) -> None:
    """In the running trace, replace the call of the redirected copy, which has just been recorded."""
    graph = _c._get_tracing_state().graph()
    node = graph.findAllNodes("prim::CallFunction")[-1]
    function, *inputs = node.inputs()
    with graph.insert_point_guard(node):
        (output,) = graph.insertGraph(script.inlined_graph, inputs)
    node.output().replaceAllUsesWith(output)
    if isinstance(result, Tensor):
        _c._set_value_trace(result, output)
    node.destroy()
    function.node().destroy()
