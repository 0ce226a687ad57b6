"""The `nnjax` command: arguments and printing only."""

import argparse
import os
import sys
from collections.abc import Sequence

import nnjax
from nnjax._base.checks import printable
from nnjax._cli import conform, inspect, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nnjax", description=nnjax.__doc__)
    parser.add_argument("--version", action="version", version=f"nnjax {nnjax.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in conform, inspect, run:
        module.add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.command(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, TypeError, ImportError) as error:
        lines = "\n".join(map(printable, str(error).split("\n")))
        print(f"nnjax: error: {lines}", file=sys.stderr)
        return 1
