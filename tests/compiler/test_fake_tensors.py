"""Tracing by fake tensors, functionalization and `make_fx`, none of which may reach the device's kernels unprepared."""

import copy

import pytest
import torch
from support import assert_compiles, assert_same_as_cpu, rand
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

DTYPES = [torch.float32, torch.bfloat16]

TRACED = {
    "unsqueeze_": lambda x: (x * 2).unsqueeze_(0),
    "t_": lambda x: (x * 2).t_(),
    "transpose_": lambda x: (x * 2).transpose_(0, 1),
    "squeeze_": lambda x: (x[None] * 2).squeeze_(),
    "as_strided_": lambda x: (x * 2).as_strided_((2, 2), (1, 2)),
    "quantile": lambda x: x.quantile(0.3, 1),
    "stft": lambda x: torch.stft(x.flatten(), 8, return_complex=True).abs(),
    "fft": lambda x: torch.fft.fft(torch.complex(x, x), dim=0).abs(),
    "irfft": lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    "irfft2": lambda x: torch.fft.irfft2(torch.fft.rfft2(x)),
    "istft": lambda x: torch.istft(torch.complex(x, x)[:3], 4),
}


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize("function", TRACED.values(), ids=TRACED)
def test_tracing_runs_no_kernel_of_the_device(function, device):
    torch.ones(4).to(device)[1:]  # DirectML hooks its views from the first slice on.
    assert_compiles(function, device, (4, 8))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("copy_", [torch.Tensor.copy_, lambda x, y: torch._foreach_copy_([x], [y])], ids=["one", "all"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], torch.t, torch.diagonal])
def test_a_copy_is_functionalized(view, copy_, dtype, device):
    def write(x):
        y = x.clone()
        copy_(view(y), view(x) * 2)
        return y

    assert_same_as_cpu(device, torch.func.functionalize(write), rand(3, 4, dtype=dtype))


@pytest.mark.parametrize("how", ["eager", "aot_eager", "export"])
@pytest.mark.parametrize("training", [False, True])
def test_a_module_with_buffers_is_traced_by_pytorchs_own_tools(how, training, device):
    def run(x):
        module = copy.deepcopy(norm).to(x.device)
        traced = torch.export.export(module, (x,)).module() if how == "export" else torch.compile(module, backend=how)
        return traced(x), [*traced.buffers()]

    norm = nn.BatchNorm1d(4).train(training)
    assert_same_as_cpu(device, run, rand(3, 4))


def gradient(x, w):
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(leaf.exp().sum(), leaf)[0]


GRAPHS = {
    "a constant": lambda x, w: x * w,
    "detach": lambda x, w: x.detach() * 2,
    "a returned detach": lambda x, w: (x * 2).detach(),
    "a detached slice": lambda x, w: x[1:].detach() * 2,
    "data": lambda x, w: x.data * 2,
    "a saved result": gradient,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", GRAPHS.values(), ids=GRAPHS)
def test_make_fx_keeps_inputs_apart_from_constants(function, dtype, device):
    def run(x, y):
        w = x.detach()
        return make_fx(lambda x: function(x, w))(x)(y)

    assert_same_as_cpu(device, run, rand(3, dtype=dtype), rand(3, dtype=dtype, seed=1))


VIEWS = {
    "of a result": lambda x: ((y := x * 2), y.view(2, 2)),
    "at an offset": lambda x: ((y := x * 2), y[1:]),
    "of an input": lambda x: (x, x[1:][1:]),
    "of a temporary": lambda x: ((y := x * 2)[:3], y.view(2, 2).t()),
    "written in the graph": lambda x: ((y := x * 2), y.view(2, 2).mul_(2)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", VIEWS.values(), ids=VIEWS)
def test_autograd_tracks_the_views_that_a_replay_returns(function, dtype, device):
    def run(x, w):
        whole, view = (function if x.is_cpu else compiled)(x)
        view.add_(w)
        return torch.autograd.grad((whole * whole).sum() + w, w)

    compiled = torch.compile(function)
    with torch.enable_grad():
        for _ in range(4):
            assert_same_as_cpu(device, run, torch.ones(4, dtype=dtype), torch.ones((), dtype=dtype).requires_grad_())
