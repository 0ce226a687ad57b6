"""What a rule is, and how it asks for one of TFLite's operators.

A rule is a JAX function `rule(site, *operands, **parameters)` that computes a primitive from
simpler ones and from `builtin`. Operands that are constants reach it as NumPy arrays.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._export.marks import opaque_primitive
from nnjax.tflite._export.sizes import is_open
from nnjax.tflite._format.graph import NARROW
from nnjax.tflite._targets.micro import Target

Rule = Callable[..., Any]
Ints = Sequence[int]

MAX_RANK = 5  # beyond which several of LiteRT's kernels abort

NUMBERS = "float32", "int32", "int64"
MOVABLE = *NUMBERS, "bool"
STORABLE = *MOVABLE, *NARROW  # for other operators, narrow integers are widened on the way


class Unsupported(Exception):
    """Completes the sentence "the function uses ...", after the primitive's name."""


class FusedState(NamedTuple):
    initial: list[np.ndarray]
    keep: Callable[[], None]  # a rule calls it if a fused operator holds the state


class Site(NamedTuple):
    """The equation that a rule stands in for."""

    results: list[Any]  # their types
    used: list[bool]  # a rule need not compute a result that nothing reads
    warn: Callable[[str], None]
    fused_for: Target | None  # the runtime whose fused operators may be written
    fused_state: FusedState | None  # given if a fused operator may hold the equation's state
    file_keeps_state: bool  # in a fused operator or in resource variables

    @property
    def result(self) -> Any:
        return self.results[0]


class Named(NamedTuple):
    """An input that `tflite.load` should list under a name."""

    name: str
    value: Any
    quantization: Quantization | None = None
    variable: bool = False  # if so, the value gives only its type
    share_key: object = None  # inputs with the same key become one tensor


def by_row(scales: Any) -> Quantization:
    """From one scale, or one for each row."""
    values = tuple(np.asarray(scales, np.float32).tolist())
    return Quantization(values, axis=0) if len(values) > 1 else Quantization(values[0])


@dataclasses.dataclass(frozen=True, eq=False)
class Builtin:
    kind: str
    results: Any
    inputs: list[Named | None]  # without their values. None is an omitted input.
    options: dict[str, Any]  # fields of the operator's table, in snake case
    variable: bool = False  # whether the result is a variable tensor
    # The scale of the result, then those of an integer LSTM's intermediate tensors.
    scales: Sequence[Quantization] = ()


_builtin = opaque_primitive("tflite")


def builtin(
    kind: str,
    results: Any,
    *inputs: Any,
    takes: tuple[str, ...] = MOVABLE,
    variable: bool = False,
    scales: Sequence[Quantization] = (),
    **options: Any,
) -> Any:
    """One operator, whose first input must be of a type that it `takes`.

    `results` is an array's type, or a list of them. A size or a list of sizes among the inputs
    becomes int32.
    """
    named = [_named(value) for value in inputs]
    values = [weight.value for weight in named if weight]
    for array in (*values, *jax.tree.leaves(results)):
        if array.dtype.name not in STORABLE:
            raise Unsupported(f"on {array.dtype}")
        if array.ndim > MAX_RANK and kind != "RESHAPE":
            raise Unsupported(f"on more than {MAX_RANK} axes")
    if _wide(values[0].dtype).name not in takes:
        raise Unsupported(f"on {values[0].dtype}")
    needed = results
    if takes != STORABLE:
        scaled = (weight.quantization is not None for weight in named if weight)
        values = [
            v.astype(np.int32) if v.dtype.name in NARROW and not s else v
            for v, s in zip(values, scaled, strict=True)
        ]
        results = jax.tree.map(lambda result: typed(result.shape, _wide(result.dtype)), results)
    labels = [weight and weight._replace(value=None) for weight in named]
    call = Builtin(kind, results, labels, options, variable, scales)
    arrays = jax.tree.unflatten(jax.tree.structure(results), _builtin.bind(*values, call=call))
    return jax.tree.map(lambda array, result: array.astype(result.dtype), arrays, needed)


def zeros(shape: list[int], *, variable: bool = False) -> jax.Array:
    """Float zeros that are written at each invocation."""
    return builtin("FILL", typed(shape), shape, np.zeros((), np.float32), variable=variable)


def typed(shape: Any, dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def is_constant(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def compact(value: Any) -> Any:
    """Undoes the broadcasting of a constant, which would otherwise be stored in full."""
    if not is_constant(value) or not value.size:
        return value
    for axis in range(value.ndim):
        first = value.take([0], axis)
        if np.array_equal(value, np.broadcast_to(first, value.shape), equal_nan=True):
            value = first
    return value.reshape(()) if value.size == 1 else value


def _wide(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int32) if dtype.name in NARROW else dtype


def _named(value: Any) -> Named | None:
    if value is None or isinstance(value, Named):
        return value
    if isinstance(value, list) and is_open(*value):
        value = jnp.stack([jnp.asarray(size, np.int32) for size in value])
    elif isinstance(value, int | list) or is_open(value):
        value = (jnp if is_open(value) else np).asarray(value, np.int32)
    return Named("", value)


def by_rewriting(f: Callable[..., Any]) -> Rule:
    """A rule that is a JAX function. It has that one's signature, and so its parameters."""
    return functools.wraps(f)(lambda _site, *operands, **parameters: f(*operands, **parameters))
