"""`autoshim report FILE [OTHER]`: draw a saved report, or what changed between two."""

from __future__ import annotations

import argparse
import sys
from typing import Any


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("report", help="show a saved report, or what changed between two")
    parser.add_argument("file", help="a report saved as JSON")
    parser.add_argument("other", nargs="?", help="a later report to compare it with")
    parser.add_argument("--by", choices=("op", "line"), default="op", help="a row for each op, or for each line")
    parser.add_argument("--save", metavar="FILE", help="write the last report named as .html or .json")
    return parser


def main(args: argparse.Namespace) -> int:
    from autoshim.reporting import terminal
    from autoshim.reporting.report import Report

    report = Report.load(args.file)
    if args.other is None:
        report.print(args.by)
    else:
        before, report = report, Report.load(args.other)
        terminal.show(terminal.changes(before.to_dict(), report.to_dict()), sys.stdout)
    if args.save:
        report.save(args.save)
    return 0
