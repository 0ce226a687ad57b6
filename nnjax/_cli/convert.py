"""`nnjax convert`."""

import argparse
from pathlib import Path
from typing import Any

from nnjax._base import files
from nnjax._cli.inspect import print_interface
from nnjax.tflite import _convert
from nnjax.tflite._format import reader, writer
from nnjax.tflite._format.micro import TARGETS
from nnjax.tflite._load.model import Model, reading


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="rewrite a .tflite model for stock LiteRT or TFLite Micro",
        description="Rewrites a .tflite model into built-in operators that the target runs.",
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the new .tflite file")
    parser.add_argument("--target", choices=TARGETS, default="litert", help="the runtime")
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1,20,4",
        help="the shape of an input with open sizes; an open batch is otherwise 1",
    )
    parser.set_defaults(command=_run)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(n.strip().isdecimal() and int(n) for n in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and sizes, as in x=1,20,4")
    return name, tuple(map(int, sizes.split(",")))


def _run(arguments: argparse.Namespace) -> int:
    with reading(arguments.file, "convert"):
        Model(file := reader.read(arguments.file), None)
        file = _convert.convert(file, dict(arguments.shape), arguments.target)
        _convert.check(file, arguments.target)
        content = writer.serialize(file)
    files.write_atomically(arguments.output, content)
    print(f"Wrote {arguments.output}, {len(content):,} bytes.")
    print_interface(file)
    return 0
