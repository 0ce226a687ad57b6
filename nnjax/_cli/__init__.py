"""The `nnjax` command: arguments and printing only."""

import argparse
import os
import sys
from collections.abc import Sequence

import jax

import nnjax
from nnjax._base.checks import printable
from nnjax._cli import check, conform, convert, inspect, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nnjax", description=nnjax.__doc__)
    parser.add_argument("--version", action="version", version=f"nnjax {nnjax.__version__}")
    commands = parser.add_subparsers(required=True, dest="name", metavar="COMMAND")
    for module in check, conform, convert, inspect, run:
        module.add_to(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    # `parse_intermixed_args` allows options between positional arguments, but does not support
    # subcommands. So find the command first, and then use its own parser.
    name = parser.parse_known_args(words)[0].name
    words.remove(name)
    arguments = commands.choices[name].parse_intermixed_args(words)
    try:
        return arguments.command(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except MemoryError as error:
        return _fail(f"out of memory. {error}".strip())
    except (OSError, ValueError, TypeError, ImportError, jax.errors.JaxRuntimeError) as error:
        return _fail(str(error))


def _fail(message: str) -> int:
    lines = "\n".join(map(printable, message.split("\n")))
    print(f"nnjax: error: {lines}", file=sys.stderr)
    return 1
