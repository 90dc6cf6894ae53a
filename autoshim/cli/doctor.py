"""`autoshim doctor`: what is installed, and whether it works."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
from typing import Any

from autoshim.diagnosis.worker import Crashed, Worker
from autoshim.errors import AutoshimError

_LABEL_WIDTH = 12


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    summary = "show versions, the backend, its adapters and the policies, and run a smoke test"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--device", metavar="D", help="a device or a backend's name (default: the one installed)")
    parser.add_argument("--policy", action="append", default=[], metavar="FILE", help="a policy file of your own")
    parser.add_argument("--no-builtin", action="store_true", help="leave out the shipped policies")
    return parser


def main(args: argparse.Namespace) -> int:
    _show("autoshim", [_version("autoshim")])
    _show("Python", [f"{platform.python_version()} on {platform.platform()}", sys.executable])
    _show("torch", [_version("torch")])
    with Worker(seconds=120) as worker:
        return int(not _examine(worker, args))


def _examine(worker: Worker, args: argparse.Namespace) -> bool:
    def ask(label: str, question: str, *arguments: Any) -> bool:
        try:
            is_well, lines = worker.call(_answer, question, *arguments)
        except Crashed as crash:
            is_well, lines = False, [f"the process {'hung' if crash.hung else 'crashed'} ({crash})"]
        _show(label, lines if is_well else f"FAILED: {lines[0]}".splitlines())
        return is_well

    policies = args.policy, not args.no_builtin
    if not ask("Installed", "installed"):
        return False
    if not ask("Backend", "backend", args.device):
        ask("Policies", "all_policies", *policies)
        return False
    if not all([ask("Adapters", "adapters", args.device), ask("Policies", "policies", args.device, *policies)]):
        return False
    ask("Bare", "smoke_test", args.device, None)  # Its failure is what the shim is for.
    return ask("Shimmed", "smoke_test", args.device, *policies)


def _answer(question: str, *arguments: Any) -> tuple[bool, list[str]]:
    """Whether all is well, and what to say. Only the worker imports torch, which may import the backend with it."""
    try:
        from autoshim.diagnosis import doctor

        return True, getattr(doctor, question)(*arguments)
    except Exception as error:
        return False, [str(error) if isinstance(error, AutoshimError) else f"{type(error).__name__}: {error}"]


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"


def _show(label: str, lines: list[str]) -> None:
    for position, line in enumerate(lines):
        print(f"{'' if position else label:{_LABEL_WIDTH}}{line}", flush=True)
