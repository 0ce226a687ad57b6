"""The variations that change operands' lifetimes (constant, input, output or internal).

They apply only to a model with a single operation.
"""

from nnjax._conform.spec.converters import Converter
from nnjax._conform.spec.models import Model
from nnjax._conform.spec.operands import Constant, Input, Int32Scalar, Operand, Output

_ADDABLE = "TENSOR_FLOAT32", "TENSOR_FLOAT16", "TENSOR_QUANT8_ASYMM", "TENSOR_QUANT8_ASYMM_SIGNED"


class AllTensorsAsInputsConverter(Converter):
    def default_name(self) -> str:
        return "all_tensors_as_inputs"

    def apply(self, model: Model) -> bool:
        tensors = [
            operand
            for operand in model.having("constant")
            if operand.may_be_input
            and operand.value is not None
            and operand.type.type.startswith("TENSOR")
        ]
        for operand in tensors:
            operand.role = "input"
        return len(model.operations) == 1 and bool(tensors)


class AllInputsAsInternalCoverter(Converter):
    def default_name(self) -> str:
        return "all_inputs_as_internal"

    def apply(self, model: Model) -> bool:
        return _pass_through_add(model, Input)


class AllOutputsAsInternalCoverter(Converter):
    def default_name(self) -> str:
        return "all_outputs_as_internal"

    def apply(self, model: Model) -> bool:
        return _pass_through_add(model, Output)


def _pass_through_add(model: Model, kind: type[Operand]) -> bool:
    """Makes each input (or each output) internal, by passing it through an ADD of zero.

    Returns whether any operand could be changed.
    """
    if len(model.operations) != 1:
        return False
    for old in model.having(kind.role):
        addable = old.type.type in _ADDABLE and len(old.type.dimensions) <= 4
        if not (addable and old.value and old.may_be_internal):
            continue
        new = kind(f"{old.name}_new", old.type, value=old.value)
        new.ignored, old.ignored, old.role, old.value = old.ignored, False, "internal", None
        zero = Constant("placeholder", old.type._replace(dimensions=[1]), value=old.type.zeroPoint)
        source, result = (new, old) if kind is Input else (old, new)
        model.Operation("ADD", source, zero, Int32Scalar("param", 0)).To(result)
    return len(model.operations) > 1
