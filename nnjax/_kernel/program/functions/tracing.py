"""What the back ends share to emit element-wise primitives: finding and tracing their functions."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._jaxpr.equations import ALL_CALLS
from nnjax._jaxpr.parameters import unhandled
from nnjax._jaxpr.rewrites import is_narrow_float
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.functions import FOR_FLOATS, FOR_INTEGERS, FOR_NUMBERS, exact
from nnjax._kernel.program.support import Instructions, Unsupported

# The parameters that the back ends read, by primitive.
PARAMETERS = {
    "integer_pow": {"y"},
    "native": {"f", "options"},
    "round": {"rounding_method"},
    "threefry": {"words"},
}

# No back end has arithmetic on these. It holds their bits, and computes in float32.
HALVES = np.dtype(jnp.float16), np.dtype(jnp.bfloat16)
_FLOAT32 = np.dtype(np.float32)

T = TypeVar("T")


def by_kind(table: Mapping[str, Mapping[str, T]], name: str, dtype: np.dtype) -> T | None:
    """Returns a primitive's entry for operands of this dtype, or None.

    The table's inner keys list NumPy's kinds: (f)loat, (i)nteger, (u)nsigned and (b)ool. An example
    is `{"add": {"f": "fadd", "iu": "add"}}`.
    """
    return next(
        (entry for kinds, entry in table.get(name, {}).items() if dtype.kind in kinds), None
    )


def function_for(name: str, dtype: np.dtype) -> Callable[..., Array] | None:
    """Returns the JAX function that implements a primitive for this dtype, if there is one."""
    own = FOR_FLOATS if dtype in (np.float32, np.float64) else FOR_INTEGERS
    return own.get(name) or FOR_NUMBERS.get(name)


def instructions_of(
    types: Set[np.dtype], in_table: Callable[[str, np.dtype], object]
) -> Instructions:
    """Returns the primitives that a back end supports: its own, and those that have a function.

    `in_table(name, dtype)` tells whether the back end has its own code for a primitive on operands
    of that dtype. Narrow floats are computed in float32, so they support what float32 does.
    """

    def has(name: str, operands: Sequence[np.dtype], results: Sequence[np.dtype]) -> bool:
        if name in ("select_n", "convert_element_type"):
            return True
        if name == "bitcast_convert_type":
            return operands[0].itemsize == results[0].itemsize
        if name == "nextafter" and is_narrow_float(results[0]):  # it would step in float32
            return False
        if not operands or results[0] not in (operands[0], np.dtype(bool)):
            return False
        dtype = _FLOAT32 if is_narrow_float(operands[0]) else operands[0]
        return bool(function_for(name, dtype) or in_table(name, dtype))

    return Instructions(types, has, PARAMETERS)


def through_float32(
    operands: Sequence[T],
    given: Sequence[np.dtype],
    made: np.dtype,
    apply: Callable[[list[T], list[np.dtype], np.dtype], T],
    call: Callable[..., T],
) -> T:
    """Emits a primitive on `HALVES`: widens such operands, applies it, and narrows such a result.

    `given` has the operands' dtypes, and `made` is the result's. The back end supplies two
    functions on its own values: `apply(operands, given, made)` emits the primitive, and
    `call(f, given, operands, **static)` emits a JAX function of scalars.
    """
    wide, dtypes = [], []
    for operand, dtype in zip(operands, given, strict=True):
        if dtype in HALVES:
            operand, dtype = call(exact.widen, [dtype], [operand]), _FLOAT32
        elif dtype == np.float64 and made == np.float16:  # rounding twice would be inexact
            operand, dtype = call(exact.rounded_to_odd, [dtype], [operand]), _FLOAT32
        wide.append(operand)
        dtypes.append(dtype)
    if made not in HALVES:
        return apply(wide, dtypes, made)
    return call(exact.narrow, [_FLOAT32], [apply(wide, dtypes, _FLOAT32)], dtype=made)


@functools.cache
def traced(f: Callable[..., Array], dtypes: tuple[np.dtype, ...], /, **static: Hashable) -> Step:
    """Traces f on scalars of these dtypes, with `static` as its keyword arguments."""
    types = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    with jax.enable_x64(any(dtype.itemsize == 8 for dtype in dtypes)):
        step = Step.read(jax.make_jaxpr(functools.partial(f, **static))(*types), calls=ALL_CALLS)
    for equation in step.equations:
        if settings := unhandled(equation.original, PARAMETERS.get(equation.name, ())):
            raise Unsupported(f"it has no {equation.name} with {settings}")
    return step
