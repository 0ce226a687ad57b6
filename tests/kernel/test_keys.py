"""PRNG keys on the kernel, against the bits that JAX gives in a plain `lax.scan`."""

import helpers
import jax
import jax.extend.random
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax, random
from kernels import assert_same, under, with_gradients

import nnjax

pytestmark = [kernels.with_a_kernel, pytest.mark.usefixtures("standard_promotion")]
KEYS = random.split(random.key(7), 3)


def plain(cell, x, state):
    return lax.scan(lambda state, x: jax.vmap(cell)(x, state)[::-1], state, x)[::-1]


def ours(cell, x, state):
    return nnjax.scan(cell, x, state, time_major=True, batch_ndim=1)


def assert_draws_agree(draw, keys=KEYS, tolerance=1e-5):
    """`draw(key, i)` gets a new key from the state at each step, and an int32."""

    def cell(i, key):
        key, new = random.split(key)
        return draw(new, i), key

    i = np.int32([[0, 1, -1], [5, 2**31 - 1, -(2**31)]])
    expected = jax.jit(lambda: plain(cell, i, keys))()
    assert_same(under("kernel", lambda *a: ours(cell, *a), i, keys), expected, tolerance)


def bits_and_keys(key, i):
    many = random.split(key, (2, 3))
    return (
        many,
        random.bits(key, (3, 7)),
        jax.vmap(random.bits)(many[1]),
        random.fold_in(key, i),
        jax.vmap(random.fold_in, (None, 0))(key, i + jnp.arange(3)),
        random.key(i),
        random.wrap_key_data(random.key_data(many)[::-1]),
    )


@pytest.mark.parametrize("partitionable", helpers.sweep([True, False], True))
def test_bits_are_jaxs(partitionable):
    with jax.threefry_partitionable(partitionable):
        assert_draws_agree(bits_and_keys)


@pytest.mark.parametrize("partitionable", helpers.thorough(True, False))
def test_8_and_16_bits(partitionable):
    with jax.threefry_partitionable(partitionable):
        assert_draws_agree(lambda key, _: [random.bits(key, (3, 7), t) for t in ("u1", "u2")])


@pytest.mark.thorough
def test_the_setting_is_the_one_that_a_draw_was_traced_with():
    def draw(key, _):
        with jax.threefry_partitionable(False):
            old = random.bits(key, (5,))
        return old, random.bits(key, (5,))

    assert_draws_agree(draw)


@pytest.mark.thorough
@pytest.mark.parametrize("partitionable", [True, False])
def test_64_bits(partitionable):
    def draw(key, i):
        return random.bits(key, (5,)), random.key(i * np.int64(-99991)), random.normal(key, (9,))

    with jax.enable_x64(), jax.threefry_partitionable(partitionable):
        assert_draws_agree(draw, tolerance=1e-13)


@pytest.mark.thorough
def test_keys_are_moved_and_compared():
    def draw(key, i):
        many, fixed = random.split(random.clone(key), 4), random.key(3)
        return (
            many[i % 4],
            many[jnp.array([3, 0])],
            jnp.take(many, i),
            jnp.where(i > 0, many, fixed),
            jnp.concatenate([many[::-1], KEYS]),
            jnp.stack([key, fixed]),
            (many == many[2], many != many[2]),
            jax.extend.random.threefry_2x32(random.key_data(key), jnp.arange(5, dtype="uint32")),
        )

    assert_draws_agree(draw)


@pytest.mark.parametrize("raw", helpers.thorough(False, True))
def test_distributions(raw):
    def draw(key, _):
        simple = "normal", "uniform", "gumbel", "bernoulli", "exponential", "laplace", "rademacher"
        return (
            [getattr(random, name)(key, shape=(19,)) for name in simple],
            random.categorical(key, normal(0, 4, 11)),
            random.randint(key, (19,), -3, 1000),
            random.truncated_normal(key, -1, 2, (19,)),
            random.uniform(key, (19,), jnp.bfloat16),
        )

    assert_draws_agree(draw, random.key_data(KEYS) if raw else KEYS)


@pytest.mark.thorough
def test_keys_inside_loops_and_branches():
    def draw(key, i):
        def again(state):
            key, new = random.split(state[0])
            return key, random.uniform(new)

        def large(key):
            return lax.while_loop(lambda state: state[1] < 0.8, again, (key, 0.0))

        return (
            large(key),
            jax.vmap(large)(random.split(key, 5)),
            lax.scan(
                lambda k, new: (random.fold_in(k, 1), random.bits(new)), key, random.split(key, 11)
            ),
            lax.cond(i > 0, lambda: random.fold_in(key, 2), lambda: key),
        )

    assert_draws_agree(draw)


@pytest.mark.thorough
def test_gradients_through_noise_and_dropout_with_padding():
    def run(w, x):
        def cell(x, state):
            h, (key, a, b) = state[0], random.split(state[1], 3)
            h = jnp.tanh(h @ w + x) * random.bernoulli(a, 0.8, (6,)) + h * random.normal(b, (6,))
            return (h, a), (h, key)

        return nnjax.scan(cell, x, (jnp.ones((3, 6)), KEYS), lengths=np.array([4, 0, 2]))

    kernels.assert_agree(with_gradients(run), normal(0, 6, 6), normal(1, 3, 4, 6))


@pytest.mark.thorough
def test_xla_draws_from_keys_in_x_what_the_kernel_cannot():
    def cell(key, h):
        a, b = random.split(key)
        return h, h / 2 + random.gamma(a, 2.0) + random.poisson(b, 3.0) + random.normal(b)

    keys, start = random.split(KEYS[0], (4, 3)), np.zeros(3, np.float32)
    assert_same(under("kernel", lambda k: ours(cell, k, start), keys), plain(cell, keys, start))


def test_keys_of_another_kind_are_an_obstacle_only_in_the_state():
    keys = random.split(random.key(0, impl="rbg"), (2, 3))
    with pytest.raises(NotImplementedError, match=r"key<rbg>.*test_keys\.py"):
        under("kernel", lambda: ours(lambda _, k: (0, random.fold_in(k, 1)), keys, keys[0]))

    def cell(key, h):
        return h, h + random.key_data(key)[0]

    start = np.zeros(3, np.uint32)
    assert_same(under("kernel", lambda: ours(cell, keys, start)), plain(cell, keys, start))
