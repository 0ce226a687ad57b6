"""The user's choice between compiled kernels and plain JAX."""

import contextlib
import os
from typing import Literal, get_args

import jax

from nnjax._base import checks

Implementation = Literal["auto", "experimental", "scan", "kernel"]
_NAMES = get_args(Implementation)

VARIABLE = "NNJAX_IMPLEMENTATION"

_chosen = jax.make_user_context(default_value=os.environ.get(VARIABLE) or "auto")


def implementation(name: Implementation) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that chooses how the sequence operators traced inside it run.

    The choice is part of jit's cache key, and holds for the operators' derivatives too. Outside any
    such context, the environment variable `NNJAX_IMPLEMENTATION` chooses. It is read when nnjax is
    imported.

        with nnjax.implementation("scan"):
            y, state = nnjax.lstm(params, x)

    Args:
        name: `"auto"`, the default, uses the compiled kernel where it can, and `lax.scan`
            elsewhere. `"experimental"` does the same, and also uses the kernel on platforms
            where its tests have not run on real hardware, such as macOS and NVIDIA GPUs.
            `"scan"` always uses `lax.scan`, so only code that XLA compiled runs. `"kernel"` uses
            the kernel, or raises a `NotImplementedError` that names the cause and its source line.
    """
    checks.choice("implementation", name, _NAMES)
    return _chosen(name)


def current_implementation() -> Implementation:
    # Only the environment variable can hold a bad name. It is checked here and not at import, so
    # that `import nnjax` does not fail.
    checks.choice(f"The environment variable {VARIABLE}", _chosen.value, _NAMES)
    return _chosen.value
