"""Adapting a loop's dtypes to a kernel, which has no complex numbers and no PRNG keys.

An array of either type becomes a `Pair` of plain arrays, its parts. This module also keeps 64-bit
types enabled while a loop that has them is lowered.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import bytes_in, nested, type_of
from nnjax._jaxpr.step import open_closure
from nnjax._kernel.program.pairs.parts import Pair, is_paired, join, part_type, split
from nnjax._kernel.program.pairs.rewriting import dtypes_of, evaluate, has_pairs
from nnjax._loop import ahead
from nnjax._loop.loop import Loop, Operands, Run

_WIDE = {np.dtype(name) for name in ("float64", "complex128", "int64", "uint64")}


def with_plain_types(run: Run) -> Run:
    """Wraps `run` so that it gets each complex or key array as two parts, and joins its results."""

    def run_any(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
        with x64_for_loop(body):
            if any(map(is_paired, dtypes_of(body))) or has_pairs(body.eqns):
                return _run_on_pairs(run, body, loop, operands)
            return run(body, loop, operands)

    return run_any


def with_parts_stored(
    scan: Callable[..., tuple[PyTree, PyTree]],
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Wraps `row_scan` so that its primitive takes and returns complex xs and ys as their parts.

    The residuals that one loop of a derivative stores for another then stay in parts between the
    two, since XLA cancels the join against the split. It could not if each loop did so chunk by
    chunk.
    """

    @functools.wraps(scan)
    def run(
        step: Callable[..., tuple[PyTree, PyTree]], loop: Loop, mask: Array, rows: PyTree
    ) -> tuple[PyTree, PyTree]:
        def on_parts(row_consts: PyTree, carry: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
            carry, ys = step(row_consts, carry, _joined(xs))
            return carry, _in_parts(ys)

        carry, ys = scan(on_parts, loop, mask, rows._replace(xs=_in_parts(rows.xs)))
        return carry, _joined(ys)

    return run


def _in_parts(tree: PyTree) -> PyTree:
    """Splits each complex leaf. One that occurs twice is split once, so it is stored only once."""
    parts = {id(a): split(a) for a in jax.tree.leaves(tree) if jnp.iscomplexobj(a)}
    return jax.tree.map(lambda a: parts.get(id(a), a), tree)


def _joined(tree: PyTree) -> PyTree:
    return jax.tree.map(join, tree, is_leaf=lambda node: isinstance(node, Pair))


def x64_for_loop(body: Jaxpr) -> AbstractContextManager[object]:
    """Returns `x64_for` all the dtypes in a loop's body, at any depth."""
    return x64_for(dtype for part in (body, *nested(body.eqns)) for dtype in dtypes_of(part))


def x64_for(dtypes: Iterable[np.dtype]) -> AbstractContextManager[object]:
    """Returns a context that enables x64 if one of `dtypes` needs it.

    x64 may have been on when the function was traced, and be off when it is lowered.
    """
    is_on = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    return jax.enable_x64(is_on or not _WIDE.isdisjoint(dtypes))


def _run_on_pairs(run: Run, body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Rewrites the body to work on parts, and runs it on the parts of the operands."""
    types = [_split_type(v.aval) for v in body.invars]
    closed, results = jax.make_jaxpr(functools.partial(evaluate, body), return_shape=True)(types)
    opened = open_closure(closed)
    constants = list(closed.consts)
    plain, _ = partial_eval.dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=True)

    def for_parts(flags: Sequence[bool]) -> tuple[bool, ...]:
        pairs = zip(flags, types, strict=False)
        return *[False] * len(constants), *(f for f, t in pairs for _ in jax.tree.leaves(t))

    def run_chunk(loop: Loop, operands: Operands) -> list[Array]:
        mask, *groups = operands
        consts, *others = (jax.tree.leaves([*map(split, group)]) for group in groups)
        parts = Operands(mask, constants + consts, *others)
        loop = dataclasses.replace(loop, members=tuple(map(for_parts, loop.members)))
        found = run(plain, loop.fitted_to(parts), parts)
        return [*map(join, jax.tree.unflatten(jax.tree.structure(results), found))]

    # The parts of the xs and the ys are copies, so a long loop takes a chunk of steps at a time.
    step = loop.read(body)
    size = bytes_in(v for v in step.xs + step.ys if is_paired(type_of(v).dtype))
    count = ahead.steps_at_a_time(size, step, loop, operands.mask)
    return ahead.in_chunks(run_chunk, step, loop, operands, count)


def _split_type(aval: Any) -> Any:
    if not is_paired(aval.dtype):
        return aval
    return Pair(*2 * [aval.update(dtype=part_type(aval.dtype), weak_type=False)])
