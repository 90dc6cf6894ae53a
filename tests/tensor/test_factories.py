"""Every way to make a tensor that the device cannot hold gives a stand-in. On DirectML a missed one aborts."""

import contextlib

import numpy
import pytest
import torch
from support import assert_same_as_cpu, rand, routes

import autoshim
from autoshim import ShimTensor

pytestmark = pytest.mark.usefixtures("stand_ins")

DTYPES = [torch.bfloat16, torch.complex64, torch.float64]

WAYS = {
    "to": lambda x, dtype: x.to(dtype),
    "to from the CPU": lambda x, dtype: rand(2, 3, dtype=dtype).to(x.device),
    "to both at once": lambda x, dtype: rand(2, 3).to(x.device, dtype, non_blocking=True),
    "to by the device's name": lambda x, dtype: rand(2, 3, dtype=dtype).to(x.device.type),
    "type": lambda x, dtype: x.t().type(dtype),
    "tensor": lambda x, dtype: torch.tensor([[0.1, 2]], dtype=dtype, device=x.device),
    "as_tensor": lambda x, dtype: torch.as_tensor(numpy.arange(3) / 7, dtype=dtype, device=x.device),
    "as_tensor of a tensor": lambda x, dtype: torch.as_tensor(x, dtype=dtype),
    "asarray": lambda x, dtype: torch.asarray([0.3], dtype=dtype, device=x.device),
    "tensor of scalars": lambda x, dtype: torch.tensor(list(x.to(dtype)[0]), device=x.device),
    "new_tensor": lambda x, dtype: x.to(dtype).new_tensor([0.7]),
    "empty": lambda x, dtype: torch.empty(3, dtype=dtype, device=x.device).fill_(0.1),
    "empty as an op": lambda x, dtype: torch.ops.aten.empty([3], dtype=dtype, device=x.device).zero_(),
    "empty_strided": lambda x, dtype: torch.empty_strided((2, 3), (1, 2), dtype=dtype, device=x.device).copy_(x),
    "empty of nothing": lambda x, dtype: torch.empty(0, 2, dtype=dtype, device=x.device),
    "zeros": lambda x, dtype: torch.zeros(2, dtype=dtype, device=x.device),
    "full": lambda x, dtype: torch.full((2,), 0.3, dtype=dtype, device=x.device),
    "scalar_tensor": lambda x, dtype: torch.scalar_tensor(0.3, dtype=dtype, device=x.device),
    "eye": lambda x, dtype: torch.eye(3, dtype=dtype, device=x.device),
    "linspace": lambda x, dtype: torch.linspace(0, 1, 5, dtype=dtype, device=x.device),
    "randn": lambda x, dtype: torch.randn(3, dtype=dtype, device=x.device) * 0,
    "ones_like": lambda x, dtype: torch.ones_like(x, dtype=dtype),
    "ones_like from the CPU": lambda x, dtype: torch.ones_like(rand(2, dtype=dtype), device=x.device),
    "full_like": lambda x, dtype: torch.full_like(x, 0.3, dtype=dtype),
    "new_ones": lambda x, dtype: x.new_ones(2, dtype=dtype),
    "sum": lambda x, dtype: x.sum(0, dtype=dtype),
    "mean": lambda x, dtype: x.mean(dtype=dtype),
    "prod": lambda x, dtype: x.prod(dtype=dtype),
    "cumsum": lambda x, dtype: x.cumsum(1, dtype=dtype),
    "a scalar on the CPU": lambda x, dtype: (x > 0).int() * torch.tensor(0.3, dtype=dtype),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_a_dtype_that_is_asked_for_gives_a_stand_in(device, way, dtype):
    x = (rand(2, 3) * 8).round() / 4
    assert isinstance(WAYS[way](x.to(device), dtype), ShimTensor)
    assert_same_as_cpu(device, lambda x: WAYS[way](x, dtype), x)


COMPLEX_FROM_REAL = {
    "times": lambda x: x * 1j,
    "plus": lambda x: 2j + x,
    "from": lambda x: 1j - x,
    "over": lambda x: 1j / x,
    "power": lambda x: x**1j,
    "base": lambda x: 1j**x,
    "where": lambda x: torch.where(x > 0, x, 1j),
    "full": lambda x: torch.full((2,), 1j, device=x.device),
    "complex": lambda x: torch.complex(x, x + 1),
    "polar": lambda x: torch.polar(x.abs(), x),
    "rfft": torch.fft.rfft,
    "fft2": torch.fft.fft2,
    "eigvals": lambda x: torch.linalg.eigvals(x[:, :2]),
    "view": lambda x: x.view(torch.complex64),
}


@pytest.mark.parametrize("way", COMPLEX_FROM_REAL)
def test_real_operands_can_give_a_complex_stand_in(device, way):
    assert isinstance(COMPLEX_FROM_REAL[way](rand(2, 4).to(device)), ShimTensor)
    assert_same_as_cpu(device, COMPLEX_FROM_REAL[way], rand(2, 4))


def test_a_scalar_of_such_a_dtype_can_stay_on_the_cpu(device):
    def compute(x):
        scale = torch.tensor(0.3, dtype=torch.bfloat16)
        return x * scale, x.clone().add_(scale), x > scale, x.masked_fill(x > 0, scale), x == 1j

    assert_same_as_cpu(device, compute, rand(5))


def test_a_float64_scalar_on_the_cpu_does_not_take_an_op_to_the_host(device):
    scale = torch.tensor(0.3, dtype=torch.float64)
    x = rand(5).to(device)
    with autoshim.profile() as profile:
        results = x * scale, x.bfloat16() * scale
    assert "host" not in routes(profile).values()
    torch.testing.assert_close([each.cpu() for each in results], [rand(5) * scale, rand(5).bfloat16() * scale])


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_default_dtype_can_be_a_stand_in(device, dtype):
    def compute(counts):
        place = counts.device
        with default_dtype(dtype):
            made = torch.ones(2, device=place), torch.full((2,), 0.3, device=place), torch.tensor([0.1], device=place)
            return *made, counts / 7, counts * 0.3, counts.sin(), counts.abs().sqrt(), counts.erfinv()

    assert_same_as_cpu(device, compute, rand(5, dtype=torch.int64))


def test_a_module_can_be_built_on_the_device(device):
    layer = torch.nn.Linear(3, 2, device=device, dtype=torch.bfloat16)
    assert isinstance(layer.weight, torch.nn.Parameter)
    assert (layer.weight.dtype, layer.weight.device) == (torch.bfloat16, device)
    assert 0 < layer.weight.abs().max().item() <= 0.58


def test_a_lone_entry_is_enough(device, enable):
    enable('[[stand_in]]\ndtype = "bfloat16"\nstore = "float32"', builtin=False)
    x = rand(2, 3, dtype=torch.bfloat16)
    assert isinstance(x.to(device), ShimTensor)
    assert_same_as_cpu(device, lambda x: (x @ x.t() + torch.tensor(2, dtype=x.dtype, device=x.device)).float(), x)
