"""Linen modules that create their parameters at their first call, inside the operators."""

import contextlib
from collections.abc import Callable

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal, randomized

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY, X, H = jax.random.key(0), normal(0, 2, 5, 3), normal(1, 2, 4)


class Compact(linen.Module):
    body: Callable

    @linen.compact
    def __call__(self, x):
        return self.body(x)


class Decay(linen.Module):
    """Its `setup` keeps a value that it computes from a parameter."""

    def setup(self):
        self.rate = jax.nn.sigmoid(self.param("logit", linen.initializers.normal(1.0), (4,)))

    def __call__(self, h):
        return self.rate * h


class SetupCell(linen.RNNCellBase):
    features: int
    num_feature_axes = 1

    def setup(self):
        self.dense, self.decay = linen.Dense(self.features), Decay()

    def __call__(self, carry, x):
        return (jnp.tanh(self.dense(x) + self.decay(carry)),) * 2

    def initialize_carry(self, key, shape):
        return jnp.zeros((*shape[:-1], self.features))


def rnn(cell, x, h=H, **options):
    return linen.RNN(cell, keep_order=True, **options)(x, initial_carry=h)


def both_ways(fw, bw, x):
    return jnp.concatenate([rnn(fw, x), rnn(bw, x, reverse=True)], -1)


# Each operator, and the same in Flax alone.
OPERATORS = {
    "scan": (lambda new, x: nnjax.scan(new(), x, H)[0], lambda new, x: rnn(new(), x)),
    "step": (
        lambda new, x: nnjax.step([new()], x[:, 0], [H])[0],
        lambda new, x: rnn(new(), x[:, :1])[:, 0],
    ),
    "bidirectional": (
        lambda new, x: nnjax.bidirectional(new(), new(), x, (H, H))[0],
        lambda new, x: both_ways(new(), new(), x),
    ),
    "stack": (
        lambda new, x: nnjax.stack([(new(), new()), new()], x, [(H, H), H])[0],
        lambda new, x: (lambda y: rnn(new(), y))(both_ways(new(), new(), x)),
    ),
}
CELLS = {
    "compact": lambda: linen.GRUCell(4),
    "setup": lambda: SetupCell(4),
    "lifted": lambda: linen.remat(linen.SimpleCell)(4),
}


def assert_same_model(ours, theirs):
    def everything(model):
        def loss(variables, x):
            y = model.apply(variables, x)
            return jnp.sin(y).sum(), y

        def run(key, weights, x):
            return model.init_with_output(key, x), jax.grad(loss, (0, 1), has_aux=True)(weights, x)

        return jax.jit(run)(KEY, randomized(jax.eval_shape(model.init, KEY, X)), X)

    actual, expected = everything(ours), everything(theirs)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("operator", "cell"),
    helpers.sweep_product(OPERATORS, CELLS, plain=[("bidirectional", "setup")]),
)
def test_parameters_values_and_gradients_are_flaxs(operator, cell):
    assert_same_model(*(Compact(lambda x, f=f: f(CELLS[cell], x)) for f in OPERATORS[operator]))


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_tracer_leaks(operator):
    model = Compact(lambda x: OPERATORS[operator][0](CELLS["lifted"], x))
    assert jax.tree.leaves(jax.eval_shape(model.init, KEY, X))


@pytest.mark.parametrize("context", ["plain", *helpers.thorough("scan", "policy")])
def test_an_eager_init_returns_arrays(context):
    def body(x):
        return nnjax.scan(linen.SimpleCell(4), x, H)[0]

    model = Compact(nnjax.with_policy(body, "bfloat16") if context == "policy" else body)
    with nnjax.implementation("scan") if context == "scan" else contextlib.nullcontext():
        variables = model.init(KEY, X)
    expected = Compact(lambda x: rnn(linen.SimpleCell(4), x)).init(KEY, X)
    assert_close(variables, expected, atol=0, rtol=0)


@pytest.mark.thorough
def test_an_lstm_cell_and_its_carry():
    carry = H, -H
    ours = Compact(lambda x: nnjax.scan(linen.OptimizedLSTMCell(4), x, carry)[0])
    assert_same_model(ours, Compact(lambda x: rnn(linen.OptimizedLSTMCell(4), x, carry)))


def by_hand(cell, x, h):
    ys = []
    for t in range(x.shape[1]):
        y, h = cell(x[:, t], h)
        ys.append(y)
    return jnp.stack(ys, 1), h


class ClosureInCompact(linen.Module):
    scan: Callable

    @linen.compact
    def __call__(self, x):
        dense, decay = linen.Dense(4), Decay()
        y, _ = self.scan(lambda x, h: (jnp.tanh(dense(x) + decay(h)),) * 2, x, H)
        return linen.Dense(2)(y)


class MethodAfterSetup(linen.Module):
    scan: Callable

    def setup(self):
        self.dense, self.decay = linen.Dense(4), Decay()

    def cell(self, x, h):
        return (jnp.tanh(self.dense(x) + self.decay(h)),) * 2

    def __call__(self, x):
        return self.scan(self.cell, x, H)[0]


@pytest.mark.parametrize("model", [ClosureInCompact, *helpers.thorough(MethodAfterSetup)])
def test_a_function_that_calls_modules(model):
    assert_same_model(model(nnjax.scan), model(by_hand))


@pytest.mark.thorough
def test_an_ensemble_under_vmap():
    ours, theirs = (Compact(lambda x, f=f: f(CELLS["compact"], x)) for f in OPERATORS["scan"])
    keys = jax.random.split(KEY, 3)
    assert_close(*(jax.jit(jax.vmap(m.init, (0, None)))(keys, X) for m in (ours, theirs)))


@pytest.mark.thorough
def test_init_adds_no_side_effect():
    seen = []

    def cell(x, h):
        jax.debug.callback(seen.append, x)
        return h, h + x

    Compact(lambda x: nnjax.scan(cell, x, 0.0)).init(KEY, np.arange(3, dtype=np.float32))
    jax.effects_barrier()
    assert sorted(map(float, seen)) == [0, 1, 2]


class Remembering(linen.Module):
    @linen.compact
    def __call__(self, x, h):
        self.variable("cache", "x", lambda: x)
        return h, h


def failing(x, h):
    raise ValueError("the cell's own")


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda: lambda x, h: (linen.Dense(4)(x), h), "cell makes a new linen module.*outside"),
        (Remembering, "cell stores a value that depends on x or the state"),
        (lambda: failing, "the cell's own"),
    ],
)
def test_refused(new, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(Compact(lambda x: nnjax.scan(new(), x, H)).init, KEY, X)


DRAWS = {
    "plain": lambda dropout, x: dropout(x),
    "in a loop": lambda dropout, x: jax.lax.fori_loop(0, 2, lambda _, x: dropout(x), x),
    "gamma": lambda dropout, x: jax.random.gamma(dropout.make_rng("dropout"), abs(x)),
}


@pytest.mark.parametrize("stream", ["dropout", "params"])
@pytest.mark.parametrize("draw", helpers.sweep(DRAWS, "plain"))
def test_linens_keys_cannot_give_every_step_the_same_draw(draw, stream):
    def body(x):
        dropout = linen.Dropout(0.5, deterministic=False)
        return nnjax.scan(lambda x, h: (DRAWS[draw](dropout, x), h), x, H)

    with pytest.raises(ValueError, match=r"cell takes a PRNG key from linen's make_rng.*rng=key"):
        Compact(body).apply({}, X, rngs={stream: KEY})


def test_a_dropout_with_keys_from_x_has_a_mask_for_each_step():
    def body(x):
        dropout, decay = linen.Dropout(0.5, deterministic=False), linen.jit(Decay)()
        keys = jax.random.split(dropout.make_rng("dropout"), x.shape[:2])
        return nnjax.scan(lambda x, h: (dropout(x[0], rng=x[1]), decay(h)), (x, keys), H)[0]

    y, _ = Compact(body).init_with_output({"params": KEY, "dropout": KEY}, np.ones((2, 5, 64), "f"))
    assert len(np.unique(np.reshape(y, (10, 64)), axis=0)) == 10


@pytest.mark.thorough
def test_linens_keys_serve_one_step_of_one_row_or_a_folded_index():
    def body(x):
        dropout = linen.Dropout(0.5, deterministic=False)
        steps = [nnjax.step([lambda x, h: (dropout(x), h)], row, [()])[0] for row in x]

        def folding(x, h):
            return dropout(x[0], rng=jax.random.fold_in(dropout.make_rng("dropout"), x[1])), h

        return jnp.concatenate([jnp.stack(steps), nnjax.scan(folding, (x, np.arange(3)), ())[0]])

    y = Compact(body).apply({}, np.ones((3, 64), "f"), rngs={"dropout": KEY})
    assert len(np.unique(y, axis=0)) == 6
