"""Post-training quantization of a float `.tflite` model.

The integer modes take these steps:

1. `preparation` rewrites the graph into operators that may have an integer form.
2. `calibration` runs the float model over the data once. It measures each tensor's range, and keeps
   a `sample` of the frames.
3. `plan` gives each tensor a type, a scale and a zero point. `groups` finds the tensors that must
   share those, and `spans` the range that each group must cover.
4. `compensation` rounds the weights, with GPTQ-style error compensation and bias correction.
5. `effects` simulates the plan on the sample. With its estimates, `clipping` shortens ranges that
   outliers have stretched, `widening` picks the operators that `max_error` needs in a wider type,
   and `report` names the main causes of the error.
6. `integers` writes the integer operators.

`weights` has the two weight-only modes, float16 and hybrid.

Terms used in this package:

- A *code* is a quantized integer q, which stands for `scale * (q - zero_point)`. So the scale is
  also the *step* between neighbouring values.
- An *encoding* is a type with its scale and zero point.
- A *group* is a set of tensors that must share one encoding, and its *span* is the range of real
  values that this encoding must cover.
- The *reach* of a range is its largest absolute value.
- A *product* is a dense layer or a convolution, and its *sums* are its accumulators.
- A *port* is an input or an output of the model.
- *The sample* is the part of the data that calibration keeps. `_data` defines frames and streams.
- `g` is the index of a subgraph.
"""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax.tflite import _convert
from nnjax.tflite._data.frames import frames_in
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.operators import states_of
from nnjax.tflite._load.runner import Runner
from nnjax.tflite._quantize import forms, integers, masks, preparation, tokens, weights, widening
from nnjax.tflite._quantize.calibration import calibrate
from nnjax.tflite._quantize.clipping import with_clipped_ranges
from nnjax.tflite._quantize.comparison import compare
from nnjax.tflite._quantize.compensation import rounded_weights
from nnjax.tflite._quantize.effects import Effects
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._targets import TARGETS, Target, metadata
from nnjax.tflite._targets.substitutes import for_micro

Mode = Literal["float16", "hybrid", "int8", "16x8"]
MODES = get_args(Mode)


def quantize(
    model: Model,
    data: Iterable[PyTree] | Callable[[], Iterable[PyTree]] | None = None,
    *,
    mode: Mode = "int8",
    target: Target = "litert",
    float_io: bool = False,
    max_error: float | None = None,
) -> Model:
    """Quantizes a float model. Write the result with `small.save(path, small.params)`.

    Args:
        model: A float model from `load`. The weights are those stored in its file.
        data: Calibration data, which `"int8"` and `"16x8"` need: an iterable, or a function that
            returns one. Each item is a sample (a tuple of inputs, or a dict of them by name) or a
            stream (a list of samples). A model with a state runs on the samples in two ways: each
            from a fresh state, and all as one stream. If the model returns its state as an output,
            nnjax feeds that back, so the data may leave it out. The data is read once, and at most
            32 MB of it is kept.
        mode: `"float16"` and `"hybrid"` quantize only the weights, and are for LiteRT. `"int8"` and
            `"16x8"` have int8 weights, with int8 and int16 activations respectively. They leave no
            float operator, unless `max_error` calls for one.
        target: `"litert"`, or `"micro"` for TFLite Micro. The returned model rounds as that runtime
            does.
        float_io: Whether an integer model keeps float inputs and outputs.
        max_error: The largest RMS error that any output may have on the data, as a fraction of that
            output's RMS, such as 0.05. To meet it, as few operators as possible are widened to
            int16, and then to float. An operator with no integer form may then stay float too. The
            limit is checked on the part of the data that is kept.

    Raises:
        ValueError: The data does not fit or cannot calibrate the model; or some operators have no
            integer form on the target, all of which are listed; or the file has several signatures,
            and `load` was not told which one to take.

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
    """A quantized model, with what the report needs. The weight-only modes set only `model`."""

    model: Model
    plan: Plan | None = None
    effects: Effects | None = None
    widened: tuple[str, ...] = ()  # a line for each operator or port that `max_error` widened


def quantized(
    model: Model,
    frames: Callable[[FilePorts], Iterable[Frame]] | None,
    mode: Mode,
    target: Target,
    float_io: bool,
    max_error: float | None,
    read_again: Callable[[], Iterable[Frame]] | None = None,
) -> Result:
    """Does the work of `quantize` and of `nnjax convert --quantize`.

    `frames` returns the data, fitted to the given ports. If `read_again` can supply the data once
    more, `max_error` is checked on all of it, and not only on the sample.
    """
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
        file = preparation.as_floats(model._stored, model._runner)
        if only_weights:
            rounded = weights.in_float16 if mode == "float16" else weights.in_hybrid_form
            return Result(_convert.as_model(rounded(file), model._signature, target))
        if model._signature is None:
            check_one_signature(file)
        file, ids = tokens.with_integer_ids(pruned(file, model._runner.index))
        assert frames is not None
        activation_type = "int8" if mode == "int8" else "int16"
        job = _Job(model, file, ids, activation_type, target, float_io, read_again)
        return job.plain(frames) if max_error is None else job.within(max_error, frames)
    except ValueError as error:
        raise ValueError(f"Cannot quantize the model: {error}") from None


def _check_max_error(max_error: object, only_weights: bool) -> None:
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real):
        raise TypeError(f"max_error must be a number, got {checks.describe(max_error)}.")
    if not 0 < float(max_error) < math.inf:
        raise ValueError(f"max_error must be above zero, as 0.05 is for 5%, got {max_error}.")
    if only_weights:
        raise ValueError('max_error goes with the modes "int8" and "16x8".')


class _Job(NamedTuple):
    """The inputs and the steps of quantizing one model to integers."""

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
        small = self._written(plan, effects)
        masks.check(
            plan, functools.cache(lambda: self._error(small, plan, plan.calibration.sample))
        )
        return Result(small, plan, effects)

    def within(self, max_error: float, frames: Callable[[FilePorts], Iterable[Frame]]) -> Result:
        """Quantizes the model, and widens operators until its error is within `max_error`.

        A fused operator cannot be widened. If int16 around it is not enough, the model is planned
        again with that operator unfused.
        """
        file = preparation.prepared(self.file, self.activation_type, self.target)
        plan, effects = self._planned(file, frames)
        notes: tuple[str, ...] = ()
        if any(states_of(op) for _, op in operators_of(file)):
            if result := self._widened(max_error, plan, effects, ["int16"]):
                return result
            file = preparation.prepared(self.file, None, self.target)
            plan, effects = self._planned(file, self._frames_again(plan))
            notes = ("int16: the cells of the fused operators, which are written out",)
        if result := self._widened(max_error, plan, effects, ["int16", "float32"]):
            return result._replace(widened=result.widened + notes)
        raise ValueError(f"even in float it differs by more than max_error, {max_error:g}.")

    def _planned(
        self, file: File, frames: Callable[[FilePorts], Iterable[Frame]]
    ) -> tuple[Plan, Effects]:
        """Calibrates the file, and returns its plan, with clipped ranges, and its `Effects`."""
        if (selecting := masks.as_selections(file)) is None:
            return self._calibrated(file, frames)
        plan, effects = self._calibrated(selecting, frames)
        sample = plan.calibration.sample
        if self._error(_convert.as_model(selecting, None, self.target), plan, sample) < 1e-3:
            return plan, effects
        return self._calibrated(file, self._frames_again(plan))

    def _frames_again(self, plan: Plan) -> Callable[[FilePorts], Iterable[Frame]]:
        """Returns the data for a second calibration: all of it if possible, or else the sample."""
        return lambda _: self.read_again() if self.read_again else plan.calibration.sample

    def _error(self, other: Model, plan: Plan, frames: Iterable[Frame]) -> float:
        """Returns the worst relative error of another form of the model, on these frames."""
        return compare(self.model, other, plan.calibration.feeding, frames, plan.state_pairs).worst

    def _calibrated(
        self, file: File, frames: Callable[[FilePorts], Iterable[Frame]]
    ) -> tuple[Plan, Effects]:
        runner = Runner(file, None)
        calibration = calibrate(runner, frames(FilePorts(runner)))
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
        """Returns a result within `max_error`, or None if widening to `types` is not enough."""
        written = functools.lru_cache(1)(lambda plan: self._written(plan, effects))
        sample = plan.calibration.sample

        @functools.cache
        def measure(plan: Plan) -> float:
            frames = self.read_again() if self.read_again and sample.is_partial else sample
            return self._error(written(plan), plan, frames)

        if (found := widening.within(max_error, plan, effects, types, measure)) is None:
            return None
        return Result(written(found), found, effects, tuple(widening.changes(found, effects)))


def check_one_signature(file: File) -> None:
    if any(signature.graph for signature in file.signatures.values()):
        raise ValueError(
            f"it has the signatures {list(file.signatures)}, and the data can calibrate only one. "
            "Pick it with --signature, or with load(path, signature=...)."
        )
