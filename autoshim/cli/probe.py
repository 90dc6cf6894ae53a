"""`autoshim probe`: measure a device against the CPU, and write the rules that fix it."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from autoshim import files
from autoshim.cli.options import add_policies, number
from autoshim.errors import AutoshimError
from autoshim.reporting import progress

if TYPE_CHECKING:
    from autoshim.diagnosis.probe.results import Result

_QUICK_SAMPLES = 2


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    summary = "run PyTorch's operator samples on a device against the CPU, and write the rules that fix it"
    parser: argparse.ArgumentParser = subparsers.add_parser("probe", help=summary, description=summary)
    parser.add_argument("--out", metavar="F", type=Path, help="add the rules that fix the failures to this policy")
    tested = parser.add_argument_group("what is tested")
    add = tested.add_argument
    add("--device", metavar="D", help="a device or a backend's name (default: the backend that is installed)")
    add_policies(tested)
    add("--bare", action="store_true", help="no shim at all")
    add = parser.add_argument_group("which samples").add_argument
    add("--ops", metavar="OP", nargs="+", default=[], help="OpInfo names or patterns: var conv2d 'linalg.*'")
    add("--columns", metavar="C", nargs="+", help="columns, or `measure` for the conformance measure (default: all)")
    add("--samples", metavar="N", type=number(int), help="at most N samples per op and column")
    add("--slice", metavar="SHARE", type=number(float, at_most=1), default=1, help="share of the op-column pairs")
    add(
        "--seed",
        metavar="N",
        type=number(int, -1, 2**32 - 1),
        default=0,
        help="seeds the data and the choice of samples",
    )
    add("--quick", action="store_true", help=f"short for --columns measure --samples {_QUICK_SAMPLES}")
    add = parser.add_argument_group("how").add_argument
    add("--jobs", metavar="N", type=number(int), default=min(os.cpu_count() or 1, 4), help="device workers")
    add("--timeout", metavar="S", type=number(float), default=60, help="seconds before a sample counts as hung")
    add("--results", metavar="F", type=Path, help="keep each result in this JSON-lines file, and resume from it")
    add("--retry", action="store_true", help="with --results, run its failed samples again")
    add(
        "--fail-under",
        metavar="P",
        type=number(float, at_most=100),
        help="exit 1 under P%% right, or on an abort",
    )
    return parser


def main(args: argparse.Namespace) -> int:
    try:
        return _probe(args)
    except KeyboardInterrupt:
        print("Interrupted." + (" The same command resumes." if args.results else ""), file=sys.stderr)
        return 130


def _columns(args: argparse.Namespace) -> list[str]:
    from autoshim.diagnosis.probe.columns import COLUMNS, MEASURE

    groups = {"measure": list(MEASURE), "all": list(COLUMNS), **{name: [name] for name in COLUMNS}}
    names = args.columns or ["measure" if args.quick else "all"]
    if unknown := [name for name in names if name not in groups]:
        raise AutoshimError(f"there is no column {unknown[0]!r}. Choose from: {', '.join(groups)}.")
    return list(dict.fromkeys(column for name in names for column in groups[name]))


def _check(args: argparse.Namespace) -> None:
    """Check the options before the workers start, so that a mistake fails at once."""
    from autoshim.policy import load

    if args.bare and (args.out or args.policy):
        raise AutoshimError("--bare runs no shim, so it can neither use rules nor check them. Use --no-builtin.")
    if args.retry and not (args.results and args.results.exists()):
        raise AutoshimError("--retry needs the --results file of an earlier run")
    if args.results and files.require_writable(args.results) == (args.out and args.out.resolve()):
        raise AutoshimError("--results and --out name the same file")
    load(args.policy, builtin=False)


def _probe(args: argparse.Namespace) -> int:
    with progress.waiting("Loading PyTorch"):
        import torch

    from autoshim.diagnosis.isolation.trial import Target, backend_of
    from autoshim.diagnosis.probe.measure import Selection, Suite, WorkerPool
    from autoshim.diagnosis.probe.output import Output
    from autoshim.diagnosis.probe.results import Results
    from autoshim.diagnosis.probe.rule_finder import RuleFinder

    _check(args)
    samples = args.samples or (_QUICK_SAMPLES if args.quick else None)
    selection = Selection(args.ops, _columns(args), samples, args.slice)
    output = Output(args.out) if args.out else None
    target = Target(
        args.device, not args.bare, (*args.policy, *(output.as_policy if output else ())), not args.no_builtin
    )
    with contextlib.closing(WorkerPool(target, args.seed, args.jobs, args.timeout, progress.track)) as pool:
        with progress.waiting("Loading the backend and PyTorch's samples"):
            backend = pool.first.device.call(backend_of, target)
            suite = Suite(pool, selection)
        trial = {"backend": f"{backend} {backend.version}", "torch": str(torch.__version__), "seed": args.seed}
        known = Results(args.results, **trial, shim=target.shim, builtin=target.builtin, policy=args.policy or None)
        if known.damaged:
            print(f"{args.results}: skipped damaged lines: {known.damaged}.", file=sys.stderr)
        if output:
            output.require_for(backend)
            finder = RuleFinder(suite, target)
            try:
                results = finder.run(known)
            finally:  # Write only at the end, because the workers read this file as a policy.
                output.write(backend, finder.entries)
                print(f"New entries in {args.out}: {len(finder.entries)}.")
        else:
            results = suite.run(target, known, lambda result: args.retry and result.shows_fault)
    return _conclude(results, f"{trial['backend']} on torch {trial['torch']}, {_setting(args)}:", args.fail_under)


def _conclude(results: Sequence[Result], title: str, fail_under: float | None) -> int:
    from autoshim.diagnosis.probe import summary

    if not results:
        raise AutoshimError("no sample was selected: these ops have none in these columns, or the slice is too thin")
    console = Console(markup=False, highlight=False, emoji=False)
    for line in (*summary.failures(results), "", title):
        console.print(line, soft_wrap=True)
    console.print(summary.score(results))
    if fail_under and (shortfall := summary.shortfall(results, fail_under)):
        print(f"autoshim: {shortfall}", file=sys.stderr)
        return 1
    return 0


def _setting(args: argparse.Namespace) -> str:
    if args.bare:
        return "bare"
    return ("without the shipped policy" if args.no_builtin else "shimmed") + (
        ", with the new rules" if args.out else ""
    )
