"""Running a loop as one launch on a GPU, with XLA's work before it and after it.

Three steps appear here. `step` is the whole step, `head` is `step` without the work that follows
the kernel, and `inside` is `head` without the work that precedes it.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from nnjax._base.placement import sharded_as
from nnjax._jaxpr.equations import (
    ALL_CALLS,
    Equation,
    Variable,
    in_place_of,
    may_not_end,
    type_of,
    variables,
)
from nnjax._jaxpr.hoisting import remainder, without_tail
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.gpu import device, launch
from nnjax._kernel.gpu.block import Extent
from nnjax._kernel.gpu.call import Call
from nnjax._kernel.llvm.instructions import INSTRUCTIONS
from nnjax._kernel.program.simplify import simplify
from nnjax._kernel.program.support import Support, Unsupported
from nnjax._loop import ahead
from nnjax._loop.definition import definition
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.rows import over_steps, where_rows
from nnjax._numerics.integer_matrix import in_floats

_FEWEST_STEPS = 4  # fewer would not repay packing the weights and loading them


def call_kernel(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Returns the same results as `definition`, or raises `Unsupported`.

    Only the products between one carry and the next stay in the kernel. XLA computes the others for
    all steps at once, on the tensor cores. It also takes any equation off that path that the kernel
    lacks.
    """
    gpu = device.current()
    mask = operands.mask
    demanded = loop.implementation == "kernel"
    launch.check_launching(gpu)
    if loop.stops:
        raise Unsupported("it has no until on a GPU")
    if not mask.size:
        return definition(body, loop, operands)
    step = simplify(loop.read(body, ALL_CALLS), any_size=True, platform="cuda")
    support = Support(INSTRUCTIONS)
    is_left = ahead.is_left_to_xla(step, support)

    def is_for_xla(equation: Equation) -> bool:
        return equation.name in ("dot_general", "threefry", "erf_inv") or is_left(equation)

    # After the kernel, a `while` would get the zeros of the excluded steps, and might never end.
    kept = _up_to_whiles(step) if loop.masked else set()

    def is_late(equation: Equation) -> bool:
        only_moves = equation.name in ("pad", "concatenate")
        return kept.isdisjoint(equation.outputs) and (only_moves or is_for_xla(equation))

    head = without_tail(step, is_late)
    early = _after_products(head)
    inside = remainder(head, lambda e: is_for_xla(e) or not early.isdisjoint(e.outputs))
    support.check(inside)
    size = ahead.bytes_ahead(head, inside) + ahead.bytes_after(step, head)
    count = ahead.steps_at_a_time(size, step, loop, mask, gpu.allowance // 2)
    if count < _FEWEST_STEPS and not demanded:
        raise Unsupported("the sequence is too short")

    step, head = _with_float_products(step), _with_float_products(head)

    def run(loop: Loop, operands: Operands) -> list[Array]:
        mask = operands.mask
        steps, rows = loop.counts(mask)
        members = math.prod(mask.shape[: len(loop.members)])
        extent = Extent(members, rows, steps, loop.time_major, loop.reverse)
        call = Call(inside, extent, gpu, masked=loop.masked, demanded=demanded)

        @for_each_member
        def prepared(_: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
            hoisted = ahead.hoisted(head, inside, loop, operands)
            return call.operands(operands.mask, assign(inside.inputs, hoisted.inputs()))

        results = call(prepared(body, loop, operands), mask, loop.time_axis(mask))
        sharding = jax.typeof(mask).sharding
        found = [sharded_as(a, sharding.spec, sharding.mesh) for a in results[loop.carry :]]
        ys = for_each_member(functools.partial(_ys, head))(step, loop, operands, found)
        return [*results[: loop.carry], *ys]

    return ahead.in_chunks(run, step, loop, operands, count)


def _with_float_products(step: Step) -> Step:
    """Returns the step with its int8 products computed in floats, and with the same variables.

    This is for the parts that XLA computes, since it cannot be trusted with an int8 product on a
    GPU.
    """
    found: list[Equation] = []
    for equation in step.equations:
        original = equation.original
        dtypes = [v.aval.dtype for v in (*original.invars, *original.outvars)]
        if equation.name == "dot_general" and dtypes == [np.int8, np.int8, np.int32]:
            numbers = original.params["dimension_numbers"]
            product = functools.partial(in_floats, dimension_numbers=numbers)
            found += in_place_of(equation, product, equation)
        else:
            found.append(equation)
    return dataclasses.replace(step, equations=found)


def _up_to_whiles(step: Step) -> set[Variable]:
    """Returns the results of the step's `while` loops, and all the values that they need."""
    ends = [v for e in step.equations if may_not_end(e) for v in e.outputs]
    return {v for equation in step.needed(ends) for v in variables(equation.outputs)}


def _after_products(step: Step) -> set[Variable]:
    """Returns the inputs' products, and the values that follow from them without growing.

    A bias and an activation are examples. XLA has to write the products out anyway, and each stage
    that it takes over shortens every step of the kernel.
    """
    per_step = step.per_step()
    found, views = set[Variable](), set[Variable]()
    ready = set(step.xs)
    for equation in step.equations:
        given = per_step.intersection(variables(equation.inputs))
        made = variables(equation.outputs)
        is_product = equation.name == "dot_general"
        if not given or not given <= ready or equation.bodies:
            continue
        if is_product or sum(v.aval.size for v in made) <= sum(v.aval.size for v in given):
            ready.update(made)
            if is_product or given & found or given & views:
                (views if equation.name in ahead.FREE else found).update(made)
    return found


def _ys(head: Step, step: Step, loop: Loop, operands: Operands, found: list[Array]) -> list[Array]:
    """Computes the step's ys for all steps, from the ys of its `head`, which are `found`."""
    mask, given = operands.mask, assign(head.ys, found)
    shared = assign(step.consts, operands.consts)
    missing = [y for y in step.ys if not (isinstance(y, Variable) and y in given)]

    def of_step(row_consts: list[Array], now: list[Array]) -> list[Array]:
        known = shared | assign(step.row_consts + step.xs + head.ys, row_consts + now)
        values = step.evaluate(missing, known)
        return [jnp.asarray(a, type_of(y).dtype) for a, y in zip(values, missing, strict=True)]

    rest = over_steps(of_step, mask, loop.time_axis(mask), operands.row_consts, operands.xs + found)
    others = iter(where_rows(mask, rest) if loop.masked else rest)
    return [given[y] if isinstance(y, Variable) and y in given else next(others) for y in step.ys]
