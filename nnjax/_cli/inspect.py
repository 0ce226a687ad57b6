"""`nnjax inspect`."""

import argparse
import collections
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnjax._base.checks import printable, tallied
from nnjax._base.interface import reading
from nnjax._cli import onnx_files
from nnjax._graph.tensor import describe
from nnjax.onnx._summary import summary
from nnjax.tflite._format import reader
from nnjax.tflite._format.graph import File, FileTensor
from nnjax.tflite._load import rewrites, runner, shapes
from nnjax.tflite._load.state import find_variables, never_filled
from nnjax.tflite._load.weights import find_weights
from nnjax.tflite._targets import TARGETS, micro


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "inspect",
        help="describe a .tflite or ONNX model",
        description="Lists a model's inputs, outputs, state, operators and weights, "
        "and anything in it that nnjax does not support.",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the .tflite or .onnx model")
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default="litert",
        help="for a .tflite file with micro, also list the operators to register, and exit with "
        "status 1 if TFLite Micro cannot run the model or would compute wrong results "
        "(default: %(default)s)",
    )
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    return (_describe_onnx if onnx_files.is_onnx(arguments.file) else _describe_tflite)(arguments)


def _describe_onnx(arguments: argparse.Namespace) -> int:
    if arguments.target == "micro":
        raise ValueError("--target micro goes with a .tflite file. nnjax convert writes one.")
    with reading(arguments.file):
        found = summary(arguments.file)
    print(f"Opset: {found.opset}")
    print_section("Inputs", map(tensor_row, onnx_files.tensors(found.inputs).items()))
    print_section("Outputs", map(tensor_row, onnx_files.tensors(found.outputs).items()))
    print_section("Operators", ([kind, str(n)] for kind, n in found.operators.most_common()))
    if not found.unsupported:
        print_section(
            f"Weights, {sum(a.nbytes for a in found.weights.values()):,} bytes",
            (
                [name, f"{a.dtype}{list(a.shape)}", f"{a.nbytes:,} bytes"]
                for name, a in found.weights.items()
            ),
        )
    print_section("Unsupported", ([problem] for problem in found.unsupported))
    return 0


def _describe_tflite(arguments: argparse.Namespace) -> int:
    with reading(arguments.file):
        file = rewrites.for_running(stored := reader.read(arguments.file))
        weights, variables = find_weights(file), find_variables(file)
    kinds = collections.Counter(op.kind for graph in stored.graphs for op in graph.operators)
    size = sum(weight.stored.nbytes for weight in weights.values())
    print_section("Signatures", ([name] for name in file.signatures))
    print_interface(file)
    print_section("State", (tensor_row((name, v.tensor)) for name, v in variables.items()))
    print_section("Operators", ([kind, str(count)] for kind, count in kinds.most_common()))
    print_section(
        f"Weights, {size:,} bytes",
        (
            [*tensor_row((name, w.tensor))[:2], f"{w.stored.nbytes:,} bytes", "hybrid" * w.hybrid]
            for name, w in weights.items()
        ),
    )
    print_section("Unsupported", ([problem] for problem in runner.unsupported(file)))
    if arguments.target != "micro":
        return 0
    known = sorted(kinds.keys() & micro.TYPES.keys())
    print_section(f"Operators to register, {len(known)}", ([micro.registration(k)] for k in known))
    print(f"Resource variables to allocate: {sum(v.key is None for v in variables.values())}")
    problems = micro.problems_of(stored) + _misdeclared(stored) + never_filled(file)
    print_section("What TFLite Micro cannot run", ([problem] for problem in problems))
    return int(bool(problems))


def _misdeclared(file: File) -> list[str]:
    """Reports tensors whose declared shape is wrong, since Micro allocates by that shape."""
    try:
        wrong = shapes.corrections(file)
    except ValueError:  # nnjax cannot run the file, which the "Unsupported" section has reported
        return []
    problem = "a tensor whose declared shape is not its true one: nnjax convert corrects it"
    return tallied([problem] * len(wrong))


def print_interface(file: File) -> None:
    _, (inputs, outputs) = runner.interface(file, None)
    print_section("Inputs", map(tensor_row, inputs.items()))
    print_section("Outputs", map(tensor_row, outputs.items()))


def tensor_row(entry: tuple[str, FileTensor]) -> list[str]:
    name, tensor = entry
    shape = ", ".join("?" if i in tensor.open_axes else str(n) for i, n in enumerate(tensor.shape))
    codes = describe(tensor.quantization) if tensor.quantization else ""
    return [name, f"{tensor.type}[{shape}]", codes]


def print_section(title: str, rows: Iterable[Sequence[str]]) -> None:
    cells = [list(map(printable, row)) for row in rows]
    print(f"{title}:" + " none" * (not cells))
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
