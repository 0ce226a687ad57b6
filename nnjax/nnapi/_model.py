"""Building a model."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._graph import graph
from nnjax.nnapi import _operands, _slots
from nnjax.nnapi._codes import OperandCode, OperationCode, bad_data, bad_state, member
from nnjax.nnapi._program import Program
from nnjax.nnapi._signatures import SIGNATURES


class Model:
    """A graph of operands and operations, built step by step and then finished.

    Every refusal is an `NNAPIError`, and leaves the model as it was.
    """

    def __init__(self) -> None:
        self._types: list[_operands.OperandType] = []
        self._constants: dict[int, np.ndarray | None] = {}
        self._operations: list[graph.Operation] = []
        self._writers: dict[int, str] = {}
        self._inputs: dict[int, None] = {}  # these two are ordered sets
        self._outputs: dict[int, None] = {}
        self._relaxed = False
        self._program: Program | None = None

    def add_operand(
        self,
        type: OperandCode | int,
        dimensions: Iterable[int] = (),
        scale: float = 0.0,
        zero_point: int = 0,
    ) -> int:
        """Adds an operand, and returns its index.

        A dimension of 0 is unknown, and so is the rank of a tensor with no dimensions.
        """
        self._check_open()
        index = len(self._types)
        kind = _operands.operand_type(f"operand {index}", type, dimensions, scale, zero_point)
        self._types.append(kind)
        return index

    def set_operand_symm_per_channel_quant_params(
        self, index: int, channel_dim: int, scales: ArrayLike | Iterable[float]
    ) -> None:
        """Gives a per-channel operand a scale for each index of one dimension."""
        self._check_open()
        kind = self._types[self._index(index)]
        self._types[index] = _operands.per_channel(f"operand {index}", kind, channel_dim, scales)

    def set_operand_value(self, index: int, value: Any) -> None:
        """Makes an operand a constant, with a copy of `value`. None or no data omits it."""
        self._check_open()
        index = self._index(index)
        kind, name = self._types[index], f"operand {index}"
        if index in self._inputs or index in self._outputs:
            raise bad_data(f"{name} is an input or output of the model, so it cannot be set.")
        if index in self._writers:
            raise bad_data(f"{self._writers[index]} writes {name}, so it cannot be set.")
        if isinstance(value, jax.core.Tracer):
            raise bad_data(f"The value of {name} is traced. Make it an input of the model.")
        value = _operands.fit(name, kind, value)
        if value is not None and not kind.known:
            raise bad_data(f"{name} has unknown dimensions, so it cannot be a constant.")
        self._constants[index] = None if value is None else np.array(value)

    def add_operation(
        self, type: OperationCode | int, inputs: Iterable[int], outputs: Iterable[int]
    ) -> None:
        """Adds an operation on the operands with these indices. Any order will do."""
        self._check_open()
        code = member(OperationCode, type)
        name = f"{code.name} (operation {len(self._operations)})"
        inputs = self._indices(f"the inputs of {name}", inputs)
        outputs = self._indices(f"the outputs of {name}", outputs)
        operation = _slots.operation(
            name, code, SIGNATURES[code.name], inputs, outputs, lambda i: self._types[i].code
        )
        for position, index in enumerate(outputs):
            if index in self._constants or index in self._inputs:
                raise bad_data(f"{name} writes operand {index}, a constant or a model input.")
            if index in self._writers or index in outputs[:position]:
                other = self._writers.get(index, "it")
                raise bad_data(f"{name} writes operand {index}, which {other} also writes.")
        self._operations.append(operation)
        self._writers.update(dict.fromkeys(outputs, name))

    def identify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """Says which operands an execution gives and gets, in place of any earlier choice."""
        self._check_open()
        inputs, outputs = self._indices("inputs", inputs), self._indices("outputs", outputs)
        seen = set()
        for index in (*inputs, *outputs):
            if index in seen:
                raise bad_data(f"operand {index} is listed twice among the inputs and outputs.")
            if index in self._constants:
                raise bad_data(f"operand {index} has a value, so it cannot be an input or output.")
            seen.add(index)
        for index in inputs:
            if index in self._writers:
                raise bad_data(f"{self._writers[index]} writes operand {index}, a model input.")
        self._inputs, self._outputs = dict.fromkeys(inputs), dict.fromkeys(outputs)

    def relax_computation_float32_to_float16(self, allow: bool = True) -> None:
        """Runs the float32 operations under the `"relaxed"` policy, not `"float32"`."""
        self._check_open()
        self._relaxed = bool(allow)

    def finish(self) -> None:
        """Checks and sorts the graph. After this the model can be compiled, but not changed."""
        self._check_open()
        if not self._operations or not self._outputs:
            raise bad_data("The model is empty: it needs an operation and an output.")
        given = {*self._inputs, *self._constants}
        operands = [kind.operand(index) for index, kind in enumerate(self._types)]
        try:
            built = graph.build(
                operands, self._operations, given, list(self._outputs), relaxed=self._relaxed
            )
        except graph.GraphError as error:
            raise bad_data(str(error)) from None
        for index, kind in enumerate(self._types):
            if index not in given and index not in self._writers:
                raise bad_data(f"operand {index} has no value, is no input and is never written.")
            if kind.code == _operands.PER_CHANNEL and kind.quantization is None:
                raise bad_data(f"operand {index} is per-channel, but was given no scales.")
        self._program = Program(built, tuple(self._types), tuple(self._inputs), self._constants)

    def as_function(self) -> Callable[..., tuple[Array, ...]]:
        """The finished model as a pure function from its inputs to a tuple of its outputs.

        It works under `jit`, `vmap` and `grad`. Pass None for an omitted input. Scalars and
        tensors that decide a shape must be concrete: close over them, or make them static.
        """
        program = self._finished("as_function")

        def nnapi_model(*inputs: Any) -> tuple[Array, ...]:
            if len(inputs) != len(program.inputs):
                raise bad_data(f"The model takes {len(program.inputs)} inputs, got {len(inputs)}.")
            return program([program.fit(*pair) for pair in enumerate(inputs)])

        return nnapi_model

    def _finished(self, user: str) -> Program:
        if self._program is None:
            raise bad_state(f"{user} needs a finished model. Call finish() first.")
        return self._program

    def _check_open(self) -> None:
        if self._program is not None:
            raise bad_state("The model is finished, and cannot be changed or finished again.")

    def _index(self, index: Any, among: str = "") -> int:
        if not isinstance(index, numbers.Integral) or not 0 <= int(index) < len(self._types):
            raise bad_data(
                f"There is no operand {checks.describe(index)}{among}: "
                f"the model has {len(self._types)}."
            )
        return int(index)

    def _indices(self, name: str, indices: Any) -> tuple[int, ...]:
        return tuple(self._index(i, f", in {name}") for i in _operands.integers(name, indices))
