"""`row_scan`: a scan over independent rows, as a JAX primitive.

Its derivative rules are in `_sequence/derivative.py`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive, mapped_aval
from jax.interpreters import batching, mlir, partial_eval

from nnjax._base.placement import retyped, sharded_as, varying_like
from nnjax._jaxpr.equations import ALL_CALLS
from nnjax._jaxpr.step import Step, assign, inputs_of, open_closure, run, variables
from nnjax._kernel.cpu import integer_product
from nnjax._loop import lowering
from nnjax._loop.loop import Loop, Operands, differentiable_definition
from nnjax._numerics.integer_matrix import integer_product_p

row_scan_p = Primitive("row_scan")
row_scan_p.multiple_results = True


class Traced(NamedTuple):
    """A step as a jaxpr, and what it closed over."""

    body: Any
    consts: list[Array]
    results: Any  # the shapes of (carry, ys)


def row_scan(
    step: Callable[[Any, Any], tuple[Any, Any]], loop: Loop, mask: Array, carry: Any, xs: Any
) -> tuple[Any, Any]:
    """Scans `step(carry, xs) -> (carry, ys)`, which is written for one row. All are pytrees."""
    return scan_traced(trace_step(step, mask, carry, xs), loop, mask, carry, xs)


def trace_step(step: Callable[..., Any], mask: Array, carry: Any, xs: Any) -> Traced:
    def placed_step(*row: Any) -> Any:
        return jax.tree.map(lambda a: varying_like(mask, sharded_as(a, ())), step(*row))

    rows = row_types(carry, mask.ndim - 1), row_types(xs, mask.ndim)
    closed, results = jax.make_jaxpr(placed_step, return_shape=True)(*rows)
    return Traced(open_closure(closed), list(closed.consts), results)


def with_weights_prepared(traced: Traced, mask: Array, carry: Any, xs: Any) -> Traced:
    """Computes here and now what depends on the consts alone, for JAX to transform as usual."""
    step = Step.read(traced.body, len(traced.consts), 0)
    per_row = step.dependents(step.xs)
    inside = [e for e in step.equations if e.original.effects or not per_row.isdisjoint(e.outputs)]
    if len(inside) == len(step.equations):
        return traced
    shared = [v for v in variables([*inputs_of(inside), *step.results]) if v not in per_row]
    known = assign(shared, step.evaluate(shared, assign(step.consts, traced.consts)))

    def rest(*row: Any) -> Any:
        results = run(inside, step.results, known | assign(step.xs, jax.tree.leaves(row)))
        return jax.tree.unflatten(jax.tree.structure(traced.results), results)

    return trace_step(rest, mask, carry, xs)


def row_types(tree: Any, axes: int) -> Any:
    """The types of a pytree's leaves, without their leading axes."""

    def row_type(a: Array) -> Any:
        aval = jax.typeof(a)
        for size in aval.shape[:axes]:
            aval = mapped_aval(size, 0, aval)
        return aval

    return jax.tree.map(row_type, tree)


def scan_traced(traced: Traced, loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, Any]:
    body, consts, results = traced
    operands = Operands(mask, consts, jax.tree.leaves(carry), jax.tree.leaves(xs))
    loop = dataclasses.replace(loop, consts=len(consts), carry=len(operands.carry))
    # A value that is several of the ys is stored once.
    ys = body.outvars[loop.carry :]
    distinct = {id(y): y for y in ys}
    body = body.replace(outvars=[*body.outvars[: loop.carry], *distinct.values()])
    body, loop, used = _pruned(body, loop, [True] * len(body.outvars))
    if body.effects:
        lowering.refuse_or_fall_back(loop, "the step has side effects")
        kept = loop.split([*itertools.compress(operands.flat(), used)])
        outputs = differentiable_definition(body, loop, kept)
    else:
        outputs = row_scan_p.bind(*itertools.compress(operands.flat(), used), body=body, loop=loop)
    stored = dict(zip(distinct, outputs[loop.carry :], strict=True))
    leaves = [*outputs[: loop.carry], *(stored[id(y)] for y in ys)]
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _pruned(body: Any, loop: Loop, outputs: list[bool]) -> tuple[Any, Loop, list[bool]]:
    """Keeps the carry and what the outputs need. Also tells which operands those are."""
    is_carry = [0 <= i - loop.consts < loop.carry for i in range(len(body.invars))]
    body, used = partial_eval.dce_jaxpr(body, outputs, instantiate=is_carry)
    return body, dataclasses.replace(loop, consts=sum(used[: loop.consts])), [True, *used]


def _eliminate_dead_code(outputs: list[bool], *others: Any) -> tuple[list[bool], Any]:
    equation = others[-1]  # newer versions of JAX pass more before it
    if not any(outputs):
        return [False] * len(equation.invars), None
    loop = equation.params["loop"]
    outputs = [True] * loop.carry + list(outputs[loop.carry :])
    body, loop, used = _pruned(equation.params["body"], loop, outputs)
    return used, equation.replace(
        invars=list(itertools.compress(equation.invars, used)),
        outvars=list(itertools.compress(equation.outvars, outputs)),
        params={"body": body, "loop": loop},
    )


def _result_types(*avals: Any, body: Any, loop: Loop) -> list[Any]:
    mask, _, carry, _ = loop.split(avals)
    ys = (y.aval for y in body.outvars[loop.carry :])
    return [*carry, *(retyped(mask, mask.ndim, y.shape, y.dtype) for y in ys)]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, body: Any, loop: Loop
) -> tuple[list[Array], list[int]]:
    """The new axis joins the batch axes, or the members if the consts differ along it."""
    mapped = loop.split(axes)
    if any(axis is not None for axis in mapped.consts):
        loop = dataclasses.replace(loop, members=loop.members + 1)
        in_consts, in_carry, in_xs = [0] * loop.consts, 0, 0
    else:
        if operands[0].ndim - (mapped.mask is not None) == loop.members + 1:
            # A single row has no layout yet, so it takes the one that moves no data.
            loop = dataclasses.replace(loop, time_major=loop.members + 1 in mapped.xs)
        in_consts, in_carry, in_xs = mapped.consts, loop.members, loop.members + loop.time_major
    targets = Operands(in_xs, in_consts, [in_carry] * loop.carry, [in_xs] * len(mapped.xs))
    moved = jax.vmap(lambda *a: list(a), tuple(axes), targets.flat())(*operands)
    results = row_scan_p.bind(*moved, body=body, loop=loop)
    return results, [in_carry] * loop.carry + [in_xs] * (len(results) - loop.carry)


@dataclasses.dataclass(frozen=True)
class _Body:
    """Equal to any body with the same equations, so that an eager call compiles only once."""

    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: Any


def _run_eagerly(*operands: Array, body: Any, loop: Loop) -> list[Array]:
    fingerprint = Step.read(body, loop.consts, loop.carry, ALL_CALLS).fingerprint()
    with jax.disable_jit(False):
        return _jitted(_Body(body, fingerprint), loop, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(body: _Body, loop: Loop, *operands: Array) -> list[Array]:
    return row_scan_p.bind(*operands, body=body.jaxpr, loop=loop)


row_scan_p.def_impl(_run_eagerly)
row_scan_p.def_abstract_eval(_result_types)
batching.primitive_batchers[row_scan_p] = _batch
partial_eval.dce_rules[row_scan_p] = _eliminate_dead_code
mlir.register_lowering(row_scan_p, lowering.lower_elsewhere)
mlir.register_lowering(row_scan_p, lowering.lower_on_cpu, platform="cpu")
lowering.offer_kernel(integer_product_p, integer_product.call_kernel)
