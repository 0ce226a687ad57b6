"""Finds the true shapes of a file's tensors by tracing. The declared ones may be placeholders."""

import math
from collections.abc import Iterator

import jax

from nnjax._base.interface import shape_fits
from nnjax._graph.graph import Graph, GraphError, Operation
from nnjax._graph.lowering import Values, observed
from nnjax._numerics.quantized import shape_of
from nnjax.tflite._format.graph import File, FileTensor, Key
from nnjax.tflite._format.links import groups, links
from nnjax.tflite._load.runner import Runner

Shape = tuple[int, ...]


def traced(file: File, stretch: int = 1) -> dict[Key, Shape]:
    """Returns the tensors' shapes when each open input size is `stretch` times the declared one."""
    shapes: dict[Key, Shape] = {}

    def note(graph: Graph, operation: Operation, values: Values) -> None:
        for index in *operation.sources(), *operation.outputs:
            shapes[graph.origins[index]] = shape_of(values[index])

    for signature in None, *(name for name, s in file.signatures.items() if s.graph):
        runner = Runner(file, signature)
        with observed(note):
            jax.eval_shape(runner, runner.stored_weights(), runner.input_types(stretch), None)
    # No operation touches a tensor that only passes through a subgraph or a variable. It takes the
    # largest shape among the tensors that it is linked to.
    for key, group in groups(links(file)).items():
        if key not in shapes and (known := [shapes[k] for k in group if k in shapes]):
            shapes[key] = max(known, key=math.prod)
    return shapes


def fits(tensor: FileTensor, shape: Shape) -> bool:
    declared = [None if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
    return shape_fits(shape, declared)


def corrections(file: File) -> dict[Key, FileTensor]:
    """Returns each tensor whose declared shape is wrong, with the right one.

    An axis is marked as open if its size differs in a second trace, with larger inputs.
    """
    traces = _traces(file)
    shapes = next(traces, {})
    wrong = {
        (g, i): tensor
        for g, graph in enumerate(file.graphs)
        for i, tensor in enumerate(graph.tensors)
        if (g, i) in shapes and tensor.data is None and tensor.type != "resource"
        if not fits(tensor, shapes[g, i])
    }
    stretched = next(traces, shapes) if wrong else shapes

    def corrected(key: Key, tensor: FileTensor) -> FileTensor:
        sizes = enumerate(zip(shapes[key], stretched.get(key, ()), strict=False))
        open_axes = frozenset(axis for axis, (a, b) in sizes if a != b)
        return tensor._replace(shape=shapes[key], open_axes=open_axes)

    return {key: corrected(key, tensor) for key, tensor in wrong.items()}


def _traces(file: File) -> Iterator[dict[Key, Shape]]:
    """Yields `traced` at ever larger open sizes, skipping those at which the model fails."""
    is_open = any(graph.tensors[i].open_axes for graph in file.graphs for i in graph.inputs)
    for stretch in (1, 2, 8, 32, 128, 512) if is_open else (1,):
        try:
            yield traced(file, stretch)
        except GraphError:
            continue
