"""From a float file to a quantized one.

For the integer modes, `preparation` leaves only operators that may have an integer form,
`calibration` measures the tensors' ranges, `plan` gives each a type and a scale by its `groups`
and `spans`, and `integers` writes the operators. `weights` has the two modes that round no more.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from nnjax._base import checks
from nnjax.tflite import _convert
from nnjax.tflite._format import reader, writer
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.micro import TARGETS, Target
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import calibration, forms, integers, preparation, weights
from nnjax.tflite._quantize.plan import Plan

Mode = Literal["float16", "hybrid", "int8", "16x8"]
MODES = get_args(Mode)


def quantize(
    model: Model,
    data: Iterable[Any] | None = None,
    *,
    mode: Mode = "int8",
    target: Target = "litert",
    float_io: bool = False,
) -> Model:
    """Returns a smaller model, which `small.save(path, small.params)` writes.

    Args:
        model: A float model from `load`. Its file's weights are taken.
        data: For `"int8"` and `"16x8"`. It yields tuples of inputs, each one invocation from a
            fresh state, or lists of such tuples, each a stream that carries its state. It is
            read once, and never held whole.
        mode: `"float16"` and `"hybrid"` round only weights, and are for LiteRT. `"int8"` and
            `"16x8"` leave no float operator. Weights are then int8, and activations int8 or int16.
        target: `"litert"`, or `"micro"` for TFLite Micro. The result follows its rounding.
        float_io: Keep float inputs and outputs around an integer model.

    Raises:
        ValueError: The data is empty or does not fit, or some operators have no integer form on
            the target, all of which are listed.
    """
    return quantized(model, data, mode, target, float_io).model


class Result(NamedTuple):
    model: Model
    plan: Plan | None  # of the integer modes


def quantized(
    model: Model, data: Iterable[Any] | None, mode: Mode, target: Target, float_io: bool
) -> Result:
    if not isinstance(model, Model):
        raise TypeError(f"model must come from nnjax.tflite.load, got {checks.describe(model)}.")
    checks.choice("mode", mode, MODES)
    checks.choice("target", target, TARGETS)
    checks.flag("float_io", float_io)
    only_weights = mode in ("float16", "hybrid")
    if only_weights and target == "micro":
        raise ValueError(f'TFLite Micro has no {mode} operators. Use the mode "int8" or "16x8".')
    if data is None and not only_weights:
        raise ValueError(f"The mode {mode!r} needs data, to measure the range of each tensor.")

    def finished(file: File, signature: str | None = None) -> Model:
        return Model(reader.parse(writer.serialize(file)), signature, target)

    try:
        file = preparation.as_floats(model._stored, model._program)
        if only_weights:
            rounded = weights.in_float16 if mode == "float16" else weights.in_hybrid_form
            return Result(finished(rounded(file), model._signature), None)
        activation_type = "int8" if mode == "int8" else "int16"
        file = preparation.prepared(file, model._program.index, activation_type, target)
        forms.check(file, target)
        program = Program(file, None)
        plan = Plan(program, calibration.ranges(program, data), activation_type, target)
        file = integers.written(plan, float_io)
        _convert.check(file, target)
    except ValueError as error:
        raise ValueError(f"Cannot quantize the model: {error}") from None
    return Result(finished(file), plan)
