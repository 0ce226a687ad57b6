"""From a float file to a quantized one.

The integer modes take these steps:

1. `preparation` leaves only operators that may have an integer form.
2. `calibration` reads the data once. It measures the tensors, and keeps a `sample`.
3. `plan` gives each tensor a type and a scale, by its `groups` and `spans`.
4. `compensation` rounds the weights.
5. `effects` simulates the plan on the sample. By that, `clipping` shortens some ranges, `widening`
   picks the operators that `max_error` calls for, and `report` names the causes of the error.
6. `integers` writes the operators.

`weights` has the two modes that round nothing else.
"""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, get_args

from nnjax._base import checks
from nnjax.tflite import _convert
from nnjax.tflite._data.frames import frames_in
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format import metadata
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.operators import states_of
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import forms, integers, preparation, tokens, weights, widening
from nnjax.tflite._quantize.calibration import calibrate
from nnjax.tflite._quantize.clipping import with_clipped_ranges
from nnjax.tflite._quantize.comparison import compare
from nnjax.tflite._quantize.compensation import rounded_weights
from nnjax.tflite._quantize.effects import Effects
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._targets.micro import TARGETS, Target
from nnjax.tflite._targets.substitutes import for_micro

Mode = Literal["float16", "hybrid", "int8", "16x8"]
MODES = get_args(Mode)


def quantize(
    model: Model,
    data: Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
    *,
    mode: Mode = "int8",
    target: Target = "litert",
    float_io: bool = False,
    max_error: float | None = None,
) -> Model:
    """Returns a smaller model, which `small.save(path, small.params)` writes.

    Args:
        model: A float model from `load`. Its file's weights are taken.
        data: For `"int8"` and `"16x8"`: an iterable, or a function that returns one. It yields
            samples, which are tuples of inputs or dicts of them by name, or streams, which are
            lists of samples. A model with a state runs on the samples both ways: each from a
            fresh state, and all as one stream. A state that the model hands out is fed back,
            and may be left out. The data is read once, and at most 32 MB of it is kept.
        mode: `"float16"` and `"hybrid"` round only weights, and are for LiteRT. `"int8"` and
            `"16x8"` leave no float operator, unless `max_error` calls for one. Weights are then
            int8, and activations int8 or int16.
        target: `"litert"`, or `"micro"` for TFLite Micro. The result follows its rounding.
        float_io: Keep float inputs and outputs around an integer model.
        max_error: The most that an output's RMS error may be on the data, as a share of the
            output's RMS, such as 0.05. As few operators as it takes are widened to int16, and
            then to float. An operator with no integer form may then stay float too. The limit
            is checked on the part of the data that is kept.

    Raises:
        ValueError: The data does not fit or cannot calibrate the model; or some operators have
            no integer form on the target, all of which are listed; or the file has several
            signatures, and `load` was not told which one to take.

    Warns:
        UserWarning: Metadata that described the old tensors or operators was left out; or
            `max_error` widened some operators, all of which are listed.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from nnjax.tflite.load, got {checks.describe(model)}.")
    frames = None if data is None else functools.partial(frames_in, data)
    result = quantized(model, frames, mode, target, float_io, max_error)
    for note in metadata.left_out(model._stored, result.model._stored):
        warnings.warn(note, stacklevel=2)
    if result.widened:
        title = f"To stay within max_error={max_error:g}, these are wider than in plain {mode}:"
        warnings.warn("\n  ".join([title, *result.widened]), stacklevel=2)
    return result.model


class Result(NamedTuple):
    model: Model
    plan: Plan | None = None  # these are of the integer modes
    effects: Effects | None = None
    widened: tuple[str, ...] = ()


def quantized(
    model: Model,
    frames: Callable[[FilePorts], Iterable[Frame]] | None,
    mode: Mode,
    target: Target,
    float_io: bool,
    max_error: float | None,
    read_again: Callable[[], Iterable[Frame]] | None = None,
) -> Result:
    """With `read_again`, `max_error` is checked on all the data, and not on a sample of it."""
    checks.choice("mode", mode, MODES)
    checks.choice("target", target, TARGETS)
    checks.flag("float_io", float_io)
    only_weights = mode in ("float16", "hybrid")
    if only_weights and target == "micro":
        raise ValueError(f'TFLite Micro has no {mode} operators. Use the mode "int8" or "16x8".')
    if frames is None and not only_weights:
        raise ValueError(f"The mode {mode!r} needs data, to measure the range of each tensor.")
    if max_error is not None:
        _check_max_error(max_error, only_weights)

    try:
        file = preparation.as_floats(model._stored, model._program)
        if only_weights:
            rounded = weights.in_float16 if mode == "float16" else weights.in_hybrid_form
            return Result(_convert.as_model(rounded(file), model._signature, target))
        if model._signature is None:
            check_one_signature(file)
        file, ids = tokens.with_integer_ids(pruned(file, model._program.index))
        assert frames is not None
        activation_type = "int8" if mode == "int8" else "int16"
        job = _Job(model, file, ids, activation_type, target, float_io, read_again)
        return job.plain(frames) if max_error is None else job.within(max_error, frames)
    except ValueError as error:
        raise ValueError(f"Cannot quantize the model: {error}") from None


def _check_max_error(max_error: Any, only_weights: bool) -> None:
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real):
        raise TypeError(f"max_error must be a number, got {checks.describe(max_error)}.")
    if not 0 < float(max_error) < math.inf:
        raise ValueError(f"max_error must be above zero, as 0.05 is for 5%, got {max_error}.")
    if only_weights:
        raise ValueError('max_error goes with the modes "int8" and "16x8".')


class _Job(NamedTuple):
    """The making of an integer model."""

    model: Model
    file: File
    ids: list[int]  # the positions of the inputs that hold token ids
    activation_type: str
    target: Target
    float_io: bool
    read_again: Callable[[], Iterable[Frame]] | None

    def plain(self, frames: Callable[[FilePorts], Iterable[Frame]]) -> Result:
        file = preparation.prepared(self.file, self.activation_type, self.target)
        forms.check(file, self.target)
        plan, effects = self._planned(file, frames)
        return Result(self._written(plan, effects), plan, effects)

    def within(self, max_error: float, frames: Callable[[FilePorts], Iterable[Frame]]) -> Result:
        """A fused operator cannot be widened, so it is unfused if int16 around it is not enough."""
        file = preparation.prepared(self.file, self.activation_type, self.target)
        plan, effects = self._planned(file, frames)
        notes: tuple[str, ...] = ()
        if any(states_of(op) for _, op in operators_of(file)):
            if result := self._widened(max_error, plan, effects, ["int16"]):
                return result
            sample = plan.calibration.sample
            file = preparation.prepared(self.file, None, self.target)
            again = self.read_again or (lambda: sample)
            plan, effects = self._planned(file, lambda _: again())
            notes = ("int16: the cells of the fused operators, which are written out",)
        if result := self._widened(max_error, plan, effects, ["int16", "float32"]):
            return result._replace(widened=result.widened + notes)
        raise ValueError(f"even in float it differs by more than max_error, {max_error:g}.")

    def _planned(
        self, file: File, frames: Callable[[FilePorts], Iterable[Frame]]
    ) -> tuple[Plan, Effects]:
        program = Program(file, None)
        calibration = calibrate(program, frames(FilePorts(program)))
        plan = Plan(calibration, self.activation_type, self.target, self.float_io)
        effects = Effects(plan, rounded_weights(plan))
        return with_clipped_ranges(plan, effects), effects

    def _written(self, plan: Plan, effects: Effects) -> Model:
        file = integers.written(plan, effects.rounded, self.ids)
        file = pruned(for_micro(file)) if self.target == "micro" else file
        _convert.check(file, self.target)
        return _convert.as_model(file, None, self.target)

    def _widened(
        self, max_error: float, plan: Plan, effects: Effects, types: list[str]
    ) -> Result | None:
        written = functools.lru_cache(1)(lambda plan: self._written(plan, effects))
        feeding, sample = plan.calibration.feeding, plan.calibration.sample

        @functools.cache
        def measure(plan: Plan) -> float:
            frames = self.read_again() if self.read_again and sample.is_partial else sample
            return compare(self.model, written(plan), feeding, frames, plan.state_pairs).worst

        if (found := widening.within(max_error, plan, effects, types, measure)) is None:
            return None
        return Result(written(found), found, effects, tuple(widening.changes(found, effects)))


def check_one_signature(file: File) -> None:
    if any(signature.graph for signature in file.signatures.values()):
        raise ValueError(
            f"it has the signatures {list(file.signatures)}, and the data can calibrate only one. "
            "Pick it with --signature, or with load(path, signature=...)."
        )
