"""Constants beyond the range of int32, in a model that runs without JAX's x64 mode.

Converters write the largest int64 for a slice that runs to the end, or for a loop with no limit.
Saturating such a bound to int32 changes no result. Saturating any other constant does.
"""

from collections.abc import Iterator

import jax
import numpy as np

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import File, Key
from nnjax.tflite._format.links import keys
from nnjax.tflite._format.options import called
from nnjax.tflite._targets.operators import COMPARISONS, MOVING


def value_of(file: File, key: Key) -> np.ndarray:
    """Returns a constant's data in a dtype that JAX has, or raises if that would change results."""
    tensor = file.tensor(key)
    data = np.zeros(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data
    if data.dtype != np.int64 or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return data
    saturated = np.asarray(data.clip(-(2**31), 2**31 - 1), np.int32)
    for is_beyond, discarding in (
        (data > saturated, ("MINIMUM", "REDUCE_MIN")),
        (data < saturated, ("MAXIMUM", "REDUCE_MAX")),
    ):
        if is_beyond.any() and not _is_only_a_bound(file, key, discarding):
            raise ValueError(
                f"its constant '{printable(tensor.name)}' holds values beyond int32, which need "
                "JAX's x64 mode."
            )
    return saturated


def _is_only_a_bound(file: File, constant: Key, discarding: tuple[str, ...]) -> bool:
    """Whether a huge value reaches neither arithmetic nor an output.

    `discarding` are the operators that choose their other operand over it.
    """
    pending, seen = [constant], {constant}
    while pending:
        for copy in _copies(file, pending.pop(), discarding):
            if copy is None:
                return False
            if copy not in seen:
                seen.add(copy)
                pending.append(copy)
    return True


def _copies(file: File, key: Key, discarding: tuple[str, ...]) -> Iterator[Key | None]:
    """Yields each tensor that a tensor's values are copied to, and None for any other use."""
    g, index = key
    graph = file.graphs[g]
    for position, output in enumerate(graph.outputs):
        is_passed_on = g > 0 and graph.inputs[position : position + 1] == (index,)  # by a loop
        if output == index and not is_passed_on:
            yield None
    for op, position in graph.readers.get(index, ()):
        is_bound = op.kind in ("SLICE", "STRIDED_SLICE") and position > 0
        if is_bound or op.kind in COMPARISONS or op.kind in discarding:
            continue
        if op.kind == "WHILE":
            yield from keys(g, op.outputs[position : position + 1])
            for inner in called(op):
                yield from keys(inner, file.graphs[inner].inputs[position : position + 1])
        elif op.kind in MOVING:
            yield from keys(g, op.outputs)
        else:
            yield None
