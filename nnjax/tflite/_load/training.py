"""Integer operators that take and give real numbers, and have a gradient.

Each rounds its inputs to their codes and computes exactly what the device does. The float operator
runs beside it on the same values, and supplies only the derivative.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph import operands
from nnjax._graph.graph import Operand
from nnjax._graph.operators.codes import scales
from nnjax._graph.tensor import Outputs, Tensor
from nnjax._sequence.operators import scan
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load.floats import has_scale, real

Operator = Callable[..., Any]

STEEP_AT_ZERO = "LOG", "RSQRT", "SQRT"


def codes(tensor: FileTensor, values: Array) -> Array:
    """A constant moves from its stored codes, since float32 cannot tell all of a bias's apart."""
    start, steps, low, high = _steps(tensor, lax.stop_gradient(values))
    moved = jnp.clip(lax.round(steps), low, high).astype(jnp.int32)
    return (moved + start).astype(jax.dtypes.canonicalize_dtype(tensor.dtype))


def _steps(tensor: FileTensor, values: Array) -> tuple[Any, Array, Any, Any]:
    """Some codes, how many steps the values lie from them, and the fewest and most steps."""
    assert tensor.quantization is not None
    info, zero_point = np.iinfo(tensor.type.replace("64", "32")), tensor.quantization.zero_point
    start, lowest = np.full((1,) * values.ndim, zero_point), info.min
    if tensor.data is not None:
        # Optimized kernels count on weights to spare the lowest code.
        start, lowest = tensor.data, np.minimum(tensor.data, info.min + (not zero_point))
    # The barrier keeps a true division, as the device's QUANTIZE has it.
    scale = scales(tensor.quantization, values.ndim)
    scale = lax.optimization_barrier(np.where(scale == 0, np.float32(1), scale))
    low, high = (np.clip(end - np.int64(start), -(2**30), 2**30) for end in (lowest, info.max))
    steps = (values - real(tensor, start)) / scale
    return start.astype(np.int32), steps, low.astype(np.float32), high.astype(np.float32)


def _standing_for(tensor: FileTensor, exact: Any, smooth: Array) -> Any:
    """What the exact values stand for, with the derivative of the smooth ones unless clamped."""
    if not has_scale(tensor) and tensor.type != "float32":
        return exact
    fixed = lax.stop_gradient(smooth)
    free = jnp.isfinite(fixed)
    if has_scale(tensor):
        _, steps, low, high = _steps(tensor, fixed)
        free = (steps >= low - 0.5) & (steps <= high + 0.5)
    return real(tensor, jnp.asarray(exact, tensor.type.replace("64", "32"))) + jnp.where(
        free, smooth - fixed, 0
    )


@dataclasses.dataclass(frozen=True, eq=False)
class StraightThrough:
    exact: Operator
    smooth: Operator
    inputs: Sequence[FileTensor | None]
    results: Sequence[FileTensor]  # its outputs, then its states
    steep: bool = False  # whether its derivative at zero is infinite

    def __call__(self, outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Any, ...]:
        coded, reals = [], []
        for tensor, stored in zip(tensors, self.inputs, strict=True):
            if stored is None or not tensor.present or tensor.dtype.kind != "f":
                coded.append(tensor)
                reals.append(tensor)
                continue
            x = jnp.asarray(tensor.array)
            exact = codes(stored, x) if has_scale(stored) else lax.stop_gradient(x)
            x = _standing_for(stored, exact, x)
            if self.steep and stored.quantization:
                x = jnp.maximum(x, stored.quantization.scale / 2)
            coded.append(Tensor(tensor.name, exact, stored.quantization))
            reals.append(Tensor(tensor.name, x))
        as_stored = tuple(
            Operand(output.name, tensor.dtype, tensor.quantization)
            for output, tensor in zip(outputs, self.results, strict=False)
        )
        results = self.exact(as_stored, *coded, **options), self.smooth(outputs, *reals, **options)
        return tuple(map(_standing_for, self.results, *map(jax.tree.leaves, results)))


def over_time(step: Operator, time_major: bool) -> Operator:
    """A sequence LSTM from its step, so that each step's derivative starts from the exact state."""
    positions = 0, *operands.states(operands.LSTM)

    def operator(outputs: Outputs, *tensors: Tensor) -> tuple[Array, ...]:
        def cell(x: Array, state: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
            rows = dict(zip(positions, (a[None] for a in (x, *state)), strict=True))
            now = (t._replace(value=rows.get(i, t.value)) for i, t in enumerate(tensors))
            y, *after = (a[0] for a in step(outputs, *now))
            return y, after

        x, *state = (tensors[i].array for i in positions)
        y, state = scan(cell, x, state, time_major=time_major)
        return y, *state

    return operator


def operator_of(
    exact: tuple[Operator, dict[str, Any]],
    smooth: tuple[Operator, dict[str, Any]],
    inputs: Sequence[FileTensor | None],
    results: Sequence[FileTensor],
    steep: bool,
) -> Operator:
    """Each form comes with its options."""
    forms = (
        functools.partial(f, **{k: v for k, v in options.items() if k != "time_major"})
        for f, options in (exact, smooth)
    )
    step = StraightThrough(next(forms), next(forms), inputs, results, steep)
    return over_time(step, exact[1]["time_major"]) if "time_major" in exact[1] else step
