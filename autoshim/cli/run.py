"""`autoshim run SCRIPT`: run a program with the shim on, and report the cost."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from autoshim.cli import program
from autoshim.errors import AutoshimError
from autoshim.launch import process
from autoshim.launch.job import Job
from autoshim.launch.saving import save_report
from autoshim.reporting import journal
from autoshim.reporting.report import Report


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = program.add_parser(subparsers, "run", "run a program with the shim on, and report the cost")
    add = parser.add_argument
    add("--strict", action="store_true", help="raise an error in place of any fallback to the CPU")
    add("--observe", action="store_true", help="change nothing, and only account for the backend's own fallbacks")
    add("--report", metavar="FILE", help="also write the report, as .json or .html")
    add("--full-report", action="store_true", help="at exit, print a row for every rerouted op in place of the summary")
    return parser


def main(args: argparse.Namespace) -> int:
    arguments = program.arguments(args)
    if args.observe and args.learn:
        raise AutoshimError("--learn cannot be combined with --observe, under which no rule takes effect")
    destination = program.output(args.report, args)
    job = program.job(args, strict=args.strict, observe=args.observe)

    if args.learn or job.verify:
        # The supervisor imports torch, which a plain run need not wait for.
        from autoshim.diagnosis.commands import supervisor

        attempt = supervisor.supervise(arguments, job, args.learn, args.max_runs)
        ending, report, status = attempt.ending, attempt.report, attempt.status
    else:
        ending, report = _run(arguments, job)
        status = ending.status

    hint = program.hint(job, ending, report)
    if report is not None and (report.rows or not (status or hint)):  # An empty report misleads after a failure.
        report.print(file=sys.stderr, full=args.full_report)
    if ending.crash and not args.learn:
        cure = f"To find the op, and rerun the program with a rule that avoids it:\n  {_debug(args)}"
        print(f"autoshim: the program died ({ending.crash}). {cure}", file=sys.stderr)
    if destination is not None:
        save_report(report or Report(), destination, completed=not ending.status and not ending.interrupted)
    if hint:
        print(hint, file=sys.stderr)
    return process.exit_status(status)


def _run(arguments: list[str], job: Job) -> tuple[process.Ending, Report | None]:
    with job.started() as started:
        return process.run(arguments, started), journal.read(Path(started.folder))


def _debug(args: argparse.Namespace) -> str:
    options = [word for name in ("policy", "device") for value in getattr(args, name) for word in (f"--{name}", value)]
    if args.as_cuda is not None:
        options.append(f"--as-cuda={args.as_cuda}".removesuffix("="))
    options += ["--no-builtin"] * args.no_builtin + ["--backports"] * args.backports
    return process.quoted(["autoshim", "debug", *options, "--learn", "autoshim.toml", *program.arguments(args)])
