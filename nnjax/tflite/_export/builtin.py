"""What an export rule is given, and how it writes one of TFLite's built-in operators.

A rule is a JAX function `rule(site, *operands, **parameters)` that computes a primitive from
simpler primitives and from calls of `builtin`. Operands that are constants reach it as NumPy
arrays, and the others as tracers.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from nnjax._base.types import AnyArray, PyTree
from nnjax._graph.graph import Quantization
from nnjax.tflite._export.marks import opaque_primitive
from nnjax.tflite._export.sizes import Size, is_open
from nnjax.tflite._format.graph import NARROW
from nnjax.tflite._targets import Target

Rule = Callable[..., Any]
Ints = Sequence[int]

MAX_RANK = 5  # several of LiteRT's kernels abort on more axes

# The usual values for the argument `takes` of `builtin`.
NUMBERS = "float32", "int32", "int64"  # for arithmetic
MOVABLE = *NUMBERS, "bool"  # for operators that copy elements
STORABLE = *MOVABLE, *NARROW  # every type that an exported tensor can have


class Unsupported(Exception):
    """A rule cannot export an equation. The message follows the primitive's name: "on float16"."""


class FusedState(NamedTuple):
    """An offer to a rule: its fused operator may hold this state between invocations."""

    initial: list[np.ndarray]  # the first value of each leaf of the state
    keep: Callable[[], None]  # the rule calls this to accept the offer


class Site(NamedTuple):
    """What a rule knows about the equation that it replaces, besides its operands."""

    results: list[jax.ShapeDtypeStruct]
    used: list[bool]  # whether each result is read. A rule need not compute the others.
    warn: Callable[[str], None]
    fused_for: Target | None  # the runtime whose fused operators may be written, if any
    fused_state: FusedState | None  # given if a fused operator may hold the equation's state
    file_keeps_state: bool  # whether any of the equation's state is kept between invocations

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return self.results[0]


class Named(NamedTuple):
    """An input of `builtin` with more to say about its tensor, such as a weight's name."""

    name: str  # the end of a constant's name in the file, under which `tflite.load` lists it
    value: Any  # an array, or None inside a `Builtin`
    quantization: Quantization | None = None
    variable: bool = False  # for a variable tensor, only the shape and dtype of `value` are used
    share_key: object = None  # constants with the same key and position become one tensor


def by_row(scales: ArrayLike) -> Quantization:
    """Returns a symmetric quantization, from a list of one scale or of a scale for each row."""
    values = tuple(np.asarray(scales, np.float32).tolist())
    return Quantization(values, axis=0) if len(values) > 1 else Quantization(values[0])


@dataclasses.dataclass(frozen=True, eq=False)
class Builtin:
    """One call of `builtin`, without its arrays."""

    kind: str
    results: PyTree  # a `ShapeDtypeStruct`, or a list of them
    inputs: list[Named | None]  # each has None for its value. None itself is an omitted input.
    options: dict[str, Any]  # fields of the operator's table, in snake case
    variable: bool = False  # whether the result is a variable tensor
    # The quantization of the result, then those of an integer LSTM's intermediate tensors.
    scales: Sequence[Quantization] = ()


# An array, a size, a list of sizes, or None for an omitted input.
Input = AnyArray | Named | int | list[int] | None

_builtin = opaque_primitive("tflite")


def builtin(
    kind: str,
    results: jax.ShapeDtypeStruct | list[jax.ShapeDtypeStruct],
    *inputs: Input,
    takes: tuple[str, ...] = MOVABLE,
    variable: bool = False,
    scales: Sequence[Quantization] = (),
    **options: Any,
) -> PyTree:
    """Binds one TFLite operator, and returns an array or a list of arrays, like `results`.

    `options` are the fields of the operator's table, in snake case. A size or a list of sizes among
    the inputs becomes int32. Raises `Unsupported` unless the first input's type is in `takes`,
    where the `NARROW` integer types count as int32.

    Unless `takes` is `STORABLE`, the operator gets narrow integers as int32, and its results are
    cast back. Inputs that have a quantization are not cast.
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
    """Returns float32 zeros that a FILL writes at each invocation, so they are no constant."""
    return builtin("FILL", typed(shape), shape, np.zeros((), np.float32), variable=variable)


def typed(shape: Iterable[Size], dtype: DTypeLike = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def is_constant(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray)


def compact(value: AnyArray) -> AnyArray:
    """Undoes the broadcasting of a constant, which would otherwise be stored in full.

    Each axis along which the constant repeats gets the size 1, and a single number becomes a
    scalar. Any value that is not a constant is returned as it is.
    """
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
    """Makes a rule of a function that needs no `Site`. It honours the parameters that f names."""
    return functools.wraps(f)(lambda _site, *operands, **parameters: f(*operands, **parameters))
