"""One layer of a model crashes the process. `autoshim.wrap` mends that layer, and touches nothing else.

A video model pools patches by giving each axis of a patch its own dimension. That makes seven, and DirectML aborts.

    python wrap_one_module.py --bare    # Check failed: rank <= DML_TENSOR_DIMENSION_COUNT_MAX
    python wrap_one_module.py
"""

import copy
import sys

import torch
import torch_directml
from torch import nn

import autoshim


class PatchPool(nn.Module):
    """Sums each 2 x 2 patch of each frame, with a learned weight for each position in the patch."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2, 1, 2))

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        batch, frames, channels, height, width = video.shape
        patches = video.reshape(batch, frames, channels, height // 2, 2, width // 2, 2)
        return (patches.sum(1, keepdim=True) * self.weight).sum((1, 4, 6))


def gradients(model: nn.Module, video: torch.Tensor) -> list[torch.Tensor]:
    model(video).square().mean().backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


torch.manual_seed(0)
device = torch_directml.device()
reference = nn.Sequential(PatchPool(), nn.Flatten(), nn.Linear(3 * 4 * 4, 5))
model, video = copy.deepcopy(reference).to(device), torch.randn(2, 4, 3, 8, 8)

if "--bare" not in sys.argv:
    autoshim.wrap(model[0])

torch.testing.assert_close(gradients(model, video.to(device)), gradients(reference, video), rtol=1e-3, atol=1e-4)
print("The gradients are the CPU's.")
