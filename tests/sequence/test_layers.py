"""Bidirectional layers, stacks, padding and streaming."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_close, layer, normal, random_state, run, thorough

import nnjax


def one_way(params, x, state, **options):
    return reference.run(params, x, jax.tree.leaves(state), **options)


@pytest.mark.parametrize("linking", ["cross", "parallel", *thorough("plain")])
def test_bidirectional_with_unlike_cells(linking):
    aux_size = 2 if linking == "cross" else None
    fw = layer("lstm_everything", aux_size=aux_size)
    bw = layer("gru", 2 if linking == "parallel" else 3, 5, aux_size=aux_size)
    x, second = normal(0, 2, 6, 3), normal(1, 2, 6, 2)
    aux = second if linking == "cross" else None
    backward_x = second if linking == "parallel" else None
    state = random_state((fw, bw), 2)

    fw_y, fw_end = one_way(fw, x, state[0], aux=aux)
    bw_y, bw_end = one_way(bw, x if backward_x is None else second, state[1], aux=aux, reverse=True)
    for merge, y in (True, np.concatenate([fw_y, bw_y], -1)), (False, (fw_y, bw_y)):
        actual = nnjax.bidirectional(
            fw, bw, x, state, aux=aux, backward_x=backward_x, merge_outputs=merge
        )
        assert_close(actual, (y, fw_end, bw_end))


def test_stack_feeds_each_layer_to_the_next():
    layers = [layer("svdf"), [layer("rnn", 4, 2), layer("gru", 4, 3)], layer("lstm", 5, 2)]
    x, state = normal(0, 2, 6, 3), random_state(layers, 2)
    y, first = one_way(layers[0], x, state[0])
    fw_y, fw = one_way(layers[1][0], y, state[1][0])
    bw_y, bw = one_way(layers[1][1], y, state[1][1], reverse=True)
    y, last = one_way(layers[2], np.concatenate([fw_y, bw_y], -1), state[2])
    actual = nnjax.stack(layers, x, state)
    assert_close(actual, (y, first, fw, bw, last))
    assert jax.tree.structure(actual[1]) == jax.tree.structure(state)


@pytest.mark.parametrize("deep", [False, *thorough(True)])
def test_each_row_of_a_padded_stack_equals_that_row_alone(deep):
    if deep:
        layers = [
            (layer("lstm_everything"), layer("lstm", seed=1)),
            (layer("gru", 6, 3), layer("lstm_cifg", 6, 2)),
        ]
    else:
        layers = [(layer("rnn"), layer("rnn", seed=1))]
    lengths = np.array([5, 2, 0], np.int32)
    x, state = normal(0, 3, 5, 3), random_state(layers, 3)
    x[np.arange(5) >= lengths[:, None]] = np.nan

    @jax.jit
    def differentiate(layers, x, state, lengths):
        def loss(*arguments):
            result = nnjax.stack(*arguments, lengths=lengths)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(result)), result

        return jax.grad(loss, (0, 1, 2), has_aux=True)(layers, x, state)

    (d_layers, d_x, d_state), (y, end) = jax.device_get(differentiate(layers, x, state, lengths))
    shares = []
    for row, length in enumerate(lengths):
        start, *together = jax.tree.map(lambda a, row=row: a[row], (state, d_state, end))
        (share, row_d_x, row_d_state), (row_y, row_end) = jax.device_get(
            differentiate(layers, x[row, :length], start, None)
        )
        assert_close(together, (row_d_state, row_end))
        assert_close((y[row, :length], d_x[row, :length]), (row_y, row_d_x))
        assert not y[row, length:].any()
        assert not d_x[row, length:].any()
        shares.append(share)
    assert_close(d_layers, jax.tree.map(lambda *parts: sum(parts), *shares))


def test_nan_in_padded_aux_reaches_no_gradient():
    params, x, aux = layer("gru", aux_size=2), normal(0, 4, 3), normal(1, 4, 2)
    gradient = jax.grad(lambda p, x, aux, n: nnjax.gru(p, x, aux=aux, lengths=n)[0].sum())
    expected = gradient(params, x[:2], aux[:2], None)
    aux[2:] = np.nan
    assert_close(gradient(params, x, aux, 2), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_lengths_outside_the_sequence_are_clamped(dtype):
    params, x = layer("rnn"), normal(0, 2, 200, 3)
    lengths = np.array([max(-3, np.iinfo(dtype).min), np.iinfo(dtype).max], dtype)
    clamped = np.clip(lengths.astype(np.int64), 0, 200)
    expected = one_way(params, x, np.zeros((2, 4)), mask=np.arange(200) < clamped[:, None])
    assert_close(nnjax.rnn(params, x, lengths=lengths), expected)


def test_resets_pack_segments_in_both_directions():
    fw, bw, x = layer("lstm"), layer("gru"), normal(0, 7, 3)
    packed, _ = nnjax.bidirectional(fw, bw, x, reset=np.arange(7) == 3)
    apart = [nnjax.bidirectional(fw, bw, part)[0] for part in (x[:3], x[3:])]
    assert_close(packed, np.concatenate(apart))


def test_a_first_reset_discards_the_state_only_going_forward():
    params, x, reset = layer("lstm"), normal(0, 4, 3), np.arange(4) == 0
    state = random_state(params, ())
    assert_close(nnjax.lstm(params, x, state, reset=reset), nnjax.lstm(params, x))
    backward = nnjax.lstm(params, x, state, reset=reset, reverse=True)
    assert_close(backward, nnjax.lstm(params, x, state, reverse=True))


@pytest.mark.parametrize("policy", ["float16", *thorough("float32")])
def test_chunks_equal_one_call_with_no_retrace(policy):
    layers = [layer("lstm"), layer("svdf", 4), layer("gru", 4)]
    x, op = normal(0, 2, 12, 3), nnjax.with_policy(nnjax.stack, policy)
    chex.clear_trace_counter()
    chunk = jax.jit(chex.assert_max_traces(lambda x, state: op(layers, x, state), n=1))
    ys, state = [], nnjax.zero_state(layers, 2)
    for part in np.split(x, 4, axis=1):
        y, state = chunk(part, state)
        ys.append(y)
    assert_close((np.concatenate(ys, 1), state), op(layers, x))


def test_steps_equal_a_stack():
    layers = [layer("lstm"), layer("svdf", 4), layer("gru", 4)]
    x, mask, reset = normal(0, 3, 8, 3), normal(1, 3, 8) > -0.5, normal(2, 3, 8) > 0.7
    x[~mask] = np.nan
    ys, state = [], None
    for t in range(8):
        y, state = nnjax.step(layers, x[:, t], state, mask=mask[:, t], reset=reset[:, t])
        ys.append(y)
    assert_close((np.stack(ys, 1), state), nnjax.stack(layers, x, mask=mask, reset=reset))


@pytest.mark.parametrize("traced", [True, *thorough(False)])
def test_dropout_acts_between_layers_only(traced):
    eye = np.eye(50, dtype=np.float32)
    copy = nnjax.RNNParams(input_weights=eye, recurrent_weights=0 * eye, activation="identity")
    x, key = np.ones((200, 50), np.float32), jax.random.key(0)
    stack = jax.jit(nnjax.stack) if traced else nnjax.stack
    with pytest.warns(UserWarning, match="does nothing in a stack of one layer"):
        assert_close(stack([copy], x, dropout=0.25, key=key)[0], x)
    y = np.asarray(stack([copy, copy], x, dropout=0.25, key=key)[0])
    assert_close(np.unique(y), np.array([0, 4 / 3]))
    assert abs((y == 0).mean() - 0.25) < 0.02
    # Independent masks drop 1 - 0.75**2 of the values, and a reused one 0.25.
    y = np.asarray(stack([copy] * 3, x, dropout=0.25, key=key)[0])
    assert abs((y == 0).mean() - 0.4375) < 0.02


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize(("batch", "time"), [(2, 0), (0, 3)])
@pytest.mark.parametrize("name", ["gru", *thorough("lstm_everything", "svdf")])
def test_empty_inputs(name, batch, time, checkpoint):
    params, x = layer(name), normal(0, batch, time, 3)
    state = random_state(params, batch)
    options = {"reset": np.ones((batch, time), bool), "reverse": True, "checkpoint": checkpoint}
    y, end = run(params, x, state, **options)
    assert y.shape == (batch, time, 2 if name == "lstm_everything" else 4)
    assert_close(end, state, atol=0, rtol=0)
    gradient = jax.grad(lambda params: run(params, x, state, **options)[0].sum())(params)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))


def test_zero_state_is_what_none_stands_for():
    layers, x = [(layer("lstm_everything"), layer("svdf")), layer("gru", 6)], normal(0, 2, 1, 4, 3)
    state = nnjax.zero_state(layers, (2, 1))
    result = nnjax.stack(layers, x)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, result[1])
    chex.assert_trees_all_equal(nnjax.stack(layers, x, state), result)
