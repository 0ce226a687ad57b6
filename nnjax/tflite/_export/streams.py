"""State that a file keeps between invocations.

A fused operator holds its own state in variable tensors, if that state starts at zero and the
function passes it from one invocation to the next without reading or changing it. All other state
is kept in resource variables.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from nnjax.tflite._export.fusion import unshaped
from nnjax.tflite._export.lowering import Lowering
from nnjax.tflite._export.nodes import Region, Value
from nnjax.tflite._export.sizes import is_open
from nnjax.tflite._format import variables
from nnjax.tflite._format.graph import File


def lower(
    new_lowering: Callable[[], Lowering],
    jaxpr: ClosedJaxpr,
    inputs: list[Value],
    initial: Sequence[np.ndarray],
) -> tuple[Lowering, Region, list[int]]:
    """Lowers a jaxpr whose last inputs and last results are the parts of a state.

    Every part is first offered to the fused operators. If the function turns out to use a part that
    an operator took, that offer is withdrawn and the jaxpr is lowered again.

    Returns the `Lowering`, the main region, and the positions in the state of the parts that need
    resource variables. Those parts are the region's last inputs and last outputs.
    """
    state = [Value.like(value) for value in initial]
    offered = set(state)
    if is_open(*(size for value in inputs for size in value.shape)):
        offered = set()  # LiteRT zeroes an operator's state whenever an input is resized
    while True:
        lowering = new_lowering()
        results = lowering.main(jaxpr, inputs, dict(zip(state, initial, strict=True)), offered)
        outputs = results[: len(results) - len(state)]
        after = dict(zip(state, results[len(outputs) :], strict=True))
        read = _read(outputs, after)
        claimed = [part for kept in lowering.kept for part in kept]
        # An operator cannot hold a part that is also read elsewhere, that is changed after the
        # operator, or that a second operator took too.
        refused = {
            part
            for kept in lowering.kept
            for part, final in kept.items()
            if part in read
            or unshaped(after[part]) is not unshaped(final)
            or claimed.count(part) > 1
        }
        if not refused:
            region = Region.of(inputs + read, outputs + [after[part] for part in read])
            return lowering, region, [state.index(part) for part in read]
        offered -= refused


def _read(outputs: list[Any], after: dict[Value, Any]) -> list[Value]:
    """Returns the parts of the state that an output depends on, in this or a later invocation.

    `after` maps each part to its next value.
    """
    read: list[Value] = []
    while True:
        results = outputs + [after[part] for part in read]
        operands = results + [v for node in Region([], results).nodes() for v in node.operands]
        found = {value for value in operands if isinstance(value, Value)}
        if (now := [part for part in after if part in found]) == read:
            return read
        read = now


def in_resources(file: File, initial: dict[str, np.ndarray]) -> File:
    """Turns the main graph's last inputs and outputs into variables with these initial values."""
    if not initial:
        return file
    graph = file.graphs[0]
    places = enumerate(initial, -len(initial))  # counted from the end
    ports = {name: (len(graph.inputs) + i, len(graph.outputs) + i) for i, name in places}
    return variables.kept(file, 0, ports, initial)
