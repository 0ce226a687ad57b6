"""Checks of the operators' arguments, so that no error comes from inside a scan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._cells.base import Parameters, State, VectorSpec
from nnjax._cells.lstm import LSTMState
from nnjax._cells.table import cell_of
from nnjax._sequence import linen
from nnjax._sequence.driver import SequenceOptions, Until

T = TypeVar("T")


class Names(NamedTuple):
    """The names that errors use for one cell's arguments, such as `layers[1]` and `state[1]`."""

    params: str = "params"
    x: str = "x"
    state: str = "state"

    @property
    def reset_state(self) -> str:
        return f"reset_{self.state}"


class CheckedInput(NamedTuple):
    """A call's x as arrays, with the shapes that were read from it and the checked options."""

    x: PyTree
    leading: tuple[int, ...]  # the sizes of the batch axes and of any time axis, in x's order
    batch: tuple[int, ...]
    reading: str  # for errors, how x was read: "x (2, 5, 3) is read as [..., time, features]"
    options: SequenceOptions = SequenceOptions()


def check_sequence(
    x: PyTree,
    is_tree: bool,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
    time_major: bool,
    checkpoint: int | None,
    *,
    batch_ndim: int | None = None,
    length: int | None = None,
) -> CheckedInput:
    """Checks the input and options of a sequence operator, and finds the batch and time axes.

    If `is_tree`, as for a user's cell, x may be any pytree. Otherwise it must be one array.
    """
    time_major = checks.flag("time_major", time_major)
    layout = "[time, ..., features]" if time_major else "[..., time, features]"
    x, name, widest = _widest_leaf(x, is_tree)
    if not is_tree and widest.ndim < 2:
        raise ValueError(f"x has shape {widest.shape}, but must be {layout}.")
    count = max(widest.ndim - 2, 0)
    reading = f"{name} {widest.shape} is read as {layout}"
    if batch_ndim is not None:
        given = checks.count("batch_ndim", batch_ndim, minimum=0)
        if not is_tree and given != count:
            raise ValueError(f"batch_ndim is {given}, but must be {count}: {reading}.")
        count, reading = given, f"{name} {widest.shape} is read with batch_ndim={given}"
    elif is_tree:
        reading += f", which means batch_ndim={count}"
        if _may_be_ids(widest):
            reading += (
                f". For token ids without a feature axis, pass batch_ndim={count + 1} to "
                "nnjax.scan, or x[..., None] to the other operators"
            )
    if widest.ndim <= count:
        raise ValueError(f"{name} has no time axis after its {count} batch axes: {reading}.")
    leading = widest.shape[: count + 1]
    checked = CheckedInput(x, leading, leading[1:] if time_major else leading[:-1], reading)
    _check_leading("x", x, checked)
    steps = leading[0 if time_major else -1]
    if length is not None and _length(length) != steps:
        raise ValueError(f"length is {length}, but x has {steps} steps: {reading}.")
    return _with_options(checked, lengths, mask, reset, time_major, checkpoint)


def check_unambiguous(checked: CheckedInput, state: State) -> None:
    """Refuses a square array of integers that could be `[T, I]` as well as token ids `[B, T]`.

    With other sizes, a wrong reading fails a check of shapes. Here it would give wrong numbers.
    """
    _, name, widest = _widest_leaf(checked.x, is_tree=True)
    if not _may_be_ids(widest) or not widest.shape[-1] == widest.shape[-2] > 1:
        return
    batch, leaves = widest.shape[:-1], jax.tree.leaves(arrays("state", state))
    if leaves and all(a.shape[: len(batch)] == batch for a in leaves):
        raise ValueError(
            f"{name} has shape {widest.shape}, and the state fits both ways of reading it. Pass "
            f"batch_ndim={len(batch)} if it holds one token id for each step, or "
            f"batch_ndim={len(batch) - 1} if its last axis holds features."
        )


def _may_be_ids(a: Array) -> bool:
    return a.ndim >= 2 and a.dtype in (jnp.int32, jnp.int64)


def check_without_input(
    state: dict[str, Array],
    length: int | None,
    batch_ndim: int | None,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
    time_major: bool,
    checkpoint: int | None,
) -> CheckedInput:
    """Does the work of `check_sequence` when x is None, and reads the batch shape from the state.

    `state` holds, by name, those leaves of the state that start with the batch axes.
    """
    time_major = checks.flag("time_major", time_major)
    if length is None:
        raise ValueError("x holds no array, so scan needs length, the number of steps.")
    length = _length(length)
    batch, reading = _batch_of(state, batch_ndim)
    leading = (length, *batch) if time_major else (*batch, length)
    checked = CheckedInput(None, leading, batch, f"x is None, length is {length}, and {reading}")
    return _with_options(checked, lengths, mask, reset, time_major, checkpoint)


def check_until(until: Callable[[State], ArrayLike]) -> Until:
    """Wraps `until` so that it raises an error unless it returns a single bool."""
    if not callable(until):
        raise TypeError(
            "until must be a function of one row's state, as in `lambda state: state.done`, got "
            f"{checks.describe(until)}. For lengths that are known ahead, pass lengths."
        )

    def checked(state: State) -> Array:
        try:
            result = until(lax.stop_gradient(state))
        except Exception as error:
            shown = checks.leaf_types(state)
            error.add_note(f"nnjax called until for one row, with state = {shown}.")
            raise
        flag = jnp.asarray(checks.array("what until returns", result))
        if flag.dtype != bool:
            raise TypeError(f"until must return a bool, got {checks.describe(result)}.")
        if flag.shape:
            raise ValueError(
                f"until must return one bool for one row's state, got the shape {flag.shape}. "
                "Reduce it with .all() or .any(), or check batch_ndim."
            )
        return flag

    return linen.keeping_variables(linen.owner_of(until), checked)


def _length(length: int) -> Any:
    """Checks a number of steps, which may be a symbolic dimension of `jax.export`."""
    return length if jax.export.is_symbolic_dim(length) else checks.count("length", length, 0)


def _batch_of(state: dict[str, Array], batch_ndim: int | None) -> tuple[tuple[int, ...], str]:
    """Returns the state's batch shape, and a phrase for errors that says how it was found.

    Without `batch_ndim` the state is read as a single row, and is refused if it looks like a batch.
    """
    name, widest = max(state.items(), key=lambda item: item[1].ndim, default=("state", None))
    if batch_ndim is None:
        if (
            widest is not None
            and widest.ndim > 1
            and len({a.shape[:1] for a in state.values()}) < 2
        ):
            raise ValueError(
                f"x is None, so scan needs batch_ndim, the number of batch axes in {name} "
                f"{widest.shape}. Pass 1 for a batch, or 0 for a single row."
            )
        return (), "the state is read as a single row, since batch_ndim is not given"
    count = checks.count("batch_ndim", batch_ndim, minimum=0)
    if widest is None:
        if count:
            raise ValueError(
                f"batch_ndim is {count}, but x is None and the state has no batch axes, so the "
                "batch's shape is unknown. Pass a state that starts with them."
            )
        return (), "batch_ndim is 0"
    if widest.ndim < count:
        raise ValueError(f"batch_ndim is {count}, but {name} has only the shape {widest.shape}.")
    return widest.shape[:count], f"{name} {widest.shape} is read with batch_ndim={count}"


def _with_options(
    checked: CheckedInput,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
    time_major: bool,
    checkpoint: int | None,
) -> CheckedInput:
    """Checks the options against the shapes in `checked`, and returns it with them filled in."""
    if lengths is not None:
        if isinstance(lengths, np.ndarray | np.generic) and lengths.dtype.name.endswith("int64"):
            lengths = lengths.clip(0, 2**31 - 1).astype(np.int32)  # all above T act as T
        lengths = checks.array("lengths", lengths)
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise TypeError(f"lengths must be integers, got {lengths.dtype}.")
        checks.shape("lengths", lengths, checked.batch, f"the batch shape, since {checked.reading}")
    options = SequenceOptions(
        lengths=lengths,
        mask=_flags("mask", mask, checked),
        reset=_flags("reset", reset, checked),
        time_major=time_major,
        checkpoint=None if checkpoint is None else checks.count("checkpoint", checkpoint),
    )
    return checked._replace(options=options)


def check_step(
    x: PyTree, is_tree: bool, mask: ArrayLike | None = None, reset: ArrayLike | None = None
) -> CheckedInput:
    """Does the work of `check_sequence` for a single step, whose x has no time axis."""
    x, name, widest = _widest_leaf(x, is_tree)
    if not is_tree and widest.ndim < 1:
        raise ValueError("x has shape (), but must be [..., features].")
    batch = widest.shape[:-1]
    checked = CheckedInput(x, batch, batch, f"{name} {widest.shape} is read as [..., features]")
    _check_leading("x", x, checked)
    options = SequenceOptions(
        mask=_flags("mask", mask, checked), reset=_flags("reset", reset, checked)
    )
    return checked._replace(options=options)


def leaves_by_name(name: str, tree: PyTree) -> dict[str, Array]:
    """Returns the leaves of `tree` by the names that errors use, such as `state.h`."""
    return {name + jax.tree_util.keystr(path): a for path, a in jax.tree.leaves_with_path(tree)}


def arrays(name: str, tree: PyTree) -> PyTree:
    """Returns `tree` with each leaf as an array. Refuses a leaf that cannot be one."""
    return jax.tree.map_with_path(
        lambda path, leaf: checks.array(name + jax.tree_util.keystr(path), leaf), tree
    )


def _widest_leaf(x: PyTree, is_tree: bool) -> tuple[PyTree, str, Array]:
    """Returns x as arrays, the name of the first leaf that has the most axes, and that leaf."""
    if not is_tree:
        x = checks.array("x", x)
        return x, "x", x
    x = arrays("x", x)
    if not (leaves := leaves_by_name("x", x)):
        raise ValueError(
            "x holds no array, but the batch and the number of steps are read from it. "
            "For a cell without input, pass None and length to nnjax.scan, or elsewhere an array "
            "with no features."
        )
    return x, *max(leaves.items(), key=lambda item: item[1].ndim)


def _check_leading(name: str, tree: PyTree, checked: CheckedInput) -> None:
    for leaf_name, a in leaves_by_name(name, tree).items():
        if a.shape[: len(checked.leading)] != checked.leading:
            raise ValueError(
                f"{leaf_name} has shape {a.shape}, but must start with {checked.leading}: "
                f"{checked.reading}."
            )


def _flags(name: str, value: ArrayLike | None, checked: CheckedInput) -> Array | None:
    if value is None:
        return None
    flags = checks.array(name, value)
    if flags.dtype != bool:
        raise TypeError(f"{name} must be bool, got {flags.dtype}. Try {name} != 0.")
    checks.shape(name, flags, checked.leading, checked.reading)
    return flags


def extra_input(name: str, value: PyTree, checked: CheckedInput, is_tree: bool = False) -> PyTree:
    """Checks an input that must have the batch and time axes of x, such as `aux`. Returns it."""
    if is_tree:
        _check_leading(name, value := arrays(name, value), checked)
        return value
    value = checks.array(name, value)
    if value.ndim != len(checked.leading) + 1 or value.shape[:-1] != checked.leading:
        raise ValueError(
            f"{name} has shape {value.shape}, but must be {checked.leading} and then one axis of "
            f"features: {checked.reading}."
        )
    return value


def cell_arguments(
    params: Parameters,
    checked: CheckedInput,
    aux: ArrayLike | None,
    state: State,
    reset_state: State,
    names: Names,
) -> tuple[Array, Array | None, State, State]:
    """Checks a built-in cell and its arguments. Returns (x, aux, state, reset_state) as arrays."""
    specs = cell_of(params, names.params).specs(params, names.params)
    x = extra_input(names.x, checked.x, checked)
    _check_features(names.x, x, specs.input, f"the weights of {names.params} take")
    if aux is not None and specs.aux is None:
        raise ValueError(f"aux is given, but {names.params} has no aux_weights to multiply it by.")
    aux_array = None
    if specs.aux is not None:
        if aux is None:
            raise ValueError(
                f"{names.params} has aux_weights, so it needs aux with {specs.aux.width} "
                "features, but has none."
            )
        aux_array = extra_input("aux", aux, checked)
        _check_features("aux", aux_array, specs.aux, f"{names.params}.aux_weights takes")
    if state is not None:
        state = _state(names.state, state, specs.state, checked.batch)
    if reset_state is not None:
        reset_state = _state(names.reset_state, reset_state, specs.state, ())
    return x, aux_array, state, reset_state


def _check_features(name: str, value: Array, spec: VectorSpec, whose: str) -> None:
    checks.dtype(name, value, spec.dtype)
    if value.shape[-1] != spec.width:
        raise ValueError(
            f"{name} has shape {value.shape}, with {value.shape[-1]} features, "
            f"but {whose} {spec.width}."
        )


def _state(name: str, state: State, specs: PyTree, batch: tuple[int, ...]) -> State:
    """Checks a built-in cell's state. Each array may have the batch axes, or be one row's."""
    if isinstance(specs, LSTMState):
        if not isinstance(state, LSTMState):
            raise TypeError(
                f"{name} must be an LSTMState, got {checks.describe(state)}. Name its parts, as in "
                "nnjax.LSTMState(h=h, c=c), since their order differs between frameworks: "
                "PyTorch, Keras and Equinox have (h, c), and Flax has (c, h)."
            )
        parts = zip(LSTMState._fields, state, specs, strict=True)
        return LSTMState(*(_state(f"{name}.{field}", a, spec, batch) for field, a, spec in parts))
    state = checks.array(name, state)
    checks.dtype(name, state, specs.dtype)
    if state.shape != (specs.width,):
        why = "the batch shape of x, then the state's width" if batch else "one row's state"
        checks.shape(name, state, (*batch, specs.width), why)
    return state


def check_same_quantization(
    first: tuple[str, VectorSpec], second: tuple[str, VectorSpec], why: str
) -> None:
    """Refuses two (name, spec) pairs that differ in dtype, scale or zero point."""
    codes = [(spec.dtype, np.float32(spec.scale), spec.zero_point) for _, spec in (first, second)]
    if codes[0] != codes[1]:
        a, b = (
            f"{dtype} with scale {scale:g} and zero point {zero}" if dtype else "float"
            for dtype, scale, zero in codes
        )
        raise ValueError(f"{first[0]} is {a}, but {second[0]} is {b}. {why}")


def items(name: str, value: Sequence[T], count: int, needed: str) -> Sequence[T]:
    """Checks that `value` is a tuple or list of `count` items. `needed` describes it in errors."""
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be {needed}, got {checks.describe(value)}.")
    if len(value) != count:
        raise ValueError(f"{name} must be {needed}, got {checks.describe(value)}.")
    return value
