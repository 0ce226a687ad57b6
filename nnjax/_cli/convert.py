"""`nnjax convert`."""

import argparse
from pathlib import Path
from typing import Any

from nnjax._cli.inspect import print_interface, print_section, tensor_row
from nnjax._cli.samples import Samples
from nnjax.tflite import _convert, _quantize
from nnjax.tflite._format import reader, writer
from nnjax.tflite._format.micro import TARGETS
from nnjax.tflite._load.model import Model, reading
from nnjax.tflite._quantize import report


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="rewrite a .tflite model for stock LiteRT or TFLite Micro, or quantize it",
        description="Rewrites a .tflite model into built-in operators that the target runs, "
        "and quantizes it if asked.",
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
    parser.add_argument("--quantize", choices=_quantize.MODES, help="the form of the new file")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE.npz",
        help="an array for each input, with an axis for the samples in front, or two for streams",
    )
    parser.add_argument(
        "--float-io", action="store_true", help="keep an integer model's inputs and outputs float"
    )
    parser.set_defaults(command=_run)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(n.strip().isdecimal() and int(n) for n in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and sizes, as in x=1,20,4")
    return name, tuple(map(int, sizes.split(",")))


def _run(arguments: argparse.Namespace) -> int:
    mode, target = arguments.quantize, arguments.target
    if mode is None and (arguments.data or arguments.float_io):
        raise ValueError("--data and --float-io go with --quantize.")
    if mode in ("int8", "16x8") and arguments.data is None:
        raise ValueError(f"--quantize {mode} needs --data, to measure the range of each tensor.")
    with reading(arguments.file, "convert"):
        Model(file := reader.read(arguments.file), None, target)
        file = _convert.convert(file, dict(arguments.shape), target)
        if mode is None:
            _convert.check(file, target)
        model = Model(reader.parse(writer.serialize(file)), None, target)
    if mode is None:
        return _write(arguments.output, model)

    data = arguments.data and Samples(arguments.data, model.inputs)
    if data is not None:
        print(f"Reading {arguments.data} as {data}.")
    with _progress(data, "calibrating") as samples:
        small, plan = _quantize.quantized(model, samples, mode, target, arguments.float_io)
    with _progress(data, "comparing") as samples:
        errors = {} if data is None else report.output_errors(model, small, samples)
    with _progress(data if plan else None, "measuring") as samples:
        losses = report.losses(model, small, plan, samples)

    _write(arguments.output, small)
    print_section(
        "Error against the float model" + ", which needs --data" * (data is None),
        (
            [name, f"largest {e.largest:.3g}", f"RMS {e.rms:.3g}", f"{e.relative:.2%} of its RMS"]
            for name, e in errors.items()
        ),
    )
    print_section(
        "Tensors that lose the most by their own rounding",
        ([f"{loss.relative:.2%}", *tensor_row((loss.name, loss.tensor))] for loss in losses[:5]),
    )
    return 0


def _write(path: Path, model: Model) -> int:
    model.save(path, model.params)
    print(f"Wrote {path}, {len(model._stored.content):,} bytes.")
    print_interface(model._stored)
    return 0


def _progress(samples: Samples | None, activity: str) -> Any:
    from tqdm import tqdm

    return tqdm(samples or (), activity, unit="sample", mininterval=0.5, disable=samples is None)
