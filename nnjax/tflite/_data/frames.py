"""Reads frames from the Python objects that `quantize` takes as its data."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from nnjax._base import checks
from nnjax.tflite._data.layout import Shape, array_of
from nnjax.tflite._data.ports import FilePorts, Frame, Ports


class _InMemory(NamedTuple):
    """A `Source` that is backed by a NumPy array."""

    array: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def pieces(self, sizes: Iterator[int]) -> Iterator[np.ndarray]:
        elements = self.array.ravel()
        for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            yield elements[start:end]


def frames_in(data: object, ports: FilePorts) -> Iterator[Frame]:
    """Yields the frames of `data`, which is an iterable or a function that returns one.

    Consecutive samples could be one stream, so only the first of them is marked as a start.
    """
    data = data() if callable(data) else data
    if not isinstance(data, Iterable) or isinstance(data, str | Mapping):
        raise TypeError(
            f"data must yield tuples of inputs or dicts of them, got {checks.describe(data)}."
        )
    follows_sample = False
    keys = set[str]()  # the signatures that the data names
    for i, entry in enumerate(data):
        match entry:
            case (str(key), Mapping() as inputs):  # TensorFlow's (signature, inputs) form
                keys.add(key)
                if key not in ports.signatures:
                    continue
                entry = inputs
        if _is_stream(entry, ports):
            follows_sample = False
            parts = (_frames(f"data[{i}][{j}]", x, ports, True)[1] for j, x in enumerate(entry))
            for j, frame in enumerate(itertools.chain.from_iterable(parts)):
                yield frame._replace(starts=not j, may_be_alone=False)
            continue
        is_sample, frames = _frames(f"data[{i}]", entry, ports)
        for frame in frames:
            yield frame._replace(starts=False) if is_sample and follows_sample else frame
        follows_sample = is_sample
    if keys and keys.isdisjoint(ports.signatures):
        raise ValueError(f"the data is for the signatures {keys}, and not for {ports.signatures}.")


def _is_stream(entry: object, ports: Ports) -> bool:
    """Whether an entry of the data is a list of frames.

    A list of arrays is ambiguous. TensorFlow's converter takes it for the inputs of one invocation,
    and so do we if the arrays fit the inputs.
    """
    if not isinstance(entry, list):
        return False
    if not entry or not all(hasattr(item, "shape") for item in entry):
        return True
    shapes = [tuple(item.shape) for item in entry]
    names = ports.in_order(shapes)
    return len(entry) > 1 and (names is None or not all(map(ports.layout, names, shapes)))


def _frames(
    where: str, entry: object, ports: Ports, is_frame: bool = False
) -> tuple[bool, Iterator[Frame]]:
    """Returns whether the entry holds exactly one invocation, and an iterator over its frames."""
    try:
        sources = {name: _InMemory(array) for name, array in _by_name(entry, ports).items()}
        shapes = {name: source.shape for name, source in sources.items()}
        layouts = ports.layouts(shapes, is_frame=is_frame)
    except ValueError as error:
        raise ValueError(f"{where} does not fit: {error}") from None
    whole = (ports.layout(name, shape, is_frame=True) for name, shape in shapes.items())
    return all(x and math.prod(x.leading) == 1 for x in whole), layouts.frames(where, sources)


def _by_name(entry: object, ports: Ports) -> dict[str, np.ndarray]:
    """Returns the arrays in an entry, by the name of the input that each is for."""
    if isinstance(entry, Mapping):
        if not (entry.keys() <= ports.inputs.keys() and ports.can_leave_out(entry)):
            raise ports.refusal(str(list(entry)))
        return {name: array_of(name, value) for name, value in entry.items()}
    values = entry if isinstance(entry, tuple) else (entry,)
    if all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(entry)):
        values = tuple(jax.tree.leaves(entry))  # such as (x, LSTMState(h, c)), in export's order
    if len(values) > len(ports.inputs):
        raise ports.refusal(f"{len(values)} arrays")
    arrays = list(map(array_of, ports.inputs, values))
    if (names := ports.in_order([array.shape for array in arrays])) is None:
        raise ports.refusal(f"{len(values)} of them")
    return dict(zip(names, arrays, strict=True))
