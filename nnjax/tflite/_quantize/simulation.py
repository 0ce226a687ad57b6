"""The float model with some of its tensors rounded, on streams from the sample.

It is compiled once. Which tensors are rounded, and to what, are its arguments, so that a run takes
no longer than the float model does. It has the roundings between operators, and not those inside
them, such as a fused LSTM's.
"""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Graph, Operation
from nnjax._graph.lowering import altered
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.player import given_inputs
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format.graph import Key
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize.comparison import is_recorded, judged_outputs

# Where a value is rounded: an operator's first output and the position of its input, or a name of
# the model's own in ("input", name) or ("output", name).
Site = tuple[Any, Any]

_LANES = 16  # streams that run side by side
_MOST_STEPS = 128
_WORK = 2**26  # numbers that one run computes, unless a step for each lane is more
_WARM_UPS = 8  # runs that bring each lane's state to where its frames start


class Grid(NamedTuple):
    """Values are clipped to the bounds, and rounded to multiples of the step unless that is 0."""

    step: float = 0.0
    low: float = -math.inf
    high: float = math.inf


class _Frames(NamedTuple):
    """Each array has the frames on its first axis."""

    inputs: list[Any]
    starts: Any
    is_fed: dict[str, Any]  # whether an input takes the last frame's output in place of its own


class Simulation:
    def __init__(
        self,
        program: Program,
        feeding: Feeding[FilePorts],
        frames: Iterable[Frame],
        pairs: Pairs,
        sites: Collection[Site],
        size: float,
    ) -> None:
        """`pairs` are the inputs that may be states. `size` is as in `Calibration`."""
        self._program, self._pairs = program, pairs
        self._rows = {site: row for row, site in enumerate(sites)}
        self._weights = jax.device_put(program.stored_weights())
        self._run = jax.jit(jax.vmap(self._lane, (None, None, 0, 0)))
        self._data = _stacked(program, feeding, frames, pairs)
        count = len(self._data.starts)
        steps = int(np.clip(_WORK / max(size, 1) / _LANES, 1, _MOST_STEPS))
        self._steps = min(steps, -(-count // min(_LANES, count)))
        self._firsts = np.linspace(0, count - self._steps, min(_LANES, count)).round().astype(int)
        peaks = np.max([np.zeros(count), *self._peaks(self._data, 1)], 0)
        if not (abs(peaks.argmax() - self._firsts - (self._steps - 1) / 2) < self._steps / 2).any():
            # One lane goes to the largest input, on which clipping has the most effect.
            self._firsts[-2] = np.clip(peaks.argmax() - self._steps // 2, 0, count - self._steps)
        # The lanes that take the frames as separate samples, where they could be either.
        self._are_alone = np.full(len(self._firsts), feeding.holds_windows)
        if feeding.is_all_ambiguous and (program.variables or feeding.pairs):
            self._are_alone[1::2] = True

        first = [x[0] for x in self._data.inputs]
        self._fresh = program.first_state(self._weights), self._fed(first)
        self._start = self._warm_state()
        self._frames, self._exact = self._with_recorded_states()
        fed = {pairs[name] for name, is_fed in self._frames.is_fed.items() if is_fed.any()}
        self.outputs = judged_outputs(program.outputs, fed)
        self._frame_weights = self._by_loudness(self._frames)

    def error(
        self,
        grids: Mapping[Site, Grid],
        weights: Mapping[Key, np.ndarray],
        *,
        is_robust: bool = False,
    ) -> float:
        """The largest of the outputs' squared errors, each relative to the output's own power.

        If it `is_robust`, a frame with an extreme input counts as much as an ordinary loud one.
        """
        outputs = self._outputs(grids, weights, self._frames, self._start)[1]
        return self._relative(outputs, self._exact, self._frame_weights if is_robust else 1)

    def error_on_all_frames(
        self,
        grids: Mapping[Site, Grid],
        weights: Mapping[Key, np.ndarray],
        *,
        is_robust: bool = False,
    ) -> float:
        """Likewise, but it cannot miss an event that lies between the short streams."""
        parts, factors, exact = self._all_frames
        return self._relative(
            self._along(parts, grids, weights), exact, factors if is_robust else 1
        )

    @functools.cached_property
    def _all_frames(self) -> tuple[list[_Frames], np.ndarray, dict[str, np.ndarray]]:
        """Each lane takes an equal share of the frames, in runs of the length that is compiled."""
        count, lanes = len(self._data.starts), len(self._firsts)
        runs = -(-count // (lanes * self._steps))
        firsts = np.linspace(0, max(count - runs * self._steps, 0), lanes).round().astype(int)
        parts = [self._lanes(firsts + run * self._steps) for run in range(runs)]
        whole = jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *parts)
        return parts, self._by_loudness(whole), self._along(parts, {}, {})

    def _along(
        self, parts: list[_Frames], grids: Mapping[Site, Grid], weights: Mapping[Key, np.ndarray]
    ) -> dict[str, np.ndarray]:
        state, found = self._fresh_lanes(), []
        for part in parts:
            state, outputs = self._outputs(grids, weights, part, state)
            found.append({name: outputs[name] for name in self.outputs})
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *found)

    def _relative(
        self, outputs: Mapping[str, np.ndarray], wanted: Mapping[str, np.ndarray], factors: Any
    ) -> float:
        ratios = [0.0]
        for name in self.outputs:
            exact, axes = wanted[name].astype(np.float64), tuple(range(2, wanted[name].ndim))
            gaps = np.nan_to_num(outputs[name] - exact, nan=1e18, posinf=1e18, neginf=1e18)
            error, power = ((factors * np.square(a).sum(axes)).sum() for a in (gaps, exact))
            ratios.append(error / power if power else 0.0)
        return max(ratios)

    def _outputs(
        self, grids: Mapping[Site, Grid], weights: Mapping[Key, Any], frames: _Frames, state: Any
    ) -> tuple[Any, dict[str, np.ndarray]]:
        table = np.tile(np.array(Grid(), np.float32), (len(self._rows) + 1, 1))
        for site, grid in grids.items():
            table[self._rows[site]] = grid
        known = {key: weights.get(key, exact) for key, exact in self._weights.items()}
        state, outputs = self._run(table, jax.device_put(known), frames, state)
        return state, jax.device_get(outputs)

    def _lanes(self, firsts: np.ndarray) -> _Frames:
        places = firsts[:, None] + np.arange(self._steps)[None]
        frames = jax.tree.map(lambda a: a[places.clip(0, len(a) - 1)], self._data)
        starts = frames.starts | (places <= 0) | self._are_alone[:, None]
        return frames._replace(
            starts=starts, is_fed={n: a & ~starts for n, a in frames.is_fed.items()}
        )

    def _fresh_lanes(self) -> Any:
        return jax.tree.map(lambda a: np.stack([a] * len(self._firsts)), self._fresh)

    def _warm_state(self) -> Any:
        state = self._fresh_lanes()
        count = min(_WARM_UPS, -(-self._firsts[-1] // self._steps)) if jax.tree.leaves(state) else 0
        for back in range(count, 0, -1):
            state = self._outputs({}, {}, self._lanes(self._firsts - back * self._steps), state)[0]
        return state

    def _with_recorded_states(self) -> tuple[_Frames, dict[str, np.ndarray]]:
        """Where the data holds the last output for an input, a device would feed that back."""
        frames = self._lanes(self._firsts)
        exact = self._outputs({}, {}, frames, self._start)[1]
        for name, x in zip(self._program.inputs, frames.inputs, strict=True):
            if name in self._pairs:
                last, given = (a.reshape(*x.shape[:2], -1) for a in (exact[self._pairs[name]], x))
                frames.is_fed[name][:, 1:] |= is_recorded(given[:, 1:], last[:, :-1]).all(-1)
        return frames, exact

    def _by_loudness(self, frames: _Frames) -> np.ndarray:
        factors = np.ones(frames.starts.shape)
        for peaks in self._peaks(frames, 2):
            # A frame that two lanes share counts once.
            distinct = np.unique(peaks[peaks > 0]) if peaks.any() else np.ones(1)
            loud = 2 * np.quantile(distinct, 0.9, method="lower")
            factors = np.minimum(factors, (loud / np.maximum(peaks, loud)) ** 2)
        return factors

    def _peaks(self, frames: _Frames, rank: int) -> Iterator[np.ndarray]:
        """For each float input that is no state, its largest size in each frame."""
        for name, x in zip(self._program.inputs, frames.inputs, strict=True):
            if x.dtype == np.float32 and name not in self._pairs:
                yield abs(x).max(tuple(range(rank, x.ndim)), initial=0)

    def _fed(self, inputs: Iterable[Any]) -> dict[str, Any]:
        return {n: x for n, x in zip(self._program.inputs, inputs, strict=True) if n in self._pairs}

    def _lane(self, table: Array, weights: Any, frames: _Frames, state: Any) -> Any:
        def rounded(site: Site, x: Array) -> Array:
            if site not in self._rows or x.dtype != np.float32:
                return x
            step, low, high = (table[self._rows[site], column] for column in range(3))
            x = jnp.clip(x, low, high)
            return jnp.where(step > 0, jnp.round(x / step) * step, x)

        def at_operator(graph: Graph, operation: Operation, position: int, x: Array) -> Array:
            first = graph.origins[operation.outputs[0]] if operation.outputs else None
            return rounded((first, position), x)

        def step(state: Any, frame: _Frames) -> tuple[Any, dict[str, Array]]:
            variables, last = state
            variables = jax.tree.map(
                functools.partial(jnp.where, frame.starts), self._fresh[0], variables
            )
            given = dict(zip(self._program.inputs, frame.inputs, strict=True))
            given |= {
                name: jnp.where(frame.is_fed[name], x, given[name]) for name, x in last.items()
            }
            inputs = [rounded(("input", name), x) for name, x in given.items()]
            with altered(at_operator):
                results, variables = self._program(weights, inputs, variables)
            named = zip(self._program.outputs, results, strict=True)
            outputs = {name: rounded(("output", name), y) for name, y in named}
            last = {name: outputs[self._pairs[name]].reshape(x.shape) for name, x in last.items()}
            return (variables, last), outputs

        return lax.scan(step, state, frames)


def _stacked(
    program: Program, feeding: Feeding[FilePorts], frames: Iterable[Frame], pairs: Pairs
) -> _Frames:
    """The frames of the most common shapes, since each other shape would be compiled anew."""
    by_shape = collections.defaultdict[Any, list[_Frames]](list)
    last = None
    for frame in frames:
        inputs = given_inputs(program, frame)
        shapes = tuple(x.shape for x in inputs)
        is_fed = {name: np.bool_(name in feeding.pairs) for name in pairs}
        by_shape[shapes].append(_Frames(inputs, np.bool_(frame.starts or shapes != last), is_fed))
        last = shapes
    return jax.tree.map(lambda *parts: np.stack(parts), *max(by_shape.values(), key=len))
