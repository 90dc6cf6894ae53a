"""`autoshim explain OP`: what happens to an op on the backend, and why."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from autoshim.cli import options


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("explain", help="say where an op, a function or a module runs, and why")
    parser.add_argument("op", help="such as lerp, F.interpolate, nn.LSTM, optim.AdamW, or the backend's whole warning")
    options.add_policies(parser)
    parser.add_argument("--device", help="the backend to explain; by default, the one installed")
    return parser


def main(args: argparse.Namespace) -> int:
    from autoshim.reporting import progress, terminal

    with progress.waiting(f"Looking at {args.op}"):
        from autoshim.cli import explanation

        answer = explanation.of(args.op, args.device, args.policy, not args.no_builtin)
    terminal.show(answer, sys.stdout)
    return 0
