"""The `Model` class that a spec builds its models with."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nnjax._conform.case import Case, CaseError, CaseOperation
from nnjax._conform.spec import operands
from nnjax._conform.spec.operands import Operand

# An example's data: one dict for all the operands, or a pair for the inputs and the outputs.
Feed = Mapping[Operand, ArrayLike] | Sequence[Mapping[Operand, ArrayLike]]


class Operation(NamedTuple):
    type: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...] = ()


class Model:
    def __init__(self, name: str | None = None) -> None:
        self.name = name or ""
        self.relaxed = False
        self.operations: list[Operation] = []
        # In order of first use. Each key is the spec's own operand. In a model from `fed`, its
        # value is a copy that variations may change.
        self.operands: dict[Operand, Operand] = {}
        operands.current_file.get().latest_model = self

    def Operation(self, op_name: str, *inputs: object) -> Self:
        if not isinstance(op_name, str):
            raise CaseError(f"Operation() needs the operation's name first, got {op_name!r}")
        self.operations.append(Operation(op_name, self.use(map(_as_operand, inputs))))
        return self

    def To(self, *outputs: Any) -> Self:
        if len(outputs) == 1 and isinstance(outputs[0], list | tuple):
            outputs = tuple(outputs[0])
        if not self.operations:
            raise CaseError("To() must follow Operation()")
        self.operations[-1] = self.operations[-1]._replace(outputs=self.use(outputs))
        return self

    def RelaxedExecution(self, isRelaxed: bool) -> Self:
        self.relaxed = bool(isRelaxed)
        return self

    def IdentifyInputs(self, *inputs: Operand) -> Self:
        return self._identify("input", inputs)

    def IdentifyOutputs(self, *outputs: Operand) -> Self:
        return self._identify("output", outputs)

    def IntroducedIn(self, version: str) -> Self:
        return self

    def use(self, used: Iterable[Operand]) -> tuple[Operand, ...]:
        return tuple(self.operands.setdefault(operand, operand) for operand in used)

    def having(self, role: str) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand.role == role]

    def fed(self, feed: Feed) -> Self:
        """Returns a copy of the model that holds one feed's data, for variations to change."""
        feeds = (feed, feed) if isinstance(feed, Mapping) else feed
        model = copy.copy(self)
        model.operations = list(self.operations)
        model.operands = {key: copy.copy(operand) for key, operand in self.operands.items()}
        for role, data in zip(("input", "output"), feeds, strict=True):
            for operand in model.having(role):
                if operand.ignored:
                    operand.value = [0] * int(np.prod(operand.type.dimensions))
                elif operand in data:
                    operand.value = operands.flat(data[operand])
                else:
                    raise CaseError(f"an example has no data for the {role} {operand}")
        return model

    def case(self, name: str, expect_failure: bool) -> Case:
        numbers = {operand: i for i, operand in enumerate(self.operands)}

        def indices(listed: Iterable[Operand]) -> tuple[int, ...]:
            return tuple(numbers[operand] for operand in listed)

        return Case(
            name=name,
            relaxed=self.relaxed,
            expect_failure=expect_failure,
            operands=tuple(operand.in_case() for operand in self.operands.values()),
            operations=tuple(
                CaseOperation(kind, indices(inputs), indices(outputs))
                for kind, inputs, outputs in self.operations
            ),
            inputs=indices(self.having("input")),
            outputs=indices(self.having("output")),
        )

    def _identify(self, role: str, listed: tuple[Operand, ...]) -> Self:
        if list(self.use(listed)) != self.having(role):
            raise CaseError(f"the model's {role}s are {self.having(role)}, not {list(listed)}")
        return self


def _as_operand(value: Any) -> Operand:
    if isinstance(value, Operand):
        return value
    if isinstance(value, Model):
        return operands.SubgraphReference("param", value)
    array = np.asarray(value)
    kind = array.dtype.kind if array.size else "i"
    if array.ndim == 0 and kind in "bif":
        scalars = {"b": operands.BoolScalar, "i": operands.Int32Scalar, "f": operands.Float32Scalar}
        return scalars[kind]("param", value)
    if array.ndim == 1 and kind in "if":
        return (operands.Int32Vector if kind == "i" else operands.Float32Vector)("param", value)
    raise CaseError(f"{value!r} cannot be an operation's input")
