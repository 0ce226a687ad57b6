"""From a float file to a quantized one.

For the integer modes, `preparation` leaves only operators that may have an integer form,
`calibration` measures the tensors' ranges, `plan` gives each a type and a scale by its `groups`
and `spans`, and `integers` writes the operators. `weights` has the two modes that round no more.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, get_args

from nnjax._base import checks
from nnjax.tflite import _convert
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.frames import frames_in
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format import metadata
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import calibration, forms, integers, preparation, tokens, weights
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
) -> Model:
    """Returns a smaller model, which `small.save(path, small.params)` writes.

    Args:
        model: A float model from `load`. Its file's weights are taken.
        data: For `"int8"` and `"16x8"`: an iterable, or a function that returns one. It yields
            samples, which are tuples of inputs or dicts of them by name, or streams, which are
            lists of samples. A model with a state runs on the samples both ways: each from a
            fresh state, and all as one stream. A state that the model hands out is fed back,
            and may be left out. The data is read once, and never held whole.
        mode: `"float16"` and `"hybrid"` round only weights, and are for LiteRT. `"int8"` and
            `"16x8"` leave no float operator. Weights are then int8, and activations int8 or int16.
        target: `"litert"`, or `"micro"` for TFLite Micro. The result follows its rounding.
        float_io: Keep float inputs and outputs around an integer model.

    Raises:
        ValueError: The data does not fit or cannot calibrate the model; or some operators have
            no integer form on the target, all of which are listed; or the file has several
            signatures, and `load` was not told which one to take.

    Warns:
        UserWarning: Metadata that described the old tensors or operators was left out.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from nnjax.tflite.load, got {checks.describe(model)}.")
    frames = None if data is None else functools.partial(frames_in, data)
    small = quantized(model, frames, mode, target, float_io).model
    for note in metadata.left_out(model._stored, small._stored):
        warnings.warn(note, stacklevel=2)
    return small


class Result(NamedTuple):
    model: Model
    plan: Plan | None  # of the integer modes


def quantized(
    model: Model,
    frames: Callable[[FilePorts], Iterable[Frame]] | None,
    mode: Mode,
    target: Target,
    float_io: bool,
) -> Result:
    checks.choice("mode", mode, MODES)
    checks.choice("target", target, TARGETS)
    checks.flag("float_io", float_io)
    only_weights = mode in ("float16", "hybrid")
    if only_weights and target == "micro":
        raise ValueError(f'TFLite Micro has no {mode} operators. Use the mode "int8" or "16x8".')
    if frames is None and not only_weights:
        raise ValueError(f"The mode {mode!r} needs data, to measure the range of each tensor.")

    try:
        file = preparation.as_floats(model._stored, model._program)
        if only_weights:
            rounded = weights.in_float16 if mode == "float16" else weights.in_hybrid_form
            return Result(_convert.as_model(rounded(file), model._signature, target), None)
        activation_type = "int8" if mode == "int8" else "int16"
        if model._signature is None:
            check_one_signature(file)
        file, ids = tokens.with_integer_ids(pruned(file, model._program.index))
        file = preparation.prepared(file, activation_type, target)
        forms.check(file, target)
        program = Program(file, None)
        assert frames is not None
        feeding = Feeding(ports := FilePorts(program))
        ranges = calibration.ranges(program, feeding, frames(ports))
        plan = Plan(program, feeding, ranges, activation_type, target)
        file = integers.written(plan, float_io, ids)
        file = pruned(for_micro(file)) if target == "micro" else file
        _convert.check(file, target)
    except ValueError as error:
        raise ValueError(f"Cannot quantize the model: {error}") from None
    return Result(_convert.as_model(file, None, target), plan)


def check_one_signature(file: File) -> None:
    if any(signature.graph for signature in file.signatures.values()):
        raise ValueError(
            f"it has the signatures {list(file.signatures)}, and the data can calibrate only one. "
            "Pick it with --signature, or with load(path, signature=...)."
        )
