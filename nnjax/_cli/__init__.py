"""The `nnjax` command: arguments and printing only."""

import argparse
import os
import sys
from collections.abc import Sequence

import nnjax
from nnjax._cli import conform


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nnjax", description=nnjax.__doc__)
    parser.add_argument("--version", action="version", version=f"nnjax {nnjax.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    conform.add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.command(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
