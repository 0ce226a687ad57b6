"""`nnjax inspect`."""

import argparse
import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nnjax._base.checks import printable
from nnjax._graph.tensor import describe
from nnjax.tflite import _file, _model, _state, _weights


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="describe a .tflite model",
        description="Lists a .tflite model's inputs, outputs, state, operators and weights, "
        "and anything in it that nnjax does not support.",
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    with _model.reading(arguments.file):
        stored, file = _file.read(arguments.file), _model.read(arguments.file)
        _, (inputs, outputs) = _model.interface(file, None)
        weights, variables = _weights.find(file), _state.find(file)
    kinds = collections.Counter(op.kind for graph in stored.graphs for op in graph.operators)
    size = sum(weight.stored.nbytes for weight in weights.values())
    _section("Signatures", ([name] for name in file.signatures))
    _section("Inputs", map(_row, inputs.items()))
    _section("Outputs", map(_row, outputs.items()))
    _section("State", (_row((name, v.tensor)) for name, v in variables.items()))
    _section("Operators", ([kind, str(count)] for kind, count in kinds.most_common()))
    _section(
        f"Weights, {size:,} bytes",
        (
            [*_row((name, w.tensor))[:2], f"{w.stored.nbytes:,} bytes", "hybrid" * w.hybrid]
            for name, w in weights.items()
        ),
    )
    _section("Unsupported", ([problem] for problem in _model.unsupported(file)))
    return 0


def _row(entry: tuple[str, _file.FileTensor]) -> list[str]:
    name, tensor = entry
    shape = ", ".join("?" if i in tensor.open_axes else str(n) for i, n in enumerate(tensor.shape))
    codes = describe(tensor.quantization) if tensor.quantization else ""
    return [name, f"{tensor.type}[{shape}]", codes]


def _section(title: str, rows: Iterable[Sequence[str]]) -> None:
    cells = [list(map(printable, row)) for row in rows]
    print(f"{title}:" + " none" * (not cells))
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
