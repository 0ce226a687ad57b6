"""The CPU back end's entry point: compiles a step's loop, and emits one FFI call that runs it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from nnjax._base.placement import sharded_as
from nnjax._jaxpr.equations import Variable, type_of
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.cpu import compiler, groups, machine, schedule
from nnjax._kernel.cpu.codegen import generate
from nnjax._kernel.cpu.layout import Layout
from nnjax._kernel.cpu.machine import CACHE_LINE
from nnjax._kernel.cpu.runtime import BOARD_LINE, Sizes
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.support import Unsupported
from nnjax._kernel.program.translation import translate

# A call of more vector instructions than this, about a millisecond's worth, must not block.
_LONG_CALL = 2**22


def call(
    step: Step,
    mask: Array,
    known: Known,
    *,
    masked: bool,
    reverse: bool,
    time_major: bool,
    room: int | None,
    stops: bool = False,
) -> list[Array]:
    """Runs the loop over time as a kernel, and returns the last carry followed by the ys.

    `Support` must have accepted the step, and `known` holds the values of its inputs. The shape of
    `mask` gives the batch and time axes, and its values count only if `masked`. With `stops`, a row
    takes no more steps once the first array of its carry is True.

    `room` is the most extra memory to take, in bytes. Unless it is None, this raises `Unsupported`
    if the kernel would need more, or would run or compile much more slowly than the scan.
    """
    time_axis = 0 if time_major else mask.ndim - 1
    steps = mask.shape[time_axis]
    rows = math.prod(np.delete(mask.shape, time_axis).tolist())
    if max(steps, rows) >= 2**31:
        raise Unsupported("it counts steps and rows in 32 bits")
    program = translate(step)
    host = machine.host()
    row_stride = 1 if time_major else steps
    # A program for a group of rows reads the mask as one more input.
    included = Variable(jax.core.ShapedArray((), np.dtype(bool)))
    flags = View.new("step", (), np.dtype(bool))
    program.inputs[flags.buffer] = included
    group = (
        None if stops else groups.choose(program, flags if masked else None, rows, row_stride, host)
    )
    if group:
        layout = Layout(group.program, steps, rows, host, masked=False, group=group.size)
    else:
        layout = Layout(program, steps, rows, host, masked=masked, stops=stops)
    plan = layout.schedule
    for_rows = (1 if plan.team else plan.threads) * plan.block * layout.row_bytes
    scratch = CACHE_LINE + plan.threads * BOARD_LINE + layout.packed_bytes + for_rows
    if room is not None and scratch + layout.copied_bytes > room:
        raise Unsupported("it would need much more memory than the scan")
    if room is not None and schedule.wastes_lanes(layout.program, layout.rows):
        raise Unsupported("it would be slower than the scan")
    text = generate(layout)
    if room is not None and not schedule.repays_compiling(text, layout.program):
        raise Unsupported("it would take much longer to compile than the scan")
    name = compiler.register("row_scan", text, plan.machine)

    sizes = Sizes(
        threads=plan.threads,
        blocks=plan.threads if plan.team else -(-layout.rows // plan.block),
        block=plan.block,
        rows=layout.rows,
        steps=steps,
        first_step=steps - 1 if reverse else 0,
        direction=-1 if reverse else 1,
        step_stride=rows if time_major else 1,
        row_stride=row_stride,
    )
    is_long = steps * layout.rows * schedule.work(layout.program.step, plan.machine) > _LONG_CALL
    results = [
        jax.ShapeDtypeStruct((scratch,), np.uint8),
        *(jax.ShapeDtypeStruct(known[v].shape, known[v].dtype) for v in step.carry),
        *(jax.ShapeDtypeStruct(mask.shape + y.shape, y.dtype) for y in map(type_of, step.ys)),
    ]

    def run(mask: Array, inputs: list[Array]) -> list[Array]:
        known = assign([*step.inputs, included], [*inputs, mask])
        _, *outputs = jax.ffi.ffi_call(name, results)(
            _at_a_cost(sizes) if is_long else np.array(sizes, np.int32),
            mask if layout.masked else np.ones((), bool),
            _dealt_rows(mask, time_axis, plan.block) if layout.masked else np.zeros((), np.int32),
            *(make(known) for make in layout.operands.values()),
        )
        return outputs

    # Under `vmap`, the members run one after another, so they need only one scratch.
    return sequential_vmap(run)(mask, [known[v] for v in step.inputs])


def _at_a_cost(sizes: Sizes) -> Array:
    """Returns the sizes, computed by 2,048 multiplications that XLA cannot fold into a constant.

    XLA counts no operations for an FFI call, and runs a computation of under 1,000 operations on
    the caller's thread. That would block dispatch, and Ctrl-C, until the loop ends.
    """
    padded = np.zeros(2048, np.int32)
    padded[: len(sizes)] = sizes
    return lax.optimization_barrier(jnp.asarray(-padded)) * -1


def _dealt_rows(mask: Array, time_axis: int, block: int) -> Array:
    """Returns an order of the rows that gives each block about the same number of steps.

    The rows are sorted by length, and dealt to the blocks like cards.
    """
    lengths = sharded_as(mask.sum(time_axis, jnp.int32), ()).ravel()
    if lengths.size <= block:
        return jnp.arange(lengths.size, dtype=jnp.int32)
    turns = np.argsort(np.arange(lengths.size) % block, kind="stable")
    return jnp.argsort(-lengths).astype(jnp.int32)[np.argsort(turns)]
