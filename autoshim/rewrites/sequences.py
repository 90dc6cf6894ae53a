"""`nn.LSTM` and `nn.GRU` over a whole sequence. These ops are composites, so their formulas run above autograd.

Only the hidden state is computed step by step. The input's projection, the gates' derivatives and the weights'
gradients are each computed once for all steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from autoshim._torch import dispatch
from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import arange, constant, one_minus, require_floating, upcast


def _lstm(inputs: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor, project: Tensor | None = None) -> Any:
    """Run an LSTM, where `inputs` is the input's projection at each step. Returns `h` and `c` for every step."""
    size, weight, hs, cs = c.shape[1], weight.t(), [], []
    for share in (inputs + bias).unbind():
        gates = h.mm(weight) + share
        opened = gates.sigmoid()
        c = opened.narrow(1, size, size) * c + opened.narrow(1, 0, size) * gates.narrow(1, 2 * size, size).tanh()
        h = opened.narrow(1, 3 * size, size) * c.tanh()
        h = h if project is None else linear(h, project)
        hs.append(h)
        cs.append(c)
    return torch.stack(hs), torch.stack(cs)


def _lstm_backward(grads: Any, inputs: Tensor, hidden: Tensor, weight: Tensor, before: Any, after: Any) -> Any:
    """Return the gradients of `inputs`, `hidden` (the state's projection), and the initial `h` and `c`."""
    i, f, g, o = (inputs + hidden).chunk(4, 2)
    i, f, g, o, squashed = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid(), after[1].tanh()
    slopes = [g * (i - i * i), before[1] * (f - f * f), i - i * g * g, squashed * (o - o * o)]
    steps = (*grads, o - o * squashed * squashed, f, torch.stack(slopes, 2))
    del i, g, o, squashed, slopes
    is_output_gate = (arange(4, inputs, torch.float32) == 3).view(4, 1)
    of_h, of_c, of_gates = constant(0, inputs), constant(0, inputs), []
    for from_h, from_c, through_h, forget, slope in reversed(
        list(zip(*(each.unbind() for each in steps), strict=True))
    ):
        of_h = from_h + of_h
        of_c = (of_h * through_h).add_(of_c).add_(from_c)
        of_gates.append(torch.where(is_output_gate, of_h.unsqueeze(1), of_c.unsqueeze(1)).mul_(slope).flatten(1))
        of_h, of_c = of_gates[-1].mm(weight), of_c * forget
    of_both = torch.stack(of_gates[::-1])
    return of_both, of_both, of_h, of_c


def _gru(inputs: Tensor, weight: Tensor, bias: Tensor, h: Tensor) -> Any:
    size, weight, hs = h.shape[1], weight.t(), []
    for for_gates, for_new in zip(*(each.unbind() for each in inputs.split(2 * size, 2)), strict=True):
        hidden = h.mm(weight) + bias
        opened = (hidden.narrow(1, 0, 2 * size) + for_gates).sigmoid()
        new = (opened.narrow(1, 0, size) * hidden.narrow(1, 2 * size, size) + for_new).tanh()
        h = opened.narrow(1, size, size) * (h - new) + new
        hs.append(h)
    return (torch.stack(hs),)


def _gru_backward(grads: Any, inputs: Tensor, hidden: Tensor, weight: Tensor, before: Any, after: Any) -> Any:
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = inputs.chunk(3, 2), hidden.chunk(3, 2)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    slope_n = one_minus(z) * one_minus(n * n)
    slope_r, slope_z = slope_n * hidden_n * (r - r * r), (before[0] - n) * (z - z * z)
    slopes = torch.stack([slope_r, slope_z, slope_n * r], 2)
    of_h, of_hs = constant(0, inputs), []
    for from_h, update, slope in reversed(list(zip(grads[0].unbind(), z.unbind(), slopes.unbind(), strict=True))):
        of_hs.append((from_h + of_h).unsqueeze(1))
        of_h = (of_hs[-1] * slope).flatten(1).mm(weight).add_(of_hs[-1].squeeze(1) * update)
    of_all = torch.stack(of_hs[::-1])
    return (of_all * torch.stack([slope_r, slope_z, slope_n], 2)).flatten(2), (of_all * slopes).flatten(2), of_h


class _Kind(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


class _Steps(torch.autograd.Function):
    """One direction of one layer. It saves only the states, from which backward computes all the gates again."""

    @staticmethod
    def forward(ctx: Any, kind: _Kind, *arguments: Tensor) -> Any:
        states = kind.forward(*arguments)
        ctx.kind, ctx.count = kind, len(arguments)
        ctx.save_for_backward(*arguments, *states)
        return states

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors
        arguments, after = saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled():  # For a second derivative, autograd has to see each step.
            leaves = [
                each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in arguments
            ]
            return None, *torch.autograd.grad(ctx.kind.forward(*leaves), leaves, grads, create_graph=True)
        inputs, weight, bias, *first = arguments
        before = [torch.cat([start.unsqueeze(0), rest[:-1]]) for start, rest in zip(first, after, strict=True)]
        of_inputs, of_hidden, *of_first = ctx.kind.backward(
            grads, inputs, linear(before[0], weight, bias), weight, before, after
        )
        of_hidden = of_hidden.flatten(0, 1)
        return None, of_inputs, of_hidden.t().mm(before[0].flatten(0, 1)), of_hidden.sum(0), *of_first


def _direction(kind: _Kind, x: Tensor, first: list[Tensor], weights: Sequence[Tensor], has_biases: bool) -> Any:
    of_input, of_state, *rest = map(upcast, weights)
    input_bias, state_bias = rest[:2] if has_biases else (None, of_state.new_zeros(len(of_state)))
    projection = rest[2 * has_biases :]
    arguments = linear(x, of_input, input_bias), of_state, state_bias, *first, *projection
    # `_Steps` has no rule for forward-mode AD or `torch.func`, and under autocast its two passes would differ in dtype.
    is_plain = not projection and not torch.is_autocast_enabled(x.device.type) and not dispatch.is_transformed()
    return _Steps.apply(kind, *arguments) if is_plain else kind.forward(*arguments)


def _network(
    kind: _Kind,
    sequence: Tensor,
    states: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    require_floating(sequence)
    states, directions = [states] if isinstance(states, Tensor) else states, 1 + bidirectional
    if sequence.dim() != 3 or any(
        each.shape[:2] != (layers * directions, sequence.shape[not batch_first]) for each in states
    ):
        raise Unservable("the states do not match the sequence")
    x, count, last = upcast(sequence.transpose(0, 1) if batch_first else sequence), len(weights) // len(states[0]), []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train) if layer and dropout and train else x, []
        for direction in range(directions):
            at = layer * directions + direction
            first, own = [upcast(each[at]) for each in states], weights[at * count : (at + 1) * count]
            steps = _direction(kind, x.flip(0) if direction else x, first, own, has_biases)
            outputs.append(steps[0].flip(0) if direction else steps[0])
            last.append([each[-1] for each in steps])
        x = torch.cat(outputs, 2)  # `cat` copies even a single output, which the program may mutate and backward needs.
    finals = (torch.stack(each) for each in zip(*last, strict=True))
    return tuple(each.to(sequence.dtype) for each in (x.transpose(0, 1) if batch_first else x, *finals))


implements("lstm.input")(functools.partial(_network, _Kind(_lstm, _lstm_backward)))
implements("gru.input")(functools.partial(_network, _Kind(_gru, _gru_backward)))
