"""The cost of one region of a program."""

from __future__ import annotations

from types import TracebackType

from autoshim.errors import AutoshimError, BudgetError
from autoshim.reporting.ledger import Ledger, Totals
from autoshim.reporting.report import Report


class Profile:
    """Counts the reroutes of every thread while its `with` block runs."""

    def __init__(self, ledger: Ledger, max_cpu_calls: int | None, max_bytes_to_host: int | None) -> None:
        self._ledger = ledger
        self._max_cpu_calls = max_cpu_calls
        self._max_bytes_to_host = max_bytes_to_host
        self._totals: Totals | None = None
        self._final: Report | None = None

    def __enter__(self) -> Profile:
        self._totals, self._final = self._ledger.open(), None
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        assert self._totals is not None
        self._ledger.close(self._totals)
        self._final = self._ledger.report(self._totals)
        if error is None:
            self._check_budget(self._final)

    @property
    def report(self) -> Report:
        """The region's cost; inside the block, its cost so far."""
        if self._totals is None:
            raise AutoshimError("a profile counts only inside `with autoshim.profile() as p:`")
        return self._final or self._ledger.report(self._totals)

    def _check_budget(self, report: Report) -> None:
        budgets = (
            (report.cpu_calls, self._max_cpu_calls, "calls ran on the CPU"),
            (report.bytes_to_host, self._max_bytes_to_host, "bytes went to the host"),
        )
        for spent, limit, what in budgets:
            if limit is not None and not report.backends:
                raise AutoshimError("a budget cannot be checked: no backend is being served. Call autoshim.enable().")
            if limit is not None and spent > limit:
                raise BudgetError(f"{spent} {what}, and the budget is {limit}.\n{report}")
