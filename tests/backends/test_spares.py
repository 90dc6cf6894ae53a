"""Small results reuse buffers, but never one that the program can still reach."""

import pytest
import torch
from support import rand

from autoshim.backends import spares
from autoshim.session import session

pytestmark = [pytest.mark.directml, pytest.mark.dlprim, pytest.mark.usefixtures("shimmed")]

KEEPING = {
    "itself": lambda y: y,
    "data": lambda y: y.data,
    "detached": lambda y: y.detach(),
    "a view": lambda y: y.t().data,
    "a slice": lambda y: y[1:, 2:].data,
    "another dtype": lambda y: y.view(torch.int16),
    "reshaped in place": lambda y: y.t_(),
    "grown": lambda y: y.resize_(100)[:24],
    "set": lambda y: y.new_empty(0).set_(y),
}


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    spares.release()
    monkeypatch.setattr(spares, "_FIRST_CALLS", 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KEEPING)
def test_a_result_keeps_its_values(name, mode, device):
    def results(x):
        kept = []
        for step in range(12):
            x = x + torch.ones_like(x)
            kept += [KEEPING[name](x + x)] if step % 2 else []
            (x + x).unsqueeze_(0).cpu()  # The queue is now empty.
        return [each.cpu() for each in kept]

    with mode():
        x = rand(4, 6).half()
        torch.testing.assert_close(results(x.to(device)), results(x), rtol=0, atol=0)


def kept():
    return [each for ring in spares._kept.values() for each, _ in ring]


def test_a_loop_reuses_its_buffers_until_the_cache_is_emptied(device):
    (installation,) = session.installations.values()
    x, buffer_of, used = rand(4).to(device), installation.backend.buffer_of, []
    for _ in range(100):
        used.append(buffer_of(y := (x * x).add_(x)))
        y.cpu()
    assert len(kept()) < 16 and set(used[-10:]) <= set(map(buffer_of, kept()))
    getattr(torch, device.type).empty_cache()
    assert not kept()


def test_a_buffer_that_has_grown_is_not_reused(device):
    x = rand(4).to(device)
    for _ in range(40):
        (x * x).resize_(1000).cpu()
    assert (x * x).untyped_storage().nbytes() == 16
