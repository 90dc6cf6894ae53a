"""Finding the chains in a graph from `torch.compile` that `kernels/fused.py` can make one kernel of.

Nodes are chosen by name, since Dynamo's graph has the program's Python calls and not ATen ops. A chain that turns out
not to fit one kernel runs unfused.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from autoshim import compiler
from autoshim._torch import dispatch, door, dynamo
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim import Dlprim
from autoshim.backends.dlprim.kernels import fused, pointwise
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.ops.call import needs_grad, tensors_in
from autoshim.ops.families import names
from autoshim.routing.installation import Installation
from autoshim.routing.plan import PlanCache

_OPERATORS = names("truediv floordiv mod and_ or_ xor invert square to float half bfloat16 type_as")
_REDUCTIONS = names("sum mean amax amin")
#: These calls write no tensor, so an unfinished chain may be moved past them.
_PURE = names("""
    linear view reshape transpose permute unsqueeze squeeze expand expand_as getitem chunk split contiguous size
""")
_MOST_NODES = 24


def fuse(module: fx.GraphModule) -> None:
    """Replace each chain with one call. Chains with the same nodes, as in each layer of a model, share their plans."""
    functions: dict[str, Kernel] = {}

    def function_for(graph: fx.Graph) -> Kernel:
        if (text := str(graph)) not in functions:
            functions[text] = _as_one_kernel(fx.GraphModule(torch.nn.Module(), graph).forward)
        return functions[text]

    fusable = {*pointwise.FAMILIES, *_OPERATORS, *_REDUCTIONS, "cat"}
    order = {node: place for place, node in enumerate(module.graph.nodes)}
    chains: dict[fx.Node, tuple[fx.Node, ...]] = {}  # Maps a node to its chain, while that can still grow.
    for node in order:
        used = list(dict.fromkeys(chains[each] for each in node.all_input_nodes if each in chains))
        is_pure = _name(node) in fusable | _PURE and not _is_in_place(node)
        joins = is_pure and _name(node) in fusable and _fits(node)
        if joins:
            is_full = sum(map(len, used)) >= _MOST_NODES
            finished = [chain for chain in used if is_full or not _may_extend(chain, node)]
        else:
            finished = used if is_pure else list(dict.fromkeys(chains.values()))
        for chain in finished:
            _replace(chain, node, function_for)
            for each in chain:
                del chains[each]
        if joins:
            members = [each for chain in used if chain not in finished for each in chain]
            chain = (*sorted(members, key=order.__getitem__), node)
            chains |= dict.fromkeys(chain, chain)
    module.recompile()


def _as_one_kernel(chain: Kernel) -> Kernel:
    """A function that runs a chain as one kernel. It plans again after each `enable()`, as the rules may differ."""

    def fused_chain(*args: Any) -> Any:
        tensors = tensors_in(args)
        is_plain = all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_neg() for each in tensors)
        if not compiler.current or not is_plain or needs_grad(tensors) or dispatch.is_autocast_on():
            return chain(*args)
        return plans(compiler.current[0].installation)(*args)

    @functools.lru_cache(maxsize=1)
    def plans(installation: Installation) -> Kernel:
        def plan(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
            recorder, given = door.this_thread.recorder, (installation, chain, args)
            return _plan(*given) if recorder is None else recorder.unrecorded(_plan, given, {})

        return PlanCache().kernel(plan)

    return fused_chain


def _plan(installation: Installation, chain: Kernel, args: tuple[Any, ...]) -> Kernel:
    backend, resolver = installation.backend, installation.router.resolver
    assert isinstance(backend, Dlprim)
    traced: list[Op] = []

    def allows(op: Op) -> bool:
        traced.append(op)
        return not resolver.users_rules(op)

    if not (queue := backend.queue(tensors_in(args)[0].device)):
        return chain
    try:
        run = fused.plan(queue, chain, args, allows)
    except Unservable:
        return chain
    # Count each fused op in the report as if it had run alone, and bill the time to the last one.
    rules = {op: each.rule for op in traced for each in resolver.candidates(op) if each.route == "kernel"}
    counted, with_count = [op for op in traced if op in rules], installation.router.accountant.with_count
    counts = [with_count(op, rules[op], tuple) for op in counted[:-1]]
    timed = with_count(counted[-1], rules[counted[-1]], run) if counted else run

    def kernel(*args: Any) -> Any:
        for count in counts:
            count()
        return timed(*args)

    return kernel


def _name(node: fx.Node) -> str:
    """The name of the method, or of the PyTorch or Python function, that a node calls. Empty for any other node."""
    if node.op == "call_method":
        return str(node.target)
    package = str(getattr(node.target, "__module__", None)).partition(".")[0]
    is_known = node.op == "call_function" and package in ("torch", "_operator") and "_ops" not in str(type(node.target))
    return getattr(node.target, "__name__", "") if is_known else ""


def _is_in_place(node: fx.Node) -> bool:
    is_functional = getattr(node.target, "__module__", None) == "torch.nn.functional"
    has_flag = node.kwargs.get("inplace") or (is_functional and any(each is True for each in node.args))
    return bool(has_flag) or "out" in node.kwargs


def _fits(node: fx.Node) -> bool:
    result = dynamo.example_of(node)
    given = [each for used in node.all_input_nodes if isinstance(each := dynamo.example_of(used), Tensor)]
    if not isinstance(result, Tensor) or result.is_cpu or not given or any(x.device != result.device for x in given):
        return False
    # Fuse `cat` only along the last axis. A key-value cache grows along another, and would need a new plan each time.
    if _name(node) == "cat":
        dim = node.kwargs.get("dim", node.args[1] if node.args[1:] else 0)
        return dim in (-1, result.dim() - 1) and all(each.dim() == result.dim() for each in given)
    if _name(node) in _REDUCTIONS:
        return result.dim() == given[0].dim() > 0 and result.is_floating_point()
    return all(each.dtype != torch.float64 and not each.is_complex() for each in (result, *given))


def _may_extend(chain: tuple[fx.Node, ...], node: fx.Node) -> bool:
    """Whether `node` may join a chain. A `cat` may join only a chain of pointwise ops."""
    return _name(node) != "cat" or all(_name(each) not in {*_REDUCTIONS, "cat"} for each in chain)


def _replace(chain: tuple[fx.Node, ...], before: fx.Node, function_for: Callable[[fx.Graph], Kernel]) -> None:
    outputs = [node for node in chain if any(user not in chain for user in node.users)]
    if len(chain) < 2 or not outputs:
        return
    inputs = list(dict.fromkeys(used for node in chain for used in node.all_input_nodes if used not in chain))
    inner, graph = fx.Graph(), before.graph
    copies = {node: inner.placeholder(f"x{place}") for place, node in enumerate(inputs)}
    for node in chain:
        arguments: Any = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = inner.create_node(node.op, node.target, *arguments)
    inner.output(tuple(copies[node] for node in outputs))
    with graph.inserting_before(before):
        call = graph.call_function(function_for(inner), tuple(inputs))
        call.meta["example_value"] = tuple(map(dynamo.example_of, outputs))
        for place, node in enumerate(outputs):
            item = graph.call_function(operator.getitem, (call, place))
            node.replace_all_uses_with(item, lambda user: user not in chain, propagate_meta=True)
    for node in reversed(chain):
        graph.erase_node(node)
