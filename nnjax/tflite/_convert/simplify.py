"""Constant folding and dead code elimination for a file."""

import functools

from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileOperator, Key
from nnjax.tflite._format.links import keys
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.constants import Constants

_SMALL = 256  # the bytes that folding a non-float value may add, so that indices become constants


def simplified(file: File, *, shapes_hold: bool = False) -> File:
    """Returns the file with its constants folded and its dead code removed.

    Each WHILE and IF gets subgraphs of its own, so that a later pass can specialize them.
    `shapes_hold` says that the declared shapes are the true ones, so that a SHAPE can be folded
    too.
    """
    return pruned(_folded(pruned(file), shapes_hold))


def _folded(file: File, shapes_hold: bool) -> File:
    """Stores each value that follows from constants, unless it is larger than those constants."""
    constants = Constants(file, shapes_hold=shapes_hold)
    made: dict[tuple[int, Key], int] = {}  # each new tensor, by its subgraph and its value's origin

    @functools.cache
    def stored_bytes(key: Key) -> int:
        """Returns the size of the stored constants that a tensor is computed from."""
        g, index = constants.origin(key)
        data, op = file.tensor((g, index)).data, file.graphs[g].writers.get(index)
        if data is not None or op is None or constants.value(key) is None:
            return 0 if data is None else data.nbytes
        return sum(map(stored_bytes, keys(g, op.inputs)))

    def folded(draft: Draft, index: int) -> int:
        key = draft.index, index
        if index < 0 or draft.tensors[index].data is not None:
            return index
        if (value := constants.value(key)) is None or not value.size:
            return index
        if value.nbytes > stored_bytes(key) + _SMALL * (value.dtype.kind != "f"):
            return index
        if (place := (draft.index, constants.origin(key))) not in made:
            tensor = file.tensor(place[1])
            data = value.astype(tensor.dtype)
            made[place] = draft.add(
                tensor._replace(data=data, shape=data.shape, open_axes=frozenset())
            )
        return made[place]

    def rewrite(draft: Draft, op: FileOperator) -> None:
        draft.operators.append(op._replace(inputs=tuple(folded(draft, i) for i in op.inputs)))

    return rewritten(file, rewrite)
