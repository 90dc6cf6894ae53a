"""PyTorch's own devices are served on request, and asking for one that the machine lacks does no harm."""

import pytest
import torch
from support import rand

import autoshim

AVAILABLE = {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}


@pytest.mark.parametrize("name", [name for name, module in AVAILABLE.items() if not module.is_available()])
def test_asking_for_an_absent_device_changes_nothing(name):
    def outcome():
        with pytest.raises((RuntimeError, AssertionError, ImportError)) as refusal:
            torch.ones(2, device=name)
        return refusal.type, torch.lerp(rand(3), rand(3, seed=1), 0.25).tolist()

    bare = outcome()
    with autoshim.enable(devices=[name], report=False), autoshim.profile() as profile:
        assert outcome() == bare
    assert not profile.report.rows


@pytest.mark.cuda
def test_cuda_is_left_alone_unless_it_is_named(device):
    matrix = rand(2, 2, dtype=torch.int64).to(device)
    with autoshim.enable(report=False), pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        matrix @ matrix


@pytest.mark.cuda
def test_float_products_keep_their_own_kernel(device, enable):
    matrix = rand(8, 8).to(device)
    bare = matrix @ matrix
    enable()
    with autoshim.profile() as profile:
        assert torch.equal(matrix @ matrix, bare)
    assert not profile.report.rows
