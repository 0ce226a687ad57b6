"""The tensors that hold one value as it passes into subgraphs and through resource variables."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from nnjax.tflite._format.graph import File, FileOperator, Key, at
from nnjax.tflite._format.options import called, table_of
from nnjax.tflite._format.reader import text


def resource_name(op: FileOperator) -> str:
    table = table_of(op)
    return "/".join(filter(None, map(text, (table.container, table.sharedName))))


def operators_of(file: File) -> Iterator[tuple[int, FileOperator]]:
    """Each with its subgraph's index."""
    return ((g, op) for g, graph in enumerate(file.graphs) for op in graph.operators)


def keys(g: int, indices: Iterable[int]) -> list[Key]:
    return [(g, index) for index in indices if index >= 0]


def links(file: File) -> Iterator[Sequence[Any]]:
    """Yields tensors that must have one type. A variable's handles and name are among them."""
    yield from _passed_on(file)
    for g, op in operators_of(file):
        if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            yield keys(g, op.inputs + op.outputs)


def accesses(file: File) -> Iterator[tuple[str, int, FileOperator]]:
    """Yields each read and write of a resource variable, after its name and subgraph's index."""
    handles = groups(_passed_on(file))
    for g, op in operators_of(file):
        if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") and op.inputs:
            linked = handles.get((g, op.inputs[0]), ())
            yield from ((name, g, op) for name in linked if isinstance(name, str))


def _passed_on(file: File) -> Iterator[Sequence[Any]]:
    """Yields the tensors on each way into and out of a subgraph, and each handle with its name."""
    for g, op in operators_of(file):
        inner = [(i, at(file.graphs, i, op.kind, "subgraph")) for i in called(op)]
        inputs = [keys(i, graph.inputs) for i, graph in inner]
        outputs = [keys(i, graph.outputs) for i, graph in inner]
        if op.kind == "WHILE":
            outside = keys(g, op.inputs), keys(g, op.outputs)
            yield from zip(*outside, *inputs, outputs[1], strict=False)
        elif op.kind == "IF":
            yield from zip(keys(g, op.inputs[1:]), *inputs, strict=False)
            yield from zip(keys(g, op.outputs), *outputs, strict=False)
        elif op.kind == "VAR_HANDLE":
            yield *keys(g, op.outputs), resource_name(op)


def groups(linked: Iterable[Sequence[Hashable]]) -> dict[Any, list[Any]]:
    """For each item, all that it is linked to, however indirectly. They share one list."""
    found: dict[Hashable, list[Hashable]] = {}
    for items in linked:
        distinct = {id(group): group for group in (found.setdefault(i, [i]) for i in items)}
        largest, *others = sorted(distinct.values(), key=len, reverse=True) or [[]]
        for group in others:
            largest += group
            found |= dict.fromkeys(group, largest)
    return found


def passed_to(file: File, g: int, op: FileOperator, position: int) -> list[Key]:
    """Where an input of WHILE or IF arrives, unless it is a loop's initial value."""

    def arrivals(position: int) -> list[Key]:
        inputs = {i: at(file.graphs, i, op.kind, "subgraph").inputs for i in called(op)}
        return [(i, t) for i, tensors in inputs.items() for t in tensors[position:][:1]]

    if op.kind == "IF" and position:
        return arrivals(position - 1)
    if op.kind == "WHILE":
        inside, body = arrivals(position), file.graphs[called(op)[1]]
        if body.inputs[position:][:1] == body.outputs[position:][:1]:
            return inside + keys(g, op.outputs[position:][:1])
    return []
