"""Extracts a file's fused recurrent operators as nnjax's parameter classes, for `Model.cells`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from nnjax._base.checks import printable
from nnjax._base.interception import interceptor
from nnjax._base.types import AnyArray, PyTree
from nnjax._cells.table import Params
from nnjax.tflite._format.graph import File, Key
from nnjax.tflite._format.options import called
from nnjax.tflite._load import floats
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._load.operators import states_of

# The parameters of one fused operator. A bidirectional one has a pair `(fw, bw)`.
Layer: TypeAlias = Params | tuple[Params, ...]


def find(file: File, index: int, weights: Mapping[Key, AnyArray]) -> list[Layer]:
    """Returns the parameters of each fused operator that subgraph `index` runs, with these weights.

    An integer operator keeps its codes if nnjax has a class for it and `weights` has integers. Any
    other gets float32 parameters.
    """
    reals = {key: floats.real(file.tensor(key), value) for key, value in weights.items()}
    as_stored = Constants(file, weights)
    in_floats = Constants(floats.in_floats(file), reals)

    def layer(g: int, position: int) -> Layer:
        op = file.graphs[g].operators[position]
        kind = file.tensor((g, op.inputs[0])).type
        has_class = kind == "uint8" or (kind, len(op.intermediates)) == ("int8", 5)
        coded = has_class and any(value.dtype.kind != "f" for value in weights.values())
        return _parameters(as_stored if coded else in_floats, g, position)

    return [layer(*place) for place in _fused(file, index)]


def _fused(file: File, g: int) -> Iterator[tuple[int, int]]:
    """Yields the subgraph and position of each fused operator in `g` and the subgraphs it calls."""
    for position, op in enumerate(file.graphs[g].operators):
        if states_of(op):
            yield g, position
        for inner in dict.fromkeys(called(op)):
            yield from _fused(file, inner)


def _parameters(constants: Constants, g: int, position: int) -> Layer:
    """Returns the parameters of one fused operator.

    The operator runs on its real weights, with zeros for its input and state. It builds the
    parameters as usual, and an interceptor captures them when they are passed to the recurrent
    function.
    """
    graph = constants.file.graphs[g]
    found: list[Params] = []
    op = graph.operators[position]

    def value(place: int, index: int) -> AnyArray | None:
        tensor = graph.tensors[index]
        if index < 0 or not (tensor.shape and all(tensor.shape)):
            return None
        if place in (0, *states_of(op)) or len(tensor.shape) == 3:
            return jnp.zeros(tensor.shape, tensor.dtype)
        if (known := constants.value((g, index))) is None and not tensor.variable:
            raise ValueError(f"The weights '{printable(tensor.name)}' depend on an input.")
        return jnp.zeros(tensor.shape, tensor.dtype) if known is None else known

    def catch(
        _: str,
        run: Callable[..., PyTree],
        arguments: Sequence[PyTree],
        options: Mapping[str, object],
    ) -> PyTree:
        found.append(jax.tree.map(jnp.asarray, arguments[0]))
        with interceptor(None):
            results = jax.eval_shape(functools.partial(run, **options), *arguments)
        return jax.tree.map(jnp.zeros_like, results)

    inputs = [value(*item) for item in enumerate(op.inputs)]
    with interceptor(catch):
        constants.call(g, op, inputs)
    return found[0] if len(found) == 1 else tuple(found)
