"""What `run` and `debug` share: naming a program and its policies."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from autoshim import files
from autoshim.errors import AutoshimError
from autoshim.launch.job import Job


def add_parser(subparsers: Any, name: str, summary: str) -> argparse.ArgumentParser:
    usage = f"autoshim {name} [options] (SCRIPT | -m MODULE) [ARGS ...]"
    # Without abbreviations, no option of the script's can be mistaken for one of ours.
    parser = subparsers.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it goes to the script")
    add("--policy", action="append", default=[], metavar="FILE", help="a policy that comes before the shipped ones")
    add("--no-builtin", action="store_true", help="leave out the shipped policies")
    add("--device", action="append", default=[], metavar="D", help="serve cuda, mps or xpu, which are opt-in")
    return parser


def arguments(args: argparse.Namespace) -> list[str]:
    """What to give Python."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise AutoshimError("name a script to run, or a module after -m")
    if args.is_module:
        return ["-m", *program]
    if program[0] != "-" and not os.path.exists(program[0]):
        hint = " Leave it out: autoshim starts Python itself." if Path(program[0]).stem.startswith("python") else ""
        raise AutoshimError(f"can't open file {program[0]!r}: No such file or directory.{hint}")
    return program


def job(args: argparse.Namespace, **options: Any) -> Job:
    """The job that the options describe. A mistake in them is refused now, and not once the program has begun."""
    paths = tuple(map(str, files.policy_paths(args.policy)))
    devices: tuple[str, ...] = ()
    if paths or args.device:  # Checking needs torch, which is slow to import.
        from autoshim import api, policy

        policy.load(paths, builtin=False)
        devices = api.device_types(args.device)
    return Job(paths, not args.no_builtin, devices, **options)
