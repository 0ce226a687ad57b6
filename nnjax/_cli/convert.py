"""`nnjax convert`."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnjax._base.checks import printable
from nnjax._base.interface import reading
from nnjax._cli import onnx_files
from nnjax._cli.inspect import print_interface, print_section, tensor_row
from nnjax._cli.samples import Samples, add_state_to, describe
from nnjax.tflite import _convert, _quantize
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format import metadata, reader
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.kept import with_kept_state
from nnjax.tflite._load.model import Model
from nnjax.tflite._quantize import report
from nnjax.tflite._targets.micro import TARGETS


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="rewrite a .tflite or ONNX model for stock LiteRT or TFLite Micro, or quantize it",
        description="Rewrites a .tflite or ONNX model into built-in operators that the target "
        "runs, and quantizes it if asked.",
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
    parser.add_argument("--signature", help="keep only this one of the model's signatures")
    parser.add_argument("--quantize", choices=_quantize.MODES, help="the form of the new file")
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        metavar="FILE",
        help="a .npz file of samples or recordings, or a .npy file for each input, as for run",
    )
    add_state_to(parser)
    onnx_files.add_constant_to(parser)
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
    if mode is None and (arguments.data or arguments.float_io or arguments.reading):
        raise ValueError("--data, --as and --float-io go with --quantize.")
    if mode in ("int8", "16x8") and arguments.data is None:
        raise ValueError(f"--quantize {mode} needs --data, to measure the range of each tensor.")
    if onnx_files.is_onnx(arguments.output):
        raise ValueError(f"convert writes .tflite files, so it cannot write {arguments.output}.")
    from_onnx = onnx_files.load(arguments)
    with reading(arguments.file, "convert"):
        if from_onnx:
            stored = onnx_files.exported(from_onnx, dict(arguments.shape), target)
            file = _convert.convert(stored, {}, target)
        else:
            file = _rewritten(stored := reader.read(arguments.file), arguments)
        if mode is None:
            _convert.check(file, target)
        model = _convert.as_model(file, None, target)
    if mode is None:
        _write(arguments.output, model, stored)
        return 0
    with contextlib.ExitStack() as stack:
        _quantize_and_report(arguments, model, stored, stack)
    return 0


def _rewritten(file: File, arguments: argparse.Namespace) -> File:
    index = Model(file, arguments.signature, arguments.target)._program.index
    if arguments.signature is not None:
        file = pruned(file, index)
    elif arguments.quantize in ("int8", "16x8"):
        _quantize.check_one_signature(file)
    sizes = dict(arguments.shape)
    if arguments.state:  # after the sizes are fixed, since a variable has no open one
        file = _convert.convert(file, sizes, "litert")
        file, sizes = with_kept_state(file, None, dict(arguments.state)), {}
    return _convert.convert(file, sizes, arguments.target)


def _quantize_and_report(
    arguments: argparse.Namespace, model: Model, stored: File, stack: contextlib.ExitStack
) -> None:
    ports = FilePorts(model._program, splits_batch=True)
    data = arguments.data and Samples(arguments.data, ports, arguments.reading, stack)
    small, plan = _quantize.quantized(
        model,
        lambda _: _progress(data, "calibrating"),
        arguments.quantize,
        arguments.target,
        arguments.float_io,
    )
    feeding, recorded = (plan.feeding, plan.state_pairs) if plan else (Feeding(ports), {})
    errors = report.output_errors(model, small, feeding, _progress(data, "comparing"), recorded)
    losses = report.losses(model, small, plan, _progress(data, "measuring"))

    if data is not None:
        describe(data, feeding.pairs)
    _write(arguments.output, small, stored)
    print_section(
        "Error against the float model" + ", which needs --data" * (data is None),
        (
            [
                *(name, f"largest {e.largest:.3g}", f"RMS {e.rms:.3g}"),
                *(f"{e.relative:.2%} of its RMS", way * (len(errors) > 1)),
            ]
            for way, by_output in errors.items()
            for name, e in by_output.items()
        ),
    )
    print_section(
        "Tensors that lose the most by their own rounding",
        ([f"{loss.relative:.2%}", *tensor_row((loss.name, loss.tensor))] for loss in losses[:5]),
    )


def _write(path: Path, model: Model, source: File) -> None:
    model.save(path, model.params)
    print(f"Wrote {printable(str(path))}, {len(model._stored.content):,} bytes.")
    for note in metadata.left_out(source, model._stored):
        print(note)
    print_interface(model._stored)


def _progress(samples: Samples | None, activity: str) -> Iterator[Frame]:
    """The bar appears only once a frame is asked for."""
    from tqdm import tqdm

    if samples is not None:
        yield from tqdm(samples, activity, unit="invocation", mininterval=0.5)
