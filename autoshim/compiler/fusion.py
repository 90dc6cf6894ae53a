"""Replacing patterns of a graph's nodes with calls that give the same values by fewer launches.

A pattern is found by its ops and shapes. It is left alone if a node between its first and last nodes may write to a
tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from autoshim._torch import dynamo
from autoshim.backends.base import Backend
from autoshim.rewrites.basics import scalar_tensor
from autoshim.rewrites.tables import table

_ALL = slice(None)
_NEGATIONS = (operator.neg, torch.neg, "neg")
_SPLITS = ("split", "chunk", torch.split, torch.chunk)
_MOST_PIECES = 8
_LONGEST_RANGE = 1 << 16
_RANGE_DTYPES = (torch.int64, torch.int32, torch.float32)
# Calls that have no side effects.
_HARMLESS = (operator.getitem, operator.add, operator.mul, *_NEGATIONS, "size", "expand", "reshape", "contiguous")


def fuse(module: GraphModule, backend: Backend) -> None:
    only_reads = not any(map(_may_write, module.graph.nodes))
    for node in list(module.graph.nodes):
        if node.target is torch.cat:
            _fuse_rotation(node)
        elif node.target is functional.scaled_dot_product_attention:
            _fuse_repeated_heads(node)
        elif node.target is torch.arange and backend.slices_are_copies:
            _keep_the_range(node)
        elif node.target in _SPLITS and backend.slices_are_copies and only_reads:
            _copy_the_pieces(node)


def copied_range(dtype: torch.dtype, device: torch.device, *bounds: int) -> Tensor:
    """`arange` as a copy of a cached tensor. It can be replayed, unlike DirectML's own, which resizes its result."""
    return table(scalar_tensor(0, dtype, device), _range, dtype, *bounds).clone()


def _range(dtype: torch.dtype, *bounds: int) -> Tensor:
    return torch.arange(*bounds, dtype=dtype, device="cpu")


def _keep_the_range(arange: Node) -> None:
    """Replace an `arange` of fixed whole bounds, such as a model's positions, with `copied_range`."""
    result = dynamo.example_of(arange)
    is_fixed = all(type(each) is int for each in arange.args) and arange.kwargs.keys() <= {"dtype", "device"}
    if is_fixed and result.dtype in _RANGE_DTYPES and not result.is_cpu and 0 < result.numel() <= _LONGEST_RANGE:
        arange.target, arange.args, arange.kwargs = copied_range, (result.dtype, result.device, *arange.args), {}


def copied_pieces(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """Split the last axis into equal copies. They can be replayed, unlike the backend's slices at an offset."""
    rows, shape = x.reshape(-1, count, x.shape[-1] // count), (*x.shape[:-1], x.shape[-1] // count)
    return tuple(rows.index_select(1, table(x, _places, place)).view(shape) for place in range(count))


def _copy_the_pieces(split: Node) -> None:
    """Replace an even `split` or `chunk` of the last axis, as of a fused QKV projection, with `copied_pieces`."""
    whole, pieces = dynamo.example_of(split.all_input_nodes[0]), dynamo.example_of(split)
    if not (isinstance(whole, Tensor) and _is_plain_float(whole) and whole.dim() and 1 < len(pieces) <= _MOST_PIECES):
        return
    if dynamo.is_symbolic(whole.shape[-1]) or len(split.all_input_nodes) > 1 or dynamo.are_equal(whole.numel(), 0):
        return
    results = dynamo.examples_of(next(iter(reversed(split.graph.nodes))).all_input_nodes)
    is_returned = dynamo.memory_of(whole) in map(dynamo.memory_of, results)
    if not is_returned and all(dynamo.are_equal(each.shape[-1] * len(pieces), whole.shape[-1]) for each in pieces):
        split.op, split.target = "call_function", copied_pieces
        split.args, split.kwargs = (split.all_input_nodes[0], len(pieces)), {}


def _may_write(node: Node) -> bool:
    """Whether a node may write to a tensor, or could tell a copy from a view by its strides."""
    if not node.op.startswith("call"):
        return False
    target = node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", "_").partition(".")[0]
    package = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
    if "as_strided" in name or node.op == "call_module" or package not in ("torch", "_operator", "autoshim"):
        return True
    if (writes := dynamo.writes(node)) is not None:
        return writes or name == "requires_grad_"
    return package != "autoshim" and target not in _HARMLESS and bool(dynamo.examples_of(node.all_input_nodes))


def rotate_half(x: Tensor) -> Tensor:
    """`cat((-x[..., half:], x[..., :half]), -1)`, with no slice. On DirectML, a slice at an offset is a copy."""
    halves = x.reshape(-1, 2, x.shape[-1] // 2).index_select(1, table(x, _places, 1, 0))
    return halves.mul_(table(x, _signs)).view(x.shape)


def _places(*places: int) -> Tensor:
    return torch.tensor(places, dtype=torch.int32, device="cpu")


def _signs() -> Tensor:
    return torch.tensor([[-1.0], [1.0]], device="cpu")


def _fuse_rotation(cat: Node) -> None:
    """Replace the `cat` of a rotary position embedding with `rotate_half`."""
    match cat.args[:1], cat.args[1:] or (cat.kwargs.get("dim"),), "out" in cat.kwargs:
        case ([Node(args=(Node() as upper,)) as negated, Node() as lower],), (-1,), False:
            if negated.target not in _NEGATIONS or not upper.target is lower.target is operator.getitem:
                return
        case _:
            return
    source, example = lower.args[0], dynamo.example_of(lower.all_input_nodes[0])
    if upper.args[0] is not source or not isinstance(example, Tensor) or dynamo.is_symbolic(example.shape[-1]):
        return
    half, is_odd = divmod(int(example.shape[-1]), 2)
    are_halves = (lower.args[1], upper.args[1]) == ((..., slice(half)), (..., slice(half, None)))
    if are_halves and half and not is_odd and _is_plain_float(example) and dynamo.example_of(cat).is_contiguous():
        _replace(cat, [negated, upper, lower], rotate_half, (source,), {})


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Grouped-query attention for one token. The query heads that share a key head are treated as its sequence."""
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], width)
    result = functional.scaled_dot_product_attention(grouped, key, value, **options)
    return result.reshape(batch, heads, 1, value.shape[-1])


def _fuse_repeated_heads(attention: Node) -> None:
    """Replace attention over repeated key and value heads with `attend_in_groups`, which does not copy them."""
    options, (query, *others) = attention.kwargs, attention.args or (None,)
    if len(others) != 2 or options.get("is_causal") or options.get("dropout_p") or options.get("enable_gqa"):
        return
    keys, values = map(_repetition, others)
    if not (keys and values and isinstance(query, Node)):
        return
    mask = options.get("attn_mask")
    shape, key, value = (dynamo.example_of(each).shape for each in (query, keys[-1], values[-1]))
    repeated = dynamo.example_of(keys[0]).shape
    # A mask must be the same for every head, and the heads must not broadcast.
    lengths = [*shape[2:3], *(dynamo.example_of(mask).shape[-3:-1] if isinstance(mask, Node) else ())]
    pairs = [(shape[0], key[0]), (shape[0], value[0]), (shape[1], repeated[1]), (key[1], value[1])]
    pairs += [(repeated[1], dynamo.example_of(values[0]).shape[1]), *((length, 1) for length in lengths)]
    if len(shape) == 4 and all(dynamo.are_equal(*pair) for pair in pairs):
        _replace(attention, keys[:-1] + values[:-1], attend_in_groups, (query, keys[-1], values[-1]), dict(options))


def _repetition(node: Any) -> list[Node] | None:
    """Match `x[:, :, None].expand(...).reshape(...)`, which repeats heads. Returns its nodes, from the last to `x`."""
    match node:
        case Node(target="contiguous", args=(inner,), kwargs={}):
            return (found := _repetition(inner)) and [node, *found]
        case Node(target="reshape", args=(Node(target="expand", args=(Node() as widened, *_)) as expanded, *_)):
            if widened.target is not operator.getitem or widened.args[1] != (_ALL, _ALL, None, _ALL, _ALL):
                return None
        case _:
            return None
    source = widened.all_input_nodes[0]
    old, wide, new = (dynamo.example_of(each).shape for each in (source, expanded, node))
    if (len(old), len(wide), len(new)) != (4, 5, 4):
        return None
    pairs = zip((*wide, *new), (*old[:2], wide[2], *old[2:], old[0], old[1] * wide[2], *old[2:]), strict=True)
    return [node, expanded, widened, source] if all(dynamo.are_equal(*pair) for pair in pairs) else None


def _is_plain_float(example: Tensor) -> bool:
    return example.dtype in (torch.float16, torch.float32) and example.layout == torch.strided


def _replace(last: Node, others: list[Node], function: Callable[..., Tensor], args: Any, kwargs: Any) -> None:
    """Make a pattern's last node call `function`, and drop the `others` (latest first) if they are then unused."""
    node, waiting = last, set(others)
    while waiting:
        node = node.prev
        waiting.discard(node)
        if _may_write(node):
            return
    last.target, last.args, last.kwargs = function, args, kwargs
    for node in others:
        _drop_if_unused(node)


def _drop_if_unused(node: Node) -> None:
    if not node.users and node.target in _HARMLESS and node.op != "placeholder" and not dynamo.is_erased(node):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            _drop_if_unused(each)
