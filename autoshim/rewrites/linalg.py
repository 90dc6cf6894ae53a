"""Solves, inverses and determinants of small matrices, a column at a time for the whole batch.

Factors and pivots follow LAPACK's conventions, so any op accepts those of another, on the device or on the CPU.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim._torch.linalg import solve_factors_the_transpose
from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.ops.call import Call
from autoshim.rewrites.basics import indicator, joined, padded, where
from autoshim.rewrites.tables import table
from autoshim.rewrites.taps import cpu_arange

#: The largest matrix order that is handled. Each column takes some twenty kernels, so beyond this the CPU is far
#: quicker.
MAX_ORDER = 16


def _is_small(call: Call) -> bool:
    """Square float32 matrices up to 16 by 16, with pivoting and no `check_errors`."""
    arguments = call.arguments
    matrices = next(arguments[name] for name in ("A", "LU", "LU_data", "self") if name in arguments)
    is_plain = arguments.get("pivot", True) and not arguments.get("check_errors")
    is_square = matrices.dim() >= 2 and matrices.shape[-2] == matrices.shape[-1] <= MAX_ORDER
    return is_plain and is_square and matrices.dtype == torch.float32


def _rows(order: int) -> Tensor:
    return cpu_arange(order).view(1, -1, 1)


def _index(step: int) -> Tensor:
    return cpu_arange(step + 1)[step:]


def _is_row(order: int, step: int) -> Tensor:
    return _rows(order) == step


def _is_after(width: int, step: int) -> Tensor:
    return cpu_arange(width).view(1, 1, -1) > step


def _by_row(order: int, step: int, before: float, rest: float) -> Tensor:
    return torch.where(_rows(order) < step, before, rest)


def _identity(order: int) -> Tensor:
    return torch.eye(order, device="cpu").unsqueeze(0)


def _is_below_the_diagonal(order: int) -> Tensor:
    return _rows(order) > _rows(order).mT


def _flat(matrices: Tensor, batch: torch.Size | None = None) -> Tensor:
    """Broadcast to `batch`, and flatten that to one axis."""
    matrices = matrices if batch is None or batch == matrices.shape[:-2] else matrices.expand(*batch, -1, -1)
    return matrices.reshape(-1, *matrices.shape[-2:])


def _batch(matrices: Tensor, right: Tensor) -> torch.Size:
    return torch.broadcast_shapes(matrices.shape[:-2], right.shape[:-2])


def _first_largest(column: Tensor) -> Tensor:
    """The index of the first maximum. It uses the backend's own `argmax`, which is safe as the values hold no NaN."""
    return natively("argmax", column, 1, True)


def _info(failed: Tensor, batch: torch.Size) -> Tensor:
    """LAPACK's `info`: the position of the first failure, counted from 1, or 0 if there is none."""
    return _first_largest(padded(indicator(failed), 1, 1, 0, 0.5)).int().view(batch)


class _Eliminated(NamedTuple):
    """The results of Gauss-Jordan elimination. Every tensor has one batch axis."""

    matrices: Tensor  #: The reduced matrices. Their right-hand columns, divided by `diagonal`, are the solution.
    pivot_rows: list[Tensor]
    pivots: list[Tensor]
    diagonal: Tensor  #: The diagonal of U, as a column.

    @property
    def solution(self) -> Tensor:
        return self.matrices[:, :, len(self.pivots) :] / self.diagonal

    def factors(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The LU factors and pivots of the input of this `shape`, whose matrices come first in the batch."""
        count, order = math.prod(shape[:-2]), shape[-1]
        rows, divisors = joined(self.pivot_rows, 1), where(self.diagonal == 0, 1, self.diagonal).mT
        rows = rows[:, :, :order]
        lu = torch.where(table(rows, _is_below_the_diagonal, order), rows / divisors, rows)
        pivots = (joined(self.pivots, 1).float() + 1).int()
        return lu[:count].reshape(shape), pivots[:count].reshape(shape[:-1])

    def info(self, batch: torch.Size) -> Tensor:
        return _info(self.diagonal[: math.prod(batch)] == 0, batch)

    @property
    def signs(self) -> Tensor:
        """For each step, -1 if it exchanged two rows, and otherwise 1."""
        is_kept = joined(self.pivots, 1) == table(self.diagonal, _rows, len(self.pivots))
        return indicator(is_kept) * 2 - 1


def _eliminate(matrices: Tensor) -> _Eliminated:
    """Gauss-Jordan elimination with partial pivoting. Any columns beyond the square are right-hand sides."""
    (count, order, width), pivot_rows, pivots, diagonal = matrices.shape, [], [], []
    for step in range(order):
        index = table(matrices, _index, step)
        sizes = matrices.index_select(2, index).abs()
        is_candidate = sizes > table(sizes, _by_row, order, step, math.inf, -1.0)
        pivots.append(_first_largest(where(is_candidate, sizes, table(sizes, _by_row, order, step, -2.0, -1.0))))
        pivot_rows.append(matrices.gather(1, pivots[-1].expand(count, 1, width)))
        diagonal.append(pivot_rows[-1].index_select(2, index))
        matrices = where(pivots[-1] == table(matrices, _rows, order), matrices.index_select(1, index), matrices)
        multipliers = matrices.index_select(2, index) / where(diagonal[-1] == 0, 1, diagonal[-1])
        reduced = where(table(matrices, _is_after, width, step), matrices - multipliers * pivot_rows[-1], matrices)
        matrices = where(table(matrices, _is_row, order, step), pivot_rows[-1], reduced)
    return _Eliminated(matrices, pivot_rows, pivots, joined(diagonal, 1))


@implements("linalg_inv_ex", when=_is_small)
def inv(matrices: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    flat = _flat(matrices)
    done = _eliminate(torch.cat([flat, table(flat, _identity, flat.shape[1]).expand(flat.shape)], 2))
    return done.solution.reshape(matrices.shape), done.info(matrices.shape[:-2])


@implements("linalg_lu_factor_ex", when=_is_small)
def lu_factor(matrices: Tensor, pivot: bool, check_errors: bool) -> tuple[Tensor, ...]:
    done = _eliminate(_flat(matrices))
    return *done.factors(matrices.shape), done.info(matrices.shape[:-2])


@implements("_linalg_solve_ex", when=_is_small)
def solve(matrices: Tensor, right: Tensor, left: bool, check_errors: bool) -> tuple[Tensor, ...]:
    is_vector = right.dim() == 1 or right.shape == matrices.shape[:-1]
    columns = right.unsqueeze(-1) if is_vector else right if left else right.mT
    batch, saves_transpose = _batch(matrices, columns), matrices.is_contiguous() and solve_factors_the_transpose()
    systems = torch.cat([_flat(matrices if left else matrices.mT, batch), _flat(columns, batch)], 2)
    count = len(systems)
    if batch != matrices.shape[:-2] or saves_transpose == left:
        # The backward formula needs the LU factors of other matrices than those solved, so prepend those to the batch.
        saved = padded(_flat(matrices.mT if saves_transpose else matrices), 2, 0, columns.shape[-1])
        systems = torch.cat([saved, systems])
    done = _eliminate(systems)
    result = done.solution[-count:].reshape(*batch, *columns.shape[-2:])
    result = result.squeeze(-1) if is_vector else result if left else result.mT
    return result, *done.factors(matrices.shape), done.info(matrices.shape[:-2])


def _eliminate_for_det(matrices: Tensor) -> _Eliminated:
    """Eliminate for a determinant.

    A contiguous matrix is transposed first, since PyTorch's backward formulas then expect the LU factors of the
    transpose.
    """
    return _eliminate(_flat(matrices.mT if matrices.is_contiguous() else matrices))


@implements("_linalg_det", when=_is_small)
def det(matrices: Tensor) -> tuple[Tensor, ...]:
    done = _eliminate_for_det(matrices)
    return (done.diagonal * done.signs).prod(1).view(matrices.shape[:-2]), *done.factors(matrices.shape)


@implements("_linalg_slogdet", when=_is_small)
def slogdet(matrices: Tensor) -> tuple[Tensor, ...]:
    done, batch = _eliminate_for_det(matrices), matrices.shape[:-2]
    sign, size = (done.diagonal.sign() * done.signs).prod(1), done.diagonal.abs().log().sum(1)
    return sign.view(batch), size.view(batch), *done.factors(matrices.shape)


def _substitute(matrices: Tensor, right: Tensor, upper: bool, unitriangular: bool) -> Tensor:
    """Solve triangular systems that have one batch axis. The other triangle has no effect."""
    order, solved = matrices.shape[-1], []
    for step in reversed(range(order)) if upper else range(order):
        index = table(matrices, _index, step)
        row, column = right.index_select(1, index), matrices.index_select(2, index)
        solved.append(row if unitriangular else row / column.index_select(1, index))
        if len(solved) < order:
            right = right - column * solved[-1]
    return torch.cat(solved[::-1] if upper else solved, 1)


@implements("linalg_solve_triangular", when=_is_small)
def solve_triangular(matrices: Tensor, right: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    if not left:
        return solve_triangular(matrices.mT, right.mT, not upper, True, unitriangular).mT
    batch = _batch(matrices, right)
    result = _substitute(_flat(matrices, batch), _flat(right, batch), upper, unitriangular)
    return result.view(*batch, *right.shape[-2:])


def _row_order(pivots: Tensor) -> Tensor:
    """Convert LAPACK pivots to a permutation: for each row of the factors, the index of the original row."""
    taken = (pivots.reshape(-1, pivots.shape[-1], 1).float() - 1).long()
    rows = table(taken, _rows, taken.shape[1])
    order = rows.expand(taken.shape)
    for step in range(taken.shape[1]):
        index = table(taken, _index, step)
        other = taken.index_select(1, index)
        order = order.gather(1, where(rows == index, other, where(rows == other, index, rows)))
    return order.view(*pivots.shape, 1)


@implements("linalg_lu_solve", when=_is_small)
def lu_solve(lu: Tensor, pivots: Tensor, right: Tensor, left: bool, adjoint: bool) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, right.mT, True, not adjoint).mT
    batch = _batch(lu, right)
    lu, result = _flat(lu, batch), _flat(right, batch)
    order = _flat(_row_order(pivots), batch).expand(result.shape)
    if adjoint:
        result = _substitute(lu.mT, _substitute(lu.mT, result, False, False), True, True)
        result = result.scatter(1, order, result)
    else:
        result = _substitute(lu, _substitute(lu, result.gather(1, order), False, True), True, False)
    return result.view(*batch, *right.shape[-2:])


@implements("lu_unpack", when=_is_small)
def lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool, unpack_pivots: bool) -> tuple[Tensor, ...]:
    flat, order = _flat(lu), lu.shape[-1]
    is_below, parts = table(flat, _is_below_the_diagonal, order), [lu.new_empty(0) for _ in range(3)]
    if unpack_pivots:
        parts[0] = indicator(_flat(_row_order(pivots)).mT == table(flat, _rows, order)).reshape(lu.shape)
    if unpack_data:
        parts[1] = where(is_below, flat, table(flat, _identity, order)).reshape(lu.shape)
        parts[2] = where(is_below, 0, flat).reshape(lu.shape)
    return tuple(parts)


@implements("linalg_cholesky_ex", when=_is_small)
def cholesky(matrices: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    rest, order, columns, roots = _flat(matrices.mT if upper else matrices), matrices.shape[-1], [], []
    for step in range(order):
        index = table(rest, _index, step)
        column = rest.index_select(2, index)
        roots.append(column.index_select(1, index).sqrt())
        columns.append(where(table(rest, _is_row, order, step), roots[-1], column / roots[-1]))
        rest = rest - columns[-1] * columns[-1].mT
    lower = where(table(rest, _is_below_the_diagonal, order).mT, 0, joined(columns, 2)).reshape(matrices.shape)
    return lower.mT if upper else lower, _info(~(joined(roots, 1) > 0), matrices.shape[:-2])


@implements("_cholesky_solve_helper", when=_is_small)
def cholesky_solve(right: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, right, False, True, False), True, True, False)
