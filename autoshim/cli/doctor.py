"""`autoshim doctor`: what is installed, and whether it works."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Callable
from typing import Any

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
    # A current torch imports the installed backend with itself, so even that is tried in another process first.
    trial = subprocess.run([sys.executable, "-c", "import torch"], capture_output=True, check=False)
    if trial.returncode:
        last_line = trial.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2]
        _show("Import", [f"FAILED: `import torch` ends with status {trial.returncode}. {last_line}"])
        return 1
    return int(not _examine(args))


def _examine(args: argparse.Namespace) -> bool:
    from autoshim.diagnosis import checkup
    from autoshim.diagnosis.worker import Died, Worker

    def ask(label: str, question: Callable[..., list[str]], *arguments: Any) -> bool:
        try:
            is_well, lines = worker.call(checkup.answer, question, args.device, *arguments)
        except Died as death:
            is_well, lines = False, [f"the process {'hung' if death.hung else 'crashed'} ({death})"]
        return _show_answer(label, is_well, lines)

    _show("Installed", [f"{module} {_version(module)}" for module in checkup.installed()] or ["no known backend"])
    with Worker(seconds=120) as worker:
        if not ask("Backend", checkup.backend):
            _show_answer("Policies", *checkup.answer(checkup.all_policies, args.policy, not args.no_builtin))
            return False
        has_device = ask("Adapters", checkup.adapters)
        if not (ask("Policies", checkup.policies, args.policy, not args.no_builtin) and has_device):
            return False
        ask("Bare", checkup.smoke_test, None)  # Its failure is what the shim is for.
        return ask("Shimmed", checkup.smoke_test, args.policy, not args.no_builtin)


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"


def _show_answer(label: str, is_well: bool, lines: list[str]) -> bool:
    _show(label, lines if is_well else f"FAILED: {lines[0]}".splitlines())
    return is_well


def _show(label: str, lines: list[str]) -> None:
    for position, line in enumerate(lines):
        print(f"{'' if position else label:{_LABEL_WIDTH}}{line}", flush=True)
