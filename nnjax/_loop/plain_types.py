"""A loop of complex numbers or PRNG keys as one of the types that a kernel has."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from nnjax._jaxpr.equations import bytes_in, nested, type_of
from nnjax._jaxpr.step import open_closure
from nnjax._kernel.program.pairs.parts import Pair, is_paired, join, part_type, split
from nnjax._kernel.program.pairs.rewriting import dtypes_of, evaluate, has_pairs
from nnjax._loop import ahead
from nnjax._loop.loop import Loop, Operands, Run

_WIDE = {np.dtype(name) for name in ("float64", "complex128", "int64", "uint64")}


def with_plain_types(run: Run) -> Run:
    """Gives `run` the two parts of each such array, and joins those of its results."""

    def run_any(body: Any, loop: Loop, operands: Operands) -> list[Array]:
        with x64_for_loop(body):
            if any(map(is_paired, dtypes_of(body))) or has_pairs(body.eqns):
                return _run_on_pairs(run, body, loop, operands)
            return run(body, loop, operands)

    return run_any


def with_parts_stored(scan: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `row_scan` take and return complex xs and ys as their parts.

    What one loop of a derivative records for another then stays in parts between them, since XLA
    cancels the joining against the splitting. It could not if each went by chunks.
    """

    @functools.wraps(scan)
    def run(step: Callable[..., Any], loop: Loop, mask: Array, rows: Any) -> tuple[Any, Any]:
        def on_parts(row_consts: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
            carry, ys = step(row_consts, carry, _joined(xs))
            return carry, _in_parts(ys)

        carry, ys = scan(on_parts, loop, mask, rows._replace(xs=_in_parts(rows.xs)))
        return carry, _joined(ys)

    return run


def _in_parts(tree: Any) -> Any:
    """An array that is there twice is split once, so that it is still stored once."""
    parts = {id(a): split(a) for a in jax.tree.leaves(tree) if jnp.iscomplexobj(a)}
    return jax.tree.map(lambda a: parts.get(id(a), a), tree)


def _joined(tree: Any) -> Any:
    return jax.tree.map(join, tree, is_leaf=lambda node: isinstance(node, Pair))


def x64_for_loop(body: Any) -> Any:
    """`x64_for` all the types in a step."""
    return x64_for(dtype for part in (body, *nested(body.eqns)) for dtype in dtypes_of(part))


def x64_for(dtypes: Iterable[Any]) -> Any:
    """A context that keeps these types. x64 may have been on for tracing, and be off by now."""
    is_on = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    return jax.enable_x64(is_on or not _WIDE.isdisjoint(dtypes))


def _run_on_pairs(run: Run, body: Any, loop: Loop, operands: Operands) -> list[Array]:
    types = [_split_type(v.aval) for v in body.invars]
    closed, results = jax.make_jaxpr(functools.partial(evaluate, body), return_shape=True)(types)
    opened, constants = open_closure(closed), list(closed.consts)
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
