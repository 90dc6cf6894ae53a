"""Running a Dynamo graph as stretches of consecutive nodes, which are recorded and replayed where possible.

A stretch ends where shapes start or stop being symbolic, so a growing key-value cache invalidates only the symbolic
stretches' recordings. Stretches with the same nodes, as in each layer of a model, share their recordings.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from autoshim import ops
from autoshim._torch import door, dynamo, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call, needs_grad, tensors_in
from autoshim.recording.replayer import RECORDED_CALL, Replayer
from autoshim.routing import advice
from autoshim.routing.plan import PlanCache

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The packages whose functions can be recorded. Any other is in the graph by `allow_in_graph`, and may do more than call
# ops.
_PACKAGES = ("torch", "_operator", "builtins", "math", "autoshim")
_FEWEST_FIXED_NODES = 8  # A shorter run of fixed-shape nodes between symbolic ones is merged with them.
_UNKNOWN = object()


class Kind(enum.Enum):
    FIXED = enum.auto()  #: The node's shapes never change.
    SYMBOLIC = enum.auto()
    #: The node is not recorded. It uses the CPU, changes a mode such as autocast, or makes a tracked view.
    ORDINARY = enum.auto()


class Part(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: list[Node]
    outputs: list[Node]
    dead: list[Node]  #: The inputs that no later part needs.


class Graph:
    def __init__(self, module: GraphModule, device_type: str, replayer: Callable[[], Replayer | None]) -> None:
        nodes = list(module.graph.nodes)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._attributes = {node: operator.attrgetter(node.target)(module) for node in nodes if node.op == "get_attr"}
        self._output = nodes[-1]
        kinds = {node: _kind(node, device_type) for node in _numbers_first(nodes) if node.op.startswith("call")}
        kinds.update(dict.fromkeys(_shared_views([*self._inputs, *self._attributes], self._output), Kind.ORDINARY))
        self._parts = _parts(_smoothed(kinds), self._output.all_input_nodes, replayer)

    def run(self, *args: Any) -> Any:
        values = _run(self._parts, dict(zip(self._inputs, args, strict=True)) | self._attributes)
        return map_arg(self._output.args[0], values.__getitem__)


class Stretch:
    """Consecutive nodes, as a function from the values that they use to those that are used later."""

    def __init__(self, part: Part, nodes: list[Node], kind: Kind, replayer: Callable[[], Replayer | None]) -> None:
        self.uses = 0  #: How many stretches of the graph have these same nodes.
        self._inputs, self._outputs = part.inputs, part.outputs
        self._nodes, self._kind, self._replayer = nodes, kind, replayer
        last_use = {used: node for node in nodes for used in (node, *node.all_input_nodes)}
        self._dead: dict[Node, list[Node]] = {node: [] for node in nodes}
        for used in last_use.keys() - part.outputs:
            self._dead[last_use[used]].append(used)
        self._kernel: Kernel | None = None
        # The smaller stretches that replace this one if some of its nodes cannot be recorded.
        self._parts: list[Part] | None = None

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._parts is not None:
            values = _run(self._parts, dict(zip(self._inputs, args, strict=True)))
            return [values[node] for node in self._outputs]
        replayer = self._replayer()
        if replayer is None or self._kind == Kind.ORDINARY:
            return self._node_by_node(*args)
        if (kernel := self._kernel) is None:
            is_fixed = self._kind == Kind.FIXED
            kernel = self._kernel = PlanCache().kernel(self._plan, explain=self._explained, has_many_tensors=is_fixed)
            replayer.holders.add(self)
        return kernel(*args)

    def forget(self) -> None:
        """Drop the recordings, and with them their buffers."""
        self._kernel = None

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        replayer, tensors, is_fixed = self._replayer(), tensors_in(args), self._kind == Kind.FIXED
        if replayer is None or not all(map(replayer.takes, tensors)) or needs_grad(tensors):
            return self._node_by_node
        # Record at the second call, since the first makes the ops' plans. Symbolic shapes may not recur, so wait longer
        # for those unless many layers share the stretch.
        at_call = 2 if is_fixed or self.uses > RECORDED_CALL else RECORDED_CALL
        return replayer.recorded(self._node_by_node, at_call=at_call, is_lasting=is_fixed)

    def _explained(self, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exception:
        """Convert a replay's out-of-memory error to CUDA's.

        No hook does so if the replay had already written an input.
        """
        replayer = self._replayer()
        if replayer is None or not advice.is_out_of_memory(error, replayer.installation.backend):
            return error
        installation = replayer.installation
        return installation.explain(error, Call(installation.backend, ops.get("empty_strided"), (), {}))

    def _node_by_node(self, *args: Any) -> Sequence[Any]:
        values, recorder = dict(zip(self._inputs, args, strict=True)), door.this_thread.recorder
        refusals, kinds = recorder.refusals if recorder else (), {}
        for node in self._nodes:
            before = len(refusals)
            values[node] = _call(node, values)
            kinds[node] = self._kind if len(refusals) == before else Kind.ORDINARY
            for dead in self._dead[node]:
                del values[dead]
        if refusals:
            self._parts = _parts(kinds, self._outputs, self._replayer)
            self.forget()
        return [values[node] for node in self._outputs]


def _call(node: Node, values: dict[Node, Any]) -> Any:
    target: Any = node.target
    args, kwargs = _filled(node.args, values), {name: _filled(each, values) for name, each in node.kwargs.items()}
    if node.op == "call_function":
        return target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return node.meta["module"](*args, **kwargs)


def _filled(argument: Any, values: dict[Node, Any]) -> Any:
    """Replace each node in an argument with its value."""
    if type(argument) is Node:
        return values[argument]
    if isinstance(argument, list):
        return [_filled(each, values) for each in argument]
    if type(argument) is tuple:
        return tuple([_filled(each, values) for each in argument])
    return map_arg(argument, values.__getitem__) if isinstance(argument, slice | dict | tuple) else argument


def _run(parts: list[Part], values: dict[Node, Any]) -> dict[Node, Any]:
    for run, inputs, outputs, dead in parts:
        values.update(zip(outputs, run(*map(values.__getitem__, inputs)), strict=True))
        for node in dead:
            del values[node]
    return values


def _parts(kinds: dict[Node, Kind], results: list[Node], replayer: Callable[[], Replayer | None]) -> list[Part]:
    """Cut nodes into stretches of one kind."""
    stretches: dict[Hashable, Stretch] = {}
    parts, needed = [], set(results)
    for kind, nodes in reversed(list(_runs(kinds))):
        inside = set(nodes)
        inputs = list(dict.fromkeys(used for node in nodes for used in node.all_input_nodes if used not in inside))
        outputs = [node for node in nodes if node in needed]
        part = Part(tuple, inputs, outputs, [node for node in inputs if node not in needed])
        key = kind, _signature(part, nodes)
        stretch = stretches[key] = stretches.get(key) or Stretch(part, nodes, kind, replayer)
        stretch.uses += 1
        parts.append(part._replace(run=stretch))
        needed.update(inputs)
    return parts[::-1]


def _runs(kinds: dict[Node, Kind]) -> Iterator[tuple[Kind, list[Node]]]:
    return ((kind, list(nodes)) for kind, nodes in itertools.groupby(kinds, kinds.__getitem__))


def _signature(part: Part, nodes: list[Node]) -> Hashable:
    """A key that is equal for two stretches which differ only in their nodes' names."""
    places = {node: f"%{place}" for place, node in enumerate((*part.inputs, *nodes))}
    calls = ((node.op, node.target, repr(map_arg((node.args, node.kwargs), places.__getitem__))) for node in nodes)
    return *calls, *map(places.__getitem__, part.outputs)


def _numbers_first(nodes: list[Node]) -> list[Node]:
    """Move arithmetic on the graph's numbers, such as each layer's cache length, to where it cuts no stretch."""
    numbers: dict[Node, None] = {}
    for node in nodes:
        is_arithmetic = node.op == "placeholder" or getattr(node.target, "__module__", None) == "_operator"
        is_a_size = isinstance(dynamo.example_of(node), torch.SymInt)
        if is_arithmetic and is_a_size and all(each in numbers for each in node.all_input_nodes):
            numbers[node] = None
    return [*numbers | dict.fromkeys(nodes)]


def _shared_views(inputs: list[Node], output: Node) -> Iterator[Node]:
    """The nodes that make a result a view of an input or of another result. Autograd must see those."""
    results = output.all_input_nodes
    tensors = {id(each): each for each in dynamo.examples_of([*inputs, *results])}
    holders = Counter(map(dynamo.memory_of, tensors.values()))
    waiting = [(node, dynamo.memory_of(each)) for node in results for each in dynamo.examples_of([node])]
    waiting = [(node, memory) for node, memory in waiting if holders[memory] > 1]
    seen = set(waiting)
    while waiting:
        node, memory = waiting.pop()
        made = {id(each) for each in dynamo.examples_of([node])}
        for source in node.all_input_nodes:
            aliases = {id(each) for each in dynamo.examples_of([source]) if dynamo.memory_of(each) == memory}
            if aliases - made:  # An in-place op returns its operand.
                yield node
            if aliases and (source, memory) not in seen:
                seen.add((source, memory))
                waiting.append((source, memory))


def _smoothed(kinds: dict[Node, Kind]) -> dict[Node, Kind]:
    runs = list(_runs(kinds))
    for (before, _), (kind, nodes), (after, _) in zip(runs, runs[1:], runs[2:], strict=False):
        if kind == Kind.FIXED and before == after == Kind.SYMBOLIC and len(nodes) < _FEWEST_FIXED_NODES:
            kinds.update(dict.fromkeys(nodes, Kind.SYMBOLIC))
    return kinds


def _kind(node: Node, device_type: str) -> Kind:
    if node.op == "call_module":
        node.meta["module"] = node.graph.owning_module.get_submodule(str(node.target))  # type: ignore[union-attr]
        return Kind.ORDINARY
    package = str(getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    made = subclass.leaves(dynamo.example_of(node, () if node.target is operator.setitem else _UNKNOWN))
    given = subclass.leaves([dynamo.example_of(each, _UNKNOWN) for each in node.all_input_nodes])
    tensors, others = tensors_in(made + given), [each for each in made + given if not isinstance(each, Tensor)]
    if package not in _PACKAGES or any(tensor.device.type != device_type for tensor in tensors):
        return Kind.ORDINARY
    if not all(each is None or isinstance(each, (int, float, *_SYMBOLIC)) for each in others):
        return Kind.ORDINARY
    if not any(each is not None for each in made) and node.target is not operator.setitem:
        return Kind.ORDINARY  # A node with no result is there for a side effect.
    if node.target == "requires_grad_" or node.kwargs.get("requires_grad"):
        return Kind.ORDINARY
    numbers = (*others, *(number for tensor in tensors for number in dynamo.geometry(tensor)))
    return Kind.SYMBOLIC if any(map(dynamo.is_symbolic, numbers)) else Kind.FIXED


def records_gradients(module: GraphModule) -> bool:
    """Whether autograd records any of a graph's calls."""
    tensors = dynamo.examples_of([node for node in module.graph.nodes if node.op.startswith("call")])
    return any(tensor.requires_grad and dynamo.has_history(tensor) for tensor in tensors)
