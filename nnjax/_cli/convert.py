"""`nnjax convert`."""

import argparse
import contextlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnjax._base.checks import printable
from nnjax._base.interface import reading
from nnjax._cli import c_files, onnx_files
from nnjax._cli.inspect import print_interface, print_section
from nnjax._cli.samples import Samples, add_state_to, describe
from nnjax.tflite import _convert, _quantize
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format import reader
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.kept import with_kept_state
from nnjax.tflite._load.model import Model
from nnjax.tflite._quantize import report
from nnjax.tflite._quantize.comparison import OutputError, compare
from nnjax.tflite._quantize.sample import Sample
from nnjax.tflite._targets import TARGETS, metadata


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "convert",
        help="convert or quantize a .tflite or ONNX model for LiteRT, TFLite Micro or C",
        description="Converts a .tflite or ONNX model to a .tflite file that uses only built-in "
        "operators of the target runtime, or to C source that needs no runtime. With --quantize, "
        "it also quantizes the model.",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the .tflite or .onnx model")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="the .tflite or .c file to write; a .c file gets a .h header next to it",
    )
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default="litert",
        help="the runtime to convert for; for C output, the runtime whose integer rounding to "
        "match (default: %(default)s)",
    )
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1,20,4",
        help="fix the shape of an input that has open (dynamic) sizes; may be repeated. Where "
        "a fixed shape is needed, an open batch size defaults to 1",
    )
    parser.add_argument("--signature", help="keep only this one of the model's signatures")
    parser.add_argument(
        "--quantize",
        choices=_quantize.MODES,
        help="quantize the model in this mode; int8 and 16x8 need --data",
    )
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        metavar="FILE",
        help="example inputs, to calibrate the quantized model and measure its error: a .npz file "
        "of samples or recordings, or a .npy file for each input (repeat the option)",
    )
    add_state_to(parser)
    onnx_files.add_constant_to(parser)
    parser.add_argument(
        "--float-io",
        action="store_true",
        help="keep the inputs and outputs of an int8 or 16x8 model in float",
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="0.05",
        help="the largest RMS error to allow in an output, as a fraction of that output's RMS; to "
        "meet it, as few operators as needed are widened to int16, and then to float",
    )
    parser.set_defaults(command=_run)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(n.strip().isdecimal() and int(n) for n in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and sizes, as in x=1,20,4")
    return name, tuple(map(int, sizes.split(",")))


def _run(arguments: argparse.Namespace) -> int:
    mode, target = arguments.quantize, arguments.target
    for_integers = arguments.float_io or arguments.max_error is not None
    if mode is None and (arguments.data or arguments.reading or for_integers):
        raise ValueError("--data, --as, --float-io and --max-error go with --quantize.")
    if mode in ("int8", "16x8") and arguments.data is None:
        raise ValueError(f"--quantize {mode} needs --data, to measure the range of each tensor.")
    if onnx_files.is_onnx(arguments.output):
        raise ValueError(
            f"convert writes .tflite and .c files, so it cannot write {arguments.output}."
        )
    is_c = c_files.is_c(arguments.output)
    from_onnx = onnx_files.load(arguments)
    if is_c and mode is None:
        with reading(arguments.file, "convert"):
            c_files.convert(arguments, from_onnx)
        return 0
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
    """Returns a `.tflite` file with `--signature`, `--shape`, `--state` and `--target` applied."""
    index = Model(file, arguments.signature, arguments.target)._runner.index
    if arguments.signature is not None:
        file = pruned(file, index)
    elif arguments.quantize in ("int8", "16x8"):
        _quantize.check_one_signature(file)
    sizes = dict(arguments.shape)
    if arguments.state:  # apply --shape first, since a state variable cannot have an open size
        file = _convert.convert(file, sizes, "litert")
        file, sizes = with_kept_state(file, None, dict(arguments.state)), {}
    return _convert.convert(file, sizes, arguments.target)


def _quantize_and_report(
    arguments: argparse.Namespace, model: Model, stored: File, stack: contextlib.ExitStack
) -> None:
    ports = FilePorts(model._runner, splits_batch=True)
    data = arguments.data and Samples(arguments.data, ports, arguments.reading, stack)
    small, plan, effects, widened = _quantize.quantized(
        model,
        lambda _: _progress(data, "calibrating"),
        arguments.quantize,
        arguments.target,
        arguments.float_io,
        arguments.max_error,
        read_again=lambda: _progress(data, "checking"),
    )
    frames = _progress(data, "comparing")
    if plan and effects:
        feeding = plan.calibration.feeding
        found = compare(model, small, feeding, frames, plan.state_pairs)
        losses = report.of_plan(plan, effects)
    else:
        feeding, sample = Feeding(ports), Sample()
        found = compare(model, small, feeding, sample.taken_from(frames), {})
        losses = report.of_weights(model, small, feeding, sample if data else None)

    if data is not None:
        describe(data, feeding.pairs)
        if feeding.pairs:
            flags = " ".join(f"--state {shlex.quote(f'{i}={o}')}" for i, o in feeding.pairs.items())
            print(printable(f"Your program must do the same, unless you convert with {flags}."))
    _write(arguments.output, small, stored)
    if arguments.max_error is not None:
        print_section("Widened for --max-error", (line.split(": ", 1) for line in widened))
    title = "Error against the float model" + ", which needs --data" * (data is None)
    print_section(title, _error_rows(found.errors))
    if found.quietest:
        print_section("On the quietest tenth of the data", _error_rows(found.quietest))
    print_section(
        "Weights that lose the most by their own rounding"
        if data is None
        else "Main causes, each with the output's error if it alone is rounded",
        ([f"{loss.relative:.2%}", *loss[1:]] for loss in losses),
    )
    if arguments.quantize == "hybrid":
        print("A hybrid operator also rounds its input to int8, which this list leaves out.")


def _error_rows(errors: Mapping[str, Mapping[str, OutputError]]) -> Iterator[list[str]]:
    for way, by_output in errors.items():
        for name, (largest, rms, relative) in by_output.items():
            figures = f"largest {largest:.3g}", f"RMS {rms:.3g}", f"{relative:.2%} of its RMS"
            yield [name, *figures, way * (len(errors) > 1)]


def _write(path: Path, model: Model, source: File) -> None:
    if c_files.is_c(path):
        c_files.write(path, model, c_files.input_types(model._runner.inputs, {}))
        return
    model.save(path, model.params)
    print(f"Wrote {printable(str(path))}, {len(model._stored.content):,} bytes.")
    for note in metadata.left_out(source, model._stored):
        print(note)
    print_interface(model._stored)


def _progress(samples: Samples | None, activity: str) -> Iterator[Frame]:
    """Yields the frames with a progress bar, which appears only when the first is requested."""
    from tqdm import tqdm

    if samples is not None:
        yield from tqdm(samples, activity, unit="invocation", mininterval=0.5)
