"""The fused optimizers and `GradScaler`'s two ops. The other optimizers are made of plain arithmetic and `lerp`.

Each op computes every new value before it writes any, so a failure leaves the tensors unchanged.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.rewrites.basics import Operand, clamp_min, indicator, item, one_minus, upcast, where


def _commit(updates: Iterable[tuple[Tensor, Tensor]], found_inf: Tensor | None = None) -> None:
    """Give each tensor its new value, unless the step is skipped for an overflow."""
    values = [
        (old, new if found_inf is None else torch.where(found_inf.view(()) == 1, upcast(old), new))
        for old, new in updates
    ]
    for tensor, value in values:
        tensor.copy_(value)


def _rate(lr: Operand) -> Operand:
    return lr if isinstance(lr, Tensor) and not lr.is_cpu else item(lr)


def _descent(grad: Tensor, grad_scale: Tensor | None, maximize: bool, updates: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The unscaled gradient, negated if `maximize`. Writing it back to `grad` is added to `updates`."""
    unscaled = upcast(grad)
    if grad_scale is not None:
        unscaled = unscaled / grad_scale.view(())
        updates.append((grad, unscaled))
    return -unscaled if maximize else unscaled


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    return one_minus((step * math.log(beta)).exp()) if beta else torch.ones_like(step)


def _adam(
    decoupled: bool,
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    max_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    updates: list[tuple[Tensor, Tensor]] = []
    for i, step in enumerate(steps):
        param, grad = upcast(params[i]), _descent(grads[i], grad_scale, maximize, updates)
        if weight_decay and decoupled:
            param = param - param * (_rate(lr) * weight_decay)
        elif weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        mean = (upcast(means[i]) * beta1).add_(grad, alpha=1 - beta1)
        square = (upcast(squares[i]) * beta2).addcmul_(grad, grad, value=1 - beta2)
        updates += [(means[i], mean), (squares[i], square)]
        if amsgrad:
            square = clamp_min(square, upcast(max_squares[i]))
            updates.append((max_squares[i], square))
        spread = (square / _bias_correction(beta2, step)).sqrt() + eps
        updates.append((params[i], param - mean / spread * (_bias_correction(beta1, step).reciprocal() * _rate(lr))))
    _commit(updates, found_inf)


implements("_fused_adam_", "_fused_adam_.tensor_lr")(functools.partial(_adam, False))
implements("_fused_adamw_", "_fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@implements("_fused_sgd_", "_fused_sgd_.tensor_lr")
def sgd(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    updates: list[tuple[Tensor, Tensor]] = []
    for i, param in enumerate(params):
        grad = _descent(grads[i], grad_scale, maximize, updates)
        if weight_decay:
            grad = grad.add(upcast(param), alpha=weight_decay)
        if momentum:
            velocity = grad if is_first_step else (upcast(velocities[i]) * momentum).add_(grad, alpha=1 - dampening)
            updates.append((velocities[i], velocity))
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        updates.append((param, upcast(param) - grad * _rate(lr)))
    _commit(updates, found_inf)


@implements("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    found = found_inf
    for grad in grads:
        found = where(indicator(grad.isnan() | grad.isinf()).sum() > 0, 1, found)
    _commit([(found_inf, found), *((grad, upcast(grad) * inv_scale.view(())) for grad in grads)])


@implements("_amp_update_scale_")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth_factor: float, backoff_factor: float, growth_interval: int
) -> Tensor:
    overflowed, longer, grown = found_inf.view(scale.shape) != 0, streak + 1, scale * growth_factor
    is_due = longer == growth_interval
    kept = torch.where(is_due & ~grown.isinf(), grown, scale)
    _commit(
        [
            (scale, torch.where(overflowed, scale * backoff_factor, kept)),
            (streak, where(overflowed | is_due, 0, longer)),
        ]
    )
    return scale
