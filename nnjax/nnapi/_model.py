"""Building a model."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._graph import graph
from nnjax.nnapi import _operands, _slots
from nnjax.nnapi._codes import OperandCode, OperationCode, bad_data, bad_state, member
from nnjax.nnapi._runner import Runner
from nnjax.nnapi._signatures import SIGNATURES


class Model:
    """A graph of operands and operations, which is built call by call and then finished.

    An invalid call raises `NNAPIError`, and leaves the model unchanged.
    """

    def __init__(self) -> None:
        self._types: list[_operands.OperandType] = []
        self._constants: dict[int, np.ndarray | None] = {}
        self._operations: list[graph.Operation] = []
        self._writers: dict[int, str] = {}
        self._inputs: dict[int, None] = {}  # these two are ordered sets
        self._outputs: dict[int, None] = {}
        self._relaxed = False
        self._runner: Runner | None = None

    def add_operand(
        self,
        type: OperandCode | int,
        dimensions: Iterable[int] = (),
        scale: float = 0.0,
        zero_point: int = 0,
    ) -> int:
        """Adds an operand, and returns its index.

        A dimension of 0 means an unknown size. A tensor with empty `dimensions` has an unknown
        rank.
        """
        self._check_open()
        index = len(self._types)
        kind = _operands.operand_type(f"operand {index}", type, dimensions, scale, zero_point)
        self._types.append(kind)
        return index

    def set_operand_symm_per_channel_quant_params(
        self, index: int, channel_dim: int, scales: ArrayLike | Iterable[float]
    ) -> None:
        """Sets the scales of a per-channel operand, one for each index along `channel_dim`."""
        self._check_open()
        kind = self._types[self._index(index)]
        self._types[index] = _operands.per_channel(f"operand {index}", kind, channel_dim, scales)

    def set_operand_value(self, index: int, value: ArrayLike | Sequence[Any] | None) -> None:
        """Makes an operand a constant that holds a copy of `value`.

        None or an empty array marks an optional operand as omitted.
        """
        self._check_open()
        index = self._index(index)
        kind, name = self._types[index], f"operand {index}"
        if index in self._inputs or index in self._outputs:
            raise bad_data(f"{name} is an input or output of the model, so it cannot be set.")
        if index in self._writers:
            raise bad_data(f"{self._writers[index]} writes {name}, so it cannot be set.")
        if isinstance(value, jax.core.Tracer):
            raise bad_data(f"The value of {name} is traced. Make it an input of the model.")
        array = _operands.fit(name, kind, value)
        if array is not None and not kind.known:
            raise bad_data(f"{name} has unknown dimensions, so it cannot be a constant.")
        self._constants[index] = None if array is None else np.array(array)

    def add_operation(
        self, type: OperationCode | int, inputs: Iterable[int], outputs: Iterable[int]
    ) -> None:
        """Adds an operation on the operands with these indices.

        Operations may be added in any order, since `finish` sorts them.
        """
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
        """Declares the model's input and output operands, replacing any earlier declaration."""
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
        """Runs the float32 operations under the `"relaxed"` policy instead of `"float32"`."""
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
        self._runner = Runner(built, tuple(self._types), tuple(self._inputs), self._constants)

    def as_function(self) -> Callable[..., tuple[Array, ...]]:
        """Returns the finished model as a pure function from its inputs to a tuple of outputs.

        The function works under `jit`, `vmap` and `grad`. Pass None for an omitted input. An input
        that is an option or decides a shape must be concrete: close over it, or make it static.
        """
        runner = self._finished("as_function")

        def nnapi_model(*inputs: object) -> tuple[Array, ...]:
            if len(inputs) != len(runner.inputs):
                raise bad_data(f"The model takes {len(runner.inputs)} inputs, got {len(inputs)}.")
            return runner([runner.fit(*pair) for pair in enumerate(inputs)])

        return nnapi_model

    def _finished(self, user: str) -> Runner:
        if self._runner is None:
            raise bad_state(f"{user} needs a finished model. Call finish() first.")
        return self._runner

    def _check_open(self) -> None:
        if self._runner is not None:
            raise bad_state("The model is finished, and cannot be changed or finished again.")

    def _index(self, index: object, among: str = "") -> int:
        if not isinstance(index, numbers.Integral) or not 0 <= int(index) < len(self._types):
            raise bad_data(
                f"There is no operand {checks.describe(index)}{among}: "
                f"the model has {len(self._types)}."
            )
        return int(index)

    def _indices(self, name: str, indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._index(i, f", in {name}") for i in _operands.integers(name, indices))
