"""Forward-mode AD through recurrent layers.

On every device but the CPU, PyTorch builds LSTMs and GRUs from two fused cells, which have no forward derivative. The
formulas of those cells are made of ops that have one, so they are run above autograd under forward-mode AD.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch import hooks
from autoshim.rewrites import recurrent
from autoshim.routing.installation import Installation

_FORMULAS = {"aten::_thnn_fused_lstm_cell": recurrent.lstm_cell, "aten::_thnn_fused_gru_cell": recurrent.gru_cell}


def install(installation: Installation) -> None:
    for name, formula in _FORMULAS.items():
        decomposed, fused = functools.partial(_decomposed, formula), hooks.kernel_at(ops.get(name), dispatch.AUTOGRAD)
        installation.register_at(
            name, f"Autograd{installation.backend.key}", functools.partial(_cell, decomposed, fused)
        )
        # On torch 2.4, the tensor wrappers of `torch.func` lose an out-of-tree backend's dispatch key, and so dispatch
        # to AutogradOther.
        installation.register_at(name, "AutogradOther", decomposed)


def _cell(decomposed: Kernel, fused: Kernel, /, *args: Tensor | None) -> Any:
    return (decomposed if dispatch.is_transformed() else fused)(*args)


def _decomposed(formula: Kernel, /, *args: Tensor | None) -> Any:
    return formula(*(*args, None, None)[:5])  # The dispatcher leaves out absent biases.
