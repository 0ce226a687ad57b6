"""The GPU back end's entry point: plans and generates a step's kernel, and launches it once."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._jaxpr.equations import type_of
from nnjax._jaxpr.interpreter import Known
from nnjax._jaxpr.step import Step
from nnjax._kernel.gpu import cost, launch, schedule
from nnjax._kernel.gpu.block import Extent
from nnjax._kernel.gpu.codegen import generate
from nnjax._kernel.gpu.device import Device
from nnjax._kernel.gpu.layout import Layout
from nnjax._kernel.gpu.products import Weights
from nnjax._kernel.gpu.work import MASK
from nnjax._kernel.program.memory import Buffer
from nnjax._kernel.program.stages import Product, walk
from nnjax._kernel.program.support import Unsupported
from nnjax._kernel.program.translation import translate

_MOST_POINTERS = 512  # a kernel's parameters may take 4 KiB
_MOST_LINES = 40_000  # of IR, which take some seconds to compile


class Call:
    """The kernel for a step that `Support` has accepted.

    The constructor raises `Unsupported` if the kernel cannot run on the device. Unless the user has
    `demanded` the kernel, it also does so where the scan would be faster, or would take much less
    memory or time to compile.
    """

    def __init__(
        self, step: Step, extent: Extent, device: Device, *, masked: bool, demanded: bool
    ) -> None:
        self._step = step
        self._program = translate(step)
        rows = extent.members * extent.rows
        if any(isinstance(s, Product) and s.target.dtype == "f8" for s in walk(self._program.step)):
            raise Unsupported("it has no products of float64 on a GPU")
        self.schedule = chosen = schedule.choose(self._program, rows, device, masked=masked)
        if not demanded and chosen.cycles > cost.of_scan(self._program.step, rows, device):
            raise Unsupported("it would be slower than the scan")
        self._layout = layout = Layout(chosen)
        copied = (extent.members * a.bytes for a in layout.operands if _is_copied(a, extent))
        summed = (rows * extent.steps * buffer.bytes for buffer in chosen.parts.summed)
        if not demanded and sum(copied) + sum(summed) > device.allowance // 2:
            raise Unsupported("it would need much more memory than the scan")
        if chosen.blocks >= 2**31 or len(layout.operands + layout.results) > _MOST_POINTERS:
            raise Unsupported("it has more rows or more arrays than one launch takes")
        self.kernel = generate(layout, extent)
        if not demanded and self.kernel.text.count("\n") > _MOST_LINES:
            raise Unsupported("it would take much longer to compile than the scan")

    def operands(self, mask: Array, known: Known) -> list[Array]:
        """Returns the kernel's operands for one member, given the values of the step's inputs."""

        def operand(wanted: Buffer | Weights) -> Array:
            if isinstance(wanted, Weights):
                return wanted.packed(operand(wanted.matrix.buffer))
            return mask if wanted is MASK.buffer else self._program.input(wanted, known)

        return [*map(operand, self._layout.operands)]

    def __call__(self, operands: list[Array], mask: Array, time_axis: int) -> list[Array]:
        """Launches the kernel, and returns the last carry followed by the ys.

        The `operands` and the mask are those of all members.
        """
        parts = self.schedule.parts
        batch = mask.shape[:time_axis] + mask.shape[time_axis + 1 :]
        types: dict[Buffer, jax.ShapeDtypeStruct] = {}
        for buffer, value in zip(parts.program.results, self._step.results, strict=True):
            leading = batch if buffer.kind == "row" else mask.shape
            terms = (parts.number,) if buffer in parts.summed else ()
            types[buffer] = jax.ShapeDtypeStruct(
                leading + terms + type_of(value).shape, buffer.dtype
            )
        wanted = self._layout.results
        found = launch.launch(self.kernel, operands, [types[b] for b in wanted]) if wanted else []
        results = dict(zip(wanted, found, strict=True))

        def result(buffer: Buffer, aval: jax.ShapeDtypeStruct) -> Array:
            a = results[buffer] if math.prod(aval.shape) else jnp.zeros(aval.shape, aval.dtype)
            axis = len(batch) if buffer.kind == "row" else mask.ndim
            return a.sum(axis) if buffer in parts.summed else a

        return [result(*pair) for pair in types.items()]


def _is_copied(operand: Buffer | Weights, extent: Extent) -> bool:
    """Whether an operand takes extra memory: packed weights, or a constant for each member."""
    return isinstance(operand, Weights) or (operand.kind == "shared" and extent.members > 1)
