"""`scan` with a user's cell, against JAX's own derivative of a loop in Python."""

import functools
import re

import cells
import equinox as eqx
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from flax_nnx import needs_nnx, nnx
from helpers import assert_close, layer, normal, random_state
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from kernels import assert_same, under, with_gradients

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")
STRICT = "kernel" if jax.default_backend() in ("cpu", "gpu") else "auto"
KEY = jax.random.key(0)
MASK = np.array([[1, 0, 1, 1, 0], [0, 1, 0, 0, 0]], bool)
RESET = np.array([[0, 1, 0, 0, 0], [0, 0, 0, 1, 1]], bool)


def by_hand(cell, x, state, *, mask, reset, fresh, reverse=False):
    """A reference that loops over rows and steps in Python, and reads no excluded input."""
    cell, rows = jax.jit(cell), []
    for row, (included, cuts) in enumerate(zip(mask, reset, strict=True)):
        now, time = jax.tree.map(lambda a, row=row: a[row], state), len(included)
        ys = [jax.tree.map(jnp.zeros_like, jax.eval_shape(cell, x[0, 0], now)[0])] * time
        for t in reversed(range(time)) if reverse else range(time):
            if t + reverse < time and cuts[t + reverse]:
                now = fresh
            if included[t]:
                ys[t], now = cell(x[row, t], now)
        rows.append((jax.tree.map(lambda *a: jnp.stack(a), *ys), now))
    return jax.tree.map(lambda *a: jnp.stack(a), *rows)


QUICK = (
    "a_matrix_used_twice",
    "operands_made_in_the_step",
    "custom_jvp",
    "broadcast_matrices",
    "singular_at_zero",
    "singular_with_a_cond",
)


@pytest.mark.parametrize(
    ("name", "reverse"),
    helpers.sweep_product(
        cells.CASES, [False, True], plain=[(n, n == "custom_jvp") for n in QUICK], every=2
    ),
)
def test_values_and_gradients_with_nan_in_the_padding(name, reverse):
    case = cells.CASES[name]
    weights, x, state = case.arguments(2, 5, batch=(2,))
    x[~MASK] = np.nan
    arguments = weights, x, state, tuple(a[0] / 2 for a in state)
    options = {"mask": MASK, "reset": RESET, "reverse": reverse}

    @with_gradients
    def ours(weights, x, state, fresh):
        cell, checkpoint = functools.partial(case.cell, weights), 2 if reverse else None
        more = {"batch_ndim": 1, "checkpoint": checkpoint, "reset_state": fresh}
        return nnjax.scan(cell, x, state, **options, **more)

    @with_gradients
    def theirs(weights, x, state, fresh):
        return by_hand(functools.partial(case.cell, weights), x, state, fresh=fresh, **options)

    expected = jax.jit(theirs)(*arguments)
    assert_same(
        under(STRICT if name in cells.ON_THE_KERNEL else "auto", ours, *arguments), expected
    )
    if helpers.is_thorough():
        assert_same(under("scan", ours, *arguments), expected)


@pytest.mark.parametrize(
    "name", helpers.sweep(["a_matrix_used_twice", "custom_jvp", "norms", "cond"], "custom_jvp")
)
def test_second_derivatives(name):
    case, everywhere = cells.CASES[name], np.ones((2, 3), bool)
    weights, x, state = case.arguments(2, 3, batch=(2,))

    def second(scan):
        def loss(weights):
            return jnp.sin(scan(functools.partial(case.cell, weights), x, state)[1][0]).sum()

        return jax.jit(jax.grad(lambda w: (jax.grad(loss)(w)["r"] ** 2).sum()))(weights)

    plain = functools.partial(by_hand, mask=everywhere, reset=~everywhere, fresh=None)
    assert_same(second(nnjax.scan), second(plain))


def test_a_state_that_does_not_move_gets_no_tangent():
    def cell(w, x, state):
        h, moment = state
        h = jnp.tanh(w @ (x / (jnp.sqrt(moment) + 1)) + h)
        return h, (h, 0.9 * moment + x * x)

    w, state = normal(0, 4, 3), (np.zeros(4, np.float32), np.zeros(3, np.float32))

    def tangent(scan):
        return jax.jit(lambda w: jax.jvp(lambda w: scan(functools.partial(cell, w)), (w,), (w,)))(w)

    ours = tangent(lambda cell: nnjax.scan(cell, X[0], state))
    assert_same(
        ours, tangent(lambda cell: jax.lax.scan(lambda s, x: cell(x, s)[::-1], state, X[0])[::-1])
    )


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["custom_vjp_of_weights_and_input", "singular_with_a_cond"])
def test_the_gradient_of_a_vmap_over_weights(name):
    case = cells.CASES[name]
    weights, x, state = case.arguments(2, 5, batch=(2,))
    members = jax.tree.map(lambda a: np.stack([a, a / 2]), weights)

    def f(weights):
        return nnjax.scan(functools.partial(case.cell, weights), x, state, mask=MASK)

    assert_same(
        jax.jit(with_gradients(jax.vmap(f)))(members), jax.jit(jax.vmap(with_gradients(f)))(members)
    )


class Leaky(eqx.Module):
    w: jax.Array
    r: jax.Array
    start: jax.Array

    def zero_state(self):
        return {"h": self.start}

    def __call__(self, x, state):
        h = 0.5 * state["h"] + jnp.tanh(self.w @ x + self.r @ state["h"])
        return h, {"h": h}


def leaky(inputs=3, units=4):
    return Leaky(
        *jax.device_put([normal(0, units, inputs), normal(1, units, units) / 2, normal(2, units)])
    )


X = normal(3, 2, 5, 3)


def test_zero_state_starts_a_module_and_follows_a_reset():
    def theirs(cell):
        state = {"h": jnp.stack([cell.start] * 2)}
        return by_hand(
            lambda *a: cell(*a), X, state, mask=MASK, reset=RESET, fresh=cell.zero_state()
        )

    ours = with_gradients(lambda cell: nnjax.scan(cell, X, mask=MASK, reset=RESET))
    assert_same(jax.jit(ours)(leaky()), jax.jit(with_gradients(theirs))(leaky()))


def test_pytrees_of_any_rank_and_dtype():
    def cell(x, state):
        count = state["count"] + x["token"] * x["flag"]
        return (count, x["image"].T * state["scale"]), state | {"count": count}

    tokens, flags = np.arange(24, dtype=np.int32).reshape(4, 3, 2), normal(0, 4, 3, 2) > 0
    x = {"token": tokens, "flag": flags, "image": normal(1, 4, 3, 2, 5, 6).astype(np.float16)}
    state = {"count": np.zeros((3, 2), np.int32), "scale": np.full((3, 2), 2, np.float16)}
    with nnjax.implementation(STRICT):
        (counts, images), last = nnjax.scan(cell, x, state, batch_ndim=2, time_major=True)
    assert_same((counts, last["count"]), ((tokens * flags).cumsum(0, np.int32), counts[-1]))
    np.testing.assert_array_equal(images, 2 * x["image"].swapaxes(-1, -2), strict=True)


@pytest.mark.parametrize("checkpoint", [None, *helpers.thorough(2)])
def test_keys_in_x_keep_a_cell_on_the_kernel(checkpoint):
    def zoneout(w, x, h):
        h = jnp.where(jax.random.bernoulli(x[1], 0.5, h.shape), h, jnp.tanh(w @ x[0] + h))
        return h, h

    keys, h = jax.random.split(KEY, (2, 5)), normal(0, 2, 4)

    def ours(w):
        return nnjax.scan(functools.partial(zoneout, w), (X, keys), h, checkpoint=checkpoint)

    def theirs(w):
        row = functools.partial(jax.lax.scan, lambda h, x: zoneout(w, x, h))
        return jax.vmap(row)(h, (X, keys))[::-1]

    w = normal(1, 4, 3)
    assert_same(under(STRICT, with_gradients(ours), w), jax.jit(with_gradients(theirs))(w))


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_a_key_in_the_state_outlives_a_reset(key):
    def cell(_, state):
        key, draw = jax.random.split(state[0])
        return state[1] + jax.random.normal(draw), (key, state[1] + 1)

    state = jax.random.split(key, 2), np.zeros(2, np.float32)
    y, _ = nnjax.scan(cell, X, state)
    cut, _ = nnjax.scan(cell, X, state, reset=np.ones((2, 5), bool), lengths=np.array([5, 5]))
    assert_close(cut, y - np.arange(5))


def test_a_pair_of_counters_is_no_key():
    y, _ = nnjax.scan(lambda _, n: (n, n + 1), X, np.ones((2, 2), np.uint32), reset=RESET)
    assert y[..., 0].tolist() == [[1, 0, 1, 2, 3], [1, 2, 3, 0, 0]]


def test_token_ids_with_as_many_rows_as_steps_need_batch_ndim():
    table, ids, h = jnp.asarray(normal(0, 9, 5)), np.arange(9).reshape(3, 3), normal(1, 3, 5)

    def cell(i, h):
        return (h + table[i],) * 2

    with pytest.raises(ValueError, match="batch_ndim=1 if it holds one token id for each step"):
        nnjax.scan(cell, ids, h)
    assert_close(nnjax.scan(cell, ids, h, batch_ndim=1)[1], h + np.asarray(table)[ids].sum(1))
    with pytest.raises(ValueError, match=r"For token ids.*batch_ndim=1.*x\[\.\.\., None\]"):
        nnjax.scan(cell, ids[:2], h[:2], lengths=np.array([1, 2]))


@pytest.mark.thorough
def test_a_cell_that_calls_a_built_in_one():
    params, state = layer("lstm_everything"), random_state(layer("lstm_everything"), 2)

    def ours(params):
        return nnjax.scan(functools.partial(nnjax.lstm_cell, params), X, state)

    expected = jax.jit(with_gradients(lambda params: nnjax.lstm(params, X, state)))(params)
    assert_same(under(STRICT, with_gradients(ours), params), expected)
    assert_same(nnjax.scan(params, X, state), expected[1])


@pytest.mark.parametrize(
    "kind", [linen.OptimizedLSTMCell, *helpers.thorough(linen.GRUCell, linen.MGUCell)]
)
def test_linen_cells(kind):
    rnn = linen.RNN(kind(4), return_carry=True)
    variables = jax.jit(rnn.init)(KEY, X)

    def ours(variables):
        cell = kind(4).bind({"params": variables["params"]["cell"]})
        return nnjax.scan(cell, X, cell.initialize_carry(KEY, (2, 3)))

    expected = jax.jit(with_gradients(lambda v: rnn.apply(v, X)[::-1]))(variables)
    assert_same(under(STRICT, with_gradients(ours), variables), expected)


@needs_nnx
def test_nnx_cells():
    cell, h = nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)), normal(0, 2, 4)
    ours = nnx.grad(lambda cell: jnp.sin(nnjax.scan(cell, X, h)[0]).sum())(cell)
    theirs = nnx.grad(lambda rnn: jnp.sin(rnn(X, initial_carry=h)).sum())(nnx.RNN(cell))
    assert_close(ours, theirs)


def test_mixed_with_built_in_cells():
    layers, lengths = [(leaky(), layer("gru")), layer("lstm", 8), leaky(4, 2)], np.array([5, 3])
    y, states = nnjax.stack(layers, X, lengths=lengths)
    both = [nnjax.scan(c, X, lengths=lengths, reverse=bool(i)) for i, c in enumerate(layers[0])]
    middle = nnjax.lstm(layers[1], jnp.concatenate([both[0][0], both[1][0]], -1), lengths=lengths)
    last = nnjax.scan(layers[2], middle[0], lengths=lengths)
    assert_same((y, states), (last[0], [(both[0][1], both[1][1]), middle[1], last[1]]))
    assert_same(nnjax.bidirectional(*layers[0], X, lengths=lengths)[1], states[0])
    assert jax.tree.structure(nnjax.zero_state(layers, 2)) == jax.tree.structure(states)


def test_steps_equal_a_stack():
    layers = [leaky(), layer("gru", 4)]
    fresh = [{"h": normal(0, 4)}, normal(1, 4)]
    expected = nnjax.stack(layers, X, mask=MASK, reset=RESET, reset_state=fresh)
    step, states, ys = jax.jit(nnjax.step), nnjax.zero_state(layers, 2), []
    for t in range(5):
        y, states = step(
            layers, X[:, t], states, mask=MASK[:, t], reset=RESET[:, t], reset_state=fresh
        )
        ys.append(y)
    assert_same((jnp.stack(ys, 1), states), expected)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "policy", helpers.sweep(["float32", "relaxed", "float16", "bfloat16"], "relaxed", "float16")
)
def test_a_policy_rounds_it_as_it_rounds_a_built_in_cell(policy):
    def own(p):
        def cell(x, h):
            h = jnp.tanh(p.bias + p.input_weights @ x + p.recurrent_weights @ h)
            return h, h

        return nnjax.scan(cell, X, np.zeros((2, 4), np.float32))

    params = layer("rnn")
    (gradient, actual), (expected_gradient, expected) = (
        jax.jit(with_gradients(nnjax.with_policy(f, policy)))(params)
        for f in (own, lambda p: nnjax.rnn(p, X))
    )
    assert_same(actual, expected)
    rounding = float(jnp.finfo(policy if "16" in policy else "float32").eps)
    assert_same(gradient, expected_gradient, max(1e-5, 2 * rounding))


@pytest.mark.parametrize("kind", helpers.sweep(["shard_map", "explicit", "auto"], "shard_map"))
def test_sharding(kind):
    f = with_gradients(
        lambda cell, x: nnjax.scan(cell, x, mask=x[..., 0] > -1, reset=x[..., 1] > 0)
    )
    expected = jax.jit(f)(leaky(), X)
    axis = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("batch",), (axis,), devices=jax.devices("cpu"))
    if kind == "shard_map":
        specs = P(), P("batch")
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=(specs, P("batch")))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(f)(leaky(), jax.device_put(X, P("batch"))), expected)


def test_eager_calls_compile_once_and_see_new_weights(compilations):
    def call(w):
        return nnjax.scan(lambda x, h: (jax.nn.relu(w @ x), h), X, ())[0]

    call(normal(0, 4, 3))
    compilations.clear()
    assert_close(call(normal(1, 4, 3)), np.maximum(X @ normal(1, 4, 3).T, 0))
    assert not compilations


def test_a_side_effect_happens_at_every_step():
    seen = []

    def cell(x, h):
        jax.debug.callback(seen.append, x)
        return h, h + x

    jax.block_until_ready(nnjax.scan(cell, np.arange(3.0, dtype=np.float32), 0.0))
    jax.effects_barrier()
    assert sorted(map(float, seen)) == [0, 1, 2]


H = {"h": normal(0, 2, 4)}
REFUSALS = {
    "state['h'] is float32[3]...float32[4]": (ValueError, lambda x, s: (x, {"h": x}), X, H, {}),
    "state['h'] is int32[4]...float32[4]": (
        *(TypeError, lambda x, s: (x, {"h": s["h"].astype(int)}), X, H, {}),
    ),
    "returns has the structure...['c'] is in only one": (
        *(TypeError, lambda x, s: (x, s | {"c": x}), X, H, {}),
    ),
    "must return a pair (y, state)...float32[3]": (TypeError, lambda x, s: x, X, H, {}),
    "state is None...no zero_state()": (ValueError, lambda x, s: (x, s), X, None, {}),
    "state['h'] has shape (2, 4)...batch shape (2, 5)...batch_ndim=2": (
        *(ValueError, lambda x, s: (x, s), X, H, {"batch_ndim": 2}),
    ),
    "x[1] has shape (2, 4)...start with (2, 5)": (ValueError, leaky(), (X, H["h"]), None, {}),
    "x has no time axis...batch_ndim=3": (ValueError, leaky(), X, None, {"batch_ndim": 3}),
    "lengths has shape (2,)...batch_ndim=0": (
        *(ValueError, leaky(), X[..., 0], None, {"lengths": np.array([1, 2])}),
    ),
    "one row and one step, with x = float32[5, 3]...batch_ndim=0": (
        *(TypeError, leaky(), X, None, {"batch_ndim": 0}),
    ),
    "state['h'] has shape (3, 4)...(2, 4)": (ValueError, leaky(), X, {"h": normal(0, 3, 4)}, {}),
    "reset_state['h'] is float32[2, 4]...zero_state()": (
        *(ValueError, leaky(), X, None, {"reset_state": H}),
    ),
    "x['a'] must be an array": (TypeError, leaky(), {"a": "text"}, None, {}),
    "x holds no array": (ValueError, leaky(), None, None, {}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message):
    error, cell, x, state, options = REFUSALS[message]
    with pytest.raises(error, match=".*".join(map(re.escape, message.split("...")))):
        nnjax.scan(cell, x, state, **options)
