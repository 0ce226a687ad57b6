"""Compares the kernel with the scan, and runs it for an older instruction set or for a GPU."""

import contextlib
import dataclasses
from unittest import mock

import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax._kernel.cpu import machine, schedule

on_cpu = pytest.mark.on_cpu
with_a_kernel = pytest.mark.skipif(
    jax.default_backend() not in ("cpu", "gpu"), reason="this platform has no kernel"
)

# The features to leave out for each of x86's instruction sets, by the start of their names.
_NEWER = {
    "host": (),
    "avx512": ("avx512vnni", "avxvnni", "avx10"),
    "avx2": ("avx512", "avx10", "avxvnni", "evex", "amx"),
    "sse2": (
        "avx",
        "evex",
        "amx",
        "fma",
        "f16c",
        "vaes",
        "vpclmul",
        "sha512",
        "sm",
        "sse3",
        "ssse3",
        "sse4",
        "xop",
    ),
}
_LANES = {"avx512": 16, "avx2": 8, "sse2": 4}
CPUS = list(_NEWER)
TARGETS = [*CPUS, *gpus.CHIPS]


@contextlib.contextmanager
def target(name):
    """Makes nnjax generate code for one of the `TARGETS`: an instruction set or a GPU.

    jit's cache ignores the target, so jit a new function. On a machine with a real GPU, every
    instruction set runs the GPU's kernel instead.
    """
    if name in gpus.CHIPS or gpus.is_real():
        with gpus.kernels(name if name in gpus.CHIPS else "H100"):
            yield
        return
    host = machine.host()
    if host.architecture != "x86":  # only x86 has several vector widths
        name = "host"
    if host.lanes < _LANES.get(name, 0):
        pytest.skip(f"this CPU has no {name}")
    kept = frozenset(feature for feature in host.features if not feature.startswith(_NEWER[name]))
    plainer = host if name == "host" else dataclasses.replace(host, cpu="", features=kept)
    assert plainer.lanes == _LANES.get(name, host.lanes)
    with mock.patch.object(machine, "host", return_value=plainer):
        yield


@contextlib.contextmanager
def threads(count):
    """Makes the schedule share even the smallest loop among `count` threads."""
    with mock.patch.multiple(schedule, cores=lambda: count, _WORTH_A_THREAD=1, _WORTH_A_SHARE=1):
        yield


def under(implementation, f, *arguments):
    """Jits `f` afresh, and calls it with this implementation."""
    with nnjax.implementation(implementation):
        return jax.jit(lambda *arguments: f(*arguments))(*arguments)


def with_gradients(f):
    """Returns a function that gives the gradients for all of f's arguments, and f's results.

    The loss takes in every float result.
    """

    def loss(*arguments):
        results = f(*arguments)
        floats = [a for a in jax.tree.leaves(results) if jnp.issubdtype(a.dtype, jnp.floating)]
        return sum(jnp.sin(a.astype(jnp.float32)).sum() for a in floats), results

    return lambda *a: jax.grad(loss, range(len(a)), has_aux=True)(*a)


def assert_same(actual, expected, tolerance=1e-5):
    """The tolerance is relative to each array's largest value, since sums differ in order."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        if not jnp.issubdtype(a.dtype, jnp.floating):
            np.testing.assert_array_equal(a, e)
            continue
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        scale = max(1, np.abs(e).max(initial=0))
        np.testing.assert_allclose(a, e, 0, tolerance * scale, equal_nan=False)


def assert_agree(f, *arguments, tolerance=1e-5):
    assert_same(under("kernel", f, *arguments), under("scan", f, *arguments), tolerance)


def mapped(f, *arrays):
    """Applies f to each row of the arrays, `[rows, ...]`, as the steps of a loop on the kernel.

    f's inputs depend on a flag in the carry, which is computed anew at each step. So f cannot be
    hoisted out of the loop and left to XLA, and anything that the kernel lacks raises an error.
    """

    def cell(x, flag):
        return f(*(jnp.where(flag, a, jnp.zeros_like(a)) for a in x)), flag | flag

    return under("kernel", lambda *x: nnjax.scan(cell, x, True, batch_ndim=0)[0], *arrays)
