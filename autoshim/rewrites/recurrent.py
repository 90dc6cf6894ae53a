"""The fused LSTM and GRU cells, which PyTorch calls on every device but the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements

_sigmoid_backward = torch.ops.aten.sigmoid_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@implements("_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Tensor | None, hidden_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


@implements("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    i, f, g, o = gates.chunk(4, 1)
    squashed = cy.tanh()
    grad_c = _biased(_tanh_backward(grad_hy * o, squashed), grad_cy)
    of_i, of_f = _sigmoid_backward(grad_c * g, i), _sigmoid_backward(grad_c * cx, f)
    of_gates = torch.cat([of_i, of_f, _tanh_backward(grad_c * i, g), _sigmoid_backward(grad_hy * squashed, o)], 1)
    return of_gates, grad_c * f, of_gates.sum(0) if has_bias else None


@implements("_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Tensor | None, hidden_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


@implements("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hx, hidden_n = workspace.chunk(5, 1)
    of_hx = grad_hy * z
    of_n = _tanh_backward(grad_hy - of_hx, n)
    of_r, of_z = _sigmoid_backward(of_n * hidden_n, r), _sigmoid_backward(grad_hy * (hx - n), z)
    of_input, of_hidden = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return of_input, of_hidden, of_hx, *((of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None))
