"""Differentiable wrappers for integer operators, with real numbers as inputs and outputs.

A wrapper rounds its inputs to their codes, computes exactly what the device does, and dequantizes
the results. The float operator runs beside it on the same values, and supplies only the derivative.
This is a straight-through estimator.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray
from nnjax._graph import operands
from nnjax._graph.fence import fenced
from nnjax._graph.graph import Operand, Operator, Quantization
from nnjax._graph.operators.codes import scales
from nnjax._graph.tensor import Outputs, Tensor
from nnjax._numerics.rounding import nearest_steps
from nnjax._numerics.tangents import moving_as
from nnjax._sequence.operators import scan
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load.floats import has_scale, real
from nnjax.tflite._targets.operators import MOVING

# These have an infinite derivative at zero, so it is taken at half a step or more.
_STEEP_AT_ZERO = "LOG", "RSQRT", "SQRT"
# The gradient of these passes through even where a result is at the end of its grid.
_NEVER_CLAMPED = "LOGISTIC", "SOFTMAX", "TANH", *MOVING
_MOST_STEPS = 2**31 - 512  # leaves room in int32 for a bias's offset


class Grid(NamedTuple):
    """The values that a quantized tensor can hold: its scale times `low` to `high` whole steps."""

    tensor: FileTensor
    offset: np.ndarray  # code minus steps: the zero point, or a correction for each entry of a bias
    low: np.float32 | np.ndarray
    high: np.float32 | np.ndarray
    learned: Array | None = None  # a scale that takes the place of the tensor's

    @classmethod
    def of(cls, tensor: FileTensor, learned: Array | None = None) -> "Grid":
        assert tensor.quantization is not None
        info = np.iinfo(tensor.type.replace("64", "32"))
        offset = tensor.quantization.zero_point
        lowest = info.min
        if tensor.data is not None:
            # Optimized kernels assume that symmetric weights never use the lowest code, such as
            # -128. It is allowed only if the file's weights use it already.
            lowest = min(int(tensor.data.min(initial=0)), info.min + (not offset))
            if info.bits == 32:
                # Float32 cannot tell all the codes of a bias apart. The offset holds the rounding
                # error, so that an unchanged bias gets its own codes back.
                steps = np.round(real(tensor, tensor.data) / _steps_of(tensor, tensor.data.ndim))
                offset = tensor.data - steps.clip(-_MOST_STEPS, _MOST_STEPS).astype(np.int64)
        ends = (end - np.int64(offset) for end in (lowest, info.max))
        low, high = (np.clip(end, -_MOST_STEPS, _MOST_STEPS).astype(np.float32) for end in ends)
        return cls(tensor, np.asarray(offset, np.int32), low, high, learned)

    @property
    def current(self) -> FileTensor:
        """The tensor, with the learned scale in place of its own if there is one."""
        if self.learned is None or self.tensor.quantization is None:
            return self.tensor
        quantization = self.tensor.quantization._replace(scale=lax.stop_gradient(self.learned))
        return self.tensor._replace(quantization=quantization)

    def nearest_codes(self, values: Array) -> Array:
        scale = _steps_of(self.current, values.ndim)
        return self._codes(nearest_steps(jnp.asarray(values), scale, self.low, self.high))

    def codes_of_rounded(self, values: Array) -> Array:
        """Returns `nearest_codes(values)` more cheaply, for values that are on the grid already."""
        steps = values * (1 / _steps_of(self.current, values.ndim))
        return self._codes(lax.round(steps, lax.RoundingMethod.TO_NEAREST_EVEN))

    def _codes(self, steps: Array) -> Array:
        return self.typed(steps.astype(jnp.int32) + self.offset)

    def typed(self, codes: Array) -> Array:
        return jnp.asarray(codes, jax.dtypes.canonicalize_dtype(self.tensor.dtype))

    def with_derivative(self, rounded: Array, smooth: Array) -> Array:
        """Returns `rounded`, with the derivative of `smooth`, or zero where `smooth` was clamped.

        The derivative with respect to a learned scale is that of LSQ (Esser and others, 2020).
        """
        fixed = lax.stop_gradient(smooth)
        step = _steps_of(self.current, smooth.ndim)
        is_free = lax.ge(fixed, (self.low - 0.5) * step) & lax.le(fixed, (self.high + 0.5) * step)
        like = lax.select(is_free, smooth, fixed)
        if self.learned is not None:
            slope = (rounded - jnp.where(is_free, fixed, 0)) / step
            like += slope * self.learned.reshape(step.shape)
        return moving_as(rounded, like)


def _steps_of(tensor: FileTensor, rank: int) -> AnyArray:
    """Returns the tensor's scales in a shape that broadcasts, with 1 in place of any zero."""
    assert tensor.quantization is not None
    scale = scales(tensor.quantization, rank)
    return scale + (scale == 0).astype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class StraightThrough:
    """An operator with the values of `exact`, the integer one, and the derivative of `smooth`.

    It takes the operator's own inputs, and then the scales that are being learned. A "place" is an
    index into `tensors`.
    """

    kind: str
    exact: Operator
    smooth: Operator
    tensors: Sequence[FileTensor | None]  # its inputs, then its outputs, then its new states
    rounded: Collection[int]  # the places of the inputs that are on their grids already
    learned: Sequence[int]  # for each learned scale, the place of its tensor

    def __call__(self, outputs: Outputs, *tensors: Tensor, **options: object) -> tuple[Array, ...]:
        count = len(tensors) - len(self.learned)
        inputs = tensors[:count]
        learned = [scale.array for scale in tensors[count:]]
        grids = self._grids(learned)
        floats = {
            place: jnp.asarray(x.array)
            for place, x in enumerate(inputs)
            if x.present and x.dtype.kind == "f"
        }

        # Under jit, the integer arithmetic is a single equation for JAX's transformations to visit.
        @jax.jit
        def in_integers(
            floats: dict[int, Array], learned: list[Array]
        ) -> tuple[dict[int, Array], list[Array]]:
            return self._in_integers(outputs, inputs, options, floats, self._grids(learned))

        newly_rounded, results = in_integers(*lax.stop_gradient((floats, learned)))
        for place, values in newly_rounded.items():
            floats[place] = grids[place].with_derivative(values, floats[place])
        if self.kind in _STEEP_AT_ZERO and 0 in grids:
            floats[0] = jnp.maximum(floats[0], _steps_of(grids[0].current, 0) / 2)
        given = (x._replace(value=floats.get(place, x.value)) for place, x in enumerate(inputs))
        smooth = jax.tree.leaves(self.smooth(outputs, *given, **options))
        return tuple(
            self._joined(grids.get(place), *pair)
            for place, pair in enumerate(zip(results, smooth, strict=False), count)
        )

    def _grids(self, learned: Sequence[Array]) -> dict[int, Grid]:
        scales = dict(zip(self.learned, learned, strict=True))
        return {
            place: Grid.of(tensor, scales.get(place))
            for place, tensor in enumerate(self.tensors)
            if tensor is not None and has_scale(tensor)
        }

    def _in_integers(
        self,
        outputs: Outputs,
        inputs: Sequence[Tensor],
        options: Mapping[str, object],
        floats: Mapping[int, Array],
        grids: Mapping[int, Grid],
    ) -> tuple[dict[int, Array], list[Array]]:
        """Runs the integer operator on the codes of `floats`.

        Returns the inputs that had to be rounded, by place, and the results. Both are dequantized.
        """

        def quantization(place: int) -> Quantization | None:
            # An operator that moves codes only compares its scales, which it cannot do if they are
            # traced. It gets the file's scales, which are equal wherever the learned ones are.
            is_needed = place in grids and self.kind not in MOVING
            tensor = grids[place].current if is_needed else self.tensors[place]
            return tensor.quantization if tensor else None

        coded = list(inputs)
        newly_rounded = {}
        for place, x in floats.items():
            if place in self.rounded:
                x = grids[place].codes_of_rounded(x)
            elif place in grids:
                x = grids[place].nearest_codes(x)
                if x.dtype.itemsize <= 2:  # a bias's rounding is too fine to matter
                    newly_rounded[place] = real(grids[place].current, x)
            coded[place] = Tensor(inputs[place].name, x, quantization(place))
        stored = {place: t for place, t in enumerate(self.tensors) if place >= len(inputs) and t}
        as_stored = tuple(
            Operand(output.name, tensor.dtype, quantization(place))
            for output, (place, tensor) in zip(outputs, stored.items(), strict=False)
        )
        results = jax.tree.leaves(self.exact(as_stored, *coded, **options))
        # Without the fence, XLA would compute a whole cell again for each value that it saves.
        return newly_rounded, [
            fenced(real(grids[place].current, grids[place].typed(y))) if place in grids else y
            for place, y in zip(stored, results, strict=False)
        ]

    def _joined(self, grid: Grid | None, exact: Array, smooth: Array) -> Array:
        """Returns one result, with the values of `exact` and the derivative of `smooth`."""
        if exact.dtype.kind != "f":
            return exact
        if grid is not None and self.kind not in _NEVER_CLAMPED:
            return grid.with_derivative(exact, smooth)
        return moving_as(exact, smooth)


def over_time(step: Operator, time_major: bool) -> Operator:
    """Returns a sequence LSTM that scans `step`, the wrapped operator for a single step.

    That way each step's derivative is taken at the exact integer state, not at a float one that
    drifts.
    """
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
