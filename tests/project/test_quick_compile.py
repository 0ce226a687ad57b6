"""Tests get the compiler options that they ask for."""

import jax
import numpy as np
import pytest
import quick_compile
from jax._src import compiler

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU compiles quickly"),
]


def test_the_marker_gives_xlas_defaults_and_a_switch_reuses_no_code(monkeypatch):
    overrides, compile_ = [], compiler.compile_or_get_cached

    def record(*args, **kwargs):
        (options,) = (arg for arg in args if hasattr(arg, "env_option_overrides"))
        overrides.append(dict(options.env_option_overrides))
        return compile_(*args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", record)
    f, x = jax.jit(lambda x: x + 1), np.ones(3, np.float32)
    f(x)
    assert overrides == [{}]
    for on in True, False:
        quick_compile.switch(on)
        overrides.clear()
        f(x)
        (used,) = overrides
        assert ("xla_backend_optimization_level" in used) == on
