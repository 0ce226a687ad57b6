"""Flax's nnx, which imports private names of JAX, and so can fail on a JAX newer than itself."""

import pytest

try:
    from flax import nnx
except ImportError as error:
    nnx, _failure = None, f"flax.nnx does not import on this JAX: {error}"
else:
    _failure = ""

needs_nnx = pytest.mark.skipif(nnx is None, reason=_failure)
