"""The parts of `nnjax convert` that are specific to writing C."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from nnjax import onnx
from nnjax._base import checks
from nnjax._base.interface import LoadedModel
from nnjax._cli import onnx_files
from nnjax._cli.inspect import print_section
from nnjax._graph.graph import Quantization
from nnjax._graph.tensor import describe
from nnjax.c import _export, _function, _names
from nnjax.tflite import _convert
from nnjax.tflite._convert.shapes import fixed_input
from nnjax.tflite._format import reader
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load.kept import with_kept_state
from nnjax.tflite._load.model import Model


def is_c(path: Path) -> bool:
    """Whether `path` asks for C. Raises early for a C-like name that cannot be written."""
    if is_source := path.suffix.lower() in (".c", ".h", ".cc", ".cpp"):
        _names.prefix_for(path)
    return is_source


def convert(arguments: argparse.Namespace, from_onnx: onnx.Model | None) -> None:
    """Writes a model as C, unquantized. No runtime's limits apply, so no operator is replaced."""
    sizes = dict(arguments.shape)
    if from_onnx:
        write(arguments.output, from_onnx, onnx_files.input_types(from_onnx, sizes))
        return
    file = reader.read(arguments.file)
    if arguments.state:
        # Apply --shape first, since a state variable cannot have an open size. Without --shape,
        # skip that pass and its simplifications, so the model is the one that `load` would give.
        file = _convert.convert(file, sizes, "litert") if sizes else file
        file, sizes = with_kept_state(file, arguments.signature, dict(arguments.state)), {}
    model = Model(file, arguments.signature, arguments.target)
    write(arguments.output, model, input_types(model._runner.inputs, sizes))


def input_types(
    inputs: Mapping[str, FileTensor], sizes: Mapping[str, Sequence[int]]
) -> list[jax.ShapeDtypeStruct]:
    """Returns each input's type, with its open sizes fixed by `sizes`, from `--shape`."""
    for name in sizes:
        checks.choice("the name in --shape", name, inputs)
    fixed = (fixed_input(name, tensor, sizes.get(name)) for name, tensor in inputs.items())
    return [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in fixed]


def write(path: Path, model: LoadedModel, types: Sequence[jax.ShapeDtypeStruct]) -> None:
    function = _function.of_model(model, types)
    sizes = _export.write(path, function)
    source, header = (checks.printable(str(p)) for p in (path, path.with_suffix(".h")))
    print(f"Wrote {source} and {header}.")
    print(
        f"It needs {sizes.constants:,} bytes for constants, {sizes.state:,} bytes of RAM, "
        f"and {'' if sizes.has_floats else 'no '}floating point."
    )
    for title, ports in ("Inputs", function.inputs), ("Outputs", function.outputs):
        print_section(title, map(_row, ports))


def _row(port: _function.Port) -> list[str]:
    info = port.info
    has_scale = isinstance(info.scale, float)
    codes = describe(Quantization(info.scale, info.zero_point)) if has_scale else ""
    return [port.name, f"{info.dtype}{list(info.shape)}", codes]
