"""Translates a file's subgraphs into operand graphs.

TFLite updates its variables in place, but an operand graph is pure. So each write to a variable
makes a new operand, and every subgraph takes all the variables after its own inputs, and returns
them after its own outputs. Its constants come last among its inputs, so that weights can be
parameters even inside a loop.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._base.checks import printable
from nnjax._graph import graph as graphs
from nnjax._graph.graph import Operand, Operation, Read
from nnjax._graph.operators import OPERATORS, control
from nnjax.tflite._format.graph import MAX_TABLES, File, FileOperator, FileTensor, Key, at
from nnjax.tflite._format.links import resource_name
from nnjax.tflite._format.options import called
from nnjax.tflite._load import operators, state
from nnjax.tflite._load.trained_operators import TrainedOperators
from nnjax.tflite._targets import Target


class Function(NamedTuple):
    """An imported subgraph, and the keys of the constants that it takes as its last inputs."""

    subgraph: control.Subgraph
    constants: tuple[Key, ...]


class Importer:
    """Imports the subgraphs of one file, and holds what their scopes share."""

    def __init__(
        self,
        file: File,
        variables: Mapping[str, state.Variable],
        floats: set[Key],
        target: Target,
        trained: TrainedOperators | None = None,
    ) -> None:
        """`floats` are the constants that operators receive as float32, whatever type the file has.

        To train an integer model, `file` is its float form, and `trained` supplies its integer
        operators.
        """
        self.file = file
        self.variables = variables
        self.floats = floats
        self.target = target
        self.trained = trained
        self.setup: list[int] = []  # the subgraphs that CALL_ONCE runs
        self.callers: list[int] = []  # the stack of subgraphs that are being imported
        self.size = itertools.count()  # of operators, with a subgraph's counted at each call

    def function(self, index: int) -> Function:
        return self.scope(index, {}).finish()

    def scope(self, index: int, handles: Mapping[int, str]) -> "_Scope":
        """Imports the operators of subgraph `index`, and returns its unfinished scope.

        `handles` maps the position of each input that is a resource handle to its variable's name.
        """
        at(self.file.graphs, index, "an operator", "subgraph")
        if index in self.callers or len(self.callers) > 16:
            chain = " -> ".join(map(str, [*self.callers, index]))
            raise ValueError(f"its subgraphs call themselves, or nest over 16 deep: {chain}.")
        self.callers.append(index)
        scope = _Scope(self, index, handles)
        for position, op in enumerate(scope.graph.operators):
            if next(self.size) > MAX_TABLES:
                raise ValueError(
                    f"with its subgraphs in place it has over {MAX_TABLES:,} operators."
                )
            scope.add(
                position, f"{op.kind} (operator {position}{f' of subgraph {index}' * bool(index)})"
            )
        self.callers.pop()
        return scope


class _Scope:
    """One subgraph, while it is being imported."""

    def __init__(self, importer: Importer, index: int, handles: Mapping[int, str]) -> None:
        self.importer = importer
        self.index = index
        self.graph = importer.file.graphs[index]
        self.operands: list[Operand] = []
        self.keys: list[Key | None] = []  # the file's tensor for each operand
        self.operations: list[Operation] = []
        self.constants: dict[Key, int] = {}  # the operand for each constant
        # The variable's name for each tensor that is a resource handle.
        self.handles = {
            self.graph.inputs[i]: name for i, name in handles.items() if i < len(self.graph.inputs)
        }
        # The operand for each tensor that has a value so far.
        self.current = {i: self.new(self.graph.tensors[i], (index, i)) for i in self.graph.inputs}
        # The operand that holds each variable's latest value.
        self.state = {name: self.new(v.tensor, v.key) for name, v in importer.variables.items()}
        # The variable's name for each of this subgraph's variable tensors.
        self.names = {
            v.key[1]: n for n, v in importer.variables.items() if v.key and v.key[0] == index
        }
        self.inputs = [self.current[i] for i in self.graph.inputs if i not in self.handles]
        self.inputs += self.state.values()

    def new(self, tensor: FileTensor, key: Key | None) -> int:
        """Adds an operand for the tensor, and returns its index."""
        as_float = key in self.importer.floats
        dtype = np.dtype(np.float32) if as_float or tensor.type == "resource" else tensor.dtype
        self.operands.append(Operand(f"'{printable(tensor.name)}'", dtype, tensor.quantization))
        self.keys.append(key)
        return len(self.operands) - 1

    def constant(self, key: Key) -> int:
        if key not in self.constants:
            tensor = self.importer.file.tensor(key)
            self.constants[key] = self.new(tensor, key)
        return self.constants[key]

    def read(self, index: int, reader: str) -> int:
        """Returns the operand with the current value of tensor `index`. `reader` is for errors."""
        if index in self.names:
            return self.state[self.names[index]]
        if index in self.current:
            return self.current[index]
        tensor = at(self.graph.tensors, index, reader, "tensor")
        if tensor.data is None and 0 not in tensor.shape:
            raise ValueError(
                f"{reader} reads '{printable(tensor.name)}' before anything writes it: "
                "the operators form a cycle, or are out of order."
            )
        return self.constant((self.index, index))

    def write(self, index: int, writer: str) -> int:
        """Returns a new operand for tensor `index`, which must not have a value yet."""
        tensor = self.graph.tensors[index]
        if index in self.current or tensor.data is not None:
            raise ValueError(
                f"{writer} writes '{printable(tensor.name)}', which has a value already."
            )
        self.current[index] = self.new(tensor, (self.index, index))
        return self.current[index]

    def renew(self, name: str) -> int:
        """Returns a new operand for the next value of the named variable."""
        self.state[name] = self.new(*self.importer.variables[name][:2])
        return self.state[name]

    def finish(self, constants: Sequence[Key] | None = None) -> Function:
        """Returns the subgraph as a function, without dead code.

        Its last inputs are `constants`, by default those that it reads. The two subgraphs of a
        WHILE or an IF are given the same list, so that they take the same arguments.
        """
        results = (i for i in self.graph.outputs if i not in self.handles)
        outputs = [*(self.read(i, f"subgraph {self.index}") for i in results), *self.state.values()]
        keys = tuple(self.constants if constants is None else constants)
        inputs = (*self.inputs, *map(self.constant, keys))
        graph = graphs.build(self.operands, self.operations, inputs, outputs)
        graph = dataclasses.replace(graph, origins=tuple(self.keys))
        return Function(control.Subgraph(graph.only(range(len(outputs))), inputs), keys)

    def add(self, place: int, name: str) -> None:
        """Imports the operator at position `place`. `name` is for errors."""
        op = self.graph.operators[place]
        if op.kind == "CALL_ONCE":
            self.importer.setup += called(op)
        elif op.kind == "VAR_HANDLE":
            self.handles.update(dict.fromkeys(op.outputs, resource_name(op)))
        elif op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            self._access(op, name)
        elif op.kind in ("WHILE", "IF"):
            self._call(op, name)
        else:
            self._compute(op, place, name)

    def _access(self, op: FileOperator, name: str) -> None:
        """Imports READ_VARIABLE or ASSIGN_VARIABLE, which only gives an operand another role."""
        handle, *value = *op.inputs, *op.outputs
        if len(value) != 1 or (variable := self.handles.get(handle, "")) not in self.state:
            raise ValueError(f"{name} needs the handle of a variable, and one value.")
        if op.outputs:
            self.current[value[0]] = self.state[variable]
        else:
            self.state[variable] = self.read(value[0], name)

    def _compute(self, op: FileOperator, place: int, name: str) -> None:
        """Imports an ordinary operator. A recurrent one gets an extra output for each state."""
        if not op.inputs:
            raise ValueError(f"{name} has no inputs.")
        spec, options = operators.translate(op, self.graph, self.importer.target)
        reads: dict[str, Read] = {}
        tensors: dict[int, int | None] = {}
        for position, index in enumerate(op.inputs):
            if position not in spec.reads:
                # Converters omit an optional tensor with -1, or by giving it no elements.
                omitted = index < 0 or (spec.states and self._is_hollow(index))
                tensors[position] = None if omitted else self.read(index, name)
            elif option := spec.reads[position]:
                reads[option] = Read(self.read(index, name))
        outputs = [self.write(index, name) for index in op.outputs]
        for index in (at(op.inputs, position, name, "input") for position in spec.states):
            variable = self.names.get(index)
            outputs.append(
                self.renew(variable)
                if variable
                else self.new(self.graph.tensors[index], (self.index, index))
            )
        operator = spec.operator
        trained = self.importer.trained
        if trained and (found := trained.at(self.index, place, operator, options, [*tensors])):
            operator, options = found.operator, {}
            tensors |= enumerate(map(self.constant, found.scales), len(op.inputs))
        self.operations.append(
            Operation(
                name,
                operator,
                tuple(tensors.values()),
                tuple(outputs),
                tuple((options | reads).items()),
                positions=tuple(tensors),
                wanted=tuple(i for i in map(tensors.get, spec.bounds) if i is not None),
                shapes_only=spec.shapes_only,
            )
        )

    def _is_hollow(self, index: int) -> bool:
        """Returns whether the tensor is a placeholder: no value, and a shape of () or with a 0."""
        tensor = self.graph.tensors[index]
        unset = tensor.data is None and index not in self.current and index not in self.names
        return unset and not (tensor.shape and all(tensor.shape))

    def _call(self, op: FileOperator, name: str) -> None:
        """Imports WHILE or IF, with its two subgraphs."""
        loop = op.kind == "WHILE"
        arguments = op.inputs if loop else op.inputs[1:]  # IF's first input is its condition
        handles = {i: self.handles[t] for i, t in enumerate(arguments) if t in self.handles}
        scopes = [self.importer.scope(index, handles) for index in called(op)]
        for scope, results in zip(
            scopes, (1 if loop else len(op.outputs), len(op.outputs)), strict=True
        ):
            counts = len(scope.graph.inputs), len(scope.graph.outputs)
            if counts != (len(arguments), results) or (loop and len(arguments) != len(op.outputs)):
                raise ValueError(
                    f"{name} does not fit the inputs and outputs of subgraph {scope.index}."
                )
            scope.finish()  # this adds any constants that are outputs to `scope.constants`
        keys = list(scopes[0].constants | scopes[1].constants)
        first, second = (scope.finish(keys).subgraph for scope in scopes)

        inputs = [self.read(i, name) for i in op.inputs if i not in self.handles]
        inputs += [*self.state.values(), *map(self.constant, keys)]
        for index, inner in zip(op.outputs, scopes[1].graph.outputs, strict=True):
            if inner in scopes[1].handles:
                self.handles[index] = scopes[1].handles[inner]
        outputs = [self.write(i, name) for i in op.outputs if i not in self.handles]
        outputs += map(self.renew, self.state)
        static = first.static_inputs() | second.static_inputs()
        if loop:
            options = {"cond": first, "body": second}
            wanted = static | control.counters(first, second)
        else:
            options = {"then": first, "otherwise": second}
            wanted = {i + 1 for i in static}
        self.operations.append(
            Operation(
                name,
                OPERATORS[op.kind],
                tuple(inputs),
                tuple(outputs),
                tuple(options.items()),
                wanted=tuple(inputs[i] for i in sorted(wanted)),
            )
        )
