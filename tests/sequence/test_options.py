"""First states, reset states, and the options of a stack."""

import inspect

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_close, layer, normal, random_state, run

import nnjax

KEY, X = jax.random.key(0), normal(0, 2, 6, 3)


@pytest.mark.parametrize("name", helpers.sweep(helpers.CELLS, "lstm"))
def test_a_learned_state_is_broadcast_and_follows_each_reset(name):
    params = layer(name)
    reset = np.broadcast_to(np.arange(6) == 4, (2, 6))

    def packed(start):
        return jnp.sin(run(params, X, start, reset=reset, reset_state=start)[0]).sum()

    def apart(start):
        state = jax.tree.map(lambda a: jnp.stack([a, a]), start)
        return sum(jnp.sin(run(params, x, state)[0]).sum() for x in (X[:, :4], X[:, 4:]))

    start = random_state(params, ())
    assert_close(*(jax.jit(jax.value_and_grad(f))(start) for f in (packed, apart)))


def test_each_direction_has_its_own_reset_state():
    cells, reset = (layer("gru"), layer("rnn")), X[..., 0] > 0
    fresh = random_state(cells, ())
    ys, _ = nnjax.bidirectional(*cells, X, reset=reset, reset_state=fresh, merge_outputs=False)
    for i in 0, 1:
        assert_close(ys[i], run(cells[i], X, reset=reset, reset_state=fresh[i], reverse=bool(i))[0])


def test_a_reversed_stack_equals_one_on_reversed_time():
    layers = ((layer("gru"), layer("rnn")), layer("rnn", 8))
    y, states = nnjax.stack(layers, X, reverse=True)
    assert_close((y[:, ::-1], states), nnjax.stack(list(layers), X[:, ::-1]))


def test_aux_goes_to_the_layers_that_take_it():
    layers, aux = [layer("rnn"), layer("gru", 4, aux_size=2)], normal(1, 2, 6, 2)
    expected = nnjax.gru(layers[1], nnjax.rnn(layers[0], X)[0], aux=aux)
    assert_close(nnjax.stack(layers, X, aux=aux)[0], expected[0])


@pytest.mark.parametrize(
    "name", helpers.sweep(["rnn", "gru", "gru_reset_before", "lstm_everything"], "gru")
)
def test_recurrent_dropout_scales_the_columns_of_each_rows_recurrent_weights(name):
    params, x = layer(name), normal(0, 6, 3)
    state, width = random_state(params, ()), params.output_size
    y, _ = nnjax.stack([params], np.stack([x] * 12), [state], recurrent_dropout=0.5, key=KEY)

    def with_mask(bits):
        factors = np.float32([2 * (bits >> i & 1) for i in range(width)])
        dropped = params.replace(recurrent_weights=params.recurrent_weights * factors)
        return reference.run(dropped, x, jax.tree.leaves(state))[0]

    candidates = np.stack([with_mask(bits) for bits in range(2**width)])
    errors = abs(np.asarray(y)[:, None] - candidates[None]).max((2, 3))
    assert errors.min(1).max() < 1e-5
    assert len(set(errors.argmin(1))) > 2


def test_recurrent_dropout_has_its_rate_and_a_mask_for_each_cell():
    eye, x = np.eye(50, dtype=np.float32), np.zeros((40, 1, 50), np.float32)
    cell = nnjax.RNNParams(input_weights=0 * eye, recurrent_weights=eye, activation="identity")
    ones = np.ones(50, np.float32)
    y, _ = nnjax.stack([(cell, cell)], x, [(ones, ones)], recurrent_dropout=0.2, key=KEY)
    assert set(np.unique(y)) == {0, 1.25}
    assert np.mean(y == 0) == pytest.approx(0.2, abs=0.03)
    assert (y[..., :50] != y[..., 50:]).any()


def test_the_named_operators_list_their_options():
    only_scan = {"batch_ndim", "length", "until"}
    names = list(inspect.signature(nnjax.scan).parameters)[1:]
    for op in helpers.SEQUENCE.values():
        assert set(inspect.signature(op).parameters) == {"params", "aux", *names} - only_scan
