"""`If`, `Loop` and `Scan`.

A `Loop` is first tried *rolled*, with its body traced once. It becomes an `nnjax.scan` if its trip
count is known or has a modest bound, and otherwise a `lax.while_loop`. If that fails, as when a
shape changes from step to step, the loop is unrolled.

A `Loop`'s body takes `(counter, condition, *values)` and returns `(condition, *values, *rows)`,
where the rows are stacked over the steps. So carried value i is its input 2 + i and output 1 + i.
In this module `most` is the loop's maximum trip count, and `goes_on` is its condition.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from nnjax._base.placement import varying_alike, varying_axes
from nnjax._base.types import PyTree
from nnjax._graph.operators.control import MAX_TRIPS
from nnjax._jaxpr.equations import Variable
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.step import Step, open_closure
from nnjax._sequence.operators import scan
from nnjax.onnx._operators.sequences import Tensors
from nnjax.onnx._operators.values import (
    Counted,
    NotKnown,
    Tensor,
    Value,
    bounded,
    integer,
    is_known,
    jax_type,
    narrowed,
)

MAX_UNROLLED = 1024  # steps of a loop whose shapes change
# The largest bound on an unknown trip count for which a loop is still a scan. A gradient reserves
# memory for every step that may run, and a larger bound usually means "no limit".
_LARGEST_BOUND = 2**16

_Limit = int | Array | None  # a maximum trip count: known, traced or absent


class Body(Protocol):
    """A subgraph, as a function of its inputs."""

    def __call__(self, *inputs: Value) -> list[Value]: ...

    def passes_on(self, given: int, returned: int, through: str = "Identity") -> bool:
        """See `Graph.passes_on`."""


def _arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda value: jnp.asarray(narrowed(value)), tree)


def _types(tree: PyTree) -> object:
    """Returns a tree's structure, shapes and dtypes, in a form to compare with `==`."""
    return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]


def _if(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    if is_known(condition):
        return tuple((then_branch if condition.item() else else_branch)())
    try:
        (then, first), (otherwise, second) = (
            jax.make_jaxpr(lambda branch=branch: _arrays(branch()), return_shape=True)()
            for branch in (then_branch, else_branch)
        )
    except ValueError as error:
        raise NotKnown(f"either branch may run, and one cannot: {error}") from None
    if _types(first) != _types(second):
        raise NotKnown("either branch may run, and their results differ in shape")

    def run(branch: ClosedJaxpr) -> list[Array]:
        return varying_alike([then.consts, otherwise.consts, condition], jaxpr_as_fun(branch)())

    results = lax.cond(condition.reshape(()), lambda: run(then), lambda: run(otherwise))
    return tuple(jax.tree.unflatten(jax.tree.structure(first), results))


def _loop(
    most: Value = None,
    goes_on: Tensor | None = None,
    *values: Value,
    outputs: int,
    body: Body,
) -> tuple[Value, ...]:
    """Runs a `Loop`. As in ONNX Runtime, the body can end it even if `goes_on` is absent."""
    goes_on = np.array(True) if goes_on is None else goes_on.reshape(())
    limit = None if most is None else integer(most) if is_known(most) else most.reshape(())
    try:
        return _rolled(body, limit, goes_on, values)
    except NotKnown as reason:
        if isinstance(limit, int) and limit < 1 and outputs <= len(values):
            return values
        return _unrolled(body, limit, goes_on, list(values), reason)


class _Turn(NamedTuple):
    """The results of one step of a loop's body. A dict's keys are positions among the values."""

    goes_on: Array
    carried: dict[int, Value]
    added: dict[int, Tensors]  # the tensors that this step inserts into each growing sequence
    rows: list[Array]  # this step's row of each stacked output


def _rolled(
    body: Body, most: _Limit, goes_on: Tensor, values: Sequence[Value]
) -> tuple[Value, ...]:
    """Runs a loop with its body traced once, or raises `NotKnown` if it must be unrolled.

    A value that the body passes on unchanged is loop-invariant, and is not carried. Nor is a
    sequence that the body only inserts into, since a carry cannot grow. Its new tensors are stacked
    like an output, and joined to the sequence after the loop.
    """
    changing = [i for i in range(len(values)) if not body.passes_on(2 + i, 1 + i)]
    growing = [i for i in changing if body.passes_on(2 + i, 1 + i, "SequenceInsert")]
    carried = {i: values[i] for i in changing if i not in growing}
    first = jax.tree.map(narrowed, (goes_on, carried))
    bound = most if isinstance(most, int) and 0 < most <= MAX_TRIPS else None

    def turn(goes_on: Array, carried: dict[int, Value], step: Array) -> _Turn:
        given = dict(enumerate(values)) | carried | dict.fromkeys(growing, Tensors((None,)))
        counter = Counted(step, step, lambda: np.arange(bound)) if bound else step
        goes_on, *results = body(counter, goes_on, *given.values())
        carried, added = ({i: results[i] for i in chosen} for chosen in (carried, growing))
        return _arrays(_Turn(goes_on.reshape(()), carried, added, results[len(values) :]))

    closed, types = jax.make_jaxpr(turn, return_shape=True)(*first, np.zeros((), int))
    if _types(types[:2]) != _types(first):
        raise NotKnown("the shape of a value changes from one step to the next")

    count = _count(closed, jax.tree.leaves(first), most)
    # Under `shard_map`, a step's inputs and results must all vary over the same mesh axes.
    read = [closed.consts, first]
    first = varying_alike(read, _arrays(first))
    if varying_axes(read):
        closed = jax.make_jaxpr(turn)(*first, varying_alike(read, jnp.zeros((), int)))

    def cell(step: Array, state: PyTree) -> tuple[PyTree, PyTree]:
        leaves = jaxpr_as_fun(closed)(*jax.tree.leaves(state), varying_alike(read, step))
        result = jax.tree.unflatten(jax.tree.structure(types), varying_alike(read, leaves))
        return result[2:], result[:2]

    if count is not None:
        for row in jax.tree.leaves(types[2:]):
            bounded([count, *row.shape])
        (added, rows), (_, carried) = scan(cell, jnp.arange(count), first, batch_ndim=0)
    elif jax.tree.leaves(types[2:]):
        raise NotKnown("it stacks a result for each step, and its count is not known")
    else:
        (added, rows), (_, carried) = types[2:], _open_ended(cell, first, most)
    grown = {i: _grown(values[i], added[i]) for i in growing}
    return *(dict(enumerate(values)) | carried | grown).values(), *rows


def _count(closed: ClosedJaxpr, first: list[Tensor], most: _Limit) -> int | None:
    """Returns a loop's trip count, or None if it depends on a traced value.

    `closed` is the traced body, and `first` is the flat initial carry, with the condition first.
    Unless the condition is always true, the count is found by running the loop now, on only the
    carried values that depend on no tracer.
    """
    step = Step.read(open_closure(closed), consts=len(closed.consts), carry=len(first))
    given = assign(step.consts + step.carry, [*closed.consts, *first])
    unknown = step.reached(v for v, value in given.items() if isinstance(value, jax.core.Tracer))
    if step.carry[0] in unknown or isinstance(most, jax.Array):
        return None
    count = MAX_TRIPS + 1 if most is None else max(min(most, MAX_TRIPS + 1), 0)
    pairs = zip(step.carry, step.results, strict=False)
    counters = {before: after for before, after in pairs if before not in unknown}
    goes_on = step.results[0]
    stays = goes_on is step.carry[0] if isinstance(goes_on, Variable) else goes_on

    def advance(state: PyTree) -> PyTree:
        known = given | assign([*step.xs, *counters], [state[0], *state[1]])
        return state[0] + 1, step.evaluate([*counters.values()], known)

    if not (stays and first[0]):
        with jax.ensure_compile_time_eval():
            start = np.zeros((), int), [given[v] for v in counters]
            count = int(lax.while_loop(lambda s: s[1][0] & (s[0] < count), advance, start)[0])
    if count > MAX_TRIPS:
        raise ValueError(f"it runs more than {MAX_TRIPS:,} times, which is nnjax's limit")
    return count


def _open_ended(cell: Callable[..., PyTree], first: PyTree, most: _Limit) -> PyTree:
    """Runs a loop whose trip count is not known, and returns its final carry."""
    if isinstance(most, int) and most <= _LARGEST_BOUND:
        return scan(cell, jnp.arange(most), first, batch_ndim=0, until=lambda state: ~state[0])[1]
    largest = np.iinfo(jax_type(int)).max
    end = most if isinstance(most, Array) else min(largest if most is None else most, largest)
    return lax.while_loop(
        lambda s: s[1][0] & (s[0] < end),
        lambda s: (s[0] + 1, cell(*s)[1]),
        (np.zeros((), int), first),
    )[1]


def _grown(start: Tensors, added: Tensors) -> Tensors:
    """Returns the sequence `start` with the tensors that a loop inserted into it.

    The stacks in `added` have a leading axis for the steps, and a None among them stands for
    `start`. Those before the None were inserted at the front, so their steps go in reverse order.
    """

    def in_order(stacks: Sequence[Value], way: int) -> tuple[Array, ...]:
        if len({stack.shape[2:] for stack in stacks}) > 1:
            raise NotKnown("it adds tensors of several shapes to a sequence")
        if not stacks or not len(stacks[0]):
            return ()
        return (lax.collapse(jnp.concatenate(stacks, 1)[::way], 0, 2),)

    middle = [stack is None for stack in added.stacks].index(True)
    before, after = in_order(added.stacks[:middle], -1), in_order(added.stacks[middle + 1 :], 1)
    return Tensors((*before, *start.stacks, *after))


def _unrolled(
    body: Body, most: _Limit, goes_on: Tensor, values: list[Value], reason: NotKnown
) -> tuple[Value, ...]:
    """Traces each step of a loop separately, so its counter is known and shapes may change.

    `reason` is why the loop could not be rolled. It is raised if unrolling is impossible too.
    """
    rows: list[list[Tensor]] = []
    while is_known(goes_on) and not isinstance(most, jax.Array):
        if not goes_on.item() or (most is not None and len(rows) >= most):
            if not rows:
                break
            return *values, *(jnp.stack(_arrays(column)) for column in zip(*rows, strict=True))
        if len(rows) == MAX_UNROLLED:
            raise ValueError(
                f"it must be unrolled, since {reason}, and has over {MAX_UNROLLED:,} steps"
            )
        goes_on, *results = body(np.array(len(rows)), goes_on, *values)
        values = results[: len(values)]
        rows.append(results[len(values) :])
    raise reason


def _scan(
    *values: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    count = len(values) - num_scan_inputs

    def turned(directions: Sequence[int], arrays: Sequence[Array]) -> list[Array]:
        pairs = zip(arrays, directions or [0] * len(arrays), strict=True)
        return [a[::-1] if is_reversed else a for a, is_reversed in pairs]

    def cell(xs: list[Array], state: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _arrays(body(*state, *xs))
        return results[count:], results[:count]

    inputs = zip(_arrays(values[count:]), scan_input_axes or [0] * num_scan_inputs, strict=True)
    xs = turned(scan_input_directions, [jnp.moveaxis(x, axis, 0) for x, axis in inputs])
    ys, state = scan(cell, xs, _arrays([*values[:count]]), batch_ndim=0)
    ys, axes = turned(scan_output_directions, ys), scan_output_axes or [0] * len(ys)
    return *state, *(jnp.moveaxis(y, 0, axis) for y, axis in zip(ys, axes, strict=True))


OPERATORS: dict[str, Callable[..., Value]] = {"If": _if, "Loop": _loop, "Scan": _scan}
