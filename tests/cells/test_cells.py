"""Every variant of every cell, against the NumPy loop."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_close, layer, normal, random_state, run
from hypothesis import given
from hypothesis import strategies as st

import nnjax

KINDS = "rnn", "gru", "lstm", "svdf"


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), seed=helpers.seeds, reverse=st.booleans(), time_major=st.booleans())
def test_sequence(kind, data, seed, reverse, time_major):
    params = data.draw(helpers.layers(kind))
    batch = tuple(data.draw(st.lists(st.integers(1, 3), max_size=2)))
    time = data.draw(st.integers(1, 6))
    used = data.draw(st.sets(st.sampled_from(["lengths", "mask", "reset", "state"])))
    checkpoint = data.draw(st.none() | st.integers(1, 7))

    rng = np.random.default_rng(seed)
    x = normal(seed, *batch, time, params.input_size)
    per_step = helpers.aux_for(params, x)
    if "mask" in used:
        per_step["mask"] = rng.random((*batch, time)) < 0.7
    if "reset" in used:
        per_step["reset"] = rng.random((*batch, time)) < 0.3
    lengths = np.asarray(rng.integers(0, time + 1, batch) if "lengths" in used else time, np.int32)
    state = random_state(params, batch) if "state" in used else None

    def laid_out(a):
        return np.moveaxis(a, len(batch), 0) if time_major else a

    actual = run(
        params,
        laid_out(x),
        state,
        **jax.tree.map(laid_out, per_step),
        lengths=lengths if "lengths" in used else None,
        reverse=reverse,
        time_major=time_major,
        checkpoint=checkpoint,
    )
    everywhere = np.ones((*batch, time), bool)
    per_step["mask"] = per_step.get("mask", everywhere) & (np.arange(time) < lengths[..., None])
    start = jax.tree.leaves(nnjax.zero_state(params, batch) if state is None else state)
    y, end = reference.run(params, x, start, reverse=reverse, **per_step)
    assert_close(actual, (laid_out(y), end))


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), batch=st.sampled_from([(), (2,), (2, 3)]))
def test_one_step(kind, data, batch):
    params = data.draw(helpers.layers(kind))
    x, state = normal(0, *batch, params.input_size), random_state(params, batch)
    aux = helpers.aux_for(params, x)
    actual = helpers.ONE_STEP[type(params)](params, x, state, **aux)
    timed = jax.tree.map(lambda a: a[..., None, :], aux)
    y, end = reference.run(params, x[..., None, :], jax.tree.leaves(state), **timed)
    assert_close(actual, (y[..., 0, :], end))


@pytest.mark.parametrize(
    ("cifg", "peephole", "projection", "layer_norm"),
    helpers.sweep_product(
        (False, True),
        (False, True),
        (None, 3),
        (False, True),
        plain=[(False, True, 3, False), (True, False, None, True), (True, True, 3, True)],
    ),
)
def test_lstm_variants_with_clips_that_bite(cifg, peephole, projection, layer_norm):
    variant = {"cifg": cifg, "peephole": peephole, "projection": projection}
    params = layer(
        "lstm", aux_size=2, cell_clip=0.25, proj_clip=0.125, layer_norm=layer_norm, **variant
    )
    x, state = normal(0, 4, 5, 3), random_state(params, 4)
    aux = helpers.aux_for(params, x)
    y, end = nnjax.lstm(params, x, state, **aux)
    assert_close((y, end), reference.run(params, x, state, **aux))
    assert np.abs(end.c).max() == 0.25
    assert (np.abs(y).max() == 0.125) == (projection is not None)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    one = np.ones((1, 1), np.float32)
    params = nnjax.RNNParams(input_weights=one, recurrent_weights=one, activation=activation)
    x = np.linspace(-8, 8, 33, dtype=np.float32)[:, None]
    assert_close(nnjax.rnn_cell(params, x)[0], reference.ACTIVATIONS[activation](x))


def test_layer_norm_of_a_constant_row_is_finite():
    params = layer("lstm", layer_norm=True)
    x = np.zeros((2, 3), np.float32)
    y, gradient = jax.value_and_grad(lambda p: nnjax.lstm(p, x)[0].sum())(params)
    assert_close(y, reference.run(params, x, nnjax.zero_state(params))[0].sum())
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("name", helpers.sweep(helpers.CELLS, "gru", "lstm", "svdf"))
def test_initializers_depend_on_the_key_and_follow_dtype(name):
    init = helpers.CELLS[name]
    first, again, other = (init(jax.random.key(k), 3, 4, dtype=jnp.bfloat16) for k in (0, 0, 1))
    assert {leaf.dtype for leaf in jax.tree.leaves(first)} == {jnp.dtype(jnp.bfloat16)}
    assert_close(first, again, atol=0, rtol=0)
    assert (jax.tree.leaves(first)[0] != jax.tree.leaves(other)[0]).any()


@pytest.mark.parametrize(("cifg", "bias"), [(False, [0, 1, 0, 0]), (True, [1, 0, 0])])
def test_lstm_starts_orthogonal_with_an_open_forget_gate(cifg, bias):
    params = nnjax.init_lstm(jax.random.key(0), 3, 4, cifg=cifg)
    np.testing.assert_array_equal(params.bias, np.repeat(bias, 4))
    for block in np.asarray(params.recurrent_weights).reshape(-1, 4, 4):
        assert_close(block @ block.T, np.eye(4))


@pytest.mark.parametrize("projection", helpers.sweep([2, 6], 2))
def test_orthogonal_weights_are_jaxs_but_come_from_no_batched_qr(projection):
    """Several batched QRs at once can deadlock XLA's threads on a CPU."""

    def draw(key):
        return nnjax.init_lstm(key, 3, 4, projection=projection).recurrent_weights

    keys = jax.random.split(jax.random.key(0), 3)
    traced = jax.jit(jax.vmap(draw)).trace(keys)
    factored = [e.invars[0] for e in helpers.equations(traced.jaxpr) if e.primitive.name == "qr"]
    assert [matrix.aval.ndim for matrix in factored] == [2]
    key = jax.random.split(jax.random.split(keys[1], 3)[0], 3)[1]
    expected = jax.random.orthogonal(key, 4, (4,), m=projection).reshape(16, projection)
    assert_close(np.asarray(traced.lower().compile()(keys))[1], expected)


def test_drawing_a_second_layer_compiles_nothing(compilations):
    key = jax.random.key(0)
    nnjax.init_lstm(key, 3, 4)
    compilations.clear()
    nnjax.init_lstm(key, 3, 4)
    assert not compilations


def test_the_forget_bias_can_be_chosen():
    params = nnjax.init_lstm(jax.random.key(0), 3, 4, forget_bias=2.5)
    np.testing.assert_array_equal(params.bias, np.repeat([0, 2.5, 0, 0], 4))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{}, {"cifg": True}, {"projection": 8, "peephole": True}], ids=str
)
def test_frames_of_zeros_leave_a_new_layer_norm_lstms_gradients_moderate(options):
    params = nnjax.init_lstm(jax.random.key(0), 5, 32, layer_norm=True, **options)
    gradient = jax.jit(jax.grad(lambda p, x: jnp.square(nnjax.lstm(p, x)[0]).mean()))
    for zeros in 4, 8, 24:
        x = normal(0, 2, 32, 5) * (np.arange(32) >= zeros)[:, None]
        assert max(abs(leaf).max() for leaf in jax.tree.leaves(gradient(params, x))) < 100


@pytest.mark.parametrize("name", helpers.CELLS)
def test_sizes_and_replace(name):
    params = layer(name, 3, 4)
    stacked = jax.tree.map(lambda a: np.stack([a, a]), params)
    for form in params, stacked, jax.eval_shape(nnjax.quantize, params):
        sizes = form.input_size, form.units, form.output_size
        assert sizes == (3, 4, 2 if name == "lstm_everything" else 4)
    changed = params.replace(bias=None, activation="relu")
    assert vars(changed).keys() == vars(params).keys()
    assert (changed.bias, changed.activation, params.bias is None) == (None, "relu", False)
