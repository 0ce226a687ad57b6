"""`If`, `Loop` and `Scan`. A loop is an `nnjax.scan` if its count, or a bound on it, is known."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from nnjax._base.placement import varying_alike, varying_axes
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
    bounded,
    integer,
    is_known,
    jax_type,
    narrowed,
)

MAX_UNROLLED = 1024  # steps of a loop whose shapes change
# A gradient reserves room for every step that may run. A larger bound usually means "no limit".
_LARGEST_BOUND = 2**16


class Body(Protocol):
    """A subgraph, as a function of its inputs."""

    def __call__(self, *inputs: Any) -> list[Any]: ...

    def passes_on(self, given: int, returned: int, through: str = "Identity") -> bool:
        """As for a `Graph`."""


def _arrays(tree: Any) -> Any:
    return jax.tree.map(lambda value: jnp.asarray(narrowed(value)), tree)


def _types(tree: Any) -> Any:
    return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]


def _if(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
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

    def run(branch: Any) -> list[Array]:
        return varying_alike([then.consts, otherwise.consts, condition], jaxpr_as_fun(branch)())

    results = lax.cond(condition.reshape(()), lambda: run(then), lambda: run(otherwise))
    return tuple(jax.tree.unflatten(jax.tree.structure(first), results))


def _loop(
    most: Tensor = None, goes_on: Tensor = None, *values: Any, outputs: int, body: Body
) -> tuple[Any, ...]:
    """Without `goes_on`, ONNX Runtime still ends the loop when the body says so."""
    goes_on = np.array(True) if goes_on is None else goes_on.reshape(())
    most = most if most is None else integer(most) if is_known(most) else most.reshape(())
    try:
        return _rolled(body, most, goes_on, values)
    except NotKnown as reason:
        if isinstance(most, int) and most < 1 and outputs <= len(values):
            return values
        return _unrolled(body, most, goes_on, list(values), reason)


class _Turn(NamedTuple):
    """What a loop's body gives at one step."""

    goes_on: Array
    carried: dict[int, Any]  # by position, as are those below
    added: dict[int, Tensors]  # to sequences
    rows: list[Array]  # of the outputs that are stacked


def _rolled(body: Body, most: Any, goes_on: Tensor, values: Sequence[Any]) -> tuple[Any, ...]:
    changing = [i for i in range(len(values)) if not body.passes_on(2 + i, 1 + i)]
    growing = [i for i in changing if body.passes_on(2 + i, 1 + i, "SequenceInsert")]
    carried = {i: values[i] for i in changing if i not in growing}
    first = jax.tree.map(narrowed, (goes_on, carried))
    is_bounded = isinstance(most, int) and 0 < most <= MAX_TRIPS

    def turn(goes_on: Array, carried: dict[int, Any], step: Array) -> _Turn:
        given = dict(enumerate(values)) | carried | dict.fromkeys(growing, Tensors((None,)))
        counter = Counted(step, step, lambda: np.arange(most)) if is_bounded else step
        goes_on, *results = body(counter, goes_on, *given.values())
        carried, added = ({i: results[i] for i in chosen} for chosen in (carried, growing))
        return _arrays(_Turn(goes_on.reshape(()), carried, added, results[len(values) :]))

    closed, types = jax.make_jaxpr(turn, return_shape=True)(*first, np.zeros((), int))
    if _types(types[:2]) != _types(first):
        raise NotKnown("the shape of a value changes from one step to the next")

    count, read = _count(closed, jax.tree.leaves(first), most), [closed.consts, first]
    # Under `shard_map`, all that a step takes and gives must vary between the devices alike.
    first = varying_alike(read, _arrays(first))
    if varying_axes(read):
        closed = jax.make_jaxpr(turn)(*first, varying_alike(read, jnp.zeros((), int)))

    def cell(step: Array, state: Any) -> tuple[Any, Any]:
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


def _count(closed: Any, first: list[Any], most: Any) -> int | None:
    """How many steps run, if that follows from known values. The counters run alone to find out."""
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

    def advance(state: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
        known = given | assign([*step.xs, *counters], [state[0], *state[1]])
        return state[0] + 1, step.evaluate([*counters.values()], known)

    if not (stays and first[0]):
        with jax.ensure_compile_time_eval():
            start = np.zeros((), int), [given[v] for v in counters]
            count = int(lax.while_loop(lambda s: s[1][0] & (s[0] < count), advance, start)[0])
    if count > MAX_TRIPS:
        raise ValueError(f"it runs more than {MAX_TRIPS:,} times, which is nnjax's limit")
    return count


def _open_ended(cell: Callable[..., Any], first: Any, most: Any) -> Any:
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
    """`added` has each step's stacks along a first axis, on either side of a None for `start`."""

    def in_order(stacks: Sequence[Tensor], way: int) -> tuple[Array, ...]:
        if len({stack.shape[2:] for stack in stacks}) > 1:
            raise NotKnown("it adds tensors of several shapes to a sequence")
        if not stacks or not len(stacks[0]):
            return ()
        return (lax.collapse(jnp.concatenate(stacks, 1)[::way], 0, 2),)

    middle = [stack is None for stack in added.stacks].index(True)
    before, after = in_order(added.stacks[:middle], -1), in_order(added.stacks[middle + 1 :], 1)
    return Tensors((*before, *start.stacks, *after))


def _unrolled(
    body: Body, most: Any, goes_on: Tensor, values: list[Any], reason: NotKnown
) -> tuple[Any, ...]:
    """Each step is traced on its own, so its counter is known and its shapes are free."""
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
) -> tuple[Any, ...]:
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


OPERATORS: dict[str, Callable[..., Any]] = {"If": _if, "Loop": _loop, "Scan": _scan}
