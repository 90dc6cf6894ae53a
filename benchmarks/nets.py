"""Small nets, each built around something that DirectML lacks or gets wrong, and a training step for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _mean_square(output: Tensor) -> Tensor:
    return (output.float() - 0.5).square().mean()


@dataclass(frozen=True)
class Net:
    layers: Callable[[], list[nn.Module]]
    input_shape: tuple[int, ...] = (2, 4, 6, 6)
    loss: Callable[[Tensor], Tensor] = _mean_square
    dtype: torch.dtype = torch.float32

    @property
    def tolerance(self) -> float:
        """How far a loss may be from the CPU's, relative to it."""
        return 5e-2 if self.dtype == torch.bfloat16 else 1e-4

    def trainer(
        self, device: torch.device | str, optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    ) -> Callable[[], Tensor]:
        """A function that takes one step and returns its loss, from the same start on every device."""
        torch.manual_seed(0)
        model = nn.Sequential(*self.layers()).to(device, self.dtype)
        batch = torch.randn(self.input_shape).to(device, self.dtype)
        stepper = optimizer(model.parameters(), lr=0.01)

        def loss() -> Tensor:
            stepper.zero_grad()
            value = self.loss(model(batch))
            value.backward()
            return value.detach()

        return lambda: stepper.step(loss)


def _between_convolutions(*layers: Callable[[], nn.Module]) -> Net:
    return Net(lambda: [nn.Conv2d(4, 4, 3, padding=1, bias=False), *(make() for make in layers), nn.Conv2d(4, 4, 1)])


def _transformer(dtype: torch.dtype) -> Net:
    return Net(lambda: [nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)], (2, 5, 8), dtype=dtype)


def _recurrent(kind: type[nn.Module]) -> Net:
    return Net(lambda: [kind(4, 6, 2, bidirectional=True), Apply(lambda result: result[0])], (3, 2, 4))


def _rank_7(x: Tensor) -> Tensor:
    return (x.view(2, 2, 2, 1, 6, 2, 3) * x.view(2, 2, 1, 2, 6, 2, 3)).sum((2, 5)).view(2, 4, 6, 3)


def _warp(x: Tensor) -> Tensor:
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


def _labels(scores: Tensor) -> Tensor:
    return torch.arange(len(scores), device=scores.device)


NETS = {
    "batch norm": _between_convolutions(lambda: nn.BatchNorm2d(4), nn.ReLU, lambda: nn.MaxPool2d(2)),
    "group norm, SiLU": _between_convolutions(lambda: nn.GroupNorm(2, 4), nn.SiLU),
    "PReLU, bilinear": _between_convolutions(lambda: nn.PReLU(4), lambda: nn.Upsample(None, 2, "bilinear")),
    "ELU": _between_convolutions(nn.ELU),
    "Mish": _between_convolutions(nn.Mish),
    "roll, flip": _between_convolutions(lambda: Apply(lambda x: x.roll((1, -2), (2, 3)).flip(-1))),
    "transformer": _transformer(torch.float32),
    "transformer, bfloat16": _transformer(torch.bfloat16),
    "LSTM": _recurrent(nn.LSTM),
    "GRU": _recurrent(nn.GRU),
    "conv3d": Net(
        lambda: [nn.Conv3d(2, 4, 3, padding=1), nn.MaxPool3d(2), nn.ConvTranspose3d(4, 2, 2, 2)], (2, 2, 4, 4, 4)
    ),
    "rank 7": _between_convolutions(lambda: Apply(_rank_7)),
    "grid_sample": _between_convolutions(lambda: Apply(_warp)),
    "BCE": Net(
        lambda: [nn.Linear(4, 4), nn.Sigmoid()],
        (3, 4),
        lambda p: functional.binary_cross_entropy(p, torch.full_like(p, 0.25)),
    ),
    "embedding, cross entropy": Net(
        lambda: [Apply(lambda x: x.argmax(1)), nn.Embedding(4, 6), nn.Linear(6, 8)],
        (8, 4),
        lambda scores: functional.cross_entropy(scores, _labels(scores)),
    ),
}
