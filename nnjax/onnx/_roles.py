"""What a model's stored tensors and inputs are for: which are weights, and which decide shapes."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from nnjax.onnx._graph import Graph, Node, Stored
from nnjax.onnx._operators import OPERATORS
from nnjax.onnx._operators.values import is_float

_MOVING = {
    *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_AFFINE = {"Add", "Div", "Mul", "Sub"}
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_RECURRENT = {"GRU", "LSTM", "RNN"}

# By operator, the inputs that are a layer's parameters.
_PARAMETERS = {
    **dict.fromkeys(_PRODUCTS, (1, 2)),
    **dict.fromkeys(_RECURRENT, (1, 2, 3, 7)),
    **{f"{norm}Normalization": (1, 2) for norm in ("Batch", "Group", "Instance", "Layer", "RMS")},
    "PRelu": (1,),
}
# Those that gradient descent should leave alone, such as running statistics.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "OneHot": (2,),
    "Pad": (2,),
    "Pow": (1,),
    "STFT": (2,),
}
_MASKED = -1e4  # a mask adds this to a score, or less

Reads = Callable[[Node, Graph], Iterable[str]]


def weights_of(graph: Graph) -> dict[str, Stored]:
    """The float tensors to train, by name.

    One whose elements are all equal, or all 0 or 1, is likely a zero state, an epsilon or a mask.
    So it is a weight only if a layer uses it as one.
    """
    fixed = _sources(graph, _shapes, _computes) | _sources(graph, _at(_SETTINGS), _moves)
    states = _sources(graph, _first_states, _moves)
    parameters = _sources(graph, _parameters, _moves)
    operands = _sources(graph, lambda node, _: node.inputs * (node.kind in _AFFINE), _moves)

    def is_weight(stored: Stored) -> bool:
        array = stored.array
        if stored in fixed or not (array.ndim and array.size and is_float(array)):
            return False
        lowest, highest = float(array.min()), float(array.max())
        has_two_values = ((array == lowest) | (array == highest)).all()
        if not math.isfinite(highest - lowest) or (has_two_values and lowest <= _MASKED):
            return False
        if lowest < highest and not (has_two_values and (lowest, highest) == (0, 1)):
            return True
        # A scale or a bias is [C] or [1, C, 1], say. A state of one row would be [1, C].
        is_vector = max(array.shape) == array.size > 1 and (array.ndim == 1 or array.shape[-1] == 1)
        is_by_channel = stored in operands and is_vector
        return (stored in parameters or is_by_channel) and stored not in states

    found: dict[str, Stored] = {}
    for stored in filter(is_weight, (s for g in graph.nested() for s in g.stored.values())):
        names = itertools.chain([stored.name], (f"{stored.name}#{n}" for n in itertools.count(2)))
        found[next(name for name in names if name not in found)] = stored
    return found


def deciding_inputs(graph: Graph) -> set[str]:
    """The inputs on whose values a shape, a branch or a loop's count may depend."""

    def decides(node: Node, graph: Graph) -> Iterable[str]:
        return node.inputs[:2] if node.kind in ("If", "Loop") else _shapes(node, graph)

    return _upstream(graph, decides, _computes, [], set()).intersection(graph.inputs)


def _at(positions: Mapping[str, Sequence[int]]) -> Reads:
    return lambda node, _: [
        n for i, n in enumerate(node.inputs) if i in positions.get(node.kind, ())
    ]


def _shapes(node: Node, _: Graph) -> Iterable[str]:
    return (name for i, name in enumerate(node.inputs) if i in OPERATORS[node.kind].known)


def _first_states(node: Node, _: Graph) -> Iterable[str]:
    """tf2onnx hands a loop its weights as values that no step changes."""
    if node.kind == "Loop":
        body, carried = node.subgraphs["body"], enumerate(node.inputs[2:])
        return [name for i, name in carried if not body.passes_on(2 + i, 1 + i)]
    return node.inputs[5:7] if node.kind in _RECURRENT else node.inputs * bool(node.subgraphs)


def _parameters(node: Node, graph: Graph) -> Iterable[str]:
    writers = (graph.writers[name].kind for name in node.inputs if name in graph.writers)
    is_bias = node.kind == "Add" and not _PRODUCTS.isdisjoint(writers)
    return node.inputs if is_bias else _at(_PARAMETERS)(node, graph)


def _computes(node: Node) -> bool:
    return node.kind not in ("Shape", "Size")


def _moves(node: Node) -> bool:
    return node.kind in _MOVING


def _sources(graph: Graph, reads: Reads, passes: Callable[[Node], bool]) -> set[Stored]:
    """The stored tensors that get to where a node `reads` them, through nodes that they `pass`."""
    _upstream(graph, reads, passes, [], found := set[Stored]())
    return found


def _upstream(
    graph: Graph,
    reads: Reads,
    passes: Callable[[Node], bool],
    outputs: Iterable[str],
    found: set[Stored],
) -> set[str]:
    live = set(outputs)
    for node in reversed(graph.nodes):
        wanted = [bool(name) and name in live for name in node.outputs]
        live.update(
            reads(node, graph),
            node.inputs if any(wanted) and passes(node) and not node.subgraphs else (),
        )
        for inner in node.subgraphs.values():
            results = itertools.compress(inner.outputs, wanted) if node.kind == "If" else ()
            names = _upstream(inner, reads, passes, results, found)
            live.update(names.intersection(inner.captured))
            live.update(itertools.compress(node.inputs, map(names.__contains__, inner.inputs)))
    found.update(stored for name, stored in graph.stored.items() if name in live)
    return live
