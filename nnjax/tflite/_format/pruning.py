"""Dead code elimination: removing the operators, tensors and subgraphs that nothing needs.

An operator is needed if an output depends on it, or if it changes state. A WHILE or an IF also
loses the inputs and outputs that are not needed. Each gets its own copies of its subgraphs, since
two callers may need different parts of one.
"""

import copy
import functools
from collections.abc import Iterable, Sequence

from nnjax._jaxpr.dead_code import live_nodes
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileSignature
from nnjax.tflite._format.links import keys
from nnjax.tflite._format.options import CALLED, called, table_of
from nnjax.tflite._format.schema import SchemaObject


def pruned(file: File, only: int | None = None) -> File:
    """Returns the file without its dead code, and with its tensors and subgraphs renumbered.

    With `only`, that subgraph becomes the first, and only its signatures and the subgraphs that it
    calls are kept.
    """
    roots = (
        [only]
        if only is not None
        else sorted({0, *(signature.graph for signature in file.signatures.values())})
    )
    pruner = _Pruner(file, len(roots))
    signatures = {}
    for place, g in enumerate(roots):
        graph = file.graphs[g]
        moved = pruner.copy(g, place, range(len(graph.inputs)), range(len(graph.outputs)))
        for name, signature in file.signatures.items():
            if signature.graph == g:
                sides = ({n: moved[i] for n, i in s.items() if i in moved} for s in signature[1:])
                signatures[name] = FileSignature(place, *sides)
    return file._replace(
        graphs=tuple(graph for _, graph in sorted(pruner.graphs.items())),
        signatures={name: signatures[name] for name in file.signatures if name in signatures},
    )


# An operator, the positions of the inputs that it keeps, and those of the outputs that it keeps.
_Kept = tuple[FileOperator, Sequence[int], Sequence[int]]


class _Pruner:
    def __init__(self, file: File, count: int) -> None:
        self.file = file
        self.count = count  # the number of places given out so far in the new list of subgraphs
        self.graphs: dict[int, FileGraph] = {}
        # The new index of each subgraph that a CALL_ONCE runs. All signatures share one copy.
        self.setups: dict[int, int] = {}

    def copy(
        self, g: int, place: int, inputs: Iterable[int], outputs: Sequence[int]
    ) -> dict[int, int]:
        """Copies subgraph `g` to index `place`, with the inputs and outputs at these positions.

        Returns the new index of each tensor that is kept, by its old index.
        """
        graph, moved = self.file.graphs[g], dict[int, int]()

        def renumbered(indices: Iterable[int]) -> tuple[int, ...]:
            return tuple(-1 if i < 0 else moved.setdefault(i, len(moved)) for i in indices)

        new_inputs = renumbered(graph.inputs[i] for i in inputs)
        operators = tuple(
            op._replace(
                inputs=renumbered(op.inputs[i] for i in read),
                outputs=renumbered(op.outputs[i] for i in written),
                intermediates=renumbered(op.intermediates),
                options=self._with_copies(op, read, written),
            )
            for op, read, written in self._needed(g, outputs)[0]
        )
        new_outputs = renumbered(graph.outputs[i] for i in outputs)
        tensors = tuple(graph.tensors[index] for index in moved)
        self.graphs[place] = FileGraph(tensors, operators, new_inputs, new_outputs, graph.name)
        return moved

    def _with_copies(
        self, op: FileOperator, read: Sequence[int], written: Sequence[int]
    ) -> SchemaObject:
        """Copies the subgraphs that `op` calls, and returns options that refer to the copies."""
        if op.kind not in CALLED:
            return op.options
        table = copy.copy(table_of(op))
        inputs = [i - 1 for i in read[1:]]  # an IF's branches do not get its condition
        for field, g in zip(CALLED[op.kind], called(op), strict=True):
            place = self.setups.setdefault(g, self.count) if op.kind == "CALL_ONCE" else self.count
            setattr(table, field, place)
            if place == self.count:
                self.count += 1
                outputs = [0] if field.startswith("cond") else written
                self.copy(g, place, read if op.kind == "WHILE" else inputs, outputs)
        return table

    def _needed(self, g: int, outputs: Iterable[int]) -> tuple[list[_Kept], set[int]]:
        """Finds what subgraph `g` needs to change its state and compute the `outputs` (positions).

        Returns the needed operators in running order, and the positions of the needed inputs.
        """
        graph, kept = self.file.graphs[g], list[_Kept]()
        needed = {graph.outputs[i] for i in outputs}

        def reads(op: FileOperator) -> list[int]:
            written = {i for i, index in enumerate(op.outputs) if index in needed}
            kept.append(part := self._part_of(op, written))
            return [op.inputs[i] for i in part[1]]

        changes_state = functools.partial(self._changes_state, g)
        live_nodes(graph.operators, needed, lambda op: op.outputs, reads, changes_state)
        return kept[::-1], {i for i, index in enumerate(graph.inputs) if index in needed}

    def _part_of(self, op: FileOperator, written: set[int]) -> _Kept:
        """Returns the inputs and outputs that `op` must keep to give its outputs at `written`.

        Only a WHILE or an IF can lose any.
        """
        if op.kind == "WHILE":
            cond, body = called(op)
            read = written | self._needed(cond, [0])[1]
            while (more := read | self._needed(body, read)[1]) != read:
                read = more
            return op, sorted(read), sorted(read)
        if op.kind == "IF":
            read = {i + 1 for inner in called(op) for i in self._needed(inner, written)[1]}
            return op, [0, *sorted(read)], sorted(written)
        return op, range(len(op.inputs)), range(len(op.outputs))

    def _changes_state(self, g: int, op: FileOperator) -> bool:
        return (
            op.kind in ("ASSIGN_VARIABLE", "CALL_ONCE")
            or any(self.file.tensor(key).variable for key in keys(g, op.inputs))
            or any(
                self._changes_state(inner, other)
                for inner in called(op)
                for other in self.file.graphs[inner].operators
            )
        )
