"""`get_total_norm`, `clip_grads_with_norm_`, and the interface of selective activation checkpointing."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autoshim.backports.backporter import Backporter


def install(patcher: Backporter) -> None:
    def add_to_checkpoint(module: Any) -> None:
        for each in (CheckpointPolicy, create_selective_checkpoint_contexts):
            patcher.replace(module, each.__name__, each)

    patcher.after_import("torch.utils.checkpoint", add_to_checkpoint)
    for function in (get_total_norm, clip_grads_with_norm_):
        patcher.replace(torch.nn.utils, function.__name__, function)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@torch.no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of the tensors, taken as one vector."""
    norms = [torch.linalg.vector_norm(each, float(norm_type)) for each in _listed(tensors)]
    if not norms:
        return torch.tensor(0.0)
    total = torch.linalg.vector_norm(torch.stack([each.to(norms[0].device) for each in norms]), float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the total norm of order {norm_type} is non-finite, and error_if_nonfinite is set")
    return total


@torch.no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale gradients whose norm is `total_norm` so that it is at most `max_norm`."""
    factor = (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0)
    for parameter in _listed(parameters):
        if parameter.grad is not None:
            parameter.grad.mul_(factor.to(parameter.grad.device))


CheckpointPolicy = enum.Enum(
    "CheckpointPolicy", "MUST_SAVE PREFER_SAVE MUST_RECOMPUTE PREFER_RECOMPUTE", start=0, module=__name__
)


def create_selective_checkpoint_contexts(policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False) -> Any:
    """Contexts under which `checkpoint` recomputes every op. A policy only saves time, and changes no gradient."""
    return contextlib.nullcontext(), contextlib.nullcontext()
