"""One signature of a file, as a pure function of its weights, inputs and state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._graph.tensor import Value
from nnjax._numerics.quantized import to_float
from nnjax.tflite._format.graph import File, FileSignature, FileTensor, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._load import learned_scales, operators, rewrites, wide_constants
from nnjax.tflite._load.floats import has_scale, in_floats
from nnjax.tflite._load.importer import Function, Importer
from nnjax.tflite._load.state import find_variables, never_filled
from nnjax.tflite._load.trained_operators import TrainedOperators
from nnjax.tflite._load.weights import Weight, find_weights
from nnjax.tflite._targets import Target
from nnjax.tflite._targets.operators import STRUCTURAL

Tree = dict[str, Array]  # parameters, or a state, by name
Results = tuple[tuple[Array, ...], Tree]  # a call's outputs, and its new state


class Runner:
    """A callable `runner(weights, inputs, state)`, which returns the outputs and the new state.

    `weights` holds the values that operators receive, by tensor key. `Model` makes those from its
    `params`, and checks the arguments.
    """

    def __init__(
        self,
        stored: File,
        signature: str | None,
        target: Target = "litert",
        trainable: bool = False,
        learn_scales: bool = False,
    ) -> None:
        """With `trainable`, quantized tensors hold their dequantized float32 values."""
        self.file = file = rewrites.for_running(stored)
        if problems := unsupported(file):
            raise ValueError("\n  ".join(["it uses what nnjax does not support:", *problems]))
        self.weights = find_weights(file)
        self.variables = find_variables(file)
        # To train an integer model, its float form runs, with values from the `exact` operators.
        exact = file if trainable and integer_operators(file) else None
        if learn_scales and exact is None:
            raise ValueError("it has no integer operators, so it has no scales to learn.")
        self.scales: dict[Key, learned_scales.LearnedScale] = {}  # by their constants' keys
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

    def stored_weights(self) -> dict[Key, Value]:
        """Returns the `weights` for a call that uses the file's own values."""
        return {weight.key: weight.stored_operand() for weight in self.weights.values()}

    def input_types(self, stretch: int = 1) -> list[jax.ShapeDtypeStruct]:
        """Returns the inputs' types, with each open size at `stretch` times the declared one."""
        return [
            jax.ShapeDtypeStruct(
                [n * stretch if i in t.open_axes else n for i, n in enumerate(t.shape)],
                canonical(t.dtype),
            )
            for t in self.inputs.values()
        ]

    def first_state(self, weights: Mapping[Key, Value]) -> Tree:
        """Returns the state of a fresh interpreter, after the subgraphs of CALL_ONCE have run."""
        variables: list[Any] = [variable.zeros() for variable in self.variables.values()]
        for function in self._setup:
            variables = self._call(function, weights, variables)
        return dict(zip(self.variables, variables, strict=True))

    def _call(
        self, function: Function, weights: Mapping[Key, Value], arguments: Sequence[Value]
    ) -> list[Any]:
        constants = (
            weights[key] if key in weights else wide_constants.value_of(self._running, key)
            for key in function.constants
        )
        return function.subgraph([*arguments, *constants])

    def __call__(
        self, weights: Mapping[Key, Value], inputs: Sequence[Array], state: Tree | None
    ) -> Results:
        state = self.first_state(weights) if state is None else state
        arguments = [*inputs, *(state[name] for name in self.variables)]
        results = [to_float(r) for r in self._call(self._main, weights, arguments)]
        count = len(self.outputs)
        return tuple(results[:count]), dict(zip(self.variables, results[count:], strict=True))


def integer_operators(file: File) -> list[str]:
    """Returns the kind of each operator that writes quantized codes.

    After `rewrites.for_running`, the GATHER of a hybrid embedding writes floats, and so is not
    listed.
    """
    return [
        op.kind
        for g, op in operators_of(file)
        if op.kind not in STRUCTURAL
        and any(has_scale(file.tensor(key)) for key in keys(g, op.outputs))
    ]


def _trained(name: str, weight: Weight) -> Weight:
    """Returns the weight marked to be trained in float32, or raises if that is not possible."""
    if weight.hybrid or weight.tensor.type == "float16":
        raise ValueError(f"it mixes integer operators with {name!r}, so it is not trainable.")
    if weight.stored.dtype.kind != "f" and not has_scale(weight.tensor):
        raise ValueError(f"its weights {name!r} have no scale, so they cannot be trained.")
    return weight._replace(trained=weight.stored.dtype.kind != "f")


def unsupported(file: File) -> list[str]:
    """Returns a description of each feature of the file that nnjax does not support."""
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
    """Returns the index of a signature's subgraph, and `[inputs, outputs]`, each by name.

    None selects the first subgraph. A tensor that the signature does not name goes by its own name,
    with a suffix if that is empty or taken.
    """
    if signature is None:
        none = FileSignature(0, {}, {})
        chosen = next((s for s in file.signatures.values() if s.graph == 0), none)
    else:
        checks.choice("signature", signature, file.signatures)
        chosen = file.signatures[signature]
    graph = file.graphs[chosen.graph]
    sides = []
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
