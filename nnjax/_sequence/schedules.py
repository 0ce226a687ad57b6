"""When the products of an affine map are computed: before the loop, or inside it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from nnjax._cells.base import Affine, Recurrence, State
from nnjax._numerics.matrix import join

T = TypeVar("T")


class Plan(NamedTuple):
    """An affine map, split between the time before the loop and each step."""

    inputs: list[Array]  # for the loop to slice along time
    finish: Callable[[list[Array], Array | None], Array]  # (one step's inputs, v) -> the sum


Schedule = Callable[[Affine, Array, Array | None], Plan]


def evaluate(affine: Affine, x: Array, aux: Array | None, v: Array | None) -> Array:
    """The whole sum at once."""
    return _total(affine, _input_terms(affine, x, aux), v)


def for_loop(affine: Affine) -> Affine:
    bias, *matrices = affine
    return Affine(bias, *(matrix and matrix.for_loop() for matrix in matrices))


def hoisted(affine: Affine, x: Array, aux: Array | None) -> Plan:
    """Multiplies the inputs of all steps at once, before the loop."""
    return Plan(_input_terms(affine, x, aux), functools.partial(_total, for_loop(affine)))


def joined(affine: Affine, x: Array, aux: Array | None) -> Plan:
    """Takes one product at each step, of `[x|aux|v]` with the matrices side by side."""
    bias, *matrices = affine
    whole = join([matrix for matrix in matrices if matrix is not None])
    if whole is None:
        return hoisted(affine, x, aux)
    merged = Affine(bias, recurrent=whole.for_loop())

    def finish(inputs: list[Array], v: Array | None) -> Array:
        parts = inputs if v is None else [*inputs, v]
        return _total(merged, [], jnp.concatenate(parts, axis=-1, dtype=whole.dtype))

    return Plan([v for _, v in _input_pairs(affine, x, aux)], finish)


def with_best_schedule(
    run: Callable[[Schedule, State], T], cell: Recurrence, state: State, x: Array
) -> T:
    """Calls `run` with the schedule that suits the shapes and the platform.

    An accelerator wants few, large products. On a CPU, the hoisted products of a batch
    cost more to write to memory and read back than they save. For a single row they are
    small, and hoisting spares the loop reading the input weights at every step.
    """
    rows = math.prod(x.shape[1:-1])
    if isinstance(rows, int) and rows == 1:
        return run(hoisted, state)
    return lax.platform_dependent(
        state, cpu=functools.partial(run, joined), default=functools.partial(run, hoisted)
    )


def _input_pairs(affine: Affine, x: Array, aux: Array | None) -> list[tuple[Any, Any]]:
    return [pair for pair in ((affine.input, x), (affine.aux, aux)) if pair[0] is not None]


def _input_terms(affine: Affine, x: Array, aux: Array | None) -> list[Array]:
    """The products that do not depend on the state."""
    return [matrix(v) for matrix, v in _input_pairs(affine, x, aux)]


def _total(affine: Affine, input_terms: list[Array], v: Array | None) -> Array:
    terms = input_terms if v is None else [*input_terms, affine.recurrent(v)]
    if affine.bias is not None:
        terms = [lax.broadcast_to_rank(affine.bias, terms[0].ndim), *terms]
    return functools.reduce(jnp.add, terms)
