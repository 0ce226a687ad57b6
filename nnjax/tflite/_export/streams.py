"""State that a file keeps between invocations.

A fused operator keeps its own, if that starts at zero and goes from one invocation's end straight
to the next one's start. All other state is in resource variables.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjax.tflite._export.fusion import unshaped
from nnjax.tflite._export.lowering import Lowering
from nnjax.tflite._export.nodes import Region, Value
from nnjax.tflite._export.sizes import is_open
from nnjax.tflite._format import variables
from nnjax.tflite._format.graph import File


def lower(
    new_lowering: Callable[[], Lowering], jaxpr: Any, inputs: list[Value], initial: Sequence[Any]
) -> tuple[Lowering, Region, list[int]]:
    """The last of the jaxpr's inputs and results are the state.

    The region's last inputs and outputs are the parts of it that no operator keeps, whose
    positions are returned too.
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
        # Only now is it known what else the function does with the state that an operator took.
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
    """The parts of the state that an output depends on, at once or in a later invocation."""
    read: list[Value] = []
    while True:
        results = outputs + [after[part] for part in read]
        operands = results + [v for node in Region([], results).nodes() for v in node.operands]
        found = {value for value in operands if isinstance(value, Value)}
        if (now := [part for part in after if part in found]) == read:
            return read
        read = now


def in_resources(file: File, initial: dict[str, np.ndarray]) -> File:
    """Makes variables of the main graph's last inputs and outputs, with these first values."""
    if not initial:
        return file
    graph, places = file.graphs[0], enumerate(initial, -len(initial))
    ports = {name: (len(graph.inputs) + i, len(graph.outputs) + i) for i, name in places}
    return variables.kept(file, 0, ports, initial)
