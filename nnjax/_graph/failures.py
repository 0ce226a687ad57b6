"""What makes a device fail while it runs, such as an index out of range.

A pure function cannot raise for a value, so floats become NaN. Whoever waits for the results can
run it through `reporting`, and gets the error too.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from nnjax._graph.graph import GraphError

# While failures are reported, the names of the operations that are being traced.
_operations = contextvars.ContextVar[tuple[str, ...] | None]("operations", default=None)


def only_if(valid: Any, result: Array, message: str) -> Array:
    """`valid` has the first axes of the result, or a size of 1 for them."""
    if (names := _operations.get()) is not None:
        text = ": ".join([*names, message]).replace("{", "{{").replace("}", "}}")
        checkify.check(jnp.all(valid), text)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return jnp.where(jnp.expand_dims(valid, range(jnp.ndim(valid), result.ndim)), result, jnp.nan)


def within(name: str) -> contextlib.AbstractContextManager[None]:
    names = _operations.get()
    return _tracing(None if names is None else (*names, name))


def unreported() -> contextlib.AbstractContextManager[None]:
    return _tracing(None)


@contextlib.contextmanager
def _tracing(names: tuple[str, ...] | None) -> Iterator[None]:
    token = _operations.set(names)
    try:
        yield
    finally:
        _operations.reset(token)


def reporting(f: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a function that evaluates graphs. The result raises `GraphError`, unless traced."""

    def traced(*arguments: Any) -> Any:
        with _tracing(()):
            return f(*arguments)

    checked = jax.jit(checkify.checkify(traced))

    def run(*arguments: Any) -> Any:
        error, results = checked(*arguments)
        known = not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(error))
        if known and (message := error.get()):
            raise GraphError(message.removesuffix(" (`check` failed)"))
        return results

    return run
