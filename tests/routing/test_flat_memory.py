"""The shim's memory does not grow with the calls that it serves, and it holds on to none of their tensors."""

import gc
import weakref

import pytest
import torch
from support import rand, routes

import autoshim
from autoshim.routing import plan
from benchmarks import memory


@pytest.mark.vulkan  # One backend will do.
def test_memory_is_flat_over_shapes_that_never_repeat(enable, device, monkeypatch):
    monkeypatch.setattr(plan, "MAX_PLANS", 16)  # So that a short run fills the cache.
    enable(memory.POLICY)
    memory.reroute(device, range(300))
    before = memory.python_blocks()
    memory.reroute(device, range(300, 1500))
    assert memory.python_blocks() - before < 600  # Half a block for each call.


def test_no_route_keeps_a_tensor_alive(enable, device):
    enable(
        """
        rule = [
            { op = ["lerp", "upsample_bilinear2d"], route = "rewrite" },
            { op = "erfinv", route = "cpu" },
            { op = "sin", route = "cast", to = "float16", when = { dtype = "float32" } },
            { op = "cos", route = "reshape", when = { min_rank = 4 } },
            { op = "tan", route = "rewrite" },  # There is none, so this fails over to the CPU.
        ]
        """
    )

    def compute():
        x = rand(1, 2, 3, 4).to(device)
        results = [x.lerp(x, 0.5), torch.nn.functional.interpolate(x, 5, mode="bilinear")]
        results += [x.erfinv(), x.sin(), x.cos(), x.tan(), x.lerp_(x, 0.1)]
        return [weakref.ref(tensor) for tensor in results]

    gc.disable()  # A cycle would hold device memory until the collector happened to run.
    try:
        compute()  # First calls import modules, whose tracebacks may hold frames.
        with autoshim.profile() as profile:
            references = compute()
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    assert set(routes(profile).values()) == {"rewrite", "reshape", "cast", "cpu"}
