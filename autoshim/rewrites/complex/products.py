"""Products of complex vectors and matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.rewrites import products
from autoshim.rewrites.complex.basics import as_complex, as_real, formula, times_i


@formula("mm", "bmm")
def product(first: Tensor, second: Tensor) -> Tensor:
    """A complex matrix product as one real one, with each element of `second` expanded to a 2 by 2 real block."""
    rows, columns = as_real(first).flatten(-2), as_real(second)
    blocks = torch.stack([columns.flatten(-2), times_i(columns).flatten(-2)], -2).flatten(-3, -2)
    return as_complex((rows @ blocks).unflatten(-1, (-1, 2)))


@formula("vdot")
def vdot(first: Tensor, second: Tensor) -> Tensor:
    return products.dot(first.conj_physical(), second)


# The real formulas of these ops use only products and sums, so they work for complex numbers too.
formula("addmm", "baddbmm")(products.addmm)
formula("addmv")(products.addmv)
formula("addbmm")(products.addbmm)
formula("dot")(products.dot)
formula("linalg_cross")(products.cross)
