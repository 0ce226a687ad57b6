"""Replacing an operator by simpler ones.

The loader can run the operator as a JAX function. That function is exported for the target, and the
resulting graph is spliced in where the operator was.
"""

import copy
import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from nnjax._base.types import PyTree
from nnjax.tflite._convert.simplify import simplified
from nnjax.tflite._export import Unexportable, to_file
from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._format.options import CALLED
from nnjax.tflite._format.variables import UNFUSED
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._load.operators import SPECS, translate
from nnjax.tflite._targets import Target

# Tells whether an operator should be replaced.
Wanted = Callable[[FileOperator, FileGraph], bool]


def expanded(file: File, wanted: Wanted, target: Target) -> File:
    """Returns the file with the `wanted` operators replaced by others.

    The first round may write the fused operators that the target has. The second writes loops for
    the operators that are still wanted. An operator that is quantized, or that export cannot write,
    stays as it is.
    """
    for fuses in True, False:
        if any(wanted(op, file.graphs[g]) for g, op in operators_of(file)):
            file = simplified(_expanded(file, wanted, target, fuses))
    return file


def _expanded(file: File, wanted: Wanted, target: Target, fuses: bool) -> File:
    # A variable tensor that an operator writes at each invocation holds no state between them.
    written = (key for g, op in operators_of(file) for key in keys(g, op.outputs))
    plain = {k: file.tensor(k)._replace(variable=False) for k in written if file.tensor(k).variable}
    constants = Constants(file.with_tensors(plain))
    added: list[FileGraph] = []

    def rewrite(draft: Draft, op: FileOperator) -> None:
        tensors = [file.tensor(key) for key in keys(draft.index, op.inputs + op.outputs)]
        if (
            op.kind not in SPECS
            or any(t.quantization for t in tensors)
            or not wanted(op, draft.old)
        ):
            return
        try:
            inner, inputs = _exported(constants, draft.index, op, target, fuses)
        except Unexportable:
            return
        for index in inputs:
            draft.tensors[index] = draft.tensors[index]._replace(variable=False)
        added.extend(_splice(draft, op, inner, inputs, len(file.graphs) + len(added) - 1))

    file = rewritten(file, rewrite)
    return file._replace(graphs=(*file.graphs, *added))


def _exported(
    constants: Constants, g: int, op: FileOperator, target: Target, fuses: bool
) -> tuple[File, list[int]]:
    """Exports one operator of subgraph `g` as a file of its own, with its constants inside.

    Returns that file, and the indices of the tensors in subgraph `g` that are the file's inputs.
    """
    graph = constants.file.graphs[g]
    spec, _ = translate(op, graph)
    known = {i: constants.value((g, i)) for i in op.inputs if i >= 0}
    computed = {*graph.inputs, *graph.writers}
    inputs = [i for i, value in known.items() if value is None and i in computed]
    states = {op.inputs[p]: k for k, p in enumerate(spec.states, len(op.outputs))}
    kept = {i: place for i, place in states.items() if known[i] is None and i not in computed}
    if any(op.inputs[p] in inputs for p, name in spec.reads.items() if name and p < len(op.inputs)):
        raise Unexportable
    handles = sum(other.kind == "VAR_HANDLE" for _, other in operators_of(constants.file))
    # The count of handles keeps these names apart from those that an earlier pass has made.
    names = {i: f"{UNFUSED}_{handles}_{g}_{i}" for i in kept}
    fuses &= all(len(graph.readers[i]) == 1 for i in kept)

    def operator(values: list[jax.Array], state: PyTree = None) -> PyTree:
        given = known | dict(zip(inputs, values, strict=True)) | {i: state[names[i]] for i in kept}
        results = constants.call(g, op, [*map(given.get, op.inputs)])
        outputs = results[: len(op.outputs)]
        return (outputs, {names[i]: results[k] for i, k in kept.items()}) if kept else outputs

    if not inputs:
        raise Unexportable
    zeros = {names[i]: np.zeros(graph.tensors[i].shape, graph.tensors[i].dtype) for i in kept}
    scope = jax.export.SymbolicScope()
    examples = [_type_of(graph.tensors[i], scope) for i in inputs]
    return to_file(operator, [examples], zeros or None, target, fuses)[0], inputs


def _type_of(tensor: FileTensor, scope: jax.export.SymbolicScope) -> jax.ShapeDtypeStruct:
    sizes = (f"n{axis}" if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape))
    shape = jax.export.symbolic_shape(",".join(map(str, sizes)), scope=scope)
    return jax.ShapeDtypeStruct(shape, tensor.dtype)


def _splice(
    draft: Draft, op: FileOperator, inner: File, inputs: list[int], offset: int
) -> list[FileGraph]:
    """Appends the main graph of `inner` to the draft, in place of `op`.

    Returns the other subgraphs of `inner`. The caller must put each at its old index plus `offset`.
    """
    prefix = draft.tensors[op.outputs[0]].name

    def relocated(graph: FileGraph) -> FileGraph:
        tensors = tuple(t._replace(name=f"{prefix}/{t.name}") for t in graph.tensors)
        operators = tuple(o._replace(options=copy.copy(o.options)) for o in graph.operators)
        for operator in operators:
            for field in CALLED.get(operator.kind, ()):
                setattr(operator.options, field, getattr(operator.options, field) + offset)
        return dataclasses.replace(graph, tensors=tensors, operators=operators)

    main, *others = map(relocated, inner.graphs)
    moved = dict(zip((-1, *main.inputs, *main.outputs), (-1, *inputs, *op.outputs), strict=True))
    moved |= {i: draft.add(tensor) for i, tensor in enumerate(main.tensors) if i not in moved}
    for operator in main.operators:
        sides = (tuple(moved[i] for i in side) for side in (operator.inputs, operator.outputs))
        # Operators may share a variable, so all must be set up before the first one runs.
        place = 0 if operator.kind == "CALL_ONCE" else len(draft.operators)
        draft.operators.insert(place, operator._replace(inputs=next(sides), outputs=next(sides)))
    return others
