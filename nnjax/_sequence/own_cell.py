"""A user's own cell on the driver: its state, the checks of what it returns, and the policy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import same_structure
from nnjax._cells.base import State
from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.products import PRODUCTS
from nnjax._jaxpr.step import Step, open_closure
from nnjax._numerics.policy import Policy, current_policy, rounded_to, without_policy
from nnjax._numerics.tangents import straight_through
from nnjax._sequence import linen
from nnjax._sequence.argument_order import takes_state_first
from nnjax._sequence.arguments import CheckedInput, Names, arrays, leaves_by_name
from nnjax._sequence.driver import Reset, RowCell


def zero_state_of(cell: Any, name: str) -> State:
    """One row's first state, or None if the cell has no `zero_state` method."""
    if not callable(getattr(cell, "zero_state", None)):
        return None
    return _state_arrays(f"{name}.zero_state()", cell.zero_state())


def batched_leaves(cell: Any, state: State, reset_state: State, names: Names) -> dict[str, Array]:
    """The state's leaves by name, without those that are known to be one row's."""
    leaves = leaves_by_name(names.state, arrays(names.state, state))
    row = zero_state_of(cell, names.params) if reset_state is None else reset_state
    ones = leaves_by_name(names.state, arrays(names.reset_state, row))
    return {n: a for n, a in leaves.items() if n not in ones or a.shape != ones[n].shape}


def prepare(
    cell: Any, checked: CheckedInput, state: State, reset_state: State, names: Names
) -> tuple[RowCell, Reset, Any, State]:
    """Returns the driver's first arguments."""
    state, row = _first_state(cell, checked, state, reset_state, names)

    def fresh(state: State) -> State:
        if row is not None:
            return row
        # A PRNG key has no zero that would serve: every row would then draw the same numbers.
        return jax.tree.map(lambda a: a if _is_key(a) else jnp.zeros_like(a), state)

    call = linen.keeping_variables(linen.owner_of(cell), _checked(cell, checked, names))
    return _under(current_policy(), call), fresh, checked.x, state


def create_variables(
    cell: Any, checked: CheckedInput, state: State, reset_state: State, names: Names
) -> None:
    """Lets the linen modules in a cell create their variables. Call it before tracing the cell."""
    if not callable(cell) or (module := linen.owner_of(cell)) is None:
        return

    def no_rows(tree: Any, axes: tuple[int, ...]) -> Any:
        return jax.tree.map(
            lambda a: jnp.zeros((0, *a.shape[len(axes) :]), jax.typeof(a).dtype), tree
        )

    state, _ = _first_state(cell, checked, state, reset_state, names)
    x, state = no_rows(checked.x, checked.leading), no_rows(state, checked.batch)
    call = _checked(cell, checked, names)
    if current_policy().storage is None:
        linen.call_on_no_rows(module, call, names.params, x, state)
        return
    with without_policy():
        linen.call_on_no_rows(module, call, names.params, _floats_as(jnp.float32, x), state)


def _first_state(
    cell: Any, checked: CheckedInput, state: State, reset_state: State, names: Names
) -> tuple[State, State]:
    """The state with its batch axes, and one row's state after a reset if that is known."""
    zeros = zero_state_of(cell, names.params)
    if state is None and zeros is None:
        raise ValueError(
            f"{names.state} is None, but {names.params} has no zero_state() method to make one. "
            "Pass a state that starts with the batch axes, or () for a cell that has none."
        )
    state = zeros if state is None else _state_arrays(names.state, state)
    row, source = zeros, f"{names.params}.zero_state()"
    if reset_state is not None:
        reset_state = _state_arrays(names.reset_state, reset_state)
        if zeros is not None:
            _check_alike(names.reset_state, reset_state, source, zeros)
        row, source = reset_state, names.reset_state
    return _batched(names.state, state, source, row, checked), row


def _state_arrays(name: str, state: State) -> State:
    state = jax.tree.map(_strong, arrays(name, state))
    return state if current_policy().storage is None else _floats_as(jnp.float32, state)


def _batched(name: str, state: State, source: str, row: State, checked: CheckedInput) -> State:
    """Checks the first state, and broadcasts the leaves that are one row's."""
    batch = checked.batch
    if row is None:
        for leaf_name, a in leaves_by_name(name, state).items():
            if a.shape[: len(batch)] != batch:
                raise ValueError(
                    f"{leaf_name} has shape {a.shape}, but must start with the batch shape "
                    f"{batch}: {checked.reading}. To broadcast one row's state, give the cell a "
                    "zero_state() method."
                )
        return state
    _check_structure(name, state, source, row)

    def spread(path: Any, a: Array, one: Array) -> Array:
        leaf_name = name + jax.tree_util.keystr(path)
        if a.dtype != one.dtype:
            raise TypeError(f"{leaf_name} must be {one.dtype}, as in {source}, got {a.dtype}.")
        if a.shape != one.shape:
            why = f"the batch shape, then one row's as in {source}; {checked.reading}"
            checks.shape(leaf_name, a, (*batch, *one.shape), why)
        return jnp.broadcast_to(a, (*batch, *one.shape))

    return jax.tree.map_with_path(spread, state, row)


def _checked(cell: Any, checked: CheckedInput, names: Names) -> RowCell:
    order = slice(None, None, -1 if takes_state_first(cell, names.params) else 1)

    def call(x: Any, state: State) -> tuple[Any, State]:
        try:
            result = cell(*(x, state)[order])
        except Exception as error:
            shown = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", (x, state))
            error.add_note(
                f"nnjax called {names.params} for one row and one step, with x = {shown[0]} and "
                f"state = {shown[1]}: {checked.reading}."
            )
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{names.params} must return a pair (y, state), got {checks.describe(result)}."
            )
        y, after = result[order]
        name = f"the {names.state} that {names.params} returns"
        after = jax.tree.map(_strong, arrays(names.state, after))
        _check_alike(names.state, after, "the one that it was given", state, whole=name)
        return arrays("y", y), after

    return call


def _check_structure(name: str, tree: Any, source: str, expected: Any) -> None:
    if not same_structure(tree, expected):
        has, needs = (list(leaves_by_name("", t)) for t in (tree, expected))
        odd = [path for path in (*has, *needs) if (path in has) != (path in needs) and path]
        raise TypeError(
            f"{name} has the structure {jax.tree.structure(tree)}, but {source} has "
            f"{jax.tree.structure(expected)}."
            + (f" The leaf {odd[0]} is in only one of them." if odd else "")
        )


def _check_alike(name: str, tree: Any, source: str, expected: Any, whole: str = "") -> None:
    """Refuses another structure, or the first leaf of another shape or dtype."""
    _check_structure(whole or name, tree, source, expected)
    pairs = zip(leaves_by_name(name, tree).items(), jax.tree.leaves(expected), strict=True)
    for (leaf_name, a), b in pairs:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            error = TypeError if a.shape == b.shape else ValueError
            raise error(
                f"{f'In {whole}, ' if whole else ''}{leaf_name} is {a.dtype}{list(a.shape)}, "
                f"but in {source} it is {b.dtype}{list(b.shape)}."
            )


def _under(policy: Policy, cell: RowCell) -> RowCell:
    """Gives a cell the roundings that the policy gives a built-in one."""
    if policy.storage is None:
        return cell

    def call(x: Any, state: State) -> tuple[Any, State]:
        x = _floats_as(jnp.float32, policy.cast(x))
        with without_policy(), jax.default_matmul_precision(policy.precision):
            closed, shapes = jax.make_jaxpr(cell, return_shape=True)(x, state)
        step = Step.read(open_closure(closed), consts=len(closed.consts))
        weights = [_floats_as(a.dtype, policy.cast(jnp.asarray(a))) for a in closed.consts]
        known = assign(step.consts + step.xs, jax.tree.leaves((weights, x, state)))
        results = interpret(step.equations, step.results, known, _with_operands(policy))
        y, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return policy.cast(y), state

    return call


def _with_operands(policy: Policy) -> Callable[..., Any]:
    """Applies equations, with the operands of float products in the policy's type."""

    def apply(equation: Equation, *operands: Array) -> Any:
        original, dtype = equation.original, policy.operands or policy.storage or "float32"
        if equation.name not in PRODUCTS or dtype == "float32" or not checks.is_float(operands[0]):
            return bind(equation, *operands)

        def product(*operands: Array) -> Array:
            narrow, wide = (rounded_to(a, dtype) for a in operands), original.outvars[0].aval.dtype
            return bind(equation, *narrow, preferred_element_type=wide)[0]

        if policy.operands is None:
            return [product(*operands)]
        return [straight_through(product, like=lambda *a: bind(equation, *a)[0])(*operands)]

    return apply


def _is_key(a: Array) -> bool:
    return bool(jnp.issubdtype(a.dtype, jax.dtypes.prng_key))


def _floats_as(dtype: DTypeLike, tree: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if checks.is_float(a) else a, tree)


def _strong(a: Array) -> Array:
    """As a JAX array with no weak type, since a carry's type may not change."""
    return a if _is_key(a) else jnp.asarray(a, jax.typeof(a).dtype)
