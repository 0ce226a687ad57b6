"""A loop as a call of its kernel, with what XLA computes ahead of it."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._base.equations import ALL_CALLS, Equation
from nnjax._kernel import compiler, machine, schedule
from nnjax._kernel.codegen import generate
from nnjax._kernel.hoisting import hoist
from nnjax._kernel.loop import Loop, Operands, for_each_member
from nnjax._kernel.program import obstacle, translate
from nnjax._kernel.runtime import BOARD_LINE, Sizes
from nnjax._kernel.simplify import simplify
from nnjax._kernel.stages import CACHE_LINE
from nnjax._kernel.step import Step, Unsupported, assign


@for_each_member
def call_kernel(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Has the results of `definition`, or raises `Unsupported`."""
    mask, consts, carry, xs = operands
    batch = list(mask.shape)
    steps = batch.pop(loop.time_axis(mask))
    rows = math.prod(batch)
    if max(steps, rows) >= 2**31:
        raise Unsupported("it counts steps and rows in 32 bits")

    def early(equation: Equation) -> bool:
        return bool(obstacle(equation)) or schedule.is_worth_hoisting(equation, rows)

    step = simplify(Step.read(body, loop.consts, loop.carry, ALL_CALLS))
    step, consts, xs = hoist(step, mask, consts, xs, early)
    if loop.implementation == "auto" and not schedule.repays_packing(step, steps, rows):
        raise Unsupported("the sequence is too short")
    plan = schedule.choose(step, steps, rows, machine.host())
    program = translate(step, plan)
    name = compiler.register(generate(program, plan, masked=loop.masked), plan.machine)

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
    scratch = CACHE_LINE + plan.threads * (BOARD_LINE + plan.block * program.row_bytes)
    ys = (y.aval for y in body.outvars[loop.carry :])
    results = [
        jax.ShapeDtypeStruct((scratch,), np.uint8),
        *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in carry),
        *(jax.ShapeDtypeStruct(mask.shape + y.shape, y.dtype) for y in ys),
    ]
    known = assign(step.consts + step.carry + step.xs, consts + carry + xs)
    _, *outputs = jax.ffi.ffi_call(name, results, vmap_method="sequential")(
        np.array(sizes, np.int32),
        mask if loop.masked else np.ones((), bool),
        *(make(known) for make in program.operands),
    )
    return outputs
