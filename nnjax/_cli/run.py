"""`nnjax run`."""

import argparse
import contextlib
import io
import re
import signal
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax import tflite
from nnjax._base import files
from nnjax._base.checks import printable
from nnjax.tflite._format.micro import TARGETS
from nnjax.tflite._load.model import invoke


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a .tflite model on arrays from files",
        description="Invokes a .tflite model once, from a fresh state.",
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="a .npy file for each input, in order, or a .npz file with them by name",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .npz file for the outputs by name, or .npy for a single one; else they are printed",
    )
    parser.add_argument("--signature", help="which signature to run, if the model has several")
    parser.add_argument(
        "--target", choices=TARGETS, default="litert", help="whose integer rounding to follow"
    )
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    model, target = (
        tflite.load(arguments.file, signature=arguments.signature, target=arguments.target),
        arguments.output,
    )
    suffixes = (".npz", ".npy") if len(model.outputs) == 1 else (".npz",)
    if target is not None and target.suffix.lower() not in suffixes:
        raise ValueError(
            f"{target} must end in {' or '.join(suffixes)}: the outputs are {list(model.outputs)}."
        )
    positional, named = _inputs(arguments.inputs, model)
    with _interruptible():
        results = jax.device_get(invoke(model, positional, named))
    outputs = dict(zip(model.outputs, results, strict=True))
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}")
        if target is None:
            print(array)
    if target is not None:
        files.write_atomically(target, _serialize(outputs, target.suffix.lower()))
    return 0


def _inputs(paths: Sequence[Path], model: tflite.Model) -> tuple[list[Any], dict[str, Any]]:
    positional, named, origins = [], {}, dict[str, Path]()
    for path in paths:
        if not isinstance(loaded := _load(path), dict):
            positional.append(loaded)
            continue
        for name, array in loaded.items():
            # np.savez numbers the arrays that it got by position.
            if re.fullmatch(r"arr_\d+", name) and name not in model.inputs:
                positional.append(array)
            elif name in named:
                raise ValueError(f"{name!r} is in both {origins[name]} and {path}.")
            else:
                named[name], origins[name] = array, path
    return positional, named


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Python's handler of Ctrl-C would wait for XLA, which an endless loop never leaves."""
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # NumPy passes on whatever its parsers raise
            reason = "it is another format" if "pickle" in str(error) else error
            raise ValueError(f"Cannot read {path} as .npy or .npz: {reason}") from None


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
