"""Prepares a user's own cell for the driver: its state, checks of its results, and the policy."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from nnjax._base import checks
from nnjax._base.pytree import same_structure
from nnjax._base.types import PyTree
from nnjax._cells.base import State
from nnjax._cells.table import AnyCell, OwnCell
from nnjax._jaxpr.equations import Equation, holds
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.products import PRODUCTS
from nnjax._jaxpr.step import Step, open_closure
from nnjax._numerics.policy import Policy, current_policy, floats_as, rounded_to, without_policy
from nnjax._numerics.tangents import straight_through
from nnjax._sequence import linen
from nnjax._sequence.argument_order import takes_state_first
from nnjax._sequence.arguments import CheckedInput, Names, arrays, leaves_by_name
from nnjax._sequence.driver import Reset, RowCell


def zero_state_of(cell: OwnCell, name: str) -> State:
    """Returns one row's state from `cell.zero_state()`, or None if there is no such method."""
    zero_state = getattr(cell, "zero_state", None)
    if not callable(zero_state):
        return None
    return _state_arrays(f"{name}.zero_state()", zero_state())


def batched_leaves(
    cell: OwnCell, state: State, reset_state: State, names: Names
) -> dict[str, Array]:
    """Returns the state's leaves by name, except those known to have no batch axes."""
    leaves = leaves_by_name(names.state, arrays(names.state, state))
    row = zero_state_of(cell, names.params) if reset_state is None else reset_state
    ones = leaves_by_name(names.state, arrays(names.reset_state, row))
    return {n: a for n, a in leaves.items() if n not in ones or a.shape != ones[n].shape}


def prepare(
    cell: OwnCell, checked: CheckedInput, state: State, reset_state: State, names: Names
) -> tuple[RowCell, Reset, PyTree, State]:
    """Returns the driver's first four arguments: the cell, its reset, x and the batched state."""
    state, row = _first_state(cell, checked, state, reset_state, names)
    module = linen.outermost_module(cell)
    call = linen.keeping_variables(module, _with_checks(cell, checked, names))
    if any(size != 1 for size in checked.leading):  # one step of one row repeats nothing
        call = linen.refusing_linens_keys(module, call, names.params)
    call = _under_policy(current_policy(), call)
    has_raw_keys = row is None and _has_raw_keys(call, checked, state)

    def zeros_or_key(a: Array) -> Array:
        # A PRNG key has no zero that would serve: every row would then draw the same numbers.
        return a if _is_key(a) or (has_raw_keys and _is_like_raw_key(a)) else jnp.zeros_like(a)

    def fresh(state: State) -> State:
        return jax.tree.map(zeros_or_key, state) if row is None else row

    return call, fresh, checked.x, state


def _has_raw_keys(call: RowCell, checked: CheckedInput, state: State) -> bool:
    """Whether a reset would meet keys in the form of `jax.random.PRNGKey`, which are plain uint32.

    Pairs of uint32 in the state are taken for keys if the cell uses any array as a key.
    """
    if checked.options.reset is None or not any(map(_is_like_raw_key, jax.tree.leaves(state))):
        return False

    def one_row(tree: PyTree, axes: tuple[int, ...]) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[len(axes) :], a.dtype), tree)

    jaxpr = jax.make_jaxpr(call)(one_row(checked.x, checked.leading), one_row(state, checked.batch))
    return holds(jaxpr.eqns, {"random_wrap"})


def _is_like_raw_key(a: Array) -> bool:
    return a.dtype == jnp.uint32 and a.shape[-1:] == (2,)


def create_variables(
    cell: AnyCell, checked: CheckedInput, state: State, reset_state: State, names: Names
) -> None:
    """Lets the linen modules in a cell create their variables. Call it before tracing the cell."""
    if not callable(cell) or (module := linen.owner_of(cell)) is None:
        return

    def no_rows(tree: PyTree, axes: tuple[int, ...]) -> PyTree:
        return jax.tree.map(
            lambda a: jnp.zeros((0, *a.shape[len(axes) :]), jax.typeof(a).dtype), tree
        )

    state, _ = _first_state(cell, checked, state, reset_state, names)
    x, state = no_rows(checked.x, checked.leading), no_rows(state, checked.batch)
    call = _with_checks(cell, checked, names)
    if current_policy().storage is None:
        linen.call_on_no_rows(module, call, names.params, x, state)
        return
    with without_policy():
        linen.call_on_no_rows(module, call, names.params, floats_as(jnp.float32, x), state)


def _first_state(
    cell: OwnCell, checked: CheckedInput, state: State, reset_state: State, names: Names
) -> tuple[State, State]:
    """Returns the initial state with its batch axes, and one row's state after a reset.

    The second is None if there is neither a `reset_state` nor a `zero_state` method.
    """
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
    """Converts a state's leaves to JAX arrays. Under a policy, its floats become float32."""
    state = jax.tree.map(_strong, arrays(name, state))
    return state if current_policy().storage is None else floats_as(jnp.float32, state)


def _batched(name: str, state: State, source: str, row: State, checked: CheckedInput) -> State:
    """Checks the initial state, and broadcasts the leaves that have no batch axes.

    `row` is one row's state to compare it with, or None. Errors call that `source`.
    """
    batch = checked.batch
    if row is None:
        for leaf_name, a in leaves_by_name(name, state).items():
            if a.shape[: len(batch)] != batch:
                remedy = "To broadcast one row's state, give the cell a zero_state() method."
                if _is_key(a):
                    remedy = f"Give each row its own key, with jax.random.split(key, {batch})."
                raise ValueError(
                    f"{leaf_name} has shape {a.shape}, but must start with the batch shape "
                    f"{batch}: {checked.reading}. {remedy}"
                )
        return state
    _check_structure(name, state, source, row)

    def spread(path: KeyPath[object], a: Array, one: Array) -> Array:
        leaf_name = name + jax.tree_util.keystr(path)
        if a.dtype != one.dtype:
            raise TypeError(f"{leaf_name} must be {one.dtype}, as in {source}, got {a.dtype}.")
        if a.shape != one.shape:
            why = f"the batch shape, then one row's as in {source}; {checked.reading}"
            checks.shape(leaf_name, a, (*batch, *one.shape), why)
        return jnp.broadcast_to(a, (*batch, *one.shape))

    return jax.tree.map_with_path(spread, state, row)


def _with_checks(cell: OwnCell, checked: CheckedInput, names: Names) -> RowCell:
    """Wraps a cell so that it takes x first, and so that what it returns is checked."""
    order = slice(None, None, -1 if takes_state_first(cell, names.params) else 1)

    def call(x: PyTree, state: State) -> tuple[PyTree, State]:
        try:
            result = cell(*(x, state)[order])
        except Exception as error:
            shown = checks.leaf_types((x, state))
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


def _check_structure(name: str, tree: PyTree, source: str, expected: PyTree) -> None:
    if not same_structure(tree, expected):
        has, needs = (list(leaves_by_name("", t)) for t in (tree, expected))
        odd = [path for path in (*has, *needs) if (path in has) != (path in needs) and path]
        raise TypeError(
            f"{name} has the structure {jax.tree.structure(tree)}, but {source} has "
            f"{jax.tree.structure(expected)}."
            + (f" The leaf {odd[0]} is in only one of them." if odd else "")
        )


def _check_alike(name: str, tree: PyTree, source: str, expected: PyTree, whole: str = "") -> None:
    """Refuses a tree that differs from `expected` in structure, or in a leaf's shape or dtype.

    Errors call the two `name` and `source`. `whole` is a longer description of the first, if any.
    """
    _check_structure(whole or name, tree, source, expected)
    pairs = zip(leaves_by_name(name, tree).items(), jax.tree.leaves(expected), strict=True)
    for (leaf_name, a), b in pairs:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            error = TypeError if a.shape == b.shape else ValueError
            raise error(
                f"{f'In {whole}, ' if whole else ''}{leaf_name} is {a.dtype}{list(a.shape)}, "
                f"but in {source} it is {b.dtype}{list(b.shape)}."
            )


def _under_policy(policy: Policy, cell: RowCell) -> RowCell:
    """Wraps a cell so that it rounds as a built-in cell does under the policy.

    The cell is traced in float32 and then interpreted. Its x, its y, the weights that it closes
    over and the operands of its products are rounded on the way.
    """
    if policy.storage is None:
        return cell

    def call(x: PyTree, state: State) -> tuple[PyTree, State]:
        x = floats_as(jnp.float32, policy.cast(x))
        with without_policy(), jax.default_matmul_precision(policy.precision):
            closed, shapes = jax.make_jaxpr(cell, return_shape=True)(x, state)
        step = Step.read(open_closure(closed), consts=len(closed.consts))
        weights = [floats_as(a.dtype, policy.cast(jnp.asarray(a))) for a in closed.consts]
        known = assign(step.consts + step.xs, jax.tree.leaves((weights, x, state)))
        results = interpret(step.equations, step.results, known, _rounding_products(policy))
        y, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return policy.cast(y), state

    return call


def _rounding_products(policy: Policy) -> Callable[..., Sequence[Array]]:
    """Returns a rule for `interpret` that rounds the operands of float products by the policy."""

    def apply(equation: Equation, *operands: Array) -> Sequence[Array]:
        dtype = policy.operands or policy.storage or "float32"
        if equation.name not in PRODUCTS or dtype == "float32" or not checks.is_float(operands[0]):
            return bind(equation, *operands)

        def product(*operands: Array) -> Array:
            narrow = [rounded_to(a, dtype) for a in operands]
            wide = equation.original.outvars[0].aval.dtype
            return bind(equation, *narrow, preferred_element_type=wide)[0]

        if policy.operands is None:
            return [product(*operands)]
        return [straight_through(product, like=lambda *a: bind(equation, *a)[0])(*operands)]

    return apply


def _is_key(a: Array) -> bool:
    return bool(jnp.issubdtype(a.dtype, jax.dtypes.prng_key))


def _strong(a: Array) -> Array:
    """Returns `a` as a JAX array that is not weakly typed, since a carry's type may not change."""
    return a if _is_key(a) else jnp.asarray(a, jax.typeof(a).dtype)
