"""Checks of the operators' arguments, so that no error comes from inside a scan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._cells.base import Port, State
from nnjax._cells.table import cell_of
from nnjax._sequence.driver import Timing


class Names(NamedTuple):
    """What errors call one cell's arguments."""

    params: str = "params"
    x: str = "x"
    state: str = "state"

    @property
    def reset_state(self) -> str:
        return f"reset_{self.state}"


class Frame(NamedTuple):
    """The checked input of a call, and the options that go with its shape."""

    x: Any
    leading: tuple[int, ...]  # the batch axes, and the time axis if there is one
    batch: tuple[int, ...]
    reading: str  # how these were found in x, for error messages
    timing: Timing = Timing()


def sequence_frame(
    x: Any,
    is_tree: bool,
    lengths: Any,
    mask: Any,
    reset: Any,
    time_major: Any,
    checkpoint: Any,
    *,
    batch_ndim: Any = None,
) -> Frame:
    """x may be any pytree if `is_tree`. Otherwise it is one array of features."""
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
        reading += f", so with batch_ndim={count}"
    if widest.ndim <= count:
        raise ValueError(f"{name} has no time axis after its {count} batch axes: {reading}.")
    leading = widest.shape[: count + 1]
    frame = Frame(x, leading, leading[1:] if time_major else leading[:-1], reading)
    _check_leading("x", x, frame)

    if lengths is not None:
        if isinstance(lengths, np.ndarray | np.generic) and lengths.dtype.name.endswith("int64"):
            lengths = lengths.clip(0, 2**31 - 1).astype(np.int32)  # beyond T they mean the same
        lengths = checks.array("lengths", lengths)
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise TypeError(f"lengths must be integers, got {lengths.dtype}.")
        checks.shape("lengths", lengths, frame.batch, f"the batch shape, since {reading}")
    timing = Timing(
        lengths=lengths,
        mask=_flags("mask", mask, frame),
        reset=_flags("reset", reset, frame),
        time_major=time_major,
        checkpoint=None if checkpoint is None else checks.count("checkpoint", checkpoint),
    )
    return frame._replace(timing=timing)


def step_frame(x: Any, is_tree: bool, mask: Any = None, reset: Any = None) -> Frame:
    x, name, widest = _widest_leaf(x, is_tree)
    if not is_tree and widest.ndim < 1:
        raise ValueError("x has shape (), but must be [..., features].")
    batch = widest.shape[:-1]
    frame = Frame(x, batch, batch, f"{name} {widest.shape} is read as [..., features]")
    _check_leading("x", x, frame)
    timing = Timing(mask=_flags("mask", mask, frame), reset=_flags("reset", reset, frame))
    return frame._replace(timing=timing)


def leaves_by_name(name: str, tree: Any) -> dict[str, Any]:
    return {name + jax.tree_util.keystr(path): a for path, a in jax.tree.leaves_with_path(tree)}


def arrays(name: str, tree: Any) -> Any:
    """Checks that each leaf is an array, or a number that can be one."""
    return jax.tree.map_with_path(
        lambda path, leaf: checks.array(name + jax.tree_util.keystr(path), leaf), tree
    )


def _widest_leaf(x: Any, is_tree: bool) -> tuple[Any, str, Array]:
    """Returns x as arrays, and the first leaf with the most axes, with its name."""
    if not is_tree:
        return (x := checks.array("x", x)), "x", x
    if not (leaves := leaves_by_name("x", x := arrays("x", x))):
        raise ValueError(
            "x holds no array, but the batch and the number of steps are read from it. "
            "For a cell without input, pass an array with no features."
        )
    return x, *max(leaves.items(), key=lambda item: item[1].ndim)


def _check_leading(name: str, tree: Any, frame: Frame) -> None:
    for leaf_name, a in leaves_by_name(name, tree).items():
        if a.shape[: len(frame.leading)] != frame.leading:
            raise ValueError(
                f"{leaf_name} has shape {a.shape}, but must start with {frame.leading}: "
                f"{frame.reading}."
            )


def _flags(name: str, value: Any, frame: Frame) -> Array | None:
    if value is None:
        return None
    flags = checks.array(name, value)
    if flags.dtype != bool:
        raise TypeError(f"{name} must be bool, got {flags.dtype}. Try {name} != 0.")
    checks.shape(name, flags, frame.leading, frame.reading)
    return flags


def beside(name: str, value: Any, frame: Frame, is_tree: bool = False) -> Any:
    """Checks another input, which has the steps of x and a width of its own."""
    if is_tree:
        _check_leading(name, value := arrays(name, value), frame)
        return value
    value = checks.array(name, value)
    if value.ndim != len(frame.leading) + 1 or value.shape[:-1] != frame.leading:
        raise ValueError(
            f"{name} has shape {value.shape}, but must be {frame.leading} and then one axis of "
            f"features: {frame.reading}."
        )
    return value


def cell_arguments(
    params: Any, frame: Frame, aux: Any, state: Any, reset_state: Any, names: Names
) -> tuple[Array, Array | None, State, State]:
    """Checks a built-in cell against what it is given. Returns x, aux and the two states."""
    ports = cell_of(params, names.params).ports(params, names.params)
    x = beside(names.x, frame.x, frame)
    _features(names.x, x, ports.input, f"the weights of {names.params} take")
    if aux is not None and ports.aux is None:
        raise ValueError(f"aux is given, but {names.params} has no aux_weights to multiply it by.")
    if ports.aux is not None:
        if aux is None:
            raise ValueError(
                f"{names.params} has aux_weights, so it needs aux with {ports.aux.width} "
                "features, but has none."
            )
        aux = beside("aux", aux, frame)
        _features("aux", aux, ports.aux, f"{names.params}.aux_weights takes")
    if state is not None:
        state = _state(names.state, state, ports.state, frame.batch)
    if reset_state is not None:
        reset_state = _state(names.reset_state, reset_state, ports.state, ())
    return x, aux, state, reset_state


def _features(name: str, value: Array, port: Port, whose: str) -> None:
    checks.dtype(name, value, port.dtype)
    if value.shape[-1] != port.width:
        raise ValueError(
            f"{name} has shape {value.shape}, with {value.shape[-1]} features, "
            f"but {whose} {port.width}."
        )


def _state(name: str, state: Any, ports: Any, batch: tuple[int, ...]) -> State:
    if isinstance(ports, tuple):
        kind: Any = type(ports)
        parts = items(name, state, len(ports), f"an {kind.__name__}({', '.join(kind._fields)})")
        fields = zip(kind._fields, parts, ports, strict=True)
        return kind(*(_state(f"{name}.{field}", part, port, batch) for field, part, port in fields))
    state = checks.array(name, state)
    checks.dtype(name, state, ports.dtype)
    if state.shape != (ports.width,):
        why = "the batch shape of x, then the state's width" if batch else "one row's state"
        checks.shape(name, state, (*batch, ports.width), why)
    return state


def same_codes(first: tuple[str, Port], second: tuple[str, Port], why: str) -> None:
    """Refuses two named ports on which one code would stand for two numbers."""
    codes = [(port.dtype, np.float32(port.scale), port.zero_point) for _, port in (first, second)]
    if codes[0] != codes[1]:
        a, b = (
            f"{dtype} with scale {scale:g} and zero point {zero}" if dtype else "float"
            for dtype, scale, zero in codes
        )
        raise ValueError(f"{first[0]} is {a}, but {second[0]} is {b}. {why}")


def items(name: str, value: Any, count: int, needed: str) -> Sequence[Any]:
    """Checks a tuple or list of `count` items, which `needed` describes."""
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be {needed}, got {checks.describe(value)}.")
    if len(value) != count:
        raise ValueError(f"{name} must be {needed}, got {checks.describe(value)}.")
    return value
