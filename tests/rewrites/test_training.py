"""Whole training steps with the shipped policy: the CPU's losses, and nothing copied to the host."""

import functools

import pytest
import torch
from support import device_traffic

import autoshim
from benchmarks.nets import NETS

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

# These read scalars from the device in their own Python code, on every backend.
READING = [torch.optim.ASGD, torch.optim.LBFGS]
# SparseAdam needs sparse gradients, which live on the host.
OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam, *READING)
]
FUSED = [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD]


def steady_traffic(net, device, **options):
    """Check three steps against the CPU's, with no reroute there, and return what the last two asked of the device."""
    on_cpu, on_device = net.trainer("cpu", **options), net.trainer(device, **options)
    losses = [on_device()]
    with device_traffic() as traffic, autoshim.profile(max_cpu_calls=0):
        losses += [on_device(), on_device()]
    torch.testing.assert_close([loss.cpu() for loss in losses], [on_cpu() for _ in losses], rtol=net.tolerance, atol=0)
    return traffic


@pytest.mark.parametrize("name", NETS)
def test_a_steady_step_stays_on_the_device(name, device):
    assert steady_traffic(NETS[name], device)["device_to_host_copies"] == 0


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer_stays_on_the_device(kind, foreach, device):
    optimizer = functools.partial(kind, foreach=foreach)
    assert steady_traffic(NETS["BCE"], device, optimizer=optimizer)["device_to_host_copies"] == 0


@pytest.mark.parametrize("kind", FUSED)
def test_fused_optimizers_stay_on_the_device(kind, device):
    optimizer = functools.partial(kind, fused=True, weight_decay=0.1)
    assert steady_traffic(NETS["BCE"], device, optimizer=optimizer)["device_to_host_copies"] == 0


@pytest.mark.parametrize("kind", READING)
def test_an_optimizer_that_reads_scalars_reads_nothing_else(kind, device):
    traffic = steady_traffic(NETS["BCE"], device, optimizer=kind)
    assert traffic["device_to_host_bytes"] == 4 * traffic["device_to_host_copies"]
