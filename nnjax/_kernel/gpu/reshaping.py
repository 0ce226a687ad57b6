"""Rewrites maps and reductions into equivalent forms that are easier to tile or to cut."""

import math

from nnjax._kernel.program.memory import View, merged_axes
from nnjax._kernel.program.stages import Map, Operation, Product, Reduce, Stage, with_views

_PIECES = 16  # the most that a long sum is split into
_LONG_SUM = 1024  # terms


def with_fewest_axes(stage: Map | Reduce) -> Map | Reduce:
    """Merges neighbouring axes wherever all of the stage's views can walk them as one."""
    rank = len(stage.shape) if isinstance(stage, Map) else len(stage.target.shape)
    loads = stage.loads()
    views = loads + stage.writes()
    kept = merged_axes(stage.shape[:rank], [view.strides[:rank] for view in views])
    reduced = merged_axes(stage.shape[rank:], [view.strides[rank:] for view in loads])

    def merged(view: View) -> View:
        axes, i = kept + (reduced if view in loads else []), views.index(view)
        return view.with_axes((size, strides[i]) for size, strides in axes)

    return with_views(stage, merged, tuple(size for size, _ in kept + reduced))


def ready_to_tile(stage: Map | Reduce | Product) -> list[Stage]:
    """Returns the stages to tile in place of `stage`: none if it is empty, and else one or two.

    At most one warp shares a sum. So a reduction to a few long sums is split in two: one stage sums
    pieces of each, on several warps, and another adds up the pieces.
    """
    if 0 in (stage.shape if isinstance(stage, Map) else stage.target.shape):
        return []
    if isinstance(stage, Product):
        return [stage]
    stage = with_fewest_axes(stage)
    if isinstance(stage, Map):
        return [stage]
    kept, rank = stage.target.shape, len(stage.target.shape)
    if math.prod(kept) > 4 or math.prod(stage.shape[rank:]) < _LONG_SUM:
        return [stage]
    pieces = math.gcd(stage.shape[rank], _PIECES)
    shape = *kept, pieces, stage.shape[rank] // pieces, *stage.shape[rank + 1 :]
    sums = View.new("scratch", (*kept, pieces), stage.target.dtype)
    first = with_views(
        stage, lambda v: sums if v is stage.target else v.reshaped(shape) or v, shape
    )
    return (
        [first, Reduce(stage.name, sums.shape, [], sums, stage.target)] if pieces > 1 else [stage]
    )


def taken_apart(stage: Map | Reduce | Product) -> list[Stage]:
    """Splits a map into several that share no operation, and no buffer that any of them writes."""
    if not isinstance(stage, Map):
        return [stage]
    written = {view.buffer for view in stage.writes()}
    # A union-find over the operations and the written buffers.
    leaders: dict[object, object] = {}

    def leader(node: object) -> object:
        while node in leaders:
            node = leaders[node]
        return node

    def join(node: object, other: object) -> None:
        other = other.buffer if isinstance(other, View) and other.buffer in written else other
        is_shared = isinstance(other, Operation) or any(other is buffer for buffer in written)
        if is_shared and leader(other) is not leader(node):
            leaders[leader(other)] = leader(node)

    for operation in stage.operations:
        for operand in operation.operands:
            join(operation, operand)
    for target, value in stage.stores:
        join(target.buffer, value)
    maps = {leader(view.buffer): Map(stage.shape) for view in stage.writes()}
    for operation in stage.operations:
        maps[leader(operation)].operations.append(operation)
    for target, value in stage.stores:
        maps[leader(target.buffer)].stores.append((target, value))
    return [*maps.values()]
