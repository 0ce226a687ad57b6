"""Checks of arguments, with errors that say what was given and what was needed.

Each check takes first the `name` by which its error calls the argument.
"""

import numbers
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnjax._base.types import PyTree


def describe(value: object) -> str:
    """Names a value briefly, for an error message."""
    if isinstance(value, jax.Array | np.ndarray):
        kind = "a traced" if isinstance(value, jax.core.Tracer) else "an"
        return f"{kind} array {value.dtype}{list(value.shape)}"
    if value is None or isinstance(value, str | numbers.Number | np.generic):
        return repr(value)
    if type(value) in (list, tuple):
        return f"a {type(value).__name__} of length {len(value)}"  # type: ignore[arg-type]
    return f"a value of type {type(value).__name__}"


def leaf_types(tree: PyTree) -> PyTree:
    """Replaces each array in `tree` by a string such as `"float32[2, 3]"`, for an error message."""
    return jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", tree)


def tallied(problems: Iterable[str]) -> list[str]:
    """Lists each problem once, with its count if it repeats."""
    return [problem + f" ({n} times)" * (n > 1) for problem, n in Counter(problems).items()]


def printable(text: str) -> str:
    """Escapes the control characters in text that came from a file."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def array(name: str, value: object) -> Array:
    """Returns `value` as an array, or raises an error if it cannot be one.

    A NumPy array stays a NumPy array, despite the annotation, and is left for `jit` to transfer.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        return _readable_by_jax(name, np.asanyarray(value))
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, tuple | list):
        # Most likely a (y, state) that was not unpacked, which must not become a batch.
        if any(getattr(part, "ndim", 0) for part in value):
            raise TypeError(f"{name} must be one array, got {describe(value)} that holds arrays.")
        numpy = np.ndarray | np.generic
        value = jax.tree.map(lambda a: array(name, a) if isinstance(a, numpy) else a, value)
    try:
        converted = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, got {describe(value)}.") from error
    if converted.dtype.kind in "iu" and not _holds_jax_arrays(value):
        _readable_by_jax(name, np.asarray(value))
    return converted


def _holds_jax_arrays(value: object) -> bool:
    leaves = jax.tree.leaves(value)
    return hasattr(value, "__jax_array__") or any(isinstance(a, jax.Array) for a in leaves)


def _readable_by_jax(name: str, value: np.ndarray) -> Any:
    """Returns `value` in native byte order, and refuses integers that JAX would wrap.

    JAX may ignore an array's byte order, and without x64 mode it wraps 64-bit integers to 32 bits.
    """
    value = native(value)
    if value.dtype.kind in "iu" and value.size and value.itemsize == 8:
        bounds = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if value.min() < bounds.min or value.max() > bounds.max:
            raise ValueError(
                f"{name} holds values beyond {bounds.dtype}, which need JAX's x64 mode."
            )
    return value


def native(value: np.ndarray) -> np.ndarray:
    """Returns the array in the host's byte order."""
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def is_float(value: Array) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def dtype(name: str, value: Array, needed: str | None) -> None:
    """Refuses an array of any dtype but `needed`. If that is None, any float dtype will do."""
    if needed is None:
        float_dtype(name, value.dtype)
    elif jax.dtypes.canonicalize_dtype(value.dtype) != needed:
        quantizable = is_float(value) and np.dtype(needed).kind in "iu"
        hint = " Quantize it first, with its scale and zero point." * quantizable
        raise TypeError(f"{name} must be {needed}, got {value.dtype}.{hint}")


def float_dtype(name: str, dtype: DTypeLike) -> None:
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        dtype = repr(dtype)
    if not any(dtype == allowed for allowed in _FLOATS):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}.")


_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float64)))


def shape(name: str, value: Array, needed: tuple[int, ...], why: str) -> None:
    """Refuses any shape but `needed`; `why` says where that shape comes from."""
    if value.shape != needed:
        raise ValueError(f"{name} has shape {value.shape}, but must be {needed}: {why}.")


def flag(name: str, value: object) -> bool:
    """Checks that `value` is a static bool, or 0 or 1, and returns it as a bool."""
    if not isinstance(value, bool | np.bool_ | numbers.Integral) or value not in (0, 1):
        raise TypeError(
            f"{name} must be True or False, got {describe(value)}.{_hint_if_traced(value)}"
        )
    return bool(value)


def count(name: str, value: object, minimum: int = 1) -> int:
    """Checks that `value` is a static integer of at least `minimum`, and returns it as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {describe(value)}.{_hint_if_traced(value)}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def number(name: str, value: object) -> float:
    """Checks that `value` is a static real number, and returns it as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be a Python number, got {describe(value)}.{_hint_if_traced(value)}"
        )
    return float(value)


def choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}; got {describe(value)}.")


def _hint_if_traced(value: object) -> str:
    if isinstance(value, jax.core.Tracer):
        return " It is static: under jit, close over it or list it in static_argnames."
    return ""
