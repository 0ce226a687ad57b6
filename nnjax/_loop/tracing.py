"""Tracing a step, a Python function of pytrees, into the body and operands of a `row_scan`."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, mapped_aval

from nnjax._base.placement import sharded_as, varying_like
from nnjax._base.types import PyTree
from nnjax._jaxpr.contractions import with_sums_as_products
from nnjax._jaxpr.equations import BARE_CALLS, inputs_of, variables
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.linearity import has_nonlinear_rule
from nnjax._jaxpr.step import Step, open_closure
from nnjax._loop.loop import Loop, Operands, Run
from nnjax._loop.plain_types import with_parts_stored
from nnjax._loop.primitive import bind_loop

# One step of one row: (row_consts, carry, xs) -> (carry, ys).
RowStep = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]


class Rows(NamedTuple):
    """The pytrees that a step reads, for all rows."""

    row_consts: PyTree
    carry: PyTree
    xs: PyTree


class Traced(NamedTuple):
    """A step as a jaxpr, and the consts that it closed over, which are the jaxpr's first inputs."""

    body: Jaxpr
    consts: list[Array]
    results: PyTree  # the shapes of (carry, ys)


@with_parts_stored
def row_scan(step: RowStep, loop: Loop, mask: Array, rows: Rows) -> tuple[PyTree, PyTree]:
    """Scans a step that is written for one row. Returns the last carry and the ys."""
    return scan_traced(trace_step(step, mask, rows), loop, mask, rows)


def trace_step(step: RowStep, mask: Array, rows: Rows) -> Traced:
    """Traces `step` on the types of one row at one time."""

    def placed_step(*row: PyTree) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda a: varying_like(mask, sharded_as(a, ())), step(*row))

    types = map(row_types, rows, (mask.ndim - 1, mask.ndim - 1, mask.ndim))
    closed, results = jax.make_jaxpr(placed_step, return_shape=True)(*types)
    return Traced(open_closure(closed), list(closed.consts), results)


def with_weights_prepared(traced: Traced, mask: Array, rows: Rows) -> Traced:
    """Hoists the work that depends only on the consts out of the step, before the loop is bound.

    That work, such as normalizing a weight, becomes ordinary JAX code, which JAX transforms as
    usual. A `custom_vjp` that is not linear stays in the step, since it must see each step's
    cotangent. Sums that spell out a matrix product are also rewritten as one here.
    """
    step = Step.read(traced.body, consts=len(traced.consts), calls=BARE_CALLS)
    written = step.equations
    step = dataclasses.replace(step, equations=with_sums_as_products(step))
    per_row = step.per_row()
    on_weights = (e for e in step.equations if per_row.isdisjoint(e.outputs))
    pinned = variables(v for e in filter(has_nonlinear_rule, on_weights) for v in e.outputs)
    staying = step.dependents(step.xs + pinned)
    inside = [e for e in step.equations if e.original.effects or not staying.isdisjoint(e.outputs)]
    if step.equations is written and len(inside) == len(written):
        return traced
    shared = [v for v in variables([*inputs_of(inside), *step.results]) if v not in staying]
    known = assign(shared, step.evaluate(shared, assign(step.consts, traced.consts)))

    def rest(*row: PyTree) -> tuple[PyTree, PyTree]:
        results = interpret(inside, step.results, known | assign(step.xs, jax.tree.leaves(row)))
        return jax.tree.unflatten(jax.tree.structure(traced.results), results)

    return trace_step(rest, mask, rows)


def row_types(tree: PyTree, axes: int) -> PyTree:
    """Returns the avals of a pytree's leaves, without their first `axes` axes."""

    def row_type(a: Array) -> ShapedArray:
        aval = jax.typeof(a)
        for size in aval.shape[:axes]:
            aval = mapped_aval(size, 0, aval)
        return aval

    return jax.tree.map(row_type, tree)


def scan_traced(
    traced: Traced,
    loop: Loop,
    mask: Array,
    rows: Rows,
    run: Run = bind_loop,
) -> tuple[PyTree, PyTree]:
    """Runs a traced step as a loop with `run`, and returns the last carry and the ys as pytrees.

    A part of the carry that the step returns unchanged becomes a row const. A value that appears
    several times among the ys is stored once.
    """
    body = traced.body
    given = Operands(mask, traced.consts, *map(jax.tree.leaves, rows))
    loop = loop.fitted_to(given)
    step = loop.read(body)
    changes = [after is not before for before, after in zip(step.carry, step.results, strict=False)]

    def regrouped(operands: Operands) -> Operands:
        unchanged = (a for a, changed in zip(operands.carry, changes, strict=True) if not changed)
        return operands._replace(
            row_consts=[*operands.row_consts, *unchanged],
            carry=[*itertools.compress(operands.carry, changes)],
        )

    operands, ys = regrouped(given), body.outvars[loop.carry :]
    distinct = {id(y): y for y in ys}
    body = body.replace(
        invars=regrouped(loop.split([None, *body.invars])).inputs(),
        outvars=[*itertools.compress(body.outvars, changes), *distinct.values()],
    )
    outputs = iter(run(body, loop.fitted_to(operands), operands))
    carry = [
        next(outputs) if changed else a for a, changed in zip(given.carry, changes, strict=True)
    ]
    stored = dict(zip(distinct, outputs, strict=True))
    leaves = [*carry, *(stored[id(y)] for y in ys)]
    return jax.tree.unflatten(jax.tree.structure(traced.results), leaves)
