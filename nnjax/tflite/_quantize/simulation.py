"""Fake quantization: runs the float model on the sample with some of its tensors rounded.

The model is compiled once. Which tensors are rounded, and to which grids, are run-time arguments,
so trying another plan takes no longer than running the float model. Only the roundings between
operators are simulated, and not those inside one, such as a fused LSTM's.

A run takes several short streams from different parts of the sample, side by side under `vmap`.
Each is called a *lane*.
"""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray, PyTree
from nnjax._graph.graph import Graph, Operation
from nnjax._graph.lowering import altered
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.player import given_inputs
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format.graph import Key
from nnjax.tflite._load.runner import Runner
from nnjax.tflite._quantize.comparison import is_recorded, judged_outputs

# A site is a place where a value is rounded: a port of the model, or an input of an operator.
PortSite = tuple[str, str]  # ("input", name) or ("output", name)
ReadSite = tuple[Key | None, int]  # the operator's first output, and the position of its input
Site = PortSite | ReadSite
# What a lane carries: the model's variables, and the outputs to feed back, by input name.
_State = tuple[PyTree, Mapping[str, AnyArray]]

_LANES = 16
_MOST_STEPS = 128  # frames in one lane
_WORK = 2**26  # the budget of one run, in computed numbers; each lane still gets at least one frame
_WARM_UPS = 8  # the most runs over the frames before each lane, to give it a realistic state


class Grid(NamedTuple):
    """Values are clipped to the bounds, and rounded to multiples of the step unless that is 0."""

    step: float = 0.0
    low: float = -math.inf
    high: float = math.inf


class _Frames(NamedTuple):
    """Stacked frames. The leading axes of each array are `[frames]` or `[lanes, frames]`."""

    inputs: list[np.ndarray]
    starts: np.ndarray
    is_fed: dict[str, np.ndarray]  # by input: whether the previous output replaces its data


class Simulation:
    def __init__(
        self,
        runner: Runner,
        feeding: Feeding[FilePorts],
        frames: Iterable[Frame],
        pairs: Pairs,
        sites: Collection[Site],
        size: float,
    ) -> None:
        """Chooses the lanes, and computes the exact outputs on them.

        `pairs` has the inputs that may be states, and `sites` all the places that may be rounded.
        `size` is how many numbers one invocation computes.
        """
        self._runner, self._pairs = runner, pairs
        self._rows = {site: row for row, site in enumerate(sites)}
        self._weights = jax.device_put(runner.stored_weights())
        self._run = jax.jit(jax.vmap(self._lane, (None, None, 0, 0)))
        self._data = _stacked(runner, feeding, frames, pairs)
        count = len(self._data.starts)
        steps = int(np.clip(_WORK / max(size, 1) / _LANES, 1, _MOST_STEPS))
        self._steps = min(steps, -(-count // min(_LANES, count)))
        # The frame at which each lane starts.
        self._firsts = np.linspace(0, count - self._steps, min(_LANES, count)).round().astype(int)
        peaks = np.max([np.zeros(count), *self._peaks(self._data, 1)], 0)
        if not (abs(peaks.argmax() - self._firsts - (self._steps - 1) / 2) < self._steps / 2).any():
            # No lane covers the largest input, on which clipping has the most effect, so move one.
            self._firsts[-2] = np.clip(peaks.argmax() - self._steps // 2, 0, count - self._steps)
        # Which lanes reset the state at every frame. If the data could be either independent
        # samples or a stream, every other lane does.
        self._are_alone = np.full(len(self._firsts), feeding.holds_windows)
        if feeding.is_all_ambiguous and (runner.variables or feeding.pairs):
            self._are_alone[1::2] = True

        first = [x[0] for x in self._data.inputs]
        self._fresh: _State = runner.first_state(self._weights), self._fed(first)
        self._start = self._warm_state()
        self._frames, self._exact = self._with_recorded_states()
        fed = {pairs[name] for name, is_fed in self._frames.is_fed.items() if is_fed.any()}
        self.outputs = judged_outputs(runner.outputs, fed)
        self._frame_weights = self._by_loudness(self._frames)

    def error(
        self,
        grids: Mapping[Site, Grid],
        weights: Mapping[Key, np.ndarray],
        *,
        is_robust: bool = False,
    ) -> float:
        """Returns the largest relative squared error among the outputs, on the lanes.

        Each output's squared error is divided by its own power. `grids` says how to round each
        site, and `weights` replaces some of the weights. With `is_robust`, a frame with an extreme
        input counts only as much as an ordinary loud one.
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
        """Like `error`, but on the whole sample, so it cannot miss an event between the lanes."""
        parts, factors, exact = self._all_frames
        return self._relative(
            self._along(parts, grids, weights), exact, factors if is_robust else 1
        )

    @functools.cached_property
    def _all_frames(self) -> tuple[list[_Frames], np.ndarray, dict[str, np.ndarray]]:
        """The whole sample as consecutive runs, each frame's robust weight, and the exact outputs.

        The lanes take equal shares of the frames, and each run has the length that was compiled.
        """
        count, lanes = len(self._data.starts), len(self._firsts)
        runs = -(-count // (lanes * self._steps))
        firsts = np.linspace(0, max(count - runs * self._steps, 0), lanes).round().astype(int)
        parts = [self._lanes(firsts + run * self._steps) for run in range(runs)]
        whole = jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *parts)
        return parts, self._by_loudness(whole), self._along(parts, {}, {})

    def _along(
        self, parts: list[_Frames], grids: Mapping[Site, Grid], weights: Mapping[Key, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Simulates consecutive runs from a fresh state, and concatenates their judged outputs."""
        state = self._fresh_lanes()
        found = []
        for part in parts:
            state, outputs = self._outputs(grids, weights, part, state)
            found.append({name: outputs[name] for name in self.outputs})
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *found)

    def _relative(
        self,
        outputs: Mapping[str, np.ndarray],
        wanted: Mapping[str, np.ndarray],
        factors: np.ndarray | float,
    ) -> float:
        ratios = [0.0]
        for name in self.outputs:
            exact = wanted[name].astype(np.float64)
            axes = tuple(range(2, exact.ndim))
            gaps = np.nan_to_num(outputs[name] - exact, nan=1e18, posinf=1e18, neginf=1e18)
            error, power = ((factors * np.square(a).sum(axes)).sum() for a in (gaps, exact))
            ratios.append(error / power if power else 0.0)
        return max(ratios)

    def _outputs(
        self,
        grids: Mapping[Site, Grid],
        weights: Mapping[Key, np.ndarray],
        frames: _Frames,
        state: _State,
    ) -> tuple[_State, dict[str, np.ndarray]]:
        """Simulates one run, and returns the lanes' final state and their outputs by name."""
        table = np.tile(np.array(Grid(), np.float32), (len(self._rows) + 1, 1))
        for site, grid in grids.items():
            table[self._rows[site]] = grid
        known = {key: weights.get(key, exact) for key, exact in self._weights.items()}
        state, outputs = self._run(table, jax.device_put(known), frames, state)
        return state, jax.device_get(outputs)

    def _lanes(self, firsts: np.ndarray) -> _Frames:
        """Returns the frames for one run, in which each lane starts at its index in `firsts`."""
        places = firsts[:, None] + np.arange(self._steps)[None]
        frames = jax.tree.map(lambda a: a[places.clip(0, len(a) - 1)], self._data)
        starts = frames.starts | (places <= 0) | self._are_alone[:, None]
        return frames._replace(
            starts=starts, is_fed={n: a & ~starts for n, a in frames.is_fed.items()}
        )

    def _fresh_lanes(self) -> _State:
        return jax.tree.map(lambda a: np.stack([a] * len(self._firsts)), self._fresh)

    def _warm_state(self) -> _State:
        """Returns each lane's state after the float model has run on the frames before it."""
        state = self._fresh_lanes()
        count = min(_WARM_UPS, -(-self._firsts[-1] // self._steps)) if jax.tree.leaves(state) else 0
        for back in range(count, 0, -1):
            state = self._outputs({}, {}, self._lanes(self._firsts - back * self._steps), state)[0]
        return state

    def _with_recorded_states(self) -> tuple[_Frames, dict[str, np.ndarray]]:
        """Returns the lanes' frames, and the exact outputs on them.

        Where an input's data equals the previous output, it is a recorded state, which a device
        would feed back. Such inputs are marked as fed.
        """
        frames = self._lanes(self._firsts)
        exact = self._outputs({}, {}, frames, self._start)[1]
        for name, x in zip(self._runner.inputs, frames.inputs, strict=True):
            if name in self._pairs:
                last, given = (a.reshape(*x.shape[:2], -1) for a in (exact[self._pairs[name]], x))
                frames.is_fed[name][:, 1:] |= is_recorded(given[:, 1:], last[:, :-1]).all(-1)
        return frames, exact

    def _by_loudness(self, frames: _Frames) -> np.ndarray:
        """Returns each frame's weight in the robust error.

        The weight is 1 up to twice the 90th percentile of the frames' peak inputs. Beyond that it
        falls with the square of the peak.
        """
        factors = np.ones(frames.starts.shape)
        for peaks in self._peaks(frames, 2):
            # A frame that two lanes share counts once.
            distinct = np.unique(peaks[peaks > 0]) if peaks.any() else np.ones(1)
            loud = 2 * np.quantile(distinct, 0.9, method="lower")
            factors = np.minimum(factors, (loud / np.maximum(peaks, loud)) ** 2)
        return factors

    def _peaks(self, frames: _Frames, rank: int) -> Iterator[np.ndarray]:
        """Yields the largest absolute value in each frame, for each float input that is no state.

        `rank` is the number of leading axes that index frames.
        """
        for name, x in zip(self._runner.inputs, frames.inputs, strict=True):
            if x.dtype == np.float32 and name not in self._pairs:
                yield abs(x).max(tuple(range(rank, x.ndim)), initial=0)

    def _fed(self, inputs: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the inputs that may be states, by name."""
        return {n: x for n, x in zip(self._runner.inputs, inputs, strict=True) if n in self._pairs}

    def _lane(
        self, table: Array, weights: PyTree, frames: _Frames, state: _State
    ) -> tuple[_State, dict[str, Array]]:
        """Scans the model over one lane's frames. `table` has each site's `Grid` as a row."""

        def rounded(site: Site, x: Array) -> Array:
            if site not in self._rows or x.dtype != np.float32:
                return x
            step, low, high = (table[self._rows[site], column] for column in range(3))
            x = jnp.clip(x, low, high)
            return jnp.where(step > 0, jnp.round(x / step) * step, x)

        def at_operator(graph: Graph, operation: Operation, position: int, x: Array) -> Array:
            first = graph.origins[operation.outputs[0]] if operation.outputs else None
            return rounded((first, position), x)

        def step(state: _State, frame: _Frames) -> tuple[_State, dict[str, Array]]:
            variables, last = state
            variables = jax.tree.map(
                functools.partial(jnp.where, frame.starts), self._fresh[0], variables
            )
            # Under the scan, the arrays in `frame` are tracers.
            given = dict(zip(self._runner.inputs, cast(list[Array], frame.inputs), strict=True))
            given |= {
                name: jnp.where(frame.is_fed[name], x, given[name]) for name, x in last.items()
            }
            inputs = [rounded(("input", name), x) for name, x in given.items()]
            with altered(at_operator):
                results, variables = self._runner(weights, inputs, variables)
            named = zip(self._runner.outputs, results, strict=True)
            outputs = {name: rounded(("output", name), y) for name, y in named}
            last = {name: outputs[self._pairs[name]].reshape(x.shape) for name, x in last.items()}
            return (variables, last), outputs

        return lax.scan(step, state, frames)


def _stacked(
    runner: Runner, feeding: Feeding[FilePorts], frames: Iterable[Frame], pairs: Pairs
) -> _Frames:
    """Stacks the frames that have the most common shapes. Others would need a recompile."""
    by_shape = collections.defaultdict[tuple[tuple[int, ...], ...], list[_Frames]](list)
    last = None
    for frame in frames:
        inputs = given_inputs(runner, frame)
        shapes = tuple(x.shape for x in inputs)
        is_fed = {name: np.array(name in feeding.pairs) for name in pairs}
        by_shape[shapes].append(_Frames(inputs, np.array(frame.starts or shapes != last), is_fed))
        last = shapes
    return jax.tree.map(lambda *parts: np.stack(parts), *max(by_shape.values(), key=len))
