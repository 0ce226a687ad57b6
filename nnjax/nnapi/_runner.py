"""Runs a finished model, with one jitted function for each kind of call.

Two calls are of the same kind if their inputs have the same shapes, the same inputs are omitted,
and the static inputs (those that are options or decide a shape) have the same values.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax import Array

from nnjax._base.types import AnyArray
from nnjax._graph import failures, lowering
from nnjax._graph.graph import Graph, GraphError
from nnjax.nnapi import _operands
from nnjax.nnapi._codes import NNAPIError, ResultCode, bad_data

_KEPT = 32  # the size of each model's LRU cache of compiled code, in kinds of call


class _Compiled:
    """A graph, jitted for one kind of call.

    The `known` values are compiled in, so a layer's per-gate weights are concatenated only once.
    """

    def __init__(self, graph: Graph, known: lowering.Values) -> None:
        def run_graph(others: lowering.Values) -> tuple[Array, ...]:
            values = lowering.evaluate(graph, {**known, **others})
            return tuple(values[index] for index in graph.outputs)

        self.pure, self.reporting = jax.jit(run_graph), failures.reporting(run_graph)


# Equal models share their compiled code, for as long as one of them has it in its cache.
_shared = weakref.WeakValueDictionary[Hashable, _Compiled]()


def _frozen(value: np.ndarray | None) -> Hashable:
    return None if value is None else (value.dtype, value.shape, value.tobytes())


class Runner:
    def __init__(
        self,
        graph: Graph,
        types: tuple[_operands.OperandType, ...],
        inputs: tuple[int, ...],
        constants: dict[int, np.ndarray | None],
    ) -> None:
        self.graph, self.types, self.inputs = graph, types, inputs
        self._constants = constants
        self._kept = collections.OrderedDict[Hashable, _Compiled]()
        self._lock = threading.Lock()

    def fit(self, position: int, value: object) -> AnyArray | None:
        """Checks and converts `value` for the input at `position`. Returns None if omitted."""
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

    def __call__(
        self, inputs: Sequence[AnyArray | None], *, report: bool = False
    ) -> tuple[Array, ...]:
        """Runs the model on inputs that `fit` returned.

        With `report`, a run-time failure such as an index out of range raises `NNAPIError`.
        """
        known, others, parts = {}, {}, []
        for index, value in zip(self.inputs, inputs, strict=True):
            if index in self.graph.static:
                known[index] = None if value is None else np.array(value)
                parts.append(_frozen(known[index]))
            else:
                others[index] = value
                parts.append(None if value is None else value.shape)
        with self._lock:
            if (key := tuple(parts)) not in self._kept:
                self._check(known := self._constants | known, others)
                shared = self._identity, key
                self._kept[key] = _shared.setdefault(shared, _Compiled(self.graph, known))
            self._kept.move_to_end(key)
            compiled = self._kept[key]
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        try:
            return (compiled.reporting if report else compiled.pure)(others)
        except GraphError as error:
            raise NNAPIError(ResultCode.OP_FAILED, str(error)) from None

    @functools.cached_property
    def _identity(self) -> Hashable:
        constants = ((index, _frozen(value)) for index, value in sorted(self._constants.items()))
        return self.graph, self.inputs, *constants

    def _check(self, known: lowering.Values, others: lowering.Values) -> None:
        """Checks the graph's shapes for these inputs, without computing anything."""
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
