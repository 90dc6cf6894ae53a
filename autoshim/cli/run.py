"""`autoshim run SCRIPT`: run a program with the shim on, and report the cost."""

from __future__ import annotations

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

from autoshim import files
from autoshim.cli import program
from autoshim.launch import journal, process
from autoshim.reporting.report import Report


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = program.add_parser(subparsers, "run", "run a program with the shim on, and report the cost")
    add = parser.add_argument
    add("--strict", action="store_true", help="raise in place of any trip to the CPU")
    add("--observe", action="store_true", help="change nothing, and only account for the backend's own fallbacks")
    add("--report", metavar="FILE", help="also write the report, as .json or .html")
    return parser


def main(args: argparse.Namespace) -> int:
    arguments = program.arguments(args)
    destination = files.require_writable(args.report) if args.report is not None else None
    job = program.job(args, strict=args.strict, observe=args.observe)
    with tempfile.TemporaryDirectory(prefix="autoshim-", ignore_cleanup_errors=True) as folder:
        ending = process.run(arguments, dataclasses.replace(job, folder=folder))
        report = journal.read(Path(folder))
    if report is not None:
        report.print(file=sys.stderr)
    if destination is not None:
        (report or Report()).save(destination)
    if ending.crash:
        print(f"autoshim: the program died of {ending.crash}. To find the op: autoshim debug ...", file=sys.stderr)
    return process.exit_status(ending.status)
