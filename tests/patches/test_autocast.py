"""Mixed precision really casts, and trains as on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import rand
from torch import nn

pytestmark = pytest.mark.usefixtures("patched")
HALF, SINGLE = torch.float16, torch.float32

# Each takes a float32 and a float16 matrix.
RESULT_DTYPES = {
    "matmul": (lambda x, h: x @ x, HALF),
    "linear": (lambda x, h: F.linear(h, x, x[0]), HALF),
    "conv": (lambda x, h: F.conv2d(x[None, None], x[None, None], padding="same"), HALF),
    "einsum": (lambda x, h: torch.einsum("ij,jk->ik", x, h), HALF),
    "attention": (lambda x, h: F.scaled_dot_product_attention(x[None], h[None], x[None]), HALF),
    "softmax": (lambda x, h: h.softmax(1), SINGLE),
    "sum": (lambda x, h: h.sum(), SINGLE),
    "sum with a dtype": (lambda x, h: h.sum(dtype=HALF), HALF),
    "layer norm": (lambda x, h: F.layer_norm(h, (3,), x[0], x[1]), SINGLE),
    "loss": (lambda x, h: F.mse_loss(h, x.t()), SINGLE),
    "power": (lambda x, h: 2**h, SINGLE),
    "inverse": (lambda x, h: torch.linalg.inv(h), SINGLE),
    "widest": (lambda x, h: torch.dot(h[0], x[0]), SINGLE),
    "all half": (lambda x, h: torch.cat([h, h]), HALF),
    "unlisted": (lambda x, h: h.relu(), HALF),
    "integers": (lambda x, h: (x > 0).long().sum(), torch.int64),
}


@pytest.mark.parametrize("name", RESULT_DTYPES)
def test_ops_run_in_the_precision_that_cuda_gives_them(device, name):
    function, dtype = RESULT_DTYPES[name]
    x = rand(3, 3) + torch.eye(3)
    with torch.autocast(device.type, dtype=HALF):
        got = function(x.to(device), x.half().to(device))
    assert got.dtype == dtype
    torch.testing.assert_close(got.cpu().float(), function(x, x).float(), rtol=1e-2, atol=1e-2)


def test_casting_spares_the_cpu_and_disabled_blocks(device):
    x = rand(2, 2)
    with torch.autocast(device.type, dtype=HALF):
        assert (x @ x).dtype == SINGLE
        with torch.autocast(device.type, enabled=False):
            assert (x.to(device) @ x.to(device)).dtype == SINGLE


def test_a_scaler_skips_overflowing_steps_as_on_the_cpu(device):
    def run(place):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(place)
        optimizer, scales = torch.optim.SGD(model.parameters(), lr=0.1), []
        scaler = torch.amp.GradScaler(place.type, init_scale=2.0**24, backoff_factor=2.0**-16, growth_interval=2)
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast(place.type, dtype=HALF):
                loss = F.mse_loss(model(rand(3, 4).to(place)), rand(3, 2).to(place))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [256, 256, 512, 512]
        return [(parameter.detach().cpu(), parameter.grad.cpu()) for parameter in model.parameters()]

    torch.testing.assert_close(run(device), run(torch.device("cpu")), rtol=1e-2, atol=2e-3)
