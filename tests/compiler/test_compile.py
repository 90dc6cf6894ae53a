"""`torch.compile` on the device. A graph's second call is recorded, and the third is replayed."""

import copy
import gc
import threading
import warnings
import weakref

import pytest
import torch
from support import assert_compiles, device_traffic, rand
from torch import nn
from torch.nn import functional as F

import autoshim


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 4)).eval()


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "autoshim: torch.compile" in str(each.message)]


def test_a_model_is_replayed_whole_from_its_third_call(device, replays):
    assert_compiles(net(), device, (3, 8))
    assert len(replays) == 2


@pytest.mark.usefixtures("node_by_node")
def test_temporaries_share_buffers_by_liveness(device, replays):
    def chain(x):
        for _ in range(6):
            x = x * x + x
        return x

    assert_compiles(lambda x: chain(x / 8), device, (3, 8))
    if device.type != "vulkan":  # Its kernels allocate their own results.
        buffers = replays[-1].buffers
        assert len(buffers) >= 12 and len(set(buffers.values())) == 3


@pytest.mark.usefixtures("node_by_node")
def test_empty_cache_frees_the_buffers(device, replays):
    compiled, x = torch.compile(net().to(device)), rand(3, 8).to(device)
    want = [compiled(x).cpu() for _ in range(3)][-1]
    program = weakref.ref(replays.pop())
    getattr(torch, device.type).empty_cache()
    gc.collect()
    assert program() is None and all(torch.equal(compiled(x).cpu(), want) for _ in range(3)) and replays


def in_place_on_a_temporary(x, weight):
    return F.conv2d(x, weight).relu_()


def in_place_under_a_view(x, weight):
    y = F.conv2d(x, weight)
    flat = y.view(-1)
    return y.relu_() + 1, flat * 2


@pytest.mark.directml
@pytest.mark.parametrize(("function", "saved"), [(in_place_on_a_temporary, 1), (in_place_under_a_view, 0)])
def test_an_in_place_formula_drops_its_copy_unless_a_view_would_miss_it(function, saved, device):
    assert_compiles(function, device, (2, 3, 8, 2), (4, 3, 2, 2))
    x, weight, counts = rand(2, 3, 8, 2).to(device), rand(4, 3, 2, 2).to(device), []
    for form in (function, torch.compile(function)):
        for _ in range(3):
            with device_traffic() as traffic:
                form(x, weight)
        counts.append(traffic["dispatches"])
    assert counts[0] - counts[1] == saved


def test_an_index_is_checked_again_once_it_has_changed(device, replays):
    def look_up(index, table):
        index = index + 0
        first = F.embedding(index, table)
        return first + F.embedding(index.add_(1), table)

    compiled, table = torch.compile(look_up), rand(4, 2).to(device)
    for _ in range(3):
        compiled(torch.full((5000,), 2).to(device), table).cpu()
    with pytest.raises(IndexError):
        compiled(torch.full((5000,), 3).to(device), table).cpu()
    assert len(replays) == 2


def test_a_weight_of_another_layout_gets_its_own_recording(device):
    compiled, x = torch.compile(lambda x, y: x @ y + 1, dynamic=False), rand(4, 4)
    for y in [rand(4, 4)] * 3 + [rand(4, 4).t()] * 3 + [rand(4, 2)] * 3:
        torch.testing.assert_close(compiled(x.to(device), y.to(device)).cpu(), x @ y + 1)


def slices_and_writes(x, y):
    z = x * 2
    right = z[:, 4:]
    z.add_(y)
    x[1] = y
    return right + 1, z, x.t(), torch.cat([right, x[:, :2]], 1)


def reads_and_falls_back(x, y):
    z = (x + y).relu()
    return torch.special.zeta(z + 2, y.abs() + 1) * 2, z[z > 0.5] + z.sum().item()


def changes_modes(x, y):
    with torch.autocast(x.device.type, enabled=False), torch.enable_grad():
        z = x @ y
    return z.sin() + torch.tensor(2.0)


@pytest.mark.parametrize("function", [slices_and_writes, reads_and_falls_back, changes_modes])
@pytest.mark.usefixtures("node_by_node")
def test_what_cannot_be_recorded_runs_between_the_replays(function, device, replays):
    assert_compiles(function, device, (3, 8), (8,), calls=6)
    assert replays


def test_a_growing_cache_keeps_the_replays_of_the_fixed_shapes(device, replays):
    def step(x, cache):
        for _ in range(4):
            x = x * 0.5 + 0.25
        cache = torch.cat([cache, x])
        return F.scaled_dot_product_attention(x[None], cache[None], cache[None])[0], cache

    compiled, cache = torch.compile(step), rand(2, 8)
    moved = cache.to(device)
    for seed in range(6):
        x = rand(1, 8, seed=seed)
        (got, moved), (want, cache) = compiled(x.to(device), moved), step(x, cache)
        torch.testing.assert_close(got.cpu(), want)
    assert len(replays) == 3 * len(set(replays)) > 0


def test_symbolic_strides_pass_the_hooks_above_autograd(device):
    last, weight = torch.compile(lambda x, weight: F.linear(x[:, -1:], weight)), rand(4, 8)
    for length in (3, 4, 5):
        x = rand(2, length, 8)
        torch.testing.assert_close(last(x.to(device), weight.to(device)).cpu(), F.linear(x[:, -1:], weight))


def test_pytorchs_attention_is_traced(device, replays):
    assert_compiles(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), device, (2, 3, 4), calls=3)
    assert replays


def test_changed_and_replaced_weights_are_seen(device, replays):
    reference, x = net(), rand(3, 8)
    model = copy.deepcopy(reference).to(device)
    compiled = torch.compile(model)
    changes = [lambda layer: None] * 3 + [
        lambda layer: layer.weight.mul_(2),
        lambda layer: setattr(layer.weight, "data", layer.weight + 1),
        lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
    ]
    for change in changes:
        change(model[3]), change(reference[3])
        torch.testing.assert_close(compiled(x.to(device)).cpu(), reference(x))
    assert len(replays) == 4


def test_aliased_inputs_and_views_of_a_written_input(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    def program(function, base):
        tail = base[1:]
        results = [function(base.clone(), base.clone()) for _ in range(3)]
        return results, function(base, base.view(4, 4)), function(base, base.t()), function(base, base), tail + 0, base

    got = program(torch.compile(function), rand(4, 4).to(device))
    torch.testing.assert_close(got, program(function, rand(4, 4)), check_device=False)


@pytest.mark.directml
def test_a_replay_that_writes_and_runs_out_of_memory_raises_cudas_error(device, replays):
    def fail(*inputs):
        raise RuntimeError("Could not allocate tensor with 12 bytes. There is not enough GPU video memory available!")

    double, x = torch.compile(lambda x: x.mul_(2) + 1), rand(3).to(device)
    for _ in range(3):
        double(x)
    replays[0].run = fail
    with pytest.raises(torch.cuda.OutOfMemoryError):
        double(x)


def test_a_replayed_write_counts_as_a_new_version(device, replays):
    double, x = torch.compile(lambda x: x.mul_(2).sum()), rand(3).to(device)
    for _ in range(3):
        with torch.enable_grad():
            loss = (torch.ones_like(x).requires_grad_() * x).sum()
        double(x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    assert replays


@pytest.mark.directml
def test_two_threads(device):
    reference = net()
    compiled, results = torch.compile(copy.deepcopy(reference).to(device)), {}

    @torch.no_grad()
    def work(first):
        for seed in range(first, first + 30):
            results[seed] = compiled(rand(3, 8, seed=seed).to(device))

    work(0)
    threads = [threading.Thread(target=work, args=(first,)) for first in (30, 60)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for seed in range(90):
        torch.testing.assert_close(results[seed].cpu(), reference(rand(3, 8, seed=seed)))


def test_the_policy_strict_and_the_report_apply_as_without_compiling(enable, device, replays):
    def function(x):
        return (x.lerp(x * 2, 0.25) + 1).cumsum(0)

    def rows(function):
        with autoshim.profile() as profile:
            function(x)
        return sorted((row.op, row.route, row.calls) for row in profile.report.rows)

    compiled, x = torch.compile(function), rand(4).to(device)
    on_cpu = 'rule = [{ op = "cumsum", route = "cpu" }]'
    for policy, row in (('rule = [{ op = "lerp", route = "rewrite" }]', "rewrite"), (on_cpu, "cpu")):
        enable(policy)
        replays.clear()
        assert [rows(compiled) for _ in range(5)] == [rows(function)] * 5
        assert replays and row in [route for _, route, _ in rows(compiled)]
    enable(on_cpu, strict=True)
    with pytest.raises(autoshim.StrictError):
        compiled(x)


def test_random_draws_are_those_of_the_uncompiled_program(device, replays):
    def function(x):
        return F.dropout(x * 2, 0.5) + torch.rand_like(x)

    def draws(function):
        torch.manual_seed(3)
        return [function(x).cpu() for _ in range(5)]

    x = rand(16).to(device)
    got, want = draws(torch.compile(function)), draws(function)
    assert replays and not torch.equal(got[3], got[4])
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_an_index_out_of_range_is_still_reported(device, replays):
    look_up, table = torch.compile(lambda index, table: F.embedding(index, table) * 2), rand(4, 2).to(device)
    for _ in range(3):
        look_up(torch.full((5000,), 3).to(device), table).cpu()
    with pytest.raises(IndexError):
        look_up(torch.full((5000,), 4).to(device), table).cpu()
    assert len(replays) == 2


@pytest.mark.directml
def test_stand_ins_are_traced(device, replays):
    model, x = net().bfloat16().to(device), rand(3, 8).bfloat16().to(device)
    compiled = torch.compile(model)
    assert all(torch.equal(compiled(x).cpu(), model(x).cpu()) for _ in range(3))
    assert len(replays) == 1


@pytest.mark.parametrize("is_module", [True, False])
def test_training_runs_uncompiled_and_is_told_once(is_module, device, replays):
    reference, x = net(), rand(3, 8)
    model = copy.deepcopy(reference).to(device)
    compiled = torch.compile(model if is_module else lambda x: model(x))
    with torch.enable_grad():
        (message,) = said(lambda: [compiled(x.to(device)).square().sum().backward() for _ in range(3)])
        (3 * reference(x).square().sum()).backward()
    assert "autograd is recording" in message and not replays
    torch.testing.assert_close(model[0].weight.grad.cpu(), reference[0].weight.grad)
    for _ in range(3):
        compiled(x.to(device))
    assert replays


def test_a_program_that_cannot_be_traced_runs_and_is_told_once(device):
    @torch.compiler.allow_in_graph
    def needs_values(x):
        assert type(x) is torch.Tensor
        return x * 2

    (message,) = said(lambda: assert_compiles(lambda x: needs_values(x) + 1, device, (3,)))
    assert "tracing failed" in message


def test_a_program_with_no_graph_is_told_so(device):
    hidden = torch.compiler.disable(lambda x: x + 1)
    (message,) = said(lambda: assert_compiles(lambda x: hidden(x), device, (3,)))
    assert "no graph" in message


def test_verify_checks_the_uncompiled_program(enable, device, replays):
    enable(verify=True)
    (message,) = said(lambda: assert_compiles(net(), device, (3, 8)))
    assert "verify" in message and not replays


def test_cudas_names_are_traced(enable, replays):
    def function(x):
        extra = torch.ones(8, device="cuda") + torch.arange(8, device=x.device) + x.new_zeros(8).cuda()
        return x.to("cuda") + extra if x.is_cuda and x.device.type == "cuda" else x

    enable(as_cuda=True)
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for seed in range(3):
        got = compiled(rand(8, seed=seed).cuda())
        assert got.is_cuda
        torch.testing.assert_close(got.cpu(), rand(8, seed=seed) + 1 + torch.arange(8))
    assert len(replays) == 1


def test_a_size_that_is_returned_before_a_tensor_does_not_hide_it(device, replays):
    compiled = torch.compile(lambda x: (x.shape[0] + 1, x.sin()), dynamic=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autoshim.compiler.graph.RECORDED_CALL", 2)
        for seed in range(4):
            size, sines = compiled((x := rand(5, seed=seed)).to(device))
            torch.testing.assert_close((size, sines.cpu()), (6, x.sin()))
    assert replays
