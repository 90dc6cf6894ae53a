"""`autoshim debug SCRIPT`: name the op behind a crash, and the rule that fixes it."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from autoshim import files
from autoshim.cli import program
from autoshim.launch import process


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = program.add_parser(subparsers, "debug", "name the op behind a crash, and the rule that fixes it")
    parser.add_argument("--repro", metavar="FILE", help="also save the script for a bug report")
    return parser


def main(args: argparse.Namespace) -> int:
    arguments = program.arguments(args)
    destination = program.output(args.repro, args)
    job = program.job(args, record=True)

    from autoshim.diagnosis.commands import supervisor

    attempt = supervisor.supervise(arguments, job, args.learn, args.max_runs)
    if attempt.crash is not None:
        source = supervisor.advise(attempt, offer_rule=not args.learn)
        if source is not None and destination is not None:
            files.write_text(destination, source)
    elif not args.learn:
        hint = "" if job.verify else " To look for wrong values, add --verify."
        print(
            f"autoshim: nothing crashed. The program's exit status was {attempt.ending.status}.{hint}", file=sys.stderr
        )
    if line := program.hint(job, attempt.ending, attempt.report):
        print(line, file=sys.stderr)
    # Unlike `run`, `debug` exits with a status and does not re-raise the signal that killed the program.
    return process.as_shell_status(attempt.status)
