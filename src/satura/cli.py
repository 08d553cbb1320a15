"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from satura import __version__
from satura.errors import SaturaError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="satura", description="A tensor compiler that finds its kernels by search.")
    parser.add_argument("--version", action="version", version=f"satura {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="derive an attention kernel, and race a published model against PyTorch")
    demo.add_argument("--budget", type=float, default=5, help="seconds of measured search for each (default: 5)")
    given = parser.parse_args(arguments)

    from satura.demo import run_demo  # Late, so that --help does not wait for the compiler to load.

    try:
        run_demo(given.budget)
    except SaturaError as error:
        print(f"satura: {error}", file=sys.stderr)
        return 1
    return 0
