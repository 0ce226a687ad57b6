"""Works out which stored tensors are trainable weights, and which inputs decide shapes.

ONNX does not mark weights: a matrix, an epsilon and a mask are all just stored tensors. So this
module judges a tensor by its values and by how it is used. To find the uses, it walks the graph
backwards from the node inputs that have a certain role, such as a convolution's filter.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from nnjax.onnx._graph import Graph, Node, Stored
from nnjax.onnx._operators import OPERATORS
from nnjax.onnx._operators.values import is_float

# Operators that only copy, rearrange or cast elements, so a tensor keeps its role through them.
_MOVING = {
    *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_AFFINE = {"Add", "Div", "Mul", "Sub"}
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_RECURRENT = {"GRU", "LSTM", "RNN"}

# For each operator, the positions of the inputs that are a layer's parameters.
_PARAMETERS = {
    **dict.fromkeys(_PRODUCTS, (1, 2)),
    **dict.fromkeys(_RECURRENT, (1, 2, 3, 7)),
    **{f"{norm}Normalization": (1, 2) for norm in ("Batch", "Group", "Instance", "Layer", "RMS")},
    "PRelu": (1,),
}
# The positions of the inputs that must not be trained, such as running statistics.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "OneHot": (2,),
    "Pad": (2,),
    "Pow": (1,),
    "STFT": (2,),
}
_MASKED = -1e4  # an attention mask adds this value, or a lower one, to the scores that it hides

# Returns the names of a node's inputs that have some role.
Reads = Callable[[Node, Graph], Iterable[str]]


def weights_of(graph: Graph) -> dict[str, Stored]:
    """Returns the float tensors to train, by name. A repeated name gets "#2", "#3" and so on.

    A tensor whose elements are all equal, or all 0 or 1, is probably a zero state, an epsilon or a
    mask. So it counts as a weight only if a layer uses it as a parameter, or if it scales or shifts
    several channels.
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
    """Returns the inputs whose values may decide a shape, a branch or a loop's trip count."""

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
    """Returns the inputs of `node` that are initial states.

    A Loop's carried value that no step changes is not a state: tf2onnx passes weights that way.
    """
    if node.kind == "Loop":
        body, carried = node.subgraphs["body"], enumerate(node.inputs[2:])
        return [name for i, name in carried if not body.passes_on(2 + i, 1 + i)]
    return node.inputs[5:7] if node.kind in _RECURRENT else node.inputs * bool(node.subgraphs)


def _parameters(node: Node, graph: Graph) -> Iterable[str]:
    """Returns the inputs of `node` that may be parameters, including a bias after a product."""
    writers = (graph.writers[name].kind for name in node.inputs if name in graph.writers)
    is_bias = node.kind == "Add" and not _PRODUCTS.isdisjoint(writers)
    return node.inputs if is_bias else _at(_PARAMETERS)(node, graph)


def _computes(node: Node) -> bool:
    """Whether the node's result depends on the values of its inputs, and not only their shapes."""
    return node.kind not in ("Shape", "Size")


def _moves(node: Node) -> bool:
    return node.kind in _MOVING


def _sources(graph: Graph, reads: Reads, passes: Callable[[Node], bool]) -> set[Stored]:
    """Returns the stored tensors that flow into the node inputs which `reads` selects.

    A tensor may flow there directly, or through nodes for which `passes` is true.
    """
    _upstream(graph, reads, passes, [], found := set[Stored]())
    return found


def _upstream(
    graph: Graph,
    reads: Reads,
    passes: Callable[[Node], bool],
    outputs: Iterable[str],
    found: set[Stored],
) -> set[str]:
    """Walks `graph` backwards from `outputs` and from the node inputs that `reads` selects.

    The walk goes through the nodes for which `passes` is true, and into subgraphs. It returns the
    names of all the values that it reached, and adds the stored tensors among them to `found`.
    """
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
