"""The user's choice between compiled kernels and plain JAX."""

import contextlib
from typing import Literal, get_args

import jax

from nnjax._base import checks

Implementation = Literal["auto", "scan", "kernel"]

_chosen = jax.make_user_context(default_value="auto")


def implementation(name: Implementation) -> contextlib.AbstractContextManager[None]:
    """A context that chooses how the sequence operators traced inside it run.

    The choice is part of jit's cache key, and holds for the operators' derivatives too.

    Args:
        name: `"auto"`, the default, takes the compiled CPU kernel where it can, and
            `lax.scan` elsewhere. `"scan"` always takes `lax.scan`, and nothing but XLA's own
            code. `"kernel"` takes the kernel, or raises a `NotImplementedError` that names the
            cause and its source line.
    """
    checks.choice("implementation", name, get_args(Implementation))
    return _chosen(name)


def current_implementation() -> Implementation:
    return _chosen.value
