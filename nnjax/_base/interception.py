"""The points at which an exporter can see an operator whole, before it turns into primitives."""

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

Kind = Literal["sequence", "step", "hybrid product", "top_k"]

# A function `(kind, f, args, options)`. It is part of jit's cache key, so setting it retraces a
# function that was jitted and called before.
interceptor = jax.make_user_context(default_value=None)


def interceptable(kind: Kind) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function that takes its arrays by position, and its static options by keyword."""

    def decorate(f: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(f, updated=())
        def call(*args: P.args, **options: P.kwargs) -> T:
            intercept = interceptor.value
            return f(*args, **options) if intercept is None else intercept(kind, f, args, options)

        return call

    return decorate
