"""Factorizations and triangular solves for small matrices, with LAPACK's conventions.

Each iteration eliminates one row or column, and updates the whole matrix with an outer product.
That is more arithmetic than LAPACK's, but every iteration has the same shapes, so it can be the
body of a loop.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.placement import varying_like
from nnjax._base.types import AnyArray, PyTree
from nnjax._jaxpr.rewrites.arithmetic import widened
from nnjax._jaxpr.rewrites.axes import over_leading_axes

_Index: TypeAlias = int | AnyArray  # a Python integer in an unrolled loop, and traced otherwise

_MOST_UNROLLED = 3  # iterations
_MOST_AT_ONCE = 24  # rows; a larger triangular solve is split in two


def cholesky(a: Array) -> Array:
    """Factors `a` from its lower triangle. The result is all NaN if it is not positive definite."""
    return over_leading_axes(_cholesky, 2, widened(a))


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Solves a·x = b by substitution. Without `left_side`, x·a = b is solved as its transpose."""
    a, b = widened(a.conj() if conjugate_a else a), widened(b)
    solve = functools.partial(
        _substitute,
        transposed=transpose_a == left_side,
        lower=lower,
        unit_diagonal=unit_diagonal,
    )
    return (
        over_leading_axes(solve, 2, a, b) if left_side else over_leading_axes(solve, 2, a, b.mT).mT
    )


def solve_by_inverse(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Computes `triangular_solve` as a product with the inverse of `a`.

    This is for a loop-invariant `a`, whose inverse is then computed only once.
    """
    a, b = widened(a), widened(b)
    inverse = lax.linalg.triangular_solve(
        a,
        jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape),
        left_side=left_side,
        lower=lower,
        transpose_a=transpose_a,
        conjugate_a=conjugate_a,
        unit_diagonal=unit_diagonal,
    )
    return jnp.matmul(*((inverse, b) if left_side else (b, inverse)), precision="highest")


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Returns L and U in one matrix, the pivots and the permutation, by partial pivoting."""
    return over_leading_axes(_lu, 2, widened(a))


def pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    def permutation(pivots: Array) -> Array:
        def turn(order: Array, j: _Index) -> tuple[Array, None]:
            return _swapped(order, j, _at(pivots, j)), None

        first = varying_like(pivots, lax.iota(np.int32, permutation_size))
        return _in_turns(turn, first, len(pivots))[0]

    return over_leading_axes(permutation, 1, pivots)


def _in_turns(
    turn: Callable[[PyTree, _Index], tuple[PyTree, PyTree]],
    carry: PyTree,
    count: int,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """Scans `turn` over `range(count)`. A short loop is unrolled, with Python ints as indices."""
    if count > _MOST_UNROLLED:
        return lax.scan(turn, carry, np.arange(count, dtype=np.int32), reverse=reverse)
    ys = [None] * count
    for j in range(count)[:: -1 if reverse else 1]:
        carry, ys[j] = turn(carry, j)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *ys)


def _at(x: Array, j: _Index, axis: int = 0) -> Array:
    if isinstance(j, int):
        return lax.index_in_dim(x, j, axis, keepdims=False)
    return lax.dynamic_index_in_dim(x, j, axis, keepdims=False, allow_negative_indices=False)


def _numbers(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


def _with(x: Array, entry: Array, j: _Index, axis: int = 0) -> Array:
    """Returns x with `entry` at index j of an axis."""
    return lax.dynamic_update_index_in_dim(x, entry, j, axis, allow_negative_indices=False)


def _swapped(x: Array, i: _Index, j: _Index) -> Array:
    """Returns x with entries i and j of its first axis exchanged."""
    return _with(_with(x, _at(x, j), i), _at(x, i), j)


def _cholesky(a: Array) -> Array:
    """Factors one matrix. It works on the transpose, so that each column is contiguous."""
    numbers = _numbers(len(a))

    def turn(rest: Array, j: _Index) -> tuple[Array, tuple[Array, Array]]:
        column = _at(rest, j)
        pivot = _at(column, j).real
        root = lax.sqrt(pivot).astype(a.dtype)
        column = jnp.where(numbers > j, column / root, jnp.where(numbers == j, root, 0))
        return rest - column.conj()[:, None] * column[None], (column, pivot)

    columns, pivots = _in_turns(turn, a.T, len(a))[1]
    nan = complex(np.nan, np.nan) if a.dtype.kind == "c" else np.nan
    return jnp.where((pivots <= 0).any(), nan, columns).T


def _substitute(a: Array, b: Array, *, transposed: bool, lower: bool, unit_diagonal: bool) -> Array:
    """Solves a·x = b, or aᵀ·x = b if `transposed`, by forward or back substitution.

    The unused triangle of `a` needs no mask: it corrupts only rows of `b` that have already been
    read.
    """
    is_upward = lower == transposed
    if len(a) > _MOST_AT_ONCE:  # half of the work becomes a matrix product
        halves = slice(len(a) // 2), slice(len(a) // 2, None)
        first, second = halves[:: -1 if is_upward else 1]
        solve = functools.partial(
            _substitute, transposed=transposed, lower=lower, unit_diagonal=unit_diagonal
        )
        x = solve(a[first, first], b[first])
        y = solve(a[second, second], b[second] - (a.T if transposed else a)[second, first] @ x)
        return jnp.concatenate([y, x] if is_upward else [x, y])

    def turn(rest: Array, j: _Index) -> tuple[Array, Array]:
        column, x = _at(a, j, 0 if transposed else 1), _at(rest, j)
        if not unit_diagonal:
            x /= _at(column, j)
        return rest - column[:, None] * x[None], x

    return _in_turns(turn, b, len(a), reverse=is_upward)[1]


def _lu(a: Array) -> tuple[Array, Array, Array]:
    rows, columns = map(_numbers, a.shape)

    def turn(state: tuple[Array, Array], j: _Index) -> tuple[tuple[Array, Array], Array]:
        a, order = state
        column = _at(a, j, 1)
        sizes = abs(column.real) + abs(column.imag) if a.dtype.kind == "c" else abs(column)
        chosen = lax.argmax(jnp.where(rows >= j, sizes, -1), 0, np.int32)
        a = _swapped(a, j, chosen)
        top, column = _at(a, j), _at(a, j, 1)
        # A zero pivot has only zeros below it. Dividing by one keeps them from becoming NaN.
        factors = column / jnp.where(_at(top, j) == 0, 1, _at(top, j))
        a = _with(a, jnp.where(rows > j, factors, column), j, 1)
        a -= jnp.where(rows > j, factors, 0)[:, None] * jnp.where(columns > j, top, 0)[None]
        return (a, _swapped(order, j, chosen)), chosen

    (a, order), pivots = _in_turns(turn, (a, varying_like(a, jnp.asarray(rows))), min(a.shape))
    return a, pivots, order
