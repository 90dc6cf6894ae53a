"""Hooks reach every caller, disturb nothing else, and come out again."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_as_cpu, device_traffic, python, rand, routes, script
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import autoshim

TO_CPU = '[[rule]]\nop = ["exp", "tanh", "tanh_backward"]\nroute = "cpu"'


def dispatcher_state(backend):
    keys = (backend.key, f"Autograd{backend.key}", f"Autocast{backend.key}", "BackendSelect")
    kernels = [sorted(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys]
    owners = (torch, torch.Tensor, nn.Module, torch.serialization)
    wrapped = [name for owner in owners for name, item in vars(owner).items() if "FunctionWrapper" in str(type(item))]
    return kernels, torch._C._dispatch_dump("aten::view"), torch._C._dispatch_dump("aten::exp.out"), wrapped


def trips(device):
    with autoshim.profile() as profile:
        rand(3).to(device).exp()
    return profile.report.cpu_calls


def test_disable_restores_everything_however_often_enable_was_called(enable, backend, device):
    before = dispatcher_state(backend)
    for _ in range(3):
        enable(TO_CPU)
        assert trips(device) == 1
    assert dispatcher_state(backend) != before
    autoshim.disable()
    autoshim.disable()
    assert dispatcher_state(backend) == before
    assert trips(device) == 0


def test_with_blocks_nest(enable, backend, device):
    enable(TO_CPU)
    with autoshim.enable(devices=[backend.device_type], report=False):
        assert trips(device) == 0
    assert trips(device) == 1


@pytest.mark.parametrize(
    "options", [{"policy": "no-such.toml"}, {"report": "no/such/folder.json"}, {"devices": ["tpu"]}]
)
def test_a_failed_enable_leaves_nothing_installed(backend, options):
    before = dispatcher_state(backend)
    with pytest.raises(autoshim.AutoshimError, match=r"no-such|no/such|tpu"):
        autoshim.enable(**options)
    assert dispatcher_state(backend) == before


def test_enable_may_come_before_the_backends_import_and_imports_none(tmp_path, backend):
    source = f"""
        import sys, torch, autoshim
        autoshim.enable("cpu.toml")
        assert {backend.name!r} not in sys.modules
        import {backend.name}
        torch.ones(3, device="{backend.device_type}:0").exp()
        assert autoshim.report().cpu_calls == 1
    """
    script(tmp_path, TO_CPU, "cpu.toml")
    done = python(script(tmp_path, source), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "script.py:6" in done.stderr


def test_cpu_tensors_are_left_alone(enable):
    def compute():
        x = rand(4).half()
        return torch.remainder(x, 70000.0, out=torch.empty_like(x)), torch.add(x, 2, out=torch.empty(0)), x.exp()

    want = compute()
    enable(TO_CPU)
    with autoshim.profile() as profile:
        torch.testing.assert_close(compute(), want, rtol=0, atol=0)
    assert not profile.report.rows


def test_eight_threads_get_right_answers_and_exact_counts(enable, device):
    enable(TO_CPU)
    start = threading.Barrier(8)

    def work(seed):
        start.wait()
        for _ in range(20):
            x = rand(5, seed=seed).to(device).requires_grad_()
            torch.lerp(x.tanh(), x, 0.5).sum().backward()
            torch.testing.assert_close(x.grad.cpu(), 1 - rand(5, seed=seed).tanh() ** 2 / 2)

    with autoshim.profile() as profile, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    counts = {row.op: (row.calls, row.bytes_to_device) for row in profile.report.rows if row.route == "cpu"}
    assert counts == {"aten::tanh": (160, 3200), "aten::tanh_backward": (160, 3200)}


def double_backward(x):
    (slope,) = torch.autograd.grad(torch.lerp(x.tanh(), x, 0.3).pow(2).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.pow(2).sum(), x)


def checkpointed(reentrant):
    def run(x):
        checkpoint(lambda t: t.tanh().exp(), x, use_reentrant=reentrant, preserve_rng_state=False).sum().backward()
        return x.grad

    return run


def test_torch_compile_captures_the_same_graphs(enable, backend, device):
    def program(x):
        y = torch.lerp(x.tanh(), x * 2, 0.3)
        return y.masked_select(y > 0).exp().sum() + y.nonzero().sum()  # Data-dependent shapes break the graph.

    def run():
        graphs = []
        torch._dynamo.reset()
        result = torch.compile(program, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
        return result.cpu(), graphs

    # The compiler cannot take DirectML's tensors, with or without the shim, but the CPU's pass hooks there too.
    x = rand(2, 3).to("cpu" if backend.name == "torch_directml" else device)
    want, graphs = run()
    enable(TO_CPU)
    got, shimmed_graphs = run()
    torch.testing.assert_close(got, want)
    assert shimmed_graphs == graphs


@pytest.mark.parametrize("function", [double_backward, checkpointed(True), checkpointed(False)])
def test_pytorchs_other_machinery_works_through_a_reroute(enable, device, function):
    enable(TO_CPU)
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, function, rand(2, 3).requires_grad_())
    assert routes(profile)["tanh_backward"] == "cpu"


def test_a_users_dispatch_mode_sees_the_programs_ops_and_not_the_routes(enable, device):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    enable(TO_CPU)
    x, seen = rand(3).to(device), []
    with Names():
        result = torch.lerp(x.exp(), x, 0.5) * 2
    assert seen == ["exp.default", "lerp.Scalar", "mul.Tensor"]
    torch.testing.assert_close(result.cpu(), torch.lerp(rand(3).exp(), rand(3), 0.5) * 2)


@pytest.mark.directml
def test_a_steady_nadam_step_copies_nothing_to_the_host(enable, device):
    enable()
    net, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)).to(device), rand(2, 4).to(device)
    optimizer = torch.optim.NAdam(net.parameters())
    for _ in range(2):
        with device_traffic() as traffic, autoshim.profile() as profile:
            optimizer.zero_grad()
            net(x).sum().backward()
            optimizer.step()
    assert routes(profile)["lerp"] == "rewrite"
    assert traffic["device_to_host_copies"] == 0


@pytest.mark.directml
def test_a_missing_kernel_is_served_with_no_policy(enable, device):
    enable(builtin=False)
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, lambda x: x.digamma(), rand(3, 5))
    assert routes(profile) == {"digamma": "cpu"}


@pytest.mark.directml
def test_an_unforeseen_error_is_retried_remembered_and_reported_with_its_rule(enable, device):
    def count(x):
        return x.unique(return_counts=True)

    enable(builtin=False)
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, count, rand(9, dtype=torch.int64))
        assert_same_as_cpu(device, count, rand(9, dtype=torch.int64, seed=1))
    (row,) = profile.report.rows
    assert (row.route, row.calls, profile.report.device_calls) == ("cpu", 2, 1)

    enable(row.remedy[row.remedy.index("[[rule]]") :], builtin=False)
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, count, rand(5, dtype=torch.int64))
    assert (profile.report.cpu_calls, profile.report.device_calls) == (1, 0)


@pytest.mark.directml
def test_an_error_that_may_have_written_its_input_is_not_retried(enable, device):
    enable(builtin=False)
    index = torch.tensor([[4, 0]]).to(device)
    with pytest.raises(RuntimeError, match=r"(?s)not retried.*\[\[rule\]\]"):
        rand(3, 5).to(device).scatter_add_(1, index, rand(1, 2).to(device))
