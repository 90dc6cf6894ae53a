"""Writing a run's report over the one that an earlier run left."""

from __future__ import annotations

import sys
from pathlib import Path

from autoshim.reporting.report import Report


def save_report(report: Report, destination: Path, completed: bool) -> None:
    """A run that was cut short before it had anything to report leaves an existing file as it is."""
    if completed or report.rows or not destination.exists():
        report.save(destination)
    else:
        print(f"autoshim: the run ended with nothing to report, so {destination} was kept.", file=sys.stderr)
