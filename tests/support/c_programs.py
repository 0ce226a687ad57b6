"""Exporting to C, and running the result under the sanitizers."""

import shutil
import tempfile
from pathlib import Path

import c_runner
import jax
import numpy as np
import pytest

import nnjax

SANITIZED = "-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as cc")
needs_a_cortex_m4 = pytest.mark.skipif(
    not c_runner.has_cortex_m4(), reason="needs arm-none-eabi-gcc and qemu-system-arm"
)


def run(source, *frames, flags=SANITIZED, self_test=True, compiler="cc"):
    """Returns the C's outputs for each frame. Also runs its self-test, and checks its stated RAM.

    The sanitizers hide what an optimizer would do, so the self-test runs in a plain build too.
    """
    defined = [f"-D{c_runner.interface(source)[0].upper()}_SELF_TEST"] * self_test
    found = c_runner.on_host(source, frames, *flags, *defined, compiler=compiler)
    assert found.state_bytes == c_runner.state_bytes(source)
    if flags == SANITIZED and self_test:
        c_runner.on_host(source, [], "-O2", *defined, compiler=compiler)
    return found.outputs


def in_c(fn, *inputs, **options):
    """The leaves of `fn(*inputs)`, as its C computes them."""
    with tempfile.TemporaryDirectory() as folder:
        nnjax.c.export(source := Path(folder) / "model.c", fn, *inputs)
        return run(source, jax.tree.leaves(inputs), **options)[0]


def assert_agree(actual, expected, tolerance=1e-5):
    """Integers must be equal. For floats, `tolerance` is relative to max(1, largest magnitude)."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(jax.device_get(expected)), strict=True)
    for i, (a, e) in enumerate(pairs):
        assert (a.shape, a.dtype) == (e.shape, e.dtype), f"output {i}"
        if e.dtype.kind in "iub":
            np.testing.assert_array_equal(a, e, f"output {i}")
        else:
            a, e = a.astype(np.float64), e.astype(np.float64)
            scale = abs(e[np.isfinite(e)]).max(initial=1)
            np.testing.assert_allclose(a, e, 0, tolerance * scale, err_msg=f"output {i}")


def check(fn, *inputs, **options):
    assert_agree(in_c(fn, *inputs, **options), jax.jit(fn)(*inputs))
