"""Putting constants where they are read."""

import functools

from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileOperator, Key
from nnjax.tflite._format.links import keys
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.constants import Constants

_SMALL = 256  # folding may add this many bytes of integers, so that sizes and indices are known


def simplified(file: File, *, shapes_hold: bool = False) -> File:
    """Each call gets a subgraph of its own, so that a later pass can fit it to that call."""
    return pruned(_folded(pruned(file), shapes_hold))


def _folded(file: File, shapes_hold: bool) -> File:
    """A computed constant is stored, unless it would take more room than what it is made of."""
    constants, made = Constants(file, shapes_hold=shapes_hold), dict[tuple[int, Key], int]()

    @functools.cache
    def room(key: Key) -> int:
        g, index = constants.origin(key)
        data, op = file.tensor((g, index)).data, file.graphs[g].writers.get(index)
        if data is not None or op is None or constants.value(key) is None:
            return 0 if data is None else data.nbytes
        return sum(map(room, keys(g, op.inputs)))

    def folded(draft: Draft, index: int) -> int:
        key = draft.index, index
        if index < 0 or draft.tensors[index].data is not None:
            return index
        if (value := constants.value(key)) is None or not value.size:
            return index
        if value.nbytes > room(key) + _SMALL * (value.dtype.kind != "f"):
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
