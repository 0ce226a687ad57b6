"""Measures how far a quantized model's outputs are from the float model's, by running both."""

import collections
import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from nnjax.tflite._data.feeding import ALONE, AS_GIVEN, STREAM, Feeding
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.player import Player
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._load import floats
from nnjax.tflite._load.model import Model

_QUIET_SHARE = 0.1  # the fraction of the frames that count as the quietest
_LEVELS_IN_AN_OCTAVE = 8  # frames are binned by their inputs' RMS, at this resolution


class OutputError(NamedTuple):
    largest: float
    rms: float
    relative: float  # `rms` divided by the RMS of the float output


class Comparison(NamedTuple):
    """The outputs' errors, keyed by the reading of the data and then by the output's name."""

    errors: dict[str, dict[str, OutputError]]
    quietest: dict[str, dict[str, OutputError]]  # on the tenth of frames with the lowest input RMS
    worst: float  # the largest relative error of the `judged_outputs`, in any plausible reading


def judged_outputs(outputs: Collection[str], states: Collection[str]) -> list[str]:
    """Returns the outputs whose error counts: all but fed-back states, unless none is left."""
    return [name for name in outputs if name not in states] or list(outputs)


def is_recorded(given: np.ndarray, computed: np.ndarray) -> np.ndarray:
    """Returns, element-wise, whether an input's data equals the float model's previous output.

    If it does, the data was recorded from a run in which that output was fed back.
    """
    return np.isclose(given, computed, 1e-3, 1e-4)


def compare(
    model: Model, small: Model, feeding: Feeding[FilePorts], frames: Iterable[Frame], states: Pairs
) -> Comparison:
    """Runs the float `model` and the quantized `small` on the frames, and returns the errors.

    Each model carries its own state. The pairs in `states` are fed back too, at each frame where
    the data holds a recording of that state.
    """

    @functools.cache
    def player(_reading: str, m: Model) -> Player:
        return Player(m._runner, lambda inputs, state: m(m.params, *inputs, state=state))

    # By (reading, output) and then by input level, five totals: the number of frames, the number of
    # elements, the squared error, the squared float output, and the largest error.
    totals = collections.defaultdict[tuple[str, str], dict[float, np.ndarray]](dict)
    fed = set[str]()
    for reading, frame, pairs in feeding.invocations(frames):
        if reading == AS_GIVEN:
            continue
        last = player(reading, model).outputs
        pairs = pairs | {i: o for i, o in states.items() if _same(frame.inputs.get(i), last.get(o))}
        fed.update(pairs.values())
        exact, rounded = (player(reading, m)(frame, pairs) for m in (model, small))
        level = _level(frame, states.keys() | pairs.keys())
        for (name, wanted), (key, tensor) in zip(
            exact.items(), small._runner.outputs.items(), strict=True
        ):
            a = np.asarray(wanted, np.float64)
            gaps = abs(floats.real(tensor, rounded[key]) - a)
            sums = totals[reading, name].setdefault(level, np.zeros(5))
            sums[:4] += 1, a.size, np.square(gaps).sum(), np.square(a).sum()
            sums[4] = max(sums[4], gaps.max(initial=0))

    found = Comparison({}, {}, 0.0)
    judged = judged_outputs(model.outputs, fed)
    for reading, name in sorted(totals, key=lambda key: key[0] != STREAM):
        error = _error([*totals[reading, name].values()])
        found.errors.setdefault(reading, {})[name] = error
        if name in judged and (quiet := _quietest(totals[reading, name])):
            found.quietest.setdefault(reading, {})[name] = _error(quiet)
    meant = [ALONE] if feeding.holds_windows and ALONE in found.errors else found.errors
    errors = [found.errors[reading][name].relative for reading in meant for name in judged]
    return found._replace(worst=float(np.nan_to_num(np.max(errors, initial=0), nan=math.inf)))


def _same(given: np.ndarray | None, computed: np.ndarray | None) -> bool:
    if given is None or computed is None or given.size != computed.size:
        return False
    return bool(is_recorded(given.ravel(), computed.ravel()).all())


def _level(frame: Frame, states: Collection[str]) -> float:
    """Returns the frame's loudness bin, from the logarithm of its inputs' RMS.

    States are left out. A silent frame gets infinity, so that it never counts among the quietest.
    """
    inputs = (x for name, x in frame.inputs.items() if name not in states and x.dtype.kind == "f")
    power = sum(np.square(x, dtype=np.float64).mean() for x in inputs if x.size)
    return round(_LEVELS_IN_AN_OCTAVE * math.log2(power) / 2) if power else math.inf


def _quietest(by_level: dict[float, np.ndarray]) -> list[np.ndarray]:
    """Returns the totals of the quietest levels, or none if the frames are too few or too alike."""
    sums = [by_level[level] for level in sorted(by_level) if level < math.inf]
    frames = np.cumsum([0, *(part[0] for part in sums)])
    count = int(np.searchsorted(frames, _QUIET_SHARE * frames[-1]))
    is_a_small_part = _QUIET_SHARE * frames[-1] >= 1 and frames[count] <= frames[-1] / 2
    return sums[:count] if is_a_small_part else []


def _error(parts: list[np.ndarray]) -> OutputError:
    _, count, error, signal, _ = np.sum(parts, 0)
    largest = max(part[4] for part in parts)
    return OutputError(largest, (error / max(count, 1)) ** 0.5, relative(error, signal))


def relative(error: float, signal: float) -> float:
    """Returns the relative RMS error, given the sums of squares of the error and of the signal."""
    return float(error / signal) ** 0.5 if signal else 0.0
