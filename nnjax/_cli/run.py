"""`nnjax run`."""

import argparse
import contextlib
import functools
import io
import signal
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from nnjax import tflite
from nnjax._base import files
from nnjax._base.checks import printable
from nnjax._cli import onnx_files
from nnjax._cli.inspect import tensor_row
from nnjax._cli.samples import Recording, Samples, add_state_to, describe
from nnjax.onnx._model import invoke as invoke_onnx
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.player import Player, Step
from nnjax.tflite._data.ports import FilePorts, Ports
from nnjax.tflite._load.model import invoke
from nnjax.tflite._targets import TARGETS


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="run a .tflite or ONNX model on arrays from files",
        description="Runs a model on a single input, on several independent samples, or frame by "
        "frame on a recording.",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the .tflite or .onnx model")
    parser.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="a .npy file for each of the model's inputs, in order, or one .npz file with them all",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="save the outputs by name in this .npz file, or a single output in this .npy file "
        "(default: print them)",
    )
    parser.add_argument("--signature", help="which signature to run, if the model has several")
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default="litert",
        help="the runtime whose integer rounding to match (default: %(default)s)",
    )
    add_state_to(parser)
    onnx_files.add_constant_to(parser)
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    ports, step = _loaded(arguments)
    path = arguments.output
    with contextlib.ExitStack() as stack:
        samples = Samples(arguments.inputs, ports, arguments.reading, stack)
        count = len(samples.recordings)
        suffixes = (".npz", ".npy") if len(ports.outputs) == count == 1 else (".npz",)
        if path is not None and path.suffix.lower() not in suffixes:
            raise ValueError(
                f"{path} must end in {' or '.join(suffixes)}: the outputs are {list(ports.outputs)}"
                + (f", for each of {count} recordings." if count > 1 else ".")
            )
        pairs = _settled(samples, ports)
        if len(samples) != 1 or samples.unused:
            describe(samples, pairs)
        player, outputs = Player(ports, step), {}
        for number, recording in enumerate(samples.recordings):
            with _interruptible():
                results = [player(frame, pairs) for frame in samples.frames(_whole(recording))]
            for name, tensor in ports.outputs.items():
                key = name if count == 1 else f"{name}_{number}"
                outputs[key] = array = _stacked([result[name] for result in results], recording)
                codes = tensor_row((name, tensor))[2]
                print(
                    f"{printable(key)}: {array.dtype}{list(array.shape)}{', ' * bool(codes)}{codes}"
                )
                if path is None:
                    print(array)
    if path is not None:
        files.write_atomically(path, _serialize(outputs, path.suffix.lower()))
    return 0


def _loaded(arguments: argparse.Namespace) -> tuple[Ports, Step]:
    if from_onnx := onnx_files.load(arguments):
        return onnx_files.ports(from_onnx), functools.partial(invoke_onnx, from_onnx)
    model = tflite.load(
        arguments.file,
        signature=arguments.signature,
        state=dict(arguments.state),
        target=arguments.target,
    )
    return FilePorts(model._runner), functools.partial(invoke, model)


def _settled(samples: Samples, ports: Ports) -> Pairs:
    """Sets `samples.reading` to "stream" or "samples", unless `--as` already has.

    Returns the pairs of an input and the output to feed back to it.
    """
    if samples.reading == "stream" or samples.are_streams:
        pairs = Feeding(ports).pairs_for(samples)
    else:  # states that are given for every sample are used as they are
        first = samples.recordings[0].layouts
        given = {name for name, layout in first.by_input.items() if layout.leading == first.leading}
        pairs = ports.pairing.pairs(ports.inputs.keys() - given)
    is_stream = pairs or samples.are_streams or (ports.keeps_state and not ports.takes_windows)
    samples.reading = samples.reading or ("stream" if is_stream else "samples")
    return pairs


def _whole(recording: Recording) -> Recording:
    """Returns `recording`, or raises if it is empty or does not divide into whole chunks."""
    for name, layout in recording.layouts.by_input.items():
        if 0 in layout.leading:
            raise ValueError(f"{recording.arrays[name]} is empty.")
        if layout.unused:
            raise ValueError(
                f"{recording.arrays[name]} has the shape {recording.arrays[name].shape}, which is "
                f"no whole number of the chunks that the input {name!r} takes: {layout.shape}."
            )
    return recording


def _stacked(results: list[np.ndarray], recording: Recording) -> np.ndarray:
    """Stacks one output's results from all the invocations, along the recording's leading axes.

    The output's batch axis of 1 is dropped if the input arrays had no batch axis either. For
    example, N samples of `[1, 4]` give `[N, 4]`.
    """
    leading, shape = recording.layouts.leading, results[0].shape
    layouts = recording.layouts.by_input.values()
    if leading and shape[:1] == (1,) and not any(x.has_batch and x.leading for x in layouts):
        shape = shape[1:]
    return np.reshape(results, (*leading, *shape))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Lets Ctrl-C kill the process at once.

    Python's own handler would wait for XLA to return, which never happens in an endless loop.
    """
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _serialize(outputs: Mapping[str, np.ndarray], suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, next(iter(outputs.values())))
    else:  # np.savez would take an output called "file" for its own argument
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    return buffer.getvalue()
