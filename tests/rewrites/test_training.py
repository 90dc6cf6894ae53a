"""Whole training steps with the shipped policy: the CPU's losses, and nothing copied to the host."""

import functools

import pytest
import torch
from support import device_traffic

from benchmarks.nets import NETS

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

# LBFGS branches on its tensors' values, and SparseAdam needs sparse gradients.
OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind.__name__ not in ("Optimizer", "LBFGS", "SparseAdam")
]
FUSED = [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD]


def assert_trains_on_device(net, device, **options):
    on_cpu, on_device = net.trainer("cpu", **options), net.trainer(device, **options)
    losses = [on_device()]
    with device_traffic() as traffic:
        losses += [on_device(), on_device()]
    assert traffic["device_to_host_copies"] == 0
    torch.testing.assert_close([loss.cpu() for loss in losses], [on_cpu() for _ in losses], rtol=net.tolerance, atol=0)


@pytest.mark.parametrize("name", NETS)
def test_a_steady_step_stays_on_the_device(name, device):
    assert_trains_on_device(NETS[name], device)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer_stays_on_the_device(kind, foreach, device):
    assert_trains_on_device(NETS["BCE"], device, optimizer=functools.partial(kind, foreach=foreach))


@pytest.mark.parametrize("kind", FUSED)
def test_fused_optimizers_stay_on_the_device(kind, device):
    assert_trains_on_device(NETS["BCE"], device, optimizer=functools.partial(kind, fused=True, weight_decay=0.1))
