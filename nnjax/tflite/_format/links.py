"""Finding the tensors that hold the same value, across subgraphs and resource variables.

A "link" is a list of such tensors. For example, a value that a WHILE carries is an input and an
output of the operator, an input of its condition, and an input and an output of its body.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nnjax.tflite._format.graph import File, FileOperator, Key, at
from nnjax.tflite._format.options import called, table_of
from nnjax.tflite._format.reader import text

Item = TypeVar("Item", bound=Hashable)


def resource_name(op: FileOperator) -> str:
    """Returns the name of the resource variable that a VAR_HANDLE refers to."""
    table = table_of(op)
    return "/".join(filter(None, map(text, (table.container, table.sharedName))))


def operators_of(file: File) -> Iterator[tuple[int, FileOperator]]:
    """Yields `(subgraph's index, operator)` for every operator in the file."""
    return ((g, op) for g, graph in enumerate(file.graphs) for op in graph.operators)


def keys(g: int, indices: Iterable[int]) -> list[Key]:
    """Returns the keys of these tensors of subgraph `g`, and skips omitted inputs."""
    return [(g, index) for index in indices if index >= 0]


def links(file: File) -> Iterator[Sequence[Any]]:
    """Yields lists of tensors that hold one value, and so must have one type and one scale.

    Each item is a tensor's `Key` or a resource variable's name. The name is linked to the
    variable's handles, and a handle is linked to the values that are read or written through it.
    """
    yield from _passed_on(file)
    for g, op in operators_of(file):
        if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            yield keys(g, op.inputs + op.outputs)


def accesses(file: File) -> Iterator[tuple[str, int, FileOperator]]:
    """Yields `(variable's name, subgraph's index, operator)` for each access to a variable."""
    handles = groups(_passed_on(file))
    for g, op in operators_of(file):
        if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") and op.inputs:
            linked = handles.get((g, op.inputs[0]), ())
            yield from ((name, g, op) for name in linked if isinstance(name, str))


def _passed_on(file: File) -> Iterator[Sequence[Any]]:
    """Yields the links that WHILE and IF make, and links each handle to its variable's name."""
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


def groups(linked: Iterable[Sequence[Item]]) -> dict[Item, list[Item]]:
    """Returns the connected component of each item, where each sequence connects all of its items.

    For example, `[a, b]` and `[b, c]` put a, b and c in one group. The members of a group all map
    to the same list object.
    """
    found: dict[Item, list[Item]] = {}
    for items in linked:
        distinct = {id(group): group for group in (found.setdefault(i, [i]) for i in items)}
        largest, *others = sorted(distinct.values(), key=len, reverse=True) or [[]]
        for group in others:
            largest += group
            found |= dict.fromkeys(group, largest)
    return found


def passed_to(file: File, g: int, op: FileOperator, position: int) -> list[Key]:
    """Returns the tensors to which a WHILE or an IF passes its input at `position` unchanged.

    For an IF, they are inputs of its branches. For a loop-invariant input of a WHILE, they are
    inputs of its condition and body, and its own output. The list is empty for a value that the
    loop changes, for an IF's condition, and for any other operator.
    """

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
