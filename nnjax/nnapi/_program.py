"""A finished model, as one jitted function for each kind of call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._graph import lowering
from nnjax._graph.graph import Graph, GraphError
from nnjax.nnapi import _operands
from nnjax.nnapi._codes import NNAPIError, ResultCode, bad_data


class Program:
    def __init__(
        self,
        graph: Graph,
        types: tuple[_operands.OperandType, ...],
        inputs: tuple[int, ...],
        constants: dict[int, np.ndarray | None],
    ) -> None:
        self.graph, self.types, self.inputs, self._constants = graph, types, inputs, constants
        self._functions: dict[Any, Callable[[lowering.Values], tuple[Array, ...]]] = {}

    def fit(self, position: int, value: Any) -> Any:
        """Checks the model's input at `position`."""
        index = self.inputs[position]
        name = f"input {position} (operand {index})"
        if index in self.graph.static and isinstance(value, jax.Array):
            if isinstance(value, jax.core.Tracer):
                raise bad_data(
                    f"{name} is traced, but must be concrete: it is an option or decides a shape. "
                    "Close over it, or make it static."
                )
            value = (
                value.item()
                if jax.typeof(value).weak_type and value.size == 1
                else np.asarray(value)
            )
        return _operands.fit(name, self.types[index], value)

    def __call__(self, inputs: Sequence[Any]) -> tuple[Array, ...]:
        """Runs on inputs that `fit` returned."""
        known, others, key = {}, {}, []
        for index, value in zip(self.inputs, inputs, strict=True):
            if index in self.graph.static:
                known[index] = None if value is None else np.asarray(value)
                key.append(lowering.freeze(known[index]))
            else:
                others[index] = value
                key.append(None if value is None else value.shape)
        if (function := self._functions.get(tuple(key))) is None:
            function = self._functions[tuple(key)] = self._lower(self._constants | known, others)
        return function(others)

    def _lower(self, known: lowering.Values, others: lowering.Values) -> Callable[..., Any]:
        try:
            inferred = lowering.infer(self.graph, known, others)
        except GraphError as error:
            raise NNAPIError(ResultCode.OP_FAILED, str(error)) from None
        for operation in self.graph.operations:
            for position, index in enumerate(operation.outputs):
                declared, shape = self.types[index], inferred[index].shape
                if not declared.admits(shape):
                    raise NNAPIError(
                        ResultCode.OP_FAILED,
                        f"{operation.name}: output {position} (operand {index}) has shape "
                        f"{list(shape)}, but is declared as {list(declared.shape or ())}.",
                    )
        return lowering.lower(self.graph, known)
