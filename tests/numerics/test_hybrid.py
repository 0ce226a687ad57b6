"""Int8 weights with float activations, and training through them."""

import dataclasses
import functools

import helpers
import hybrid_reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_close, golden, layer, normal, random_state, run
from hypothesis import given
from hypothesis import strategies as st

import nnjax
from nnjax._numerics.integer_matrix import in_floats

both_modes = pytest.mark.parametrize("asymmetric", [False, True], ids=["symmetric", "asymmetric"])


def expected_from(params, x, state, asymmetric=False, **options):
    rounded = hybrid_reference.quantized(params, asymmetric)
    state = jax.tree.leaves(state)
    return reference.run(rounded, x, state, dot=hybrid_reference.product, **options)


@both_modes
@pytest.mark.parametrize("time_major", [False, *helpers.thorough(True)])
def test_tflites_own_hybrid_tests(time_major, asymmetric):
    data = {name: np.array(values, np.float32) for name, values in golden("rnn").items()}
    x, y, _ = (data.pop(name).swapaxes(0, int(time_major)) for name in ("x", "fw_y", "bw_y"))
    params = nnjax.RNNParams(**data, activation="relu")
    params = nnjax.quantize(params, asymmetric_inputs=asymmetric)
    assert_close(nnjax.rnn(params, x, time_major=time_major)[0], y, atol=0.013, rtol=0)


@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["gru", "svdf", *helpers.thorough("rnn", "lstm")])
@helpers.costly
@given(data=st.data(), asymmetric=st.booleans(), reverse=st.booleans())
def test_every_variant_against_numpy(kind, data, asymmetric, reverse):
    # Sigmoid and sign_bit give rows such as [0.5, 1], where the last bit decides a code.
    params = data.draw(helpers.layers(kind, ("tanh", "relu", "relu6", "identity")))
    x, state = normal(0, 2, 4, params.input_size), random_state(params, 2)
    x[0, 1] = 0
    options = {"mask": normal(1, 2, 4) > -1, "reset": normal(2, 2, 4) > 1, "reverse": reverse}
    options |= helpers.aux_for(params, x)
    actual = run(nnjax.quantize(params, asymmetric_inputs=asymmetric), x, state, **options)
    assert_close(actual, expected_from(params, x, state, asymmetric, **options))


@pytest.mark.optimized
@both_modes
def test_halves_zero_rows_and_balanced_rows(asymmetric):
    rng = np.random.default_rng(0)
    halves = [[127, 0.5, 1.5, -2.5], [255, 0.5, 1.5, 128.5], [-127.5, 127.5, 0.5, -0.5]]
    balanced = rng.uniform(0.1, 9, (500, 1)) * [1, -1, 0.3, 0]
    x = np.array([[0, 0, 0, 0], [-3, -1, -2, -1], *halves, *balanced], np.float32)[:, None]
    eye = np.eye(4, dtype=np.float32)
    params = nnjax.RNNParams(input_weights=eye, recurrent_weights=0 * eye, activation="identity")
    quantized = nnjax.quantize(params, asymmetric_inputs=asymmetric)
    y, _ = expected_from(params, x, np.zeros((len(x), 4)), asymmetric)
    assert_close(nnjax.rnn(quantized, x)[0], y)
    assert_close(nnjax.rnn_cell(quantized, x[:, 0])[0], y[:, 0])
    if not asymmetric:
        assert_close(y[2, 0], np.array([127, 1, 2, -3]))


@pytest.mark.optimized
def test_a_row_of_one_value_still_reaches_to_zero():
    params, x = layer("rnn", 1, 1), normal(0, 2, 4, 1)
    actual = nnjax.rnn(nnjax.quantize(params, asymmetric_inputs=True), x)
    assert_close(actual, expected_from(params, x, np.zeros((2, 1)), asymmetric=True))


@pytest.mark.optimized
def test_sums_beyond_float32s_integers_are_exact():
    w = np.ones((1, 4001), np.float32)
    w[0, 2001:] = -1
    params = nnjax.RNNParams(input_weights=w, recurrent_weights=w[:, :1], activation="identity")
    assert_close(nnjax.rnn(nnjax.quantize(params), abs(w))[0], np.ones((1, 1)))


@pytest.mark.optimized
def test_nan_in_the_input_shows_in_the_output():
    x = normal(0, 2, 1, 3)
    x[0, 0, 1] = np.nan
    for asymmetric in False, True:
        y, _ = nnjax.rnn(nnjax.quantize(layer("rnn"), asymmetric_inputs=asymmetric), x)
        assert np.isnan(y).all(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.thorough
def test_quantize_maps_over_any_tree():
    tree = {"layers": [(layer("lstm_everything"), layer("gru"))], "head": normal(0, 3), "n": "x"}
    quantized = nnjax.quantize(tree)
    assert (quantized["head"] is tree["head"], quantized["n"]) == (True, "x")
    lstm = quantized["layers"][0][0]
    assert lstm.bias is tree["layers"][0][0].bias
    assert (lstm.input_weights.scale.shape, lstm.peephole_weights.scale.shape) == ((4,), (3,))
    restored = nnjax.dequantize(quantized)
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    assert_close(restored["layers"], tree["layers"], atol=2 / 254)

    x = normal(0, 2, 5, 3)
    y, _ = nnjax.stack(quantized["layers"], x)
    zeros = nnjax.zero_state(quantized["layers"], 2)[0]
    fw, bw = tree["layers"][0]
    ys = expected_from(fw, x, zeros[0])[0], expected_from(bw, x, zeros[1], reverse=True)[0]
    assert_close(y, np.concatenate(ys, -1))


def test_the_int8_product_for_gpus_is_exact_at_any_depth():
    a, b = (np.full(shape, -127, np.int8) for shape in [(2, 3, 1501), (1501, 4, 3)])
    a[1], b[:, 1] = (
        helpers.codes(np.random.default_rng(0), np.int8, c.shape) for c in (a[1], b[:, 1])
    )
    found = jax.jit(lambda a, b: in_floats(a, b, dimension_numbers=(((1, 2), (2, 0)), ((), ()))))
    np.testing.assert_array_equal(found(a, b), np.einsum("ijk,klj->il", a.astype(np.int32), b))


def test_weights_take_a_quarter_of_the_memory():
    params = dataclasses.replace(layer("lstm", 64, 64), bias=None)
    before, after = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(p)) for p in (params, nnjax.quantize(params))
    )
    assert after == before // 4 + 8 * 4  # and a float32 scale for each of eight matrices


@pytest.mark.optimized
def test_a_policy_leaves_scales_and_codes_alone():
    params = dataclasses.replace(layer("rnn"), bias=None)
    x = normal(0, 2, 5, 3).astype(np.float16).astype(np.float32)
    for convert in nnjax.quantize, nnjax.fake_quantize:
        y, h = nnjax.with_policy(nnjax.rnn, "float16")(convert(params), x)
        assert y.dtype == np.float16
        assert_close(h, expected_from(params, x, np.zeros((2, 4)))[1])


def straight_through_lstm(params, x, lengths, reset):
    """The usual fake quantization, with ordinary autodiff of an unrolled loop."""

    def rounded(v):
        scale = jnp.maximum(jnp.abs(v).max(-1, keepdims=True), 1e-30) / 127
        return v + jax.lax.stop_gradient(jax.lax.round(v / scale) * scale - v)

    w, r = (
        rounded(a.reshape(4, -1)).reshape(a.shape)
        for a in (params.input_weights, params.recurrent_weights)
    )
    h = c = jnp.zeros((len(x), 4))
    ys = []
    for t in range(x.shape[1]):
        h, c = (jnp.where(reset[:, t, None], 0, a) for a in (h, c))
        i, f, g, o = jnp.split(params.bias[None] + rounded(x[:, t]) @ w.T + rounded(h) @ r.T, 4, -1)
        new_c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        new_h, live = jax.nn.sigmoid(o) * jnp.tanh(new_c), (t < lengths)[:, None]
        h, c = jnp.where(live, new_h, h), jnp.where(live, new_c, c)
        ys.append(jnp.where(live, h, 0))
    return jnp.stack(ys, 1)


@pytest.mark.parametrize("order", [1, *helpers.thorough(2)])
@pytest.mark.parametrize("checkpoint", [None, *helpers.thorough(3)])
def test_fake_quantize_has_straight_through_gradients(checkpoint, order):
    timing = {"lengths": np.array([4, 2, 0], np.int32), "reset": normal(1, 3, 4) > 0.5}

    def ours(params, x):
        return nnjax.lstm(nnjax.fake_quantize(params), x, checkpoint=checkpoint, **timing)[0]

    def derivative(f):
        def loss(*arguments):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(f(*arguments)))

        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    functions = [ours, lambda params, x: straight_through_lstm(params, x, **timing)]
    for _ in range(order):
        functions = [derivative(f) for f in functions]
    assert_close(*(f(layer("lstm"), normal(0, 3, 4, 3)) for f in functions))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["svdf", "gru_reset_before", "lstm_everything"])
def test_real_and_fake_quantization_agree_in_values_and_gradients(name):
    params, x = layer(name), normal(0, 2, 5, 3)

    def loss(convert, params, x, bias):
        converted = dataclasses.replace(convert(params, asymmetric_inputs=True), bias=bias)
        return jnp.sin(run(converted, x)[0]).sum()

    real = jax.value_and_grad(loss, (2, 3))(nnjax.quantize, params, x, params.bias)
    value, (weights, *others) = jax.value_and_grad(loss, (1, 2, 3))(
        nnjax.fake_quantize, params, x, params.bias
    )
    assert_close(real, (value, others))
    assert all(g.any() for field, g in vars(weights).items() if g is not None and "weig" in field)


@pytest.mark.parametrize("op", [nnjax.lstm, nnjax.lstm_cell, jax.jit(nnjax.lstm)])
@pytest.mark.parametrize("field", ["recurrent_weights", "peephole_weights"])
def test_differentiating_a_scale_is_refused(field, op):
    params = nnjax.quantize(layer("lstm_cifg"))
    weights = getattr(params, field)

    def loss(scale):
        changed = {field: nnjax.QuantizedWeights(weights.values, scale)}
        return op(dataclasses.replace(params, **changed), normal(0, 5, 3))[0].sum()

    with pytest.raises(TypeError, match=r"scale .* cannot be differentiated.*fake_quantize"):
        jax.grad(loss)(weights.scale)


def test_the_docs_quote_jaxs_refusal_of_int8_leaves():
    quoted = "grad requires real- or complex-valued inputs"
    assert quoted in (helpers.ROOT / "docs" / "quantize.md").read_text("utf-8")
    with pytest.raises(TypeError, match=quoted):
        jax.grad(lambda p: nnjax.rnn(p, normal(0, 5, 3))[0].sum())(nnjax.quantize(layer("rnn")))


@pytest.mark.parametrize("convert", [nnjax.quantize, nnjax.fake_quantize])
def test_bad_weights_are_refused_by_name(convert):
    params = layer("gru")
    with pytest.raises(ValueError, match=r"params\[0\].input_weights is quantized already"):
        convert(convert([params]))
    for bad in np.nan, -np.inf:
        params.recurrent_weights[5, 1] = bad
        message = r"params\['a'\].recurrent_weights holds NaN or infinity, first at \[5, 1\]"
        with pytest.raises(ValueError, match=message):
            convert({"a": params})
        with pytest.raises(ValueError, match=message):
            jax.jit(lambda: convert({"a": params}))()
        with pytest.raises(ValueError, match=message):
            jax.grad(lambda p: nnjax.fake_quantize({"a": p})["a"].bias.sum())(params)


def test_a_misshapen_scale_is_refused():
    weights = nnjax.QuantizedWeights(np.zeros((4, 3), np.int8), np.ones(3, np.float32))
    with pytest.raises(ValueError, match=r"input_weights.scale has shape \(3,\).* 4 rows"):
        nnjax.rnn(dataclasses.replace(layer("rnn"), input_weights=weights), normal(0, 5, 3))


def test_quantize_gives_no_silent_zero_gradient():
    with pytest.raises(TypeError, match=r"params.input_weights gets no gradient.*fake_quantize"):
        jax.grad(lambda p: nnjax.rnn(nnjax.quantize(p), normal(0, 5, 3))[0].sum())(layer("rnn"))


@pytest.mark.parametrize(
    ("values", "scale", "message"),
    [(normal(0, 4, 3), 1.0, "whole numbers"), (np.ones((4, 3), np.int8), np.nan, "holds NaN")],
)
def test_weights_that_are_not_codes_are_refused(values, scale, message):
    params = dataclasses.replace(layer("rnn"), input_weights=nnjax.QuantizedWeights(values, scale))
    for use in nnjax.dequantize, lambda params: nnjax.rnn(params, normal(0, 5, 3)):
        with pytest.raises(ValueError, match=f"params.input_weights.*{message}"):
            use(params)


@pytest.mark.parametrize(
    "loop", [*helpers.thorough("lax.scan", "auto", "checkpoint"), *helpers.exhaustive("scan")]
)
def test_second_derivatives_through_fake_quantize(loop):
    params, x = layer("rnn"), normal(0, 2, 4, 3)

    def last_state(loop, params):
        q, h = nnjax.fake_quantize(params), jnp.zeros((2, 4))
        if loop == "lax.scan":
            return jax.lax.scan(lambda h, x: nnjax.rnn_cell(q, x, h), h, x.swapaxes(0, 1))[0]
        if loop == "python":
            return functools.reduce(lambda h, x: nnjax.rnn_cell(q, x, h)[1], x.swapaxes(0, 1), h)
        with nnjax.implementation("scan" if loop == "scan" else "auto"):
            return nnjax.rnn(q, x, checkpoint=2 if loop == "checkpoint" else None)[1]

    def second(loop):
        gradient = jax.grad(lambda p: jnp.sin(last_state(loop, p)).sum())
        forward_mode = jax.jit(lambda p: jax.jvp(gradient, (p,), (p,))[1])
        reverse_mode = jax.jit(jax.grad(lambda p: jnp.square(gradient(p).input_weights).sum()))
        return forward_mode(params), reverse_mode(params)

    assert_close(second(loop), second("python"), atol=1e-4)
