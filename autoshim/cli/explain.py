"""`autoshim explain OP`: what happens to an op on the backend, and why."""

from __future__ import annotations

import argparse
import sys
from typing import Any


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("explain", help="say which route an op takes, and why")
    parser.add_argument("op", help="such as lerp, aten::lerp.Scalar_out, or the backend's whole warning")
    parser.add_argument("--policy", action="append", default=[], metavar="FILE", help="a policy file of your own")
    parser.add_argument("--no-builtin", action="store_true", help="leave out the shipped policies")
    parser.add_argument("--device", help="the backend to explain; by default, the one installed")
    return parser


def main(args: argparse.Namespace) -> int:
    from autoshim.cli import explanation
    from autoshim.reporting import terminal

    terminal.show(explanation.of(args.op, args.device, args.policy, not args.no_builtin), sys.stdout)
    return 0
