"""The fixed-point arithmetic, against checksums and Python's integers."""

import zlib

import integer_reference as exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax._numerics import fixed_activations, fixed_point, fixed_softmax

pytestmark = pytest.mark.optimized

# Checksums of what AOSP's own code gives for all inputs in order, as little-endian int16.
SIGMOID_CRC = 0x89B3F38E
TANH_CRCS = 0xA348DAF8, 0xC979DD1D, 0x742F59B7, 0x70B28DFE, 0x215077B2, 0x3A695108, 0x32E074AE
ALL_INT16 = np.arange(-(2**15), 2**15, dtype=np.int32)


def crc(values):
    return zlib.crc32(np.asarray(values).astype("<i2").tobytes())


def test_sigmoid_checksum():
    assert crc(fixed_activations.sigmoid16(ALL_INT16)) == SIGMOID_CRC


@pytest.mark.parametrize("k", range(7))
def test_tanh_checksum(k):
    assert crc(fixed_activations.tanh16(ALL_INT16, k)) == TANH_CRCS[k]


def int32s(seed):
    """Values of every magnitude, and the neighbours of every power of two."""
    rng = np.random.default_rng(seed)
    edges = [s * 2**n + d for n in range(32) for s in (-1, 1) for d in (-1, 0, 1)]
    values = [*edges, *(rng.integers(-(2**31), 2**31, 2000) >> rng.integers(0, 31, 2000))]
    return np.clip(values, -(2**31), 2**31 - 1).astype(np.int32)


def test_mul32():
    a, b = (grid.ravel() for grid in np.meshgrid(int32s(0)[:300], int32s(1)[:300]))
    expected = list(map(exact.mul32, a.tolist(), b.tolist()))
    assert jax.jit(fixed_point.mul32)(a, b).tolist() == expected
    # A CPU multiplies in int64. The kernels, export and other platforms use this form.
    halves = jax.jit(lambda a, b: fixed_point._mul32_from_halves(a, b, half=2**30))
    assert halves(a, b).tolist() == expected


@pytest.mark.parametrize("ratio", [0, 1e-12, 2**-32, 3e-7, 0.1, 0.5, 1 - 2**-40, 1, 7.3, 3e5])
def test_rescaling(ratio):
    x = int32s(0)
    actual = fixed_point.Multiplier.of(ratio)(x)
    assert actual.tolist() == [exact.rescale(a, ratio) for a in x.tolist()]


def test_inverse_square_root():
    v = np.array([2, 100, 1000000, *int32s(0)], np.int32)
    pairs = list(
        zip(*(part.tolist() for part in jax.jit(fixed_point.inverse_sqrt)(v)), strict=True)
    )
    assert pairs[:3] == [(1518498372, 0), (214748363, 0), (274877901, -7)]
    assert pairs == list(map(exact.inverse_sqrt, v.tolist()))


@pytest.mark.thorough
@given(st.sampled_from([1, 3, 64, 1000]), st.sampled_from([3e-5, 1e-3]), st.integers(0, 99))
def test_layer_norm(units, scale, seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(-(2**n), 2**n, units) for n in (1, 4, 9, 15)]
    rows += [rng.choice([-32768, 32767], units), np.full(units, -32768), 30000 + rows[0]]
    weights, bias = rng.integers(-32767, 32768, (2, 1, units), np.int32)
    actual = jax.jit(fixed_activations.layer_norm16, static_argnums=3)(
        np.array(rows, np.int32), weights, 1024 * bias, scale
    )
    vectors = weights[0].tolist(), (1024 * bias[0]).tolist()
    assert actual.tolist() == [exact.layer_norm(row.tolist(), *vectors, scale) for row in rows]


@pytest.mark.optimized
def test_constants_that_xla_folds_give_the_same_codes():
    x = np.random.default_rng(0).integers(-127, 127, (3, 4), np.int32)

    def f(x):
        return fixed_softmax.log_softmax8(x, 0.07319, -1)

    np.testing.assert_array_equal(jax.jit(lambda: f(jnp.asarray(x)))(), jax.jit(f)(x))
