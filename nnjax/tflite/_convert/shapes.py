"""Giving every tensor a fixed shape.

With fixed shapes, TensorFlow's list operators (TensorList) can become built-in operators on a
tensor that has one row for each item.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from nnjax._base import checks
from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._load import lists
from nnjax.tflite._load.runner import interface
from nnjax.tflite._load.shapes import traced


def has_lists(file: File) -> bool:
    return any(op.kind.startswith(lists.PREFIX) for _, op in operators_of(file))


def _inputs(file: File) -> list[tuple[Key, str]]:
    """Returns the key and the name of each input, of the main graph and of every signature."""
    found: list[tuple[Key, str]] = []
    for signature in None, *file.signatures:
        g, (inputs, _) = interface(file, signature)
        found += zip(keys(g, file.graphs[g].inputs), inputs, strict=True)
    return found


def fixed(file: File, sizes: Mapping[str, Sequence[int]]) -> File:
    """Returns the file with no open sizes and no lists. `sizes` has shapes for inputs, by name."""
    inputs = _inputs(file)
    for name in sizes:
        checks.choice("the name in --shape", name, dict.fromkeys(name for _, name in inputs))
    file = file.with_tensors(
        {key: fixed_input(name, file.tensor(key), sizes.get(name)) for key, name in inputs}
    )
    shapes = traced(file)
    changed = {
        (g, i): tensor._replace(shape=shapes.get((g, i), tensor.shape), open_axes=frozenset())
        for g, graph in enumerate(file.graphs)
        for i, tensor in enumerate(graph.tensors)
        if tensor.data is None and tensor.type != "resource"
    }
    return rewritten(file.with_tensors(changed), _without_lists)


def fixed_input(
    name: str, tensor: FileTensor, given: Sequence[int] | None, batch: int | None = 0
) -> FileTensor:
    """Returns an input's tensor with the `given` shape, which must fit the declared one.

    If no shape is given, only the axis `batch` may be open, and it gets the size 1.
    """
    declared = ["?" if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
    listed = ",".join(map(str, declared))
    shape = tuple(1 if (axis, n) == (batch, "?") else n for axis, n in enumerate(declared))
    if given is not None:
        shape = tuple(given)
        fits = (n in ("?", size) for n, size in zip(declared, shape, strict=True))
        if len(shape) != len(declared) or not all(fits):
            raise ValueError(f"its input {name!r} is [{listed}], which {list(shape)} does not fit.")
    if "?" in shape:
        raise ValueError(
            f"its input {name!r} has open sizes, which must be fixed: "
            f"use nnjax convert --shape {name}={listed}, with a number for each ?."
        )
    return tensor._replace(shape=tuple(map(int, shape)), open_axes=frozenset())


def _without_lists(draft: Draft, op: FileOperator) -> None:
    """Appends `op` to the draft, or the built-in equivalent if it is a list operator."""

    def filled(position: int, index: int) -> int:
        """Replaces a newly reserved list by zeros, in the shape that it has after `op`."""
        maker = draft.old.writers.get(index)
        if maker is None or maker.kind != lists.PREFIX + "Reserve":
            return index
        after = {"WHILE": position, lists.PREFIX + "SetItem": 0}.get(op.kind)
        tensor = draft.tensors[index if after is None else op.outputs[after]]
        inputs = draft.constant(tensor.shape), draft.constant(0, tensor.dtype)
        return draft.emit("FILL", inputs, draft.like(index, "zeros", shape=tensor.shape))

    inputs = tuple(filled(*item) for item in enumerate(op.inputs))
    match op.kind.removeprefix(lists.PREFIX):
        case "SetItem":
            items, index, item = inputs
            first = np.arange(len(draft.tensors[items].shape)) == 0
            corner = draft.like(index, "corner", shape=first.shape)
            draft.emit("MUL", [index, draft.constant(first)], corner)
            row = draft.like(item, "row", shape=(1, *draft.tensors[item].shape))
            draft.emit(
                "DYNAMIC_UPDATE_SLICE", [items, draft.reshape(item, row), corner], *op.outputs
            )
        case "GetItem":
            draft.emit("GATHER", inputs[:2], *op.outputs)
        case "Length":
            draft.reshape(draft.constant(draft.tensors[inputs[0]].shape[0]), *op.outputs)
        case "FromTensor" | "Stack":
            draft.reshape(inputs[0], *op.outputs)
        case _:
            draft.operators.append(op._replace(inputs=inputs))
