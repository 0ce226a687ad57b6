"""Checks of the operators' arguments, so that no error comes from inside a scan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Frame(NamedTuple):
    """The checked input of a call, and the options that go with its shape."""

    x: Array
    batch: tuple[int, ...]
    timing: Timing


def sequence_frame(
    x: Any, lengths: Any, mask: Any, reset: Any, time_major: Any, checkpoint: Any
) -> Frame:
    x = checks.array("x", x)
    time_major = checks.flag("time_major", time_major)
    layout = "[time, ..., features]" if time_major else "[..., time, features]"
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, but must be {layout}.")
    batch = x.shape[1:-1] if time_major else x.shape[:-2]
    if lengths is not None:
        lengths = checks.array("lengths", lengths)
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise TypeError(f"lengths must be integers, got {lengths.dtype}.")
        if isinstance(lengths, np.ndarray) and lengths.itemsize > 4:  # JAX would wrap them
            lengths = np.asarray(lengths.clip(0, 2**31 - 1), np.int32)
        checks.shape("lengths", lengths, batch, f"the batch shape of x {x.shape}, as {layout}")
    timing = Timing(
        lengths=lengths,
        mask=_flags("mask", mask, x),
        reset=_flags("reset", reset, x),
        time_major=time_major,
        checkpoint=None if checkpoint is None else checks.count("checkpoint", checkpoint),
    )
    return Frame(x, batch, timing)


def step_frame(x: Any, mask: Any = None, reset: Any = None) -> Frame:
    x = checks.array("x", x)
    if x.ndim < 1:
        raise ValueError("x has shape (), but must be [..., features].")
    timing = Timing(mask=_flags("mask", mask, x), reset=_flags("reset", reset, x))
    return Frame(x, x.shape[:-1], timing)


def _flags(name: str, value: Any, x: Array) -> Array | None:
    if value is None:
        return None
    flags = checks.array(name, value)
    if flags.dtype != bool:
        raise TypeError(f"{name} must be bool, got {flags.dtype}. Try {name} != 0.")
    checks.shape(name, flags, x.shape[:-1], f"the shape of x {x.shape} without its last axis")
    return flags


def beside(name: str, value: Any, x: Array) -> Array:
    """Checks a second input, which has the steps of x and a width of its own."""
    second = checks.array(name, value)
    if second.ndim != x.ndim or second.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {second.shape}, but must match x {x.shape} "
            "in every axis but the last."
        )
    return second


def cell_arguments(
    params: Any, frame: Frame, state: Any, aux: Any, names: Names
) -> tuple[Array, State, Array | None]:
    """Checks one cell against what it is given. Returns x, the state and aux."""
    ports = cell_of(params, names.params).ports(params, names.params)
    _features(names.x, frame.x, ports.input, f"the weights of {names.params} take")
    if aux is not None and ports.aux is None:
        raise ValueError(f"aux is given, but {names.params} has no aux_weights to multiply it by.")
    if ports.aux is not None:
        if aux is None:
            raise ValueError(
                f"{names.params} has aux_weights, so it needs aux with {ports.aux.width} "
                "features, but has none."
            )
        aux = beside("aux", aux, frame.x)
        _features("aux", aux, ports.aux, f"{names.params}.aux_weights takes")
    if state is not None:
        state = _state(names.state, state, ports.state, frame.batch)
    return frame.x, state, aux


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
    checks.shape(name, state, (*batch, ports.width), "the batch shape of x, then the state's width")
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
