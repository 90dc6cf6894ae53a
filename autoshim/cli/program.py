"""The options that `run` and `debug` share: the program, its policies, `--verify` and `--learn`."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from pathlib import Path
from typing import Any

from autoshim import files
from autoshim.backends import discovery
from autoshim.cli.options import add_policies, number
from autoshim.errors import AutoshimError
from autoshim.launch import process
from autoshim.launch.job import Job
from autoshim.launch.process import Ending
from autoshim.reporting.report import Report

_AS_CUDA = "--as-cuda"
_EMBEDDED = (
    "autoshim: this embedded Python does not load autoshim.pth, so a process that the program starts through a shell, "
    "a launcher or os.exec runs without the shim. To reach those too, install autoshim with this Python's pip, and "
    "put the line `import site` in its ._pth file."
)


def add_parser(subparsers: Any, name: str, summary: str) -> argparse.ArgumentParser:
    usage = f"autoshim {name} [options] (SCRIPT | -m MODULE) [ARGS ...]"
    # Without abbreviations, no option of the script's can be mistaken for one of ours.
    parser = subparsers.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it goes to the script")
    add_policies(parser)
    add("--device", action="append", default=[], metavar="D", help="serve cuda, mps or xpu, which are opt-in")
    add(_AS_CUDA, metavar="=BACKEND", help="present the installed backend as CUDA; =BACKEND[:INDEX] is optional")
    add("--backports", action="store_true", help="give torch 2.4 what current libraries expect of a later one")
    add("--verify", action="store_true", help="repeat each device op on the CPU, and name those that differ")
    share = number(float, at_most=1)
    add("--sample", type=share, metavar="SHARE", help="verify each new kind of call, and then only this share")
    add("--learn", metavar="FILE", help="add a rule to FILE for each failure, and run the program again")
    add("--max-runs", type=number(int), default=10, metavar="N", help="the most runs that --learn makes (default: 10)")
    parser.parse_known_args = functools.partial(_parse, parser.parse_known_args)
    return parser


def _parse(parse: Any, words: list[str], namespace: argparse.Namespace | None = None) -> Any:
    """Let `--as-cuda` take a value only after `=`. argparse would otherwise take the script's name as its value."""
    args, unknown = parse([f"{word}=" if word == _AS_CUDA else word for word in words], namespace)
    args.program = words[len(words) - len(args.program) :]
    return args, unknown


def arguments(args: argparse.Namespace) -> list[str]:
    """The arguments for the program's Python: a script or `-m MODULE`, and what follows it."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise AutoshimError("name a script to run, or a module after -m")
    if args.is_module:
        return ["-m", *program]
    if program[0] != "-" and not os.path.exists(program[0]):
        hint = " Leave it out: autoshim starts Python itself." if Path(program[0]).stem.startswith("python") else ""
        raise AutoshimError(f"can't open file {program[0]!r}: No such file or directory.{hint}")
    return program


def output(path: str | None, args: argparse.Namespace) -> Path | None:
    """Resolve the path of an output option. Raises if it is not writable, or is one of the inputs."""
    if path is None:
        return None
    destination = files.require_writable(path)
    inputs = files.policy_paths([arguments(args)[0], *args.policy, *filter(None, [args.learn])])
    if destination in inputs:
        raise AutoshimError(f"{path}: that would overwrite an input")
    return destination


def job(args: argparse.Namespace, **options: Any) -> Job:
    """Build the job from the options, and check them before the program starts."""
    paths = files.policy_paths(args.policy)
    learned = [files.require_writable(Path(args.learn).expanduser())] if args.learn is not None else []
    # The `--learn` file need not exist yet, even if `--policy` names it too.
    paths = [path for path in dict.fromkeys(learned + paths) if path.exists() or path not in learned]
    devices: tuple[str, ...] = ()
    if paths or args.device:  # Checking needs torch, which is slow to import.
        from autoshim import api, policy

        policy.load(paths, builtin=False)
        devices = api.device_types(args.device)
    if "cuda" in devices:
        _require_real_cuda(args)
    options["as_cuda"] = "" if args.as_cuda is None else discovery.to_present_as_cuda(args.as_cuda)
    options["backports"] = args.backports
    if not process.reaches_every_child():
        print(_EMBEDDED, file=sys.stderr)
    return Job(tuple(map(str, paths)), not args.no_builtin, devices, verify=args.sample or args.verify, **options)


def _require_real_cuda(args: argparse.Namespace) -> None:
    import torch

    if args.as_cuda is not None:
        raise AutoshimError("--device cuda means a real NVIDIA GPU, which --as-cuda puts out of reach. Give only one.")
    if not torch.cuda.is_available():
        raise AutoshimError(
            "--device cuda means a real NVIDIA GPU, and PyTorch finds no CUDA device. "
            "To run a CUDA program on another backend, use --as-cuda."
        )


def hint(job: Job, ending: Ending, report: Report | None) -> str | None:
    """A closing hint if the run needed `--backports` or `--as-cuda`, or never loaded a backend. Otherwise None."""
    if ending.status and ending.tracebacks and not job.backports:
        from autoshim.diagnosis.commands import missing_backports

        if line := missing_backports.hint(ending.tracebacks):
            return line
    if ending.asked_for_cuda and (report is None or not (report.rows or report.device_calls)):
        return "autoshim: the program asked for CUDA, found none, and never used the device. Run it with --as-cuda."
    if report is None and not (ending.crash or ending.interrupted):
        return "autoshim: the shim was never in use: no process within its reach loaded a PyTorch backend."
    return None
