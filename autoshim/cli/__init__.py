"""The command line. Each command is a module with `add_parser` and `main`, and imports torch only when it runs."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence

from autoshim import __version__
from autoshim.cli import debug, doctor, explain, probe, report, run
from autoshim.errors import AutoshimError

COMMANDS = (run, debug, probe, explain, report, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("autoshim", description="Make PyTorch programs work on incomplete backends.")
    parser.add_argument("--version", action="version", version=f"autoshim {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.add_parser(subparsers).set_defaults(command=command)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console may lack the characters of a path or an adapter's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.command.main(args)
    except AutoshimError as error:
        print(f"autoshim: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
