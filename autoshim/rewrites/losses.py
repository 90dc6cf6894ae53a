"""Loss functions and their gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import (
    arange,
    clamp_max,
    clamp_min,
    constant,
    flatten_around,
    indicator,
    one_minus,
    promote,
    require_floating,
    upcast,
    where,
)

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _spread(grad: Tensor, losses: Tensor, reduction: int) -> Tensor:
    """The gradient of each loss before `_reduced`."""
    return upcast(grad) / losses.numel() if reduction == _MEAN else upcast(grad)


def _rows_and_targets(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The scores as (batch, class, place), and the targets as (batch, 1, place)."""
    rows = flatten_around(scores, min(scores.dim() - 1, 1))
    return rows, target.long().reshape(len(rows), 1, -1)


def _classes(scores: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores as (batch, class, place), a mask of the counted targets, and the targets with 0 if ignored."""
    scores, target = _rows_and_targets(scores, target)
    counted = target != constant(ignore_index, target)
    return scores, counted, where(counted, target, 0)


def _weights(weight: Tensor | None, counted: Tensor, classes: Tensor, dtype: torch.dtype) -> Tensor:
    if weight is None:
        return indicator(counted, dtype)
    return where(counted, weight.to(dtype).index_select(0, classes.view(-1)).view(classes.shape), 0)


def _gathered(rows: Tensor, classes: Tensor) -> Tensor:
    return rows.gather(1, classes)


@implements("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    pick: Callable[[Tensor, Tensor], Tensor] = _gathered,
) -> tuple[Tensor, Tensor]:
    require_floating(scores)
    rows, counted, classes = _classes(scores, target, ignore_index)
    if weight is not None and weight.shape != rows.shape[1:2]:
        raise Unservable("there must be a weight for each class")
    terms = where(counted, upcast(pick(rows, classes)), 0)
    is_unreduced = reduction == _NONE and scores.dim() > 1
    if weight is not None or not is_unreduced:
        weights = _weights(weight, counted, classes, terms.dtype)
    if weight is not None:
        terms *= weights
    if is_unreduced:
        return terms.neg_().view(target.shape), terms.new_zeros(())
    total, loss = weights.sum(), terms.sum().neg_()
    return loss.div_(total) if reduction == _MEAN else loss, total


@implements("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    rows, target = _rows_and_targets(scores, target)
    pulls = upcast(grad).reshape(target.shape if reduction == _NONE else ()).neg()
    # In the usual case the comparison below is enough, since an ignored target equals no class.
    if weight is None and not 0 <= ignore_index < rows.shape[1] and (reduction != _MEAN or scores.itemsize > 2):
        pulls = pulls.div_(total_weight) if reduction == _MEAN else pulls
    else:
        _, counted, classes = _classes(scores, target, ignore_index)
        weights = _weights(weight, counted, classes, pulls.dtype)
        if reduction == _MEAN:
            pulls /= weights.sum()  # `total_weight` overflows in half.
        pulls = where(counted, pulls * weights, 0)
    return where(target == arange(rows.shape[1], target).view(-1, 1), pulls.to(scores.dtype), 0).view(scores.shape)


@implements("binary_cross_entropy")
def binary_cross_entropy(p: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    if p.dtype != target.dtype or not p.is_floating_point() or p.numel() != target.numel():
        raise Unservable("the targets do not match the probabilities")
    p, target = upcast(p), upcast(target).reshape(p.shape)
    losses = clamp_min(p.neg().log1p(), -100).mul_(target - 1).sub_(clamp_min(p.log(), -100).mul_(target))
    return _reduced(losses if weight is None else losses * upcast(weight), reduction)


@implements("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Tensor, p: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    p, target = upcast(p), upcast(target).reshape(p.shape)
    slopes = _spread(grad, p, reduction) * (p - target) / clamp_min(p * one_minus(p), 1e-12)
    return slopes if weight is None else slopes * upcast(weight)


@implements("mse_loss")
def mse_loss(value: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = torch.sub(*promote(value, target))
    return _reduced(error * error, reduction)


@implements("huber_loss")
def huber_loss(value: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = torch.sub(*promote(value, target)).abs()
    near = clamp_max(error, delta)
    return _reduced(near * error.sub(near, alpha=0.5), reduction)


@implements("huber_loss_backward")
def huber_loss_backward(grad: Tensor, value: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = torch.sub(*promote(value, target))
    return clamp_max(clamp_min(error, -delta), delta) * _spread(grad, value, reduction)


@implements("smooth_l1_loss")
def smooth_l1_loss(value: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta == 0:
        return _reduced(torch.sub(*promote(value, target)).abs(), reduction)
    return huber_loss(value, target, reduction, beta) / beta


@implements("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Tensor, value: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta == 0:
        return torch.sub(*promote(value, target)).sign() * _spread(grad, value, reduction)
    return huber_loss_backward(grad, value, target, reduction, beta) / beta
