"""One signature of a file, as a pure function of its weights, inputs and state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._numerics.quantized import to_float
from nnjax.tflite._format.graph import File, FileSignature, FileTensor, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._load import learned_scales, operators, rewrites
from nnjax.tflite._load.floats import has_scale, in_floats
from nnjax.tflite._load.importer import Function, Importer
from nnjax.tflite._load.state import find_variables, never_filled
from nnjax.tflite._load.trained_operators import TrainedOperators
from nnjax.tflite._load.weights import Weight, find_weights
from nnjax.tflite._targets.micro import Target

Tree = dict[str, Array]


class Program:
    def __init__(
        self,
        stored: File,
        signature: str | None,
        target: Target = "litert",
        trainable: bool = False,
        learn_scales: bool = False,
    ) -> None:
        """If it is `trainable`, its integer tensors hold the float32 that their codes stand for."""
        self.file = file = rewrites.for_running(stored)
        if problems := unsupported(file):
            raise ValueError("\n  ".join(["it uses what nnjax does not support:", *problems]))
        self.weights, self.variables = find_weights(file), find_variables(file)
        exact = file if trainable and integer_operators(file) else None
        if learn_scales and exact is None:
            raise ValueError("it has no integer operators, so it has no scales to learn.")
        self.scales: dict[Key, learned_scales.LearnedScale] = {}  # by the constant for each
        if exact is not None:
            self.weights = {name: _trained(name, weight) for name, weight in self.weights.items()}
            self.variables = {name: v.in_floats() for name, v in self.variables.items()}
            file = in_floats(file)
            if learn_scales:
                file, self.scales = learned_scales.added(file, stored, self.weights)
        self._running = file
        self.index, (self.inputs, self.outputs) = interface(file, signature)
        if any(t.type == "resource" for t in (*self.inputs.values(), *self.outputs.values())):
            raise ValueError("one of its inputs or outputs is a resource.")
        floats = {weight.key for weight in self.weights.values() if weight.widened}
        holders = {tensor: key for key, scale in self.scales.items() for tensor in scale.tensors}
        trained = None if exact is None else TrainedOperators(exact, target, holders)
        importer = Importer(file, self.variables, floats, target, trained)
        self._main = importer.function(self.index)
        self._setup = [importer.function(i) for i in dict.fromkeys(importer.setup)]
        if any(file.graphs[i].inputs or file.graphs[i].outputs for i in importer.setup):
            raise ValueError("a subgraph that CALL_ONCE runs has inputs or outputs.")

    def stored_weights(self) -> dict[Key, Any]:
        return {weight.key: weight.stored_operand() for weight in self.weights.values()}

    def input_types(self, stretch: int = 1) -> list[jax.ShapeDtypeStruct]:
        """Open sizes are `stretch` times the declared ones."""
        return [
            jax.ShapeDtypeStruct(
                [n * stretch if i in t.open_axes else n for i, n in enumerate(t.shape)],
                canonical(t.dtype),
            )
            for t in self.inputs.values()
        ]

    def first_state(self, weights: Mapping[Key, Any]) -> Tree:
        variables: list[Any] = [variable.zeros() for variable in self.variables.values()]
        for function in self._setup:
            variables = self._call(function, weights, variables)
        return dict(zip(self.variables, variables, strict=True))

    def _call(self, function: Function, weights: Mapping[Key, Any], arguments: Any) -> list[Any]:
        constants = (
            weights[key] if key in weights else _constant(self._running.tensor(key))
            for key in function.constants
        )
        return function.subgraph([*arguments, *constants])

    def __call__(
        self, weights: Mapping[Key, Any], inputs: Sequence[Array], state: Tree | None
    ) -> tuple[tuple[Array, ...], Tree]:
        state = self.first_state(weights) if state is None else state
        arguments = [*inputs, *(state[name] for name in self.variables)]
        results = [to_float(r) for r in self._call(self._main, weights, arguments)]
        count = len(self.outputs)
        return tuple(results[:count]), dict(zip(self.variables, results[count:], strict=True))


def integer_operators(file: File) -> list[str]:
    """The kinds of those that compute codes. A hybrid lookup is no longer among them by now."""
    return [
        op.kind
        for g, op in operators_of(file)
        if op.kind not in operators.STRUCTURAL
        and any(has_scale(file.tensor(key)) for key in keys(g, op.outputs))
    ]


def _trained(name: str, weight: Weight) -> Weight:
    if weight.hybrid or weight.tensor.type == "float16":
        raise ValueError(f"it mixes integer operators with {name!r}, so it is not trainable.")
    if weight.stored.dtype.kind != "f" and not has_scale(weight.tensor):
        raise ValueError(f"its weights {name!r} have no scale, so they cannot be trained.")
    return weight._replace(trained=weight.stored.dtype.kind != "f")


def unsupported(file: File) -> list[str]:
    found = [
        problem
        for graph in file.graphs
        for op in graph.operators
        for problem in dict.fromkeys(operators.problems(op, graph))
    ]
    found.extend(
        f"an input or output among {problem}"
        for graph in file.graphs
        for index in (*graph.inputs, *graph.outputs)
        if (problem := graph.tensors[index].problem)
    )
    return checks.tallied(found) + never_filled(file)


def interface(file: File, signature: str | None) -> tuple[int, list[dict[str, FileTensor]]]:
    """A subgraph's index, and its inputs and outputs by name, the signature's if any."""
    if signature is None:
        none = FileSignature(0, {}, {})
        chosen = next((s for s in file.signatures.values() if s.graph == 0), none)
    else:
        checks.choice("signature", signature, file.signatures)
        chosen = file.signatures[signature]
    graph, sides = file.graphs[chosen.graph], []
    for indices, names in (graph.inputs, chosen.inputs), (graph.outputs, chosen.outputs):
        sides.append(side := dict[str, FileTensor]())
        for position, index in enumerate(indices):
            unused = (name for name, i in names.items() if i == index and name not in side)
            name = next(unused, graph.tensors[index].name)
            while not name or name in side:
                name += f"#{position}"
            side[name] = graph.tensors[index]
    return chosen.graph, sides


def canonical(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype)


def _constant(tensor: FileTensor) -> np.ndarray:
    data = np.zeros(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data
    if data.dtype == np.int64 and (dtype := canonical(data.dtype)) != data.dtype:
        return np.asarray(data.clip(-(2**31), 2**31 - 1), dtype)
    return data
