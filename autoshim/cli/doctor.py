"""`autoshim doctor`: what is installed, and whether it works."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import platform
import sys
from typing import Any

from autoshim import __version__
from autoshim.backends import descriptors
from autoshim.backports import libraries
from autoshim.cli import options
from autoshim.diagnosis.isolation.worker import Crashed, Worker, WorkerError
from autoshim.errors import AutoshimError

_LABEL_WIDTH = 12


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    summary = "check versions, the backend and the policies, and say how to fix what is wrong"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--device", metavar="D", help="a device or a backend's name (default: the one installed)")
    options.add_policies(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    from autoshim.diagnosis.commands import versions

    packages = versions.installed()
    found = [module for module in descriptors.MODULES if importlib.util.find_spec(module)]
    problems = versions.problems(packages)
    _show("autoshim", [__version__ + ("" if "autoshim" in packages else ", from a checkout")])
    _show("Python", [f"{platform.python_version()} on {platform.platform()}", sys.executable])
    _show("Installed", [", ".join(found) or "no known backend"])
    _show("Versions", [f"FAILED: {problem.text}" for problem in problems] or ["no conflict found"])
    has_backports = versions.can_have_backports(packages)
    unusable = libraries.unusable() if has_backports else {}
    _show("Backports", versions.about_backports(packages) if has_backports else [])
    _show(
        "Warning",
        [f"{text} Without --backports, it also stops libraries that import it." for text in unusable.values()],
    )
    with Worker(seconds=120) as worker:
        failed = _examine(worker, args)

    has_directml = versions.DIRECTML in packages
    steps = [versions.mend(problems, packages)] if problems else []
    if "NumPy" in failed:
        numpy = f"numpy<={libraries.tested()['numpy']}" if has_directml else "numpy"
        steps.append(versions.pip_install("--force-reinstall", numpy))
    if failed & {"torch", "Backend"} and not found and (args.device or "").partition(":")[0] not in descriptors.OPT_IN:
        steps = versions.get_directml()
    elif failed == {"torch"} and has_directml and not problems:
        steps = [versions.pip_install("--force-reinstall", f"{versions.DIRECTML}=={versions.PINS[versions.DIRECTML]}")]
    if any(step.startswith('"') for step in steps):
        steps.append("In PowerShell, put & and a space in front.")
    _show("To fix it", steps)
    if not problems and not failed:
        flag = " with --backports" if has_backports and versions.needing_backports(packages) else ""
        _show("Result", [f"all is well{flag}" + (f", except for {', '.join(unusable)}" if unusable else "")])
    return int(bool(problems or failed))


def _examine(worker: Worker, args: argparse.Namespace) -> set[str]:
    """Run the checks in the worker and print each result. Returns the labels of the checks that failed."""
    from autoshim.reporting import progress

    failed = set()

    def ask(label: str, question: str, *arguments: Any) -> bool:
        try:
            with progress.waiting(f"Checking: {label}"):
                is_well, lines = worker.call(_answer, question, *arguments)
        except Crashed as crash:
            is_well, lines = False, [f"the process {'hung' if crash.hung else 'crashed'} ({crash})"]
        verdict = "needs autoshim" if label == "Bare" else "FAILED"
        _show(label, lines if is_well else f"{verdict}: {lines[0]}".splitlines())
        if not is_well:
            failed.add(label)
        return is_well

    policies = args.policy, not args.no_builtin
    if not ask("torch", "torch_version"):
        with contextlib.suppress(Crashed, WorkerError):
            worker.call(_import_numpy)
            return failed
        return failed | {"NumPy"}  # torch fails because NumPy does.
    ask("NumPy", "numpy")
    if not ask("Backend", "backend", args.device):
        ask("Policies", "all_policies", *policies)
    elif all([ask("Adapters", "adapters", args.device), ask("Policies", "policies", args.device, *policies)]):
        ask("GPU", "gpu", args.device)
        ask("Bare", "smoke_test", args.device, None)
        ask("Shimmed", "smoke_test", args.device, *policies)
    return failed - {"Bare"}  # The bare backend is allowed to fail.


def _answer(question: str, *arguments: Any) -> tuple[bool, list[str]]:
    """Run one check, and return whether it passed and the lines to print.

    This runs in the worker, since importing torch may also import the backend.
    """
    try:
        from autoshim.diagnosis.commands import doctor

        return True, getattr(doctor, question)(*arguments)
    except Exception as error:
        return False, [str(error) if isinstance(error, AutoshimError) else f"{type(error).__name__}: {error}"]


def _import_numpy() -> None:
    importlib.import_module("numpy")


def _show(label: str, lines: list[str]) -> None:
    for position, line in enumerate(lines):
        print(f"{'' if position else label:{_LABEL_WIDTH}}{line}", flush=True)
