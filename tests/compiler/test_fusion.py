"""The patterns of ops that a compiled graph replaces with cheaper ones."""

import pytest
import torch
from support import assert_compiles, rand
from torch.nn import functional as F

from autoshim.compiler import fusion


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def repeated(x, times):
    batch, heads, length, width = x.shape
    return x[:, :, None, :, :].expand(batch, heads, times, length, width).reshape(batch, heads * times, length, width)


def attention(query, key, value, mask):
    return F.scaled_dot_product_attention(query, repeated(key, 3), repeated(value, 3), attn_mask=mask)


def attention_after_a_write(query, key, value, mask):
    keys, values = repeated(key, 3), repeated(value, 3)
    key.zero_()
    return F.scaled_dot_product_attention(query, keys, values, attn_mask=mask)


def rotation_around_a_write(x):
    negated = -x[..., 2:]
    x.add_(1)
    return torch.cat((negated, x[..., :2]), dim=-1)


def positions(x):
    return torch.arange(1, 5, device=x.device).add_(2) * x


CACHES = (2, 2, 5, 4), (2, 2, 5, 4)


@pytest.mark.parametrize(
    ("function", "shapes", "is_fused"),
    [
        (lambda x: rotate_half(x.transpose(1, 2)), [(2, 3, 2, 4)], True),
        (rotate_half, [(2, 5)], False),
        pytest.param(lambda x: torch.mul(*(x + 1).chunk(2, -1)), [(3, 4)], True, marks=pytest.mark.directml),
        (lambda x: torch.mul(*x.chunk(2, 0)), [(4, 4)], False),
        (lambda x: x.split(2, 1)[1].t(), [(3, 4)], False),
        (lambda x: x.split(2, 1)[1].mul_(2) + 1, [(3, 4)], False),
        (rotation_around_a_write, [(2, 4)], False),
        pytest.param(positions, [(4,)], True, marks=pytest.mark.directml),
        (attention, [(2, 6, 1, 4), *CACHES, (2, 1, 1, 5)], True),
        (attention, [(2, 6, 1, 4), *CACHES, (2, 6, 1, 5)], False),
        (attention, [(2, 6, 2, 4), *CACHES, (2, 1, 2, 5)], False),
        (attention_after_a_write, [(2, 6, 1, 4), *CACHES, (1, 5)], False),
    ],
)
@pytest.mark.usefixtures("node_by_node")
def test_a_pattern_is_fused_only_where_that_changes_no_value(function, shapes, is_fused, device, monkeypatch):
    targets, fuse = [], fusion.fuse

    def noting(module, backend):
        fuse(module, backend)
        targets.extend(node.target for node in module.graph.nodes)

    monkeypatch.setattr(fusion, "fuse", noting)
    assert_compiles(function, device, *shapes, calls=3)
    assert any(getattr(each, "__module__", "") == fusion.__name__ for each in targets) == is_fused


def test_counters_between_the_layers_do_not_cut_a_graph(device, replays):
    def layers(x, lengths):
        for i in range(len(lengths)):
            x = (x * 0.5).cos()
            lengths[i] += 1
        return x

    compiled, lengths = torch.compile(layers), [5, 15, 25]
    for seed in range(5):
        replays.clear()
        got = compiled((x := rand(4, seed=seed)).to(device), lengths)
        torch.testing.assert_close(got.cpu(), layers(x, [0] * 3))
    assert (len(replays), lengths) == (1, [10, 20, 30])


HIDDEN_WRITES = {
    "batch_norm": lambda x, s: F.batch_norm(x, *s[0].chunk(2, -1), training=True),
    "instance_norm": lambda x, s: F.instance_norm(x.t()[None], *s[0].chunk(2, -1)),
    "embedding": lambda x, s: F.embedding(x.argmax(1), s.chunk(2, -1)[1], max_norm=0.1),
    "inplace by position": lambda x, s: F.relu(s.chunk(2, -1)[1], 1) + 1,
    "an overload": lambda x, s: torch.ops.aten.mul_.Scalar(s.chunk(2, -1)[1], 2) + 1,
}


@pytest.mark.parametrize("function", HIDDEN_WRITES.values(), ids=HIDDEN_WRITES)
def test_a_write_to_a_chunk_reaches_its_base_whatever_the_call_is_named(function, device):
    assert_compiles(function, device, (3, 2), (2, 4))
