"""Arguments from later torch releases: `DataLoader(in_order=)` and `pad_sequence(padding_side=)`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from autoshim.backports.backporter import Backporter

_pad_on_the_right = rnn.pad_sequence


def install(patcher: Backporter) -> None:
    patcher.extend(torch.utils.data.DataLoader, "__init__", _initialize_loader)
    patcher.replace_op(rnn, "pad_sequence", pad_sequence)


def _initialize_loader(original: Any, loader: Any, /, *args: Any, in_order: bool = True, **kwargs: Any) -> None:
    """Accept `in_order`. Batches always come in order, which `in_order=False` also allows."""
    loader.in_order = in_order
    original(loader, *args, **kwargs)


def pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if padding_side == "right":
        return _pad_on_the_right(sequences, batch_first, padding_value)
    if padding_side != "left":
        raise RuntimeError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
    return _pad_on_the_right([each.flip(0) for each in sequences], batch_first, padding_value).flip(int(batch_first))
