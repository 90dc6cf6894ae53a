"""Training a residual net with NAdam, under `set_default_device`.

DirectML has no kernel for `lerp`, which NAdam calls for every weight at every step. Run with `--bare`, it warns that
`aten::lerp.Scalar_out` "will fall back to run on the CPU", and each step copies the optimizer's state to the host and
back. autoshim computes `lerp` on the device from a subtraction and an addition.
"""

import sys

import torch
import torch_directml
from torch import nn

import autoshim

if "--bare" not in sys.argv:
    autoshim.enable()


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU())

    def forward(self, x):
        return x + self.body(x)


def build():
    return nn.Sequential(nn.Conv2d(1, 8, 3), Residual(8), Residual(8), nn.Flatten(), nn.Linear(8 * 10 * 10, 26))


def train(device, weights, images, labels):
    torch.set_default_device(device)
    net = build()
    net.load_state_dict(weights)
    images, labels = torch.tensor(images), torch.tensor(labels)
    optimizer = torch.optim.NAdam(net.parameters(), eps=1e-3)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.set_default_device(None)
    return losses


torch.manual_seed(0)
data = build().state_dict(), torch.rand(6, 1, 12, 12).tolist(), torch.randint(26, (6,)).tolist()
losses = train(torch_directml.device(), *data)
print("losses:", *(f"{loss:.4f}" for loss in losses))
torch.testing.assert_close(losses, train("cpu", *data), rtol=1e-4, atol=1e-5)
print("The same as on the CPU.")
