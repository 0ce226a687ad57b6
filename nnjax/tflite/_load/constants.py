"""Constant propagation: the values in a file that depend on no input and no state."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nnjax._base.types import AnyArray
from nnjax._graph.graph import Operand
from nnjax._graph.tensor import Tensor
from nnjax.tflite._format.graph import File, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import keys, operators_of, passed_to
from nnjax.tflite._format.options import called
from nnjax.tflite._load import operators

_LARGEST = 2**26  # a result with more elements is not worth folding, or safe to allocate
_DEEPEST = 100  # the longest chain of operators, or of subgraph calls, that is followed


class Constants:
    """The values of a file's constant tensors. Each is computed on first use, and cached."""

    def __init__(
        self, file: File, given: Mapping[Key, AnyArray] | None = None, *, shapes_hold: bool = False
    ) -> None:
        """`given` replaces the file's data for some tensors.

        `shapes_hold` says that the file's declared shapes are right, so that operators such as
        SHAPE can be folded from them.
        """
        self.file = file
        self._shapes_hold = shapes_hold
        self._values: dict[Key, AnyArray | None] = dict(given or {})
        self._origins = _origins(file)

    def origin(self, key: Key) -> Key:
        """Returns the tensor that WHILE or IF passes unchanged to this one, or else `key`."""
        for _ in range(_DEEPEST):
            if len(origins := self._origins.get(key, set())) != 1 or None in origins:
                break
            (key,) = origins
        return key

    def value(self, key: Key, depth: int = 0) -> Any:
        """Returns the tensor's value, or None if it is not a known constant.

        The value is a NumPy array, unless it is one of the `given` arrays or is computed from a
        tracer.
        """
        key = self.origin(key)
        if key not in self._values and depth < _DEEPEST:
            tensor = self.file.tensor(key)
            op = self.file.graphs[key[0]].writers.get(key[1])
            self._values[key] = tensor.data
            if op is not None and not tensor.variable:
                results = self._results(key[0], op, depth + 1)
                self._values |= zip(keys(key[0], op.outputs), results, strict=False)
        return self._values.get(key)

    def call(self, g: int, op: FileOperator, inputs: Sequence[AnyArray | None]) -> list[Any]:
        """Runs an operator of subgraph `g`. Returns its outputs, then its new states."""
        graph = self.file.graphs[g]
        spec, options = operators.translate(op, graph)
        tensors = []
        for position, (index, value) in enumerate(zip(op.inputs, inputs, strict=True)):
            if position not in spec.reads:
                stored = graph.tensors[index]
                tensors.append(Tensor(stored.name, value, stored.quantization))
            elif option := spec.reads[position]:
                options[option] = np.asarray(value).tolist()
        outputs = tuple(map(_operand, (graph.tensors[i] for i in op.outputs)))
        results = jax.tree.leaves(spec.operator(outputs, *tensors, **options))
        typed = [result.astype(o.dtype) for result, o in zip(results, outputs, strict=False)]
        return typed + results[len(outputs) :]

    def _results(self, g: int, op: FileOperator, depth: int) -> Sequence[AnyArray]:
        """Returns the operator's outputs, or an empty list if it cannot be folded."""
        graph = self.file.graphs[g]
        spec = operators.SPECS.get(op.kind)
        if spec is None or spec.states or not op.inputs or any(operators.problems(op, graph)):
            return []
        inputs = [None if i < 0 else self.value((g, i), depth) for i in op.inputs]
        if spec.shapes_only and self._shapes_hold:
            inputs = [np.broadcast_to(np.int8(0), graph.tensors[op.inputs[0]].shape)]
        if any(value is None and i >= 0 for value, i in zip(inputs, op.inputs, strict=False)):
            return []
        try:
            types = jax.eval_shape(lambda: self.call(g, op, inputs))
        except (ValueError, TypeError, IndexError, ArithmeticError):
            return []  # the error is reported when the model runs
        if any(result.size > _LARGEST for result in types):
            return []
        with jax.ensure_compile_time_eval():
            results = self.call(g, op, inputs)
        return [r if isinstance(r, jax.core.Tracer) else np.asarray(r) for r in results]


def _operand(tensor: FileTensor) -> Operand:
    return Operand(tensor.name, jax.dtypes.canonicalize_dtype(tensor.dtype), tensor.quantization)


def _origins(file: File) -> dict[Key, set[Any]]:
    """Maps each subgraph input and each loop-invariant WHILE output to the tensors passed to it.

    A set holds None if the tensor can get another value too: as a loop's carry, or a signature's
    input.
    """
    found = collections.defaultdict[Key, set[Any]](set)
    for signature in file.signatures.values():
        for key in keys(signature.graph, file.graphs[signature.graph].inputs):
            found[key].add(None)
    for g, op in operators_of(file):
        unchanged = {
            place: (g, index)
            for position, index in enumerate(op.inputs if called(op) else ())
            for place in passed_to(file, g, op, position)
            if index >= 0
        }
        inner = (i for i in called(op) if 0 <= i < len(file.graphs))
        for place in {*unchanged, *(key for i in inner for key in keys(i, file.graphs[i].inputs))}:
            found[place].add(unchanged.get(place))
    return found
