"""Constant propagation: the values in a file that depend on no input and no state."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnjax._graph.graph import Operand
from nnjax._graph.tensor import Tensor
from nnjax.tflite._format.graph import File, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import keys, operators_of, passed_to
from nnjax.tflite._format.options import called
from nnjax.tflite._load import operators

_LARGEST = 2**26  # elements that are worth computing ahead, and safe to allocate
_DEEPEST = 100  # operators in a row


class Constants:
    """Each is computed when it is first asked for."""

    def __init__(
        self, file: File, given: Mapping[Key, Any] | None = None, *, shapes_hold: bool = False
    ) -> None:
        """`given` replaces some of the file's data. Declared shapes count only if `shapes_hold`."""
        self.file, self._shapes_hold = file, shapes_hold
        self._values: dict[Key, Any] = dict(given or {})
        self._origins = _origins(file)

    def origin(self, key: Key) -> Key:
        """The tensor from which this one's value is handed on unchanged, or else itself."""
        for _ in range(_DEEPEST):
            if len(origins := self._origins.get(key, set())) != 1 or None in origins:
                break
            (key,) = origins
        return key

    def value(self, key: Key, depth: int = 0) -> Any:
        """None unless it is known."""
        key = self.origin(key)
        if key not in self._values and depth < _DEEPEST:
            tensor, op = self.file.tensor(key), self.file.graphs[key[0]].writers.get(key[1])
            self._values[key] = tensor.data
            if op is not None and not tensor.variable:
                results = self._results(key[0], op, depth + 1)
                self._values |= zip(keys(key[0], op.outputs), results, strict=False)
        return self._values.get(key)

    def call(self, g: int, op: FileOperator, inputs: list[Any]) -> list[Any]:
        """Runs an operator on these values. Its new states follow its outputs."""
        graph = self.file.graphs[g]
        (spec, options), tensors = operators.translate(op, graph), []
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

    def _results(self, g: int, op: FileOperator, depth: int) -> list[Any]:
        graph, spec = self.file.graphs[g], operators.SPECS.get(op.kind)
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
            return []  # running the model will name the fault
        if any(result.size > _LARGEST for result in types):
            return []
        with jax.ensure_compile_time_eval():
            results = self.call(g, op, inputs)
        return [r if isinstance(r, jax.core.Tracer) else np.asarray(r) for r in results]


def _operand(tensor: FileTensor) -> Operand:
    return Operand(tensor.name, jax.dtypes.canonicalize_dtype(tensor.dtype), tensor.quantization)


def _origins(file: File) -> dict[Key, set[Any]]:
    """What each call hands to a subgraph's inputs and a loop's outputs. None if it changes."""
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
