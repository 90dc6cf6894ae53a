"""`table[index]` in one kernel. DirectML's gather takes int32 indices, and counts negative ones from the end."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.backends.directml import native
from autoshim.backends.directml.records import is_native
from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.ops.call import Call

_index_select = dispatch.backend_kernel(ops.get("index_select.out").overload, "PrivateUse1")


def _picks_rows(call: Call) -> bool:
    table, (index, *others) = call.arguments["self"], call.arguments["indices"] or [None]
    is_one_index = index is not None and not others and index.dtype in (torch.int32, torch.int64)
    return is_one_index and table.dim() > 0 and index.device == table.device and index.numel() * table.numel() > 0


@implements("index.Tensor", when=_picks_rows, backend="directml")
def look_up(table: Tensor, indices: list[Tensor]) -> Tensor:
    rows, index = table.reshape(len(table), -1), indices[0].reshape(-1)
    if not (is_native(rows) and is_native(index)):
        raise Unservable("an operand is a wrapper")
    result = native.empty((len(index), rows.shape[1]), table.dtype, table.device)
    return native.view(_index_select(rows, 0, index, out=result), (*indices[0].shape, *table.shape[1:]))
