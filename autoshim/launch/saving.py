"""Writing a run's report over the one that an earlier run left."""

from __future__ import annotations

import sys
from pathlib import Path

from autoshim.reporting.report import Report


def save_report(report: Report, destination: Path, completed: bool) -> None:
    """Save the report. An existing file is kept if the run ended early with nothing to report."""
    if completed or report.rows or not destination.exists():
        report.save(destination)
    else:
        print(f"autoshim: the run ended with nothing to report, so {destination} was kept.", file=sys.stderr)
