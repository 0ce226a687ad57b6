"""The contents of an excluded step reach no derivative, on any path or at any order.

The reference is a Python loop over only the included steps.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import layer, normal, sweep, sweep_product
from jax import lax
from jax.sharding import PartitionSpec as P
from kernels import assert_same, under

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")
WEIGHTS = {"w": normal(0, 4, 3), "u": normal(1, 4, 4) / 2, "g": normal(2, 3), "e": normal(3, 5, 3)}
MASK = np.array([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]], bool)


def unit(v):
    return v / jnp.linalg.norm(v)


def plain(p, x, h):
    """A step that is singular where x or h is zero, and NaN for an id that is out of range."""
    features, token = x
    z = p["g"] * unit(features) + jnp.take(p["e"], token, axis=0)
    return jnp.tanh(p["w"] @ z + p["u"] @ unit(h))


def with_a_callback(p, x, h):
    jax.debug.callback(lambda h: None, h)
    return plain(p, x, h)


STEPS = {
    "plain": plain,
    "cond": lambda p, x, h: lax.cond(h[0] > 0, lambda: plain(p, x, h), lambda: -plain(p, x, h)),
    "fori_loop": lambda p, x, h: lax.fori_loop(0, 2, lambda _, h: plain(p, x, h), h),
    "callback": with_a_callback,
}


def data(mask):
    """Zeros, NaN and -100 pad the inputs, and a row that takes no step holds a singular state."""
    features, tokens = normal(4, *mask.shape, 3), np.arange(mask.size).reshape(mask.shape) % 5
    features[~mask], tokens[~mask] = 0, -100
    features[..., -1, :][~mask[..., -1]] = np.nan
    return (features, tokens.astype(np.int32)), normal(5, len(mask), 4) * mask.any(1)[:, None]


def by_hand(step, p, x, h, mask, reverse=False):
    total = 0.0
    for row, included in enumerate(mask):
        now = h[row]
        for t in np.flatnonzero(included)[:: -1 if reverse else 1]:
            now = step(p, (x[0][row, t], x[1][row, t]), now)
            total += jnp.sin(now).sum()
    return total


def scanned(step, p, x, h, mask, **options):
    def cell(x, h):
        return (step(p, x, h),) * 2

    return jnp.sin(nnjax.scan(cell, x, h, mask=mask, **options)[0]).sum()


def first_order(loss):
    return jax.grad(loss, (0, 1, 2))


def second_order(loss):
    def squared(*arguments):
        return sum((g**2).sum() for g in jax.tree.leaves(first_order(loss)(*arguments)))

    return first_order(squared)


def gradient_of_a_tangent(loss):
    """The tangent of the padding is NaN too."""
    return first_order(lambda *arguments: jax.jvp(loss, arguments, arguments)[1])


def compare(derivative, ours, step, mask, implementation="auto", reverse=False):
    (features, tokens), h = data(mask)

    def of(f):
        return derivative(lambda p, features, h: f(step, p, (features, tokens), h, mask))

    expected = jax.jit(of(functools.partial(by_hand, reverse=reverse)))(WEIGHTS, features, h)
    assert_same(under(implementation, of(ours), WEIGHTS, features, h), expected)


@pytest.mark.parametrize(
    ("name", "derivative", "implementation"),
    sweep_product(
        STEPS,
        [first_order, second_order, gradient_of_a_tangent],
        ["auto", "scan"],
        plain=[("plain", second_order, "auto"), ("cond", first_order, "auto")],
        every=2,
    ),
)
def test_every_path_and_order(name, derivative, implementation):
    compare(derivative, scanned, STEPS[name], MASK, implementation)


@pytest.mark.thorough
@pytest.mark.parametrize("checkpoint", [None, 3])
def test_in_reverse_and_with_checkpoints(checkpoint):
    ours = functools.partial(scanned, reverse=True, checkpoint=checkpoint)
    compare(first_order, ours, STEPS["cond"], MASK, reverse=True)


@pytest.mark.parametrize("name", sweep(STEPS, "callback"))
def test_no_step_at_all_where_every_fixed_value_is_singular(name):
    def step(p, x, h):
        return STEPS[name](p, (x[0] * (1 - x[0]), x[1]), h)

    compare(first_order, scanned, step, MASK & False)


@pytest.mark.parametrize("name", sweep(["cond", "callback"]))
def test_under_vmap_with_a_row_that_takes_no_step(name):
    def ours(step, p, x, h, mask):
        return jax.vmap(functools.partial(scanned, step, p))(x, h, mask).sum()

    compare(first_order, ours, STEPS[name], MASK)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_with_a_device_that_takes_no_step(kind):
    mesh, mask = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,)), MASK[:2]

    def local(step, *arguments):
        return lax.psum(scanned(step, *arguments), "d")

    def ours(step, p, *rows):
        rows = jax.sharding.reshard(rows, P("d"))
        if kind == "explicit":
            return scanned(step, p, *rows)
        specs = P(), P("d"), P("d"), P("d")
        return jax.shard_map(functools.partial(local, step), in_specs=specs, out_specs=P())(
            p, *rows
        )

    def step(p, x, h):
        """JAX cannot look up ids that are sharded explicitly."""
        return STEPS["fori_loop"](p, (x[0], 0), h)

    with jax.set_mesh(mesh):
        compare(first_order, ours, step, mask)


@pytest.mark.parametrize(
    ("name", "derivative"),
    sweep_product(["plain", "cond"], [first_order, second_order], plain=[("plain", first_order)]),
)
@pytest.mark.parametrize(
    "included", sweep([(False, True, False), (False,) * 3], (False, True, False))
)
def test_a_single_step(name, derivative, included):
    def ours(step, p, x, h, mask):
        def cell(x, h):
            return (step(p, x, h),) * 2

        y, _ = nnjax.step([cell], jax.tree.map(lambda a: a[:, 0], x), [h], mask=mask[:, 0])
        return jnp.sin(y).sum()

    compare(derivative, ours, STEPS[name], np.array(included)[:, None])


@pytest.mark.parametrize("filler", sweep([0, np.nan], 0))
@pytest.mark.parametrize("derivative", sweep([first_order, second_order], first_order))
def test_the_consts_of_a_row_that_takes_no_step(filler, derivative, implementation):
    def loss(mask, p, x, table):
        def cell(x, state):
            h, table = state
            h = jnp.tanh(h + p["w"] @ unit(table[0]) / table.sum() + table @ x)
            return h, (h, table)

        return jnp.sin(nnjax.scan(cell, x, (np.ones((len(x), 4), "f"), table), mask=mask)[0]).sum()

    x, table, running = normal(0, 3, 4, 3), abs(normal(1, 3, 4, 3)), np.array([0, 2])
    table[1] = filler
    actual = jax.jit(derivative(functools.partial(loss, MASK)))(WEIGHTS, x, table)

    def without_it(p, x, table):
        return loss(MASK[running], p, x[running], table[running])

    assert_same(actual, jax.jit(derivative(without_it))(WEIGHTS, x, table))


@pytest.mark.thorough
def test_one_examples_nan_stays_out_of_the_others_gradients():
    (features, tokens), h = data(MASK)
    features[0] = np.nan
    gradient = jax.grad(functools.partial(scanned, STEPS["fori_loop"]))
    each = jax.jit(jax.vmap(gradient, (None, 0, 0, 0)))(WEIGHTS, (features, tokens), h, MASK)
    assert np.isnan(each["w"]).any((1, 2)).tolist() == [True, False, False]


def test_an_excluded_step_does_not_write_to_a_ref():
    total = jax.new_ref(np.float32(0))

    def cell(x, h):
        total[...] += x
        return x, h

    nnjax.scan(cell, np.float32([5, 1, 7, 7]), (), batch_ndim=0, lengths=2)
    assert total[...] == 6


def test_a_built_in_step_whose_excluded_row_holds_nan():
    params, x, h = layer("gru"), normal(0, 2, 3), normal(1, 2, 4)
    x[1], h[1] = np.nan, np.nan

    def gradient(x, h, **options):
        return jax.grad(lambda p: nnjax.step([p], x, [h], **options)[0].sum())(params)

    assert_same(gradient(x, h, mask=np.array([True, False])), gradient(x[0], h[0]))
