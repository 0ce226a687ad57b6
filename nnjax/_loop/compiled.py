"""A loop as a call of its kernel, with what is computed ahead of it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.placement import sharded_as
from nnjax._jaxpr.equations import ALL_CALLS
from nnjax._jaxpr.hoisting import hoist, remainder
from nnjax._jaxpr.step import Known, Step, Unsupported, assign
from nnjax._kernel.cpu import compiler, machine, schedule
from nnjax._kernel.cpu.codegen import generate
from nnjax._kernel.cpu.runtime import BOARD_LINE, Sizes
from nnjax._kernel.program.simplify import simplify
from nnjax._kernel.program.stages import CACHE_LINE
from nnjax._kernel.program.translation import obstacle, translate
from nnjax._kernel.program.values import type_of
from nnjax._loop.loop import Loop, Operands, for_each_member


@for_each_member
def call_kernel(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Has the results of `definition`, or raises `Unsupported`."""
    mask, consts, carry, xs = operands
    steps, rows = _counts(loop, mask)
    if max(steps, rows) >= 2**31:
        raise Unsupported("it counts steps and rows in 32 bits")
    step = simplify(Step.read(body, loop.consts, loop.carry, ALL_CALLS))
    step, consts, xs = hoist(step, mask, consts, xs, lambda equation: bool(obstacle(equation)))
    if loop.implementation == "auto" and not schedule.repays_packing(step, steps, rows):
        raise Unsupported("the sequence is too short")
    known = assign(step.consts + step.carry + step.xs, consts + carry + xs)

    rest = remainder(step, lambda e: schedule.is_worth_hoisting(e, steps, rows, machine.host()))
    if ahead := [v for v in rest.xs if v not in known]:
        # With no carry, the steps are just more rows: those of a loop of one step.
        stateless = Step(step.consts, [], step.xs, step.needed(ahead), ahead)
        once = dataclasses.replace(loop, masked=False, reverse=False, time_major=True)
        results = _call(stateless, once, mask[None], known)
        known |= assign(ahead, (a[0] for a in results))
    return _call(rest, loop, mask, known)


def _counts(loop: Loop, mask: Array) -> tuple[int, int]:
    """The numbers of steps and of rows."""
    batch = list(mask.shape)
    return batch.pop(loop.time_axis(mask)), math.prod(batch)


def _call(step: Step, loop: Loop, mask: Array, known: Known) -> list[Array]:
    steps, rows = _counts(loop, mask)
    plan = schedule.choose(step, steps, rows, machine.host(), masked=loop.masked)
    program = translate(step, plan)
    name = compiler.register("row_scan", generate(program, plan), plan.machine)

    sizes = Sizes(
        threads=plan.threads,
        blocks=plan.threads if plan.team else -(-rows // plan.block),
        block=plan.block,
        rows=rows,
        steps=steps,
        first_step=steps - 1 if loop.reverse else 0,
        direction=-1 if loop.reverse else 1,
        step_stride=rows if loop.time_major else 1,
        row_stride=1 if loop.time_major else steps,
    )
    for_each_thread = BOARD_LINE + plan.block * program.row_bytes
    scratch = CACHE_LINE + program.packed_bytes + plan.threads * for_each_thread
    ys = map(type_of, step.results[len(step.carry) :])
    results = [
        jax.ShapeDtypeStruct((scratch,), np.uint8),
        *(jax.ShapeDtypeStruct(known[v].shape, known[v].dtype) for v in step.carry),
        *(jax.ShapeDtypeStruct(mask.shape + y.shape, y.dtype) for y in ys),
    ]
    _, *outputs = jax.ffi.ffi_call(name, results, vmap_method="sequential")(
        np.array(sizes, np.int32),
        mask if loop.masked else np.ones((), bool),
        _dealt_rows(loop, mask, plan.block) if loop.masked else np.zeros((), np.int32),
        *(make(known) for make in program.operands),
    )
    return outputs


def _dealt_rows(loop: Loop, mask: Array, block: int) -> Array:
    """The rows' numbers, dealt to the blocks by length so that each has about as many steps."""
    lengths = sharded_as(mask.sum(loop.time_axis(mask), jnp.int32), ()).ravel()
    if lengths.size <= block:
        return jnp.arange(lengths.size, dtype=jnp.int32)
    turns = np.argsort(np.arange(lengths.size) % block, kind="stable")
    return jnp.argsort(-lengths).astype(jnp.int32)[np.argsort(turns)]
