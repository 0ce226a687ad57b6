"""Weights that a step uses inside branches and inner loops, against a plain `lax.scan`."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, sweep, sweep_product
from jax import lax
from kernels import assert_same, under
from plain_scan import plain_scan

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")
H, LAYERS = 12, 10
WEIGHTS = {
    "w": normal(0, H, H) / 4,
    "u": normal(1, H, H) / 4,
    "b": normal(2, H),
    "stack": normal(3, LAYERS, H, H) / 4,
    "biases": normal(4, LAYERS, H),
    "table": normal(5, 7, H),
    "filter": normal(6, 3, 3, 3) / 3,
}
X, STATE = normal(7, 3, 5, H), normal(8, 3, H)


def layer(p, x, h):
    return jnp.tanh(p["w"] @ h + x @ p["u"] + p["b"])


def branch(p, x, h):
    return lax.cond(x[0] > 0, lambda: layer(p, x, h), lambda: h)


def experts(p, x, h):
    def expert(i):
        return lambda: jnp.tanh(p["stack"][i].T @ h + p["biases"][i]) * x

    return lax.switch((x[0] * 2).astype(int), [*map(expert, range(3))])


def short_loop(p, x, h):
    return lax.fori_loop(0, 2, lambda i, h: jnp.tanh(p["stack"][i] @ h + x), h)


def long_loop(p, x, h):
    return lax.fori_loop(0, 20, lambda i, h: h + layer(p, x, h) / (9 + i), h)


def counted_layers(p, x, h):
    return lax.fori_loop(
        0, LAYERS, lambda i, h: jnp.tanh(p["stack"][i] @ h + p["biases"][i]), h + x
    )


def stacked_layers(p, x, h):
    def turn(h, own):
        return jnp.tanh(h @ own[0] + own[1] * x), h

    h, all_of_them = lax.scan(turn, h, (p["stack"], p["biases"]), reverse=True)
    return h + all_of_them.mean(0)


def tangent_arrives_late(p, x, h):
    def turn(pair, _):
        return (pair[1], jnp.tanh(p["w"] @ pair[0] + h)), ()

    return lax.scan(turn, (jnp.zeros(H), jnp.ones(H)), length=9)[0][0] + x


def branch_in_loop(p, x, h):
    return lax.fori_loop(0, 9, lambda i, h: branch(p, jnp.roll(x, i), h), h)


def loop_in_branch(p, x, h):
    return lax.cond(x[1] > 0, lambda: counted_layers(p, x, h), lambda: branch(p, x, h))


def calls_in_branch(p, x, h):
    f = jax.checkpoint(jax.jit(lambda p, h: jax.nn.relu(p["w"] @ jax.nn.softplus(h))))
    return lax.cond(x[0] > 0, f, lambda p, h: h + x, p, h)


def embedding_in_branch(p, x, h):
    return lax.cond(x[0] > 0, lambda: jnp.tanh(p["table"][h.argmax() % 7] + h), lambda: h * x)


def convolution_in_loop(p, x, h):
    def turn(_, h):
        return jnp.tanh(lax.conv(h, p["filter"], [1], "SAME"))

    return lax.fori_loop(0, 2, turn, (h + x).reshape(1, 3, 4)).ravel()


def work_on_weights(p, x, h):
    def taken():
        return jnp.tanh((p["w"] / jnp.linalg.norm(p["w"], axis=0)) @ h * jnp.exp(p["b"]))

    return lax.cond(x[0] > 0, taken, lambda: h + x)


def singular_where_not_taken(p, x, h):
    def never():
        return (jnp.sqrt(p["w"]).T * 2) @ h + jnp.log(p["b"])

    def sometimes():
        return jnp.tanh(p["u"] @ jnp.sqrt(x + 1.5) + h)

    h = lax.fori_loop(0, 2, lambda _, h: lax.cond(x[0] > 99, never, lambda: h), h)
    return lax.cond(x.min() > -1.5, sometimes, lambda: h)


def keys_in_loop(p, x, h):
    def turn(state, _):
        key, own = jax.random.split(state[0])
        return (key, branch(p, jax.random.normal(own, x.shape), state[1])), ()

    key = jax.random.fold_in(jax.random.key(0), (x[0] * 100).astype(int))
    return lax.scan(turn, (key, h + x), length=9, unroll=2)[0][1]


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + abs(v)) ** 2,))


def surrogate_in_branch(p, x, h):
    return lax.cond(x[0] > 0, lambda: h / 2 + p["w"] @ spike(h) + x, lambda: h)


def constants_from_branch(p, x, h):
    a, b, c = lax.cond(x[0] > 0, lambda: (p["b"], 1.0, 3), lambda: (p["w"] @ h, jnp.floor(h[0]), 4))
    return jnp.tanh(a * b / c + x)


def one_operand_twice(p, x, h):
    a, _ = lax.cond(x[0] > 0, lambda a, b: (jnp.tanh(a * b), a), lambda a, b: (b, b), h, h)
    (_, b), _ = lax.scan(lambda pair, z: ((pair[1] * h / 3, pair[0] + z), ()), (h, h), h)
    return jnp.tanh(a + b * p["b"])


def singular_in_some_layers(p, x, h):
    def turn(i, h):
        def taken():
            return jnp.tanh(p["stack"][i] @ h * jnp.sqrt(p["biases"][i, 0]) + x)

        return lax.cond(p["biases"][i, 0] > 0, taken, lambda: h)

    return lax.fori_loop(0, LAYERS, turn, h)


@jax.custom_vjp
def clipped(v):
    return v


clipped.defvjp(lambda v: (v, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def clips_at_each_turn(p, x, h):
    z = layer(p, x, h)
    return lax.fori_loop(0, 9, lambda _, a: jnp.tanh(a + clipped(z)), h)


def no_turns(p, x, h):
    h, ys = lax.scan(lambda h, _: (layer(p, h, h), h), layer(p, x, h), length=0)
    return h + ys.sum(0)


CELLS = [
    *(singular_in_some_layers, clips_at_each_turn, no_turns),
    *(keys_in_loop, surrogate_in_branch, constants_from_branch, one_operand_twice),
    *(branch, experts, short_loop, long_loop, counted_layers, stacked_layers),
    *(tangent_arrives_late, branch_in_loop, loop_in_branch, calls_in_branch, embedding_in_branch),
    *(convolution_in_loop, work_on_weights, singular_where_not_taken),
]


def loss(scan, cell, p, x, h, **options):
    def step(x, h):
        return (h := cell(p, x, h)), h

    y, last = scan(step, x, h, batch_ndim=1, **options)
    return jnp.sin(y).sum() + last.sum()


def row_by_row(step, x, h, *, batch_ndim, lengths=None, **options):
    """A reference that avoids `vmap`, which would also run the branches that are not taken."""

    def row(given):
        return plain_scan(step, *given[:2], batch_ndim=0, lengths=given[2], **options)

    return lax.map(row, (x, h, lengths))


def gradient(f):
    return jax.grad(f, (0, 1, 2))


def tangent(f):
    return lambda *a: jax.jvp(f, a, jax.tree.map(jnp.cos, a))


def second_order(f):
    return gradient(lambda *a: sum(jnp.sin(g).sum() for g in jax.tree.leaves(gradient(f)(*a))) / 99)


def per_example(f):
    return lambda p, x, h: jax.vmap(gradient(f), (None, 0, 0))(p, x[:, None], h[:, None])


def ensemble(f):
    def both(p, x, h):
        members = jax.tree.map(lambda w: jnp.stack([w, w / 2]), p)
        return jax.vmap(f, (0, None, None))(members, x, h).sum()

    return gradient(both)


def check(cell, transform, implementation="kernel", **options):
    ours, plain = (
        transform(functools.partial(loss, scan, cell, **options))
        for scan in (nnjax.scan, row_by_row)
    )
    expected = jax.jit(plain)(WEIGHTS, X, STATE)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(expected))
    assert_same(under(implementation, ours, WEIGHTS, X, STATE), expected)


@pytest.mark.parametrize("cell", sweep(CELLS, branch, stacked_layers))
def test_gradients(cell):
    check(cell, gradient)


@pytest.mark.parametrize(
    ("cell", "transform"),
    sweep_product(
        [branch, counted_layers, singular_where_not_taken],
        [tangent, second_order, per_example, ensemble],
        plain=[],
        every=3,
    ),
)
def test_other_transformations(cell, transform):
    check(cell, transform)


@pytest.mark.parametrize(
    ("cell", "implementation"),
    sweep_product([work_on_weights, branch_in_loop], ["kernel", "scan"], plain=[], every=2),
)
def test_with_padding(cell, implementation):
    check(cell, gradient, implementation, lengths=np.array([5, 0, 3]), reverse=True)


@pytest.mark.thorough
def test_under_shard_map_with_a_branch_that_only_one_device_takes():
    cell = work_on_weights
    f = functools.partial(loss, nnjax.scan, cell)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("batch"), jax.P("batch")), out_specs=jax.P())
    def sharded(*arguments):
        return lax.psum(f(*arguments), "batch")

    arguments = WEIGHTS, np.concatenate([-abs(X), X]) / 4, np.concatenate([STATE, STATE])
    expected = jax.jit(gradient(functools.partial(loss, row_by_row, cell)))(*arguments)
    assert expected[0]["w"].any()
    assert_same(under("kernel", gradient(sharded), *arguments), expected)


@pytest.mark.thorough
def test_forward_mode_through_a_while_loop():
    def cell(p, x, h):
        def turn(state):
            return state[0] + 0.7, layer(p, x, state[1])

        return lax.while_loop(lambda state: state[0] < 1, turn, (x[0], h))[1]

    check(cell, tangent)


@pytest.mark.parametrize("cell", sweep(CELLS, loop_in_branch))
def test_no_loop_holds_anything_of_a_matrixs_size_for_a_row(cell):
    jaxpr = jax.make_jaxpr(jax.grad(functools.partial(loss, nnjax.scan, cell)))(WEIGHTS, X, STATE)
    loops = [e for e in helpers.equations(jaxpr) if e.primitive.name == "row_scan"]
    assert len(loops) == 2
    assert all(v.aval.shape[-2:] != (H, H) for loop in loops for v in loop.outvars)
