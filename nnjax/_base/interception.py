"""A hook that catches a call of an nnjax operator before JAX breaks it up into primitives.

`tflite.export` uses it to write a whole LSTM as one fused operator, for example.
"""

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

Kind = Literal["sequence", "step", "hybrid product", "top_k"]

# None, or a function `(kind, f, args, options)` that runs in place of each interceptable `f`.
# It is part of jit's cache key, so setting it retraces a function that was jitted and called
# before.
interceptor = jax.make_user_context(default_value=None)


def interceptable(kind: Kind) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a function so that its calls go to the `interceptor`, whenever one is set.

    The function must take its arrays by position, and its static options by keyword.
    """

    def decorate(f: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(f, updated=())
        def call(*args: P.args, **options: P.kwargs) -> T:
            intercept = interceptor.value
            return f(*args, **options) if intercept is None else intercept(kind, f, args, options)

        return call

    return decorate
