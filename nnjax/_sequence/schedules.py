"""When the products of an affine map are computed, and in which layout.

The choice depends only on the platform and on static sizes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from nnjax._cells.base import Affine, State
from nnjax._numerics.matrix import Layout, Matrix, join

T = TypeVar("T")

# Bytes of weights that fit well within a core's own cache, and that are far beyond it.
_SMALL, _LARGE = 2**18, 2**22


class Plan(NamedTuple):
    """An affine map, split between the time before the loop and each step."""

    inputs: list[Any]  # for the loop to slice along time
    finish: Callable[[list[Array], Array | None], Array]  # (one step's inputs, v) -> the sum


Schedule = Callable[[Affine, Array, Array | None], Plan]


def evaluate(affine: Affine, x: Array, aux: Array | None, v: Array | None) -> Array:
    """The whole sum at once."""
    return _total(affine, _input_terms(affine, x, aux), v)


def with_best_schedule(run: Callable[[Schedule, State], T], state: State) -> T:
    return lax.platform_dependent(
        state, cpu=functools.partial(run, _on_cpu), default=functools.partial(run, _on_accelerator)
    )


def is_one_row(x: Array) -> bool:
    return all(isinstance(size, int) and size == 1 for size in x.shape[1:-1])


def laid_out(affine: Affine, layout: Layout) -> Affine:
    bias, *matrices = affine
    return Affine(bias, *(matrix and matrix.laid_out(layout) for matrix in matrices))


def _on_accelerator(affine: Affine, x: Array, aux: Array | None) -> Plan:
    """Each kernel in the loop costs a launch, so as little as possible goes there."""
    return _hoisted(affine, x, aux, "columns")


def _on_cpu(affine: Affine, x: Array, aux: Array | None) -> Plan:
    whole = join([matrix for matrix in affine[1:] if matrix is not None])
    if is_one_row(x):
        # The time goes on calling small kernels, and on reading each weight to use it once.
        if whole is not None and affine.recurrent is not None and whole.nbytes <= _SMALL:
            return _joined(affine, x, aux, whole)
        return _hoisted(affine, x, aux, "rows")
    # A batch's hoisted products cost more to write to memory and read back than they save.
    if whole is None:
        return _stepwise(laid_out(affine, "columns"), x, aux)
    # XLA copies a product's right operand into blocks at every call, which is slow once
    # the copy leaves the cache.
    return _joined(affine, x, aux, whole.laid_out("left" if whole.nbytes > _LARGE else "columns"))


def _hoisted(affine: Affine, x: Array, aux: Array | None, layout: Layout) -> Plan:
    """Multiplies the inputs of all steps at once, before the loop."""
    return Plan(_input_terms(affine, x, aux), functools.partial(_total, laid_out(affine, layout)))


def _stepwise(affine: Affine, x: Array, aux: Array | None) -> Plan:
    """Takes every product in the loop."""
    return Plan([x, aux], lambda inputs, v: evaluate(affine, inputs[0], inputs[1], v))


def _joined(affine: Affine, x: Array, aux: Array | None, whole: Matrix) -> Plan:
    """Takes one product at each step, of `[x|aux|v]` with the matrices side by side."""
    merged = Affine(affine.bias, recurrent=whole)

    def finish(inputs: list[Array], v: Array | None) -> Array:
        parts = inputs if v is None else [*inputs, v]
        return _total(merged, [], jnp.concatenate(parts, axis=-1, dtype=whole.dtype))

    return Plan([v for _, v in _input_pairs(affine, x, aux)], finish)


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
