"""Errors that depend on run-time values, such as an index out of range.

A device stops at such an error. A pure JAX function cannot raise, so the affected float results
become NaN instead. A caller that waits for the results anyway can wrap the function in `reporting`,
which uses checkify to raise the error as well.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify
from jax.typing import ArrayLike

from nnjax._base.types import PyTree
from nnjax._graph.graph import GraphError

T = TypeVar("T")

# The names of the operations being traced, outermost first, which prefix an error's message.
# It is None while failures are not reported.
_operations = contextvars.ContextVar[tuple[str, ...] | None]("operations", default=None)


def only_if(valid: ArrayLike, result: Array, message: str) -> Array:
    """Returns `result` with NaN wherever `valid` is false. A non-float result is unchanged.

    The axes of `valid` match the leading axes of `result`, or have size 1. Under `reporting`, any
    false entry also raises an error with this message.
    """
    if (names := _operations.get()) is not None:
        text = ": ".join([*names, message]).replace("{", "{{").replace("}", "}}")
        checkify.check(jnp.all(valid), text)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return jnp.where(jnp.expand_dims(valid, range(jnp.ndim(valid), result.ndim)), result, jnp.nan)


def within(name: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a reported error's message names this operation."""
    names = _operations.get()
    return _tracing(None if names is None else (*names, name))


def unreported() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `only_if` adds no checks, even under `reporting`."""
    return _tracing(None)


@contextlib.contextmanager
def _tracing(names: tuple[str, ...] | None) -> Iterator[None]:
    token = _operations.set(names)
    try:
        yield
    finally:
        _operations.reset(token)


def reporting(f: Callable[..., T]) -> Callable[..., T]:
    """Returns a jitted `f` that raises `GraphError` if an `only_if` inside it fails.

    Under an outer trace the outcome of the checks is not known, so nothing is raised.
    """

    def traced(*arguments: PyTree) -> T:
        with _tracing(()):
            return f(*arguments)

    checked = jax.jit(checkify.checkify(traced))

    def run(*arguments: PyTree) -> T:
        error, results = checked(*arguments)
        known = not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(error))
        if known and (message := error.get()):
            raise GraphError(message.removesuffix(" (`check` failed)"))
        return results

    return run
