"""Runs one case, and compares its outputs with the expected ones within AOSP's tolerances."""

import collections
import math
from typing import Literal, NamedTuple

import numpy as np

from nnjax import nnapi
from nnjax._conform.case import Case, CaseOperand

# AOSP allows integer outputs to be off by one. That would hide a wrong answer from an operation
# whose name ends in one of these, so their integers must match exactly.
_EXACT = "LSTM", "RNN", "SVDF", "TOPK_V2"


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "skipped"]
    reason: str = ""


# Keeps the last few models alive. Variations of a case are often equal models, and those share
# compiled code only while one of them exists.
_recent = collections.deque[nnapi.Model](maxlen=8)


def judge(case: Case) -> Verdict:
    """Runs a case with its output shapes declared and, if all are tensors, again without."""
    for operation in case.operations:
        if operation.type not in nnapi.OperationCode.__members__:
            return Verdict("skipped", operation.type)
    for unknown in False, True:
        context = "with output shapes unknown, " if unknown else ""
        try:
            outputs = run(case, unknown_output_shapes=unknown)
        except nnapi.NNAPIError as error:
            return (
                Verdict("passed") if case.expect_failure else Verdict("failed", f"{context}{error}")
            )
        if case.expect_failure:
            return Verdict("failed", "it ran, but was expected to be refused")
        expected = [case.operands[index] for index in case.outputs]
        for position, (operand, actual) in enumerate(zip(expected, outputs, strict=True)):
            if not operand.ignored and (fault := _compare(case, operand, actual)):
                return Verdict("failed", f"{context}output {position} ({operand.name}) {fault}")
        if not all(operand.type.name.startswith("TENSOR") for operand in expected):
            break
    return Verdict("passed")


def build(case: Case, *, unknown_output_shapes: bool = False) -> nnapi.Model:
    model = nnapi.Model()
    hidden = set(case.outputs if unknown_output_shapes else ())
    for index, operand in enumerate(case.operands):
        dimensions = [0] * len(operand.dimensions) if index in hidden else operand.dimensions
        model.add_operand(operand.type, dimensions, operand.scale, operand.zero_point)
        if operand.channel_quant is not None:
            model.set_operand_symm_per_channel_quant_params(index, *operand.channel_quant)
        if operand.constant:
            model.set_operand_value(index, operand.data)
    for operation in case.operations:
        model.add_operation(nnapi.OperationCode[operation.type], *operation[1:])
    model.identify_inputs_and_outputs(case.inputs, case.outputs)
    model.relax_computation_float32_to_float16(case.relaxed)
    model.finish()
    return model


def run(case: Case, *, unknown_output_shapes: bool = False) -> list[np.ndarray]:
    _recent.append(model := build(case, unknown_output_shapes=unknown_output_shapes))
    compilation = nnapi.Compilation(model)
    compilation.finish()
    execution = nnapi.Execution(compilation)
    for position, index in enumerate(case.inputs):
        execution.set_input(position, case.operands[index].data)
    return [np.asarray(output) for output in execution.compute()]


def _tolerance(case: Case, dtype: np.dtype) -> tuple[float, float]:
    """Returns the absolute and the relative tolerance for an output of this dtype."""
    if dtype.kind == "f":
        half = any(operand.type == nnapi.OperandCode.TENSOR_FLOAT16 for operand in case.operands)
        if case.relaxed or half or dtype == np.float16:
            return 5 * 2**-10, 5 * 2**-10
        return 1e-5, 5 * 2**-23
    exact = dtype.kind == "b" or any(op.type.endswith(_EXACT) for op in case.operations)
    return (0 if exact else 1), 0


def _compare(case: Case, operand: CaseOperand, output: np.ndarray) -> str | None:
    """Describes what is wrong with an output, if anything is."""
    if output.shape != operand.dimensions:
        return f"has shape {list(output.shape)}, expected {list(operand.dimensions)}"
    if output.size == 0:
        return None
    count = 0 if operand.data is None else operand.data.size
    if operand.data is None or count != math.prod(operand.dimensions):
        return f"has {output.size} elements, but the case expects {count}"
    actual, expected = output.astype(float), operand.data.astype(float).reshape(output.shape)
    atol, rtol = _tolerance(case, output.dtype)
    wrong = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    with np.errstate(invalid="ignore"):
        excess = np.nan_to_num(abs(actual - expected) - rtol * abs(expected), nan=np.inf)
    worst = np.unravel_index(np.where(wrong, excess, -np.inf).argmax(), output.shape)
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements. The worst is {list(map(int, worst))}: "
        f"got {actual[worst]:.9g}, expected {expected[worst]:.9g}, "
        f"tolerance {atol:.3g} + {rtol:.3g} * |expected|"
    )
