"""Reads an ONNX file and its external data, and enforces the limits on size and nesting."""

import math
import os
from pathlib import Path

from nnjax._base.checks import printable
from nnjax.onnx._messages import DTYPES, Message, damaged, package, subgraphs_of, tensors_in

MAX_BYTES = 2**31 - 1  # protobuf's limit, applied to a file and its external data together
MAX_NODES = 200_000
MAX_DEPTH = 16  # of subgraphs and functions


def read(path: str | os.PathLike[str]) -> Message:
    """Returns the file's `ModelProto`, with external data embedded and local functions inlined."""
    onnx = package()
    path = Path(path)
    from google.protobuf.message import DecodeError

    _check_size(size := path.stat().st_size)
    with path.open("rb") as file:
        content = file.read(size)
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        if content.startswith(b"version "):
            raise ValueError("it is a Git LFS pointer. Run `git lfs pull`.") from None
        raise ValueError("it is no ONNX model, or it is truncated or nested too deeply.") from None
    if not model.HasField("graph"):
        raise ValueError("it is no ONNX model." if content else "it is empty.")
    _InlinedSize(model).check(model.graph, 0)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise damaged(f"its functions cannot be inlined ({printable(str(error))})") from None
    _embed_external_data(model, path.parent.resolve(), size)
    return model


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError("it takes 2 GiB or more, with its external data. That is nnjax's limit.")


class _InlinedSize:
    """Checks the size that a model would have with its functions inlined, before inlining them.

    Functions that call each other can make a small file grow exponentially.
    """

    def __init__(self, model: Message) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._nodes = self._bytes = 0

    def check(self, graph: Message, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"its subgraphs and functions nest more than {MAX_DEPTH} deep.")
        self._nodes += len(graph.node) + len(getattr(graph, "initializer", ()))
        if self._nodes > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES:,} nodes and initializers.")
        for node in graph.node:
            for inner in subgraphs_of(node):
                self.check(inner, depth + 1)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                self._bytes += function.ByteSize()
                _check_size(self._bytes)
                self.check(function, depth + 1)


def _embed_external_data(model: Message, folder: Path, size: int) -> None:
    """Reads each external tensor's data into `model`. `size` is the model file's own size."""
    external = package().TensorProto.EXTERNAL
    found = [t for t in tensors_in(model.graph) if t.data_location == external]
    # A tensor of an unsupported type is skipped here, and reported by `_support.unsupported`.
    lengths = [(t, _length(t)) for t in found if t.data_type in DTYPES]
    _check_size(size + sum(length for _, length in lengths))
    for tensor, length in lengths:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        is_text = isinstance(location, str) and isinstance(offset, str)
        if not (is_text and offset.isdecimal() and entries.get("length") in (None, str(length))):
            raise damaged(f"the tensor {tensor.name!r} has no proper place for its external data")
        path = _beside(folder, location)
        if int(offset) + length > path.stat().st_size:
            raise damaged(f"{location!r} ends before the tensor {tensor.name!r} does")
        with path.open("rb") as file:
            file.seek(int(offset))
            tensor.raw_data = file.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _length(tensor: Message) -> int:
    """Returns the size of a tensor's data in bytes."""
    if min(tensor.dims, default=0) < 0:
        raise damaged(f"the tensor {tensor.name!r} has a negative size")
    return math.prod(tensor.dims) * DTYPES[tensor.data_type].itemsize


def _beside(folder: Path, location: str) -> Path:
    """Resolves the path of an external data file, which must lie in `folder` or below it.

    Otherwise a model could read any file on the machine, by its path or through a symbolic link.
    """
    missing = ValueError(f"its external data {location!r} is not beside it.")
    try:  # without `strict`, a symlink loop would leave the links after it unresolved
        path = Path(os.path.realpath(folder / location, strict=True))
    except OSError:
        raise missing from None
    if Path(location).is_absolute() or not path.is_relative_to(folder):
        raise ValueError(
            f"its external data {location!r} is outside the model's folder, or is a link that "
            "leads out of it. nnjax reads it only from beside the model."
        )
    if not path.is_file():
        raise missing
    return path
