"""Writing rows in place. The plugin's `scatter_` makes a whole new tensor, and then copies that back."""

from __future__ import annotations

import functools

from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.backends.directml import aliasing
from autoshim.backends.directml.records import is_native, is_window, shares_a_buffer
from autoshim.dispatch.implementations import implements
from autoshim.rewrites.indexing import fills_rows, index_copy_, scatter_3d_
from autoshim.rewrites.subscripts import index_put_, overwrites_rows

# The plugin's `scatter.src_out` works in place if `out=` is another view of its input.
_scatter = dispatch.backend_kernel(ops.get("scatter.src_out").overload, "PrivateUse1")


def _write(rows: Tensor, index: Tensor, source: Tensor) -> Tensor:
    is_plain = is_native(rows) and not is_window(rows) and not shares_a_buffer(rows, source) and rows.itemsize < 8
    if not is_plain or source.shape[1] > rows.shape[1]:
        return scatter_3d_(rows, index, source)
    _scatter(rows, 1, index.expand(source.shape), source, out=aliasing.view(rows, rows.shape, rows.stride()))
    aliasing.announce_write(rows)
    return rows


implements("index_copy_", when=fills_rows, backend="directml")(functools.partial(index_copy_, write=_write))
implements("_index_put_impl_", when=overwrites_rows, backend="directml")(functools.partial(index_put_, write=_write))
