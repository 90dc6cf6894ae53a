"""The loss of a classifier, without a gather."""

from __future__ import annotations

import functools

from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.rewrites.basics import arange, where
from autoshim.rewrites.losses import nll_loss


def _selected(rows: Tensor, classes: Tensor) -> Tensor:
    return where(classes == arange(rows.shape[1], classes).view(-1, 1), rows, 0).sum(1, keepdim=True)


implements("nll_loss_forward", "nll_loss2d_forward", backend="dlprim")(functools.partial(nll_loss, pick=_selected))
