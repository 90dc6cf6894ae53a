"""Only an error of the backend's kernel is retried, and a retry changes the route of no other call."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, routes
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import autoshim

COMPOSITES = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 2),
    "gru": lambda x: torch.gru(x[0], x[0, :1], [x[0, 0].repeat(3, 1)] * 2, False, 1, 0.0, False, False, False)[0],
}


@pytest.mark.parametrize("function", COMPOSITES.values(), ids=COMPOSITES)
def test_checkpointing_may_stop_inside_a_composite(function, enable, device):
    def gradient(x):
        return torch.autograd.grad(checkpoint(function, x, use_reentrant=False).square().sum(), x)

    enable()
    assert_same_as_cpu(device, gradient, rand(2, 2, 4, 4).requires_grad_())


@pytest.mark.parametrize("kind", [RuntimeError, NotImplementedError, ValueError])
@pytest.mark.parametrize("function", COMPOSITES.values(), ids=COMPOSITES)
def test_a_hook_that_raises_runs_once_and_keeps_its_error(function, kind, enable, device):
    def pack(tensor):
        calls.append(tensor.shape)
        raise kind("Mine.")

    enable()
    x, calls = rand(2, 2, 4, 4).to(device).requires_grad_(), []
    with autoshim.profile() as profile, saved_tensors_hooks(pack, lambda x: x), pytest.raises(kind, match=r"^Mine\.$"):
        function(x)
    assert len(calls) == 1 and not profile.report.cpu_calls


def test_a_mode_that_raises_is_not_retried(enable, device):
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.__name__.startswith("bmm"):
                raise RuntimeError(f"Call on {args[0].device.type}.")
            return func(*args, **(kwargs or {}))

    enable()
    x = rand(2, 2, 4, 4).to(device)
    with Refusing(), pytest.raises(RuntimeError, match=f"Call on {device.type}"):
        COMPOSITES["attention"](x)


@pytest.mark.directml
def test_a_formula_above_autograd_is_not_started_again_when_one_of_its_ops_needs_the_cpu(enable, device):
    def saved_by_a_step():
        saved = []
        with autoshim.profile() as profile, saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
            COMPOSITES["gru"](rand(2, 2, 4, 4).to(device).requires_grad_())
        return saved, routes(profile)["gru"]

    enable()
    want, _ = saved_by_a_step()
    enable('rule = [{ op = "sigmoid", route = "cpu" }]')
    assert saved_by_a_step() == (want, "cpu")


@pytest.mark.directml
def test_a_retry_leaves_other_calls_of_the_op_on_the_device(enable, device):
    enable()
    x = torch.ones(3, 3).to(device)
    assert torch.where(torch.tensor(True), x, x).tolist() == x.tolist()
    with autoshim.profile(max_cpu_calls=0):
        torch.where(x > 0, x, x)


@pytest.mark.directml
def test_a_formula_that_declines_does_not_end_at_the_kernel_that_its_rule_avoids(enable, device):
    policy = """
        rule = [
            { op = "hardsigmoid", when = { requires_grad = true }, route = "rewrite" },
            { op = "pointwise", except = "hardsigmoid", route = "cpu" },
        ]
    """
    enable(policy, builtin=False)
    x = torch.full((3, 3), math.nan).to(device).requires_grad_()
    for _ in range(3):
        assert F.hardsigmoid(x.t()).cpu().isnan().all()
