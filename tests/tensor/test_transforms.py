"""Stand-ins under what watches a program's ops or parameters: forward-mode AD, tracing and DistributedDataParallel."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support import LOOPBACK, assert_same_as_cpu, rand
from torch import nn

pytestmark = pytest.mark.usefixtures("stand_ins")

DTYPES = [torch.bfloat16, torch.complex64, torch.float64]


def written(x):
    y = x * 1
    y[1:].mul_(3)
    y[0] = 2
    return y


FUNCTIONS = {
    "times a number": lambda x: x * 2,
    "beside a constant": lambda x: torch.cat([x + 1, torch.ones(1, 3, dtype=x.dtype, device=x.device)]),
    "written through a view": written,
    "linear without gradients": torch.no_grad()(lambda x: F.linear(x, x.detach())),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_forward_mode_gives_the_cpus_tangent(device, function, dtype):
    def with_duals(x, tangent):
        with torch.autograd.forward_ad.dual_level():
            result = function(torch.autograd.forward_ad.make_dual(x, tangent))
            return [part.clone() for part in torch.autograd.forward_ad.unpack_dual(result)]

    inputs = rand(2, 3, dtype=dtype), rand(2, 3, dtype=dtype, seed=1)
    assert_same_as_cpu(device, with_duals, *inputs)
    assert_same_as_cpu(device, lambda x, tangent: torch.func.jvp(function, (x,), (tangent,)), *inputs)


def test_a_missing_tangent_times_an_infinity_is_no_nan(device):
    x = torch.tensor([1, -torch.inf], dtype=torch.bfloat16)
    assert_same_as_cpu(device, lambda x: torch.func.jvp(lambda y: y * 2, (x,), (torch.ones_like(x),)), x)


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu() + self.grid.t() * torch.tensor([2.0], dtype=x.dtype, device=x.device)


@pytest.mark.directml
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["module", "function"])
def test_a_trace_with_constants_runs_and_is_saved(device, kind, dtype):
    def build(place):
        torch.manual_seed(0)
        head = Head(3, 4).to(place, dtype)
        head.grid = rand(4, 2, dtype=dtype).to(place)  # No buffer, so the trace takes it for a constant.
        return head if kind == "module" else lambda x: x @ head.grid.t()[:, :3].t() + head.grid[1]

    x, file = rand(2, 3, dtype=dtype, seed=1), io.BytesIO()
    traced, want = torch.jit.trace(build(device), rand(2, 3, dtype=dtype).to(device)), build("cpu")(x)
    torch.jit.save(traced, file)
    for script in (traced, torch.jit.load(io.BytesIO(file.getvalue()))):
        for _ in range(3):  # TorchScript optimizes a graph after its first runs.
            torch.testing.assert_close(script(x.to(device)).cpu(), want)
    if kind == "function":  # The module's graph names the device, as it would for CUDA.
        torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()), "cpu")(x), want)


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_distributed_data_parallel_takes_a_model_of_stand_ins(device, dtype, monkeypatch):
    def gradient(x):
        torch.manual_seed(0)
        layer = nn.Linear(3, 2, dtype=dtype).to(x.device)
        model = nn.parallel.DistributedDataParallel(layer)
        model(x).abs().sum().backward()
        return layer.weight.grad

    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_same_as_cpu(device, gradient, rand(4, 3, dtype=dtype))
    finally:
        torch.distributed.destroy_process_group()


class Gain(nn.Parameter):
    def doubled(self):
        return self * 2


class Shift(nn.Parameter):
    pass


def test_a_stand_in_passes_for_no_subclass_of_parameter(device):
    weight = nn.Parameter(rand(2, dtype=torch.bfloat16).to(device))
    assert isinstance(weight, nn.Parameter)
    assert not isinstance(weight, (Gain, nn.UninitializedParameter))


@pytest.mark.directml
def test_a_subclass_of_parameter_keeps_its_class_when_its_module_moves(device):
    module, values, file = nn.Module(), rand(3, dtype=torch.bfloat16), io.BytesIO()
    module.gain, module.shift = Gain(values.clone()), Shift(values.clone())
    module.to(device)
    assert isinstance(copy.deepcopy(module).gain, Gain) and not isinstance(module.shift, Gain)
    (module.gain.doubled() + module.gain * module.shift).sum().backward()
    assert module.gain.grad.cpu().equal(values + 2)
    torch.save(module.gain, file)
    assert torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True).equal(values)
    assert type(module.float().gain) is type(module.bfloat16().cpu().gain) is Gain
    assert module.gain.equal(values)


def test_attention_keeps_its_tangent_with_gradients_off(device):
    def tangent(x, direction):
        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, direction)
            return torch.autograd.forward_ad.unpack_dual(F.scaled_dot_product_attention(dual, dual, dual)).tangent

    assert_same_as_cpu(device, tangent, rand(2, 3, 4).bfloat16(), rand(2, 3, 4, seed=1).bfloat16(), rtol=0, atol=2**-6)
