"""The parts of the commands that are specific to ONNX files."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
from jax import Array

from nnjax import onnx
from nnjax._base import checks
from nnjax._base.interface import TensorInfo
from nnjax._base.types import AnyArray, PyTree
from nnjax.onnx._operators.values import bounded, jax_type
from nnjax.tflite._convert.shapes import fixed_input
from nnjax.tflite._data.pairs import NoPairing
from nnjax.tflite._data.ports import Ports
from nnjax.tflite._export import Names, Unexportable, to_file
from nnjax.tflite._format.graph import File, FileTensor
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets import Target, writing


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def add_constant_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--constant",
        type=_constant,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="fix an input of an ONNX model to a number or a comma-separated list of numbers, as "
        "in sr=16000; may be repeated",
    )


def _constant(text: str) -> tuple[str, float | Sequence[float]]:
    name, _, listed = text.rpartition("=")
    words = [{"true": "1", "false": "0"}.get(w, w) for w in listed.lower().split(",")]
    for kind in int, float:
        try:
            values = [*map(kind, words)]
        except ValueError:
            continue
        if name:
            return name, values[0] if len(values) == 1 else values
    raise argparse.ArgumentTypeError(f"{text!r} is not a name and a number, as in sr=16000")


def load(arguments: argparse.Namespace) -> onnx.Model | None:
    """Loads the command's ONNX file, or returns None if its file is of another format."""
    if not is_onnx(arguments.file):
        if arguments.constant:
            raise ValueError("--constant goes with a .onnx file.")
        return None
    if arguments.signature is not None:
        raise ValueError("--signature goes with a .tflite file. An ONNX file has no signatures.")
    state, constants = dict(arguments.state), dict(arguments.constant)
    return onnx.load(arguments.file, state=state, constants=constants)


def tensors(infos: Mapping[str, TensorInfo]) -> dict[str, FileTensor]:
    """Converts ports to `FileTensor`s, which the code that reads data and prints tables takes."""
    return {
        name: FileTensor(
            name,
            info.dtype.name,
            tuple(1 if size is None else size for size in info.shape),
            open_axes=frozenset(i for i, size in enumerate(info.shape) if size is None),
        )
        for name, info in infos.items()
    }


def ports(model: onnx.Model) -> Ports:
    """Returns the `Ports` that data files are fitted to.

    An ONNX model has a state only through `--state`, which is never guessed. If it has one, an
    array's rows along an open batch axis are read as successive frames.
    """
    keeps_state = bool(model._ports.states)
    inputs, outputs = tensors(model.inputs), tensors(model.outputs)
    return Ports(inputs, outputs, NoPairing(), keeps_state=keeps_state, splits=2 * keeps_state)


def input_types(
    model: onnx.Model, sizes: Mapping[str, Sequence[int]]
) -> list[jax.ShapeDtypeStruct]:
    """Returns each input's type, with its open sizes fixed by `sizes`, from `--shape`."""
    for name in sizes:
        checks.choice("the name in --shape", name, model.inputs)
    if not (model.inputs and model.outputs):
        raise ValueError("--state and --constant must leave it an input and an output.")
    return [_fixed(model, name, t, sizes.get(name)) for name, t in tensors(model.inputs).items()]


def exported(model: onnx.Model, sizes: Mapping[str, Sequence[int]], target: Target) -> File:
    """Exports the model as a `.tflite` file with the same input and output names.

    It prints the export's notes, such as why an LSTM was not fused.
    """
    schema()  # fails early if the tflite extra is not installed
    types = input_types(model, sizes)
    first = model._initial_state(types)

    def step(inputs: Sequence[Array], rows: Sequence[Array] = ()) -> PyTree:
        state = {name: a.reshape(first[name].shape) for name, a in zip(first, rows, strict=True)}
        outputs, after = model(model.params, *inputs, state=state)
        if any(after[name].shape != first[name].shape for name in first):
            raise ValueError("its state changes in size, which a .tflite file's cannot.")
        return (outputs, [_as_rows(after[name]) for name in first]) if first else outputs

    names = Names([*model.inputs, *first], [*model.outputs])
    try:
        file, notes = to_file(
            step, [types], [*map(_as_rows, first.values())] or None, target, given_names=names
        )
    except Unexportable as error:
        raise ValueError(error.listed("it", target)) from None
    for note in notes:
        print(f"{checks.printable(note)}.")
    return writing.reread(file)


def _fixed(
    model: onnx.Model, name: str, tensor: FileTensor, given: Sequence[int] | None
) -> jax.ShapeDtypeStruct:
    """Returns an input's type, with the shape `given` or else with an open batch size set to 1.

    The batch axis is the first open one that is named like a batch. Failing that it is axis 0,
    unless that is named like time.
    """
    labels = [label.lower() for label in model._ports.size_names[name]]
    named = [i for i in tensor.open_axes if "batch" in labels[i] or labels[i] in ("b", "n")]
    first = labels[0] if labels else ""
    is_time = re.search("^t$|seq|time|len|frame|step", first)
    batch = named[0] if named else None if is_time else 0
    shape = bounded(fixed_input(name, tensor, given, batch).shape)
    return jax.ShapeDtypeStruct(shape, jax_type(tensor.dtype))


def _as_rows(state: AnyArray) -> AnyArray:
    """Drops ONNX's direction axis from a `[1, B, H]` state, since a fused LSTM keeps `[B, H]`."""
    return state.reshape(state.shape[1:]) if state.ndim == 3 and len(state) == 1 else state
