import math

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from hypothesis import given
from hypothesis import strategies as st

import nnjax

DTYPES = "float32", "float16", "bfloat16", "int32", "int8", "uint8", "uint32"


def by_sorting(row, k, ties):
    """A reference `top_k` that sorts in Python. NaN ranks last, and 0.0 equals -0.0."""
    values = [float(value) for value in row]

    def rank(i):
        nan = math.isnan(values[i])
        return not nan, 0 if nan else values[i], i if ties == "last" else -i

    return sorted(range(len(values)), key=rank, reverse=True)[:k]


def awkward_values(dtype):
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return np.array([low, low + 1, 0, 1, 2, high - 2, high - 1, high], dtype)
    info = jnp.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def check(x, k, ties):
    values, indices = nnjax.top_k(x, k, ties=ties)
    expected = np.array([by_sorting(row, k, ties) for row in x], np.int32)
    np.testing.assert_array_equal(indices, expected, strict=True)
    assert values.dtype == x.dtype
    np.testing.assert_array_equal(
        np.asarray(values).astype(float), np.take_along_axis(x, expected, -1).astype(float)
    )


@pytest.mark.parametrize("dtype", helpers.sweep(DTYPES, "float32", "bfloat16", "int8", "uint32"))
@given(
    data=st.data(),
    shape=st.sampled_from([(1, 1), (7, 7), (40, 3), (512, 4), (1500, 5)]),
    ties=st.sampled_from(["first", "last"]),
    seed=helpers.seeds,
)
def test_ties_and_awkward_values_in_short_and_long_rows(dtype, data, shape, ties, seed):
    rng, (size, k), choices = np.random.default_rng(seed), shape, awkward_values(jnp.dtype(dtype))
    usual = data.draw(st.lists(st.integers(0, len(choices) - 1), min_size=1, max_size=3))
    picks = rng.choice(usual, (3, size))
    for row in picks:
        row[rng.integers(0, size, 4)] = rng.integers(0, len(choices), 4)
    check(choices[picks], k, ties)


@pytest.mark.parametrize("ties", ["first", "last"])
def test_distinct_values_up_to_the_ragged_end(ties):
    x = normal(0, 4, 5003)
    x[0, -1] = x[1, 0] = 9
    check(x, 10, ties)


def test_the_accelerators_path_ranks_alike(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, default, **_: default(x))
    with jax.disable_jit():
        for dtype in DTYPES:
            check(np.tile(awkward_values(jnp.dtype(dtype)), (1, 2)), 16, "last")


def test_the_two_tie_orders():
    assert nnjax.top_k([1, 3, 3, 2, 3], 2)[1].tolist() == [1, 2]
    assert nnjax.top_k([1, 3, 3, 2, 3], 2, ties="last")[1].tolist() == [4, 2]


@pytest.mark.parametrize("size", [5, 2000])
def test_gradients_reach_the_chosen_elements(size):
    x, weights = normal(0, 2, 3, size), np.array([[[1, 2]]], np.float32)
    expected = np.zeros_like(x)
    np.put_along_axis(expected, np.argsort(-x)[..., :2], weights, -1)
    assert_close(jax.grad(lambda x: (nnjax.top_k(x, 2)[0] * weights).sum())(x), expected)
    assert_close(jax.vmap(lambda x: nnjax.top_k(x, 2))(x), nnjax.top_k(x, 2))


@pytest.mark.parametrize("axis", helpers.sweep(range(-3, 3), -3, 1))
@pytest.mark.parametrize("ties", ["first", "last"])
def test_any_axis(axis, ties):
    x = normal(0, 4, 5, 3).round()
    expected = np.apply_along_axis(by_sorting, axis, x, 3, ties).astype(np.int32)
    values, indices = nnjax.top_k(x, 3, axis=axis, ties=ties)
    np.testing.assert_array_equal(indices, expected, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, axis), strict=True)


def test_gradients_along_another_axis():
    x = normal(0, 4, 5, 3)
    gradient = jax.jit(jax.grad(lambda x: nnjax.top_k(x, 2, axis=0)[0].sum()))(x)
    assert_close(gradient, x >= np.sort(x, axis=0)[-2])


@pytest.mark.parametrize(
    ("axis", "error", "message"),
    [
        (2, ValueError, r"axis is 2, but must be from -2 to 1: x has shape \(2, 5\)"),
        (-3, ValueError, "axis is -3, but must be from -2 to 1"),
        (None, TypeError, "axis must be an int, got None"),
        (1.0, TypeError, "axis must be an int, got 1.0"),
        (0, ValueError, "k is 3, but must be at most 2"),
    ],
)
def test_a_bad_axis_is_refused(axis, error, message):
    with pytest.raises(error, match=message):
        nnjax.top_k(normal(0, 2, 5), 3, axis=axis)


@pytest.mark.parametrize("size", [5, 2000])
def test_an_empty_batch(size):
    values, indices = nnjax.top_k(np.zeros((0, size), np.float32), 2)
    assert values.shape == indices.shape == (0, 2)
