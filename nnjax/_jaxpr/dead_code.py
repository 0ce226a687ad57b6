"""Dead code elimination, for any list of nodes that read and write values."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node")
Value = TypeVar("Value")


def live_nodes(
    nodes: Sequence[Node],
    live: set[Value],
    writes: Callable[[Node], Iterable[Value]],
    reads: Callable[[Node], Iterable[Value]],
    has_effects: Callable[[Node], bool] = lambda _: False,
) -> list[Node]:
    """Returns the nodes that have side effects or lead to a `live` value, in their order.

    The values that they read are added to `live`. The walk starts at the last node, so when `reads`
    is called on a node, `live` already tells which of that node's results are needed.
    """
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(writes(node)) or has_effects(node):
            live.update(reads(node))
            kept.append(node)
    return kept[::-1]
