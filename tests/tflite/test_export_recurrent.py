import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from exporting import check, exported
from helpers import (
    ONE_STEP,
    assert_close,
    aux_for,
    costly,
    layer,
    layers,
    normal,
    random_state,
    run,
    sweep,
    sweep_product,
    thorough,
)
from hypothesis import given
from hypothesis import strategies as st

import nnjax

X = normal(0, 2, 5, 3)
LSTM, RNN = layer("lstm"), layer("rnn")
FUSED = {"lstm": "UNIDIRECTIONAL_SEQUENCE_LSTM", "rnn": "UNIDIRECTIONAL_SEQUENCE_RNN"}
FUSABLE = "relu", "relu1", "relu6", "tanh", "sign_bit"
STEP = 1 / 127  # of a quantized value whose largest magnitude is 1

batches = st.sampled_from([(), (1,), (3,), (2, 2)])
layouts = st.fixed_dictionaries({"reverse": st.booleans(), "time_major": st.booleans()})
FORMS = "float", "symmetric", "asymmetric"


def in_form(params, form):
    """The parameters, and the tolerance that goes with them."""
    if form == "float":
        return params, 1e-5
    return nnjax.quantize(params, asymmetric_inputs=form == "asymmetric"), STEP


def sequence_for(params, batch, time_major):
    return normal(1, *((4, *batch) if time_major else (*batch, 4)), params.input_size)


@pytest.mark.parametrize(
    ("kind", "form"), sweep_product(FUSED, FORMS, plain=[("lstm", "float"), ("rnn", "asymmetric")])
)
@costly
@given(st.data(), batches, layouts)
def test_every_variant_that_can_be_fused_is(kind, form, data, batch, layout):
    params = data.draw(layers(kind, FUSABLE + ("identity",) * (kind == "rnn")))
    if form != "float":
        params = dataclasses.replace(params, aux_weights=None)
    x = sequence_for(params, batch, layout["time_major"])
    more, (params, atol) = aux_for(params, x), in_form(params, form)
    file = check(lambda x, more: run(params, x, **more, **layout)[0], x, more, atol=atol)
    assert file.kinds.count(FUSED[kind]) == 1
    assert "WHILE" not in file.kinds
    assert not file.warnings
    assert has_int8(file) == (form != "float")


def has_int8(file):
    tensors = Interpreter(model_content=file.content).get_tensor_details()
    return any(tensor["dtype"] == np.int8 for tensor in tensors)


@pytest.mark.parametrize("kind", ["gru", *thorough("lstm", "rnn", "svdf")])
@costly
@given(
    st.data(),
    batches,
    layouts,
    st.sampled_from(FORMS),
    st.sets(st.sampled_from(["lengths", "mask", "reset"])),
)
def test_every_variant_runs_as_a_loop(kind, data, batch, layout, form, timing):
    params = data.draw(layers(kind))
    x, rng = sequence_for(params, batch, layout["time_major"]), np.random.default_rng(0)
    more = aux_for(params, x) | {
        name: rng.integers(0, 6, batch, np.int32)
        if name == "lengths"
        else rng.random(x.shape[:-1]) < 0.6
        for name in sorted(timing)
    }
    state, (params, atol) = random_state(params, batch), in_form(params, form)
    file = check(
        lambda x, state, more: run(params, x, state, **more, **layout), x, state, more, atol=atol
    )
    assert file.kinds.count("WHILE") == 1
    assert len(file.warnings) == (kind in FUSED)
    assert has_int8(file) == (form != "float")


def requantized(params, field, **changes):
    weights = dataclasses.replace(getattr(params, field), **changes)
    return dataclasses.replace(params, **{field: weights})


def causes():
    q, flags = nnjax.quantize(LSTM), X[..., 0] > 0
    with_aux = nnjax.quantize(layer("rnn", aux_size=3))
    by_row = requantized(q, "input_weights", scale=np.linspace(0.005, 0.01, 16, dtype=np.float32))
    return {
        "take a mask, or take a reset": (LSTM, {"mask": flags, "reset": flags}),
        "take a mask": (RNN, {"mask": flags}),
        "take a reset": (RNN, {"reset": flags}),
        "take an initial state": (LSTM, {"state": random_state(LSTM, 2)}),
        "apply the activation 'identity'": (layer("lstm", activation="identity"), {}),
        "apply the activation 'sigmoid'": (layer("rnn", activation="sigmoid"), {}),
        "quantize aux apart from x": (with_aux, {"aux": X}),
        "mix float and quantized": (dataclasses.replace(q, input_weights=LSTM.input_weights), {}),
        "mix symmetric and asym": (requantized(q, "input_weights", asymmetric_inputs=True), {}),
        "take several scales for one gate": (by_row, {}),
    }


@pytest.mark.parametrize("index", sweep(range(10), 0, 3, 4, 7))
def test_a_warning_names_the_cause_of_a_loop(index):
    cause, (params, options) = list(causes().items())[index]
    hybrid = any(leaf.dtype == np.int8 for leaf in jax.tree.leaves(params))
    file = check(lambda x: run(params, x, **options)[0], X, atol=STEP if hybrid else 1e-5)
    (warning,) = file.warnings
    assert f"fused operator cannot {cause}" in warning
    assert "helpers.py:" in warning
    assert "WHILE" in file.kinds


@pytest.mark.parametrize("target", ["litert", *thorough("micro")])
@pytest.mark.parametrize(
    ("reverse", "time_major"), sweep_product([False, True], [False, True], plain=[(True, False)])
)
def test_lengths_and_the_final_h_keep_the_fused_operator(reverse, time_major, target):
    lengths = np.array([[0, 2, 5], [7, -1, 4]], np.int32)
    x = normal(0, *((5, 2, 3) if time_major else (2, 3, 5)), 3)
    options = {"reverse": reverse, "time_major": time_major}

    def f(x, lengths):
        results = (nnjax.lstm(LSTM, x, lengths=n, **options) for n in (lengths, None))
        return [(y, state.h) for y, state in results]

    file = check(f, x, lengths, target=target)
    assert (file.kinds.count(FUSED["lstm"]), file.warnings) == (2, [])


def test_a_state_counts_only_if_the_result_needs_it():
    inner = jax.jit(lambda x: nnjax.lstm(LSTM, x, checkpoint=2))
    assert not check(lambda x: jax.jit(lambda y, state: y)(*inner(x)), X).warnings
    assert not check(lambda x: nnjax.lstm(LSTM, x, nnjax.zero_state(LSTM, 2))[0], X).warnings
    (warning,) = check(lambda x: inner(x)[1].c, X).warnings
    assert "cannot return its final c" in warning


@pytest.mark.thorough
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("form", "kinds"),
    sweep_product(
        ["symmetric", "asymmetric"], ["rnn", "gru lstm rnn"], plain=[("symmetric", "rnn")], every=2
    ),
)
def test_inputs_are_rounded_as_the_parameters_say(form, kinds):
    """One step flips no code, so float's tolerance holds. Clipped rows put ties in a zero point."""
    cells, _ = in_form([layer(kind, 64, 8) for kind in kinds.split()], form)
    step = ONE_STEP[type(cells[0])]
    x = normal(0, 8, 1, 64).clip(-1, np.linspace(1, 2, 8).round()[:, None, None]).astype(np.float32)
    check(lambda x: [step(cells[0], x), *(run(q, x)[0] for q in cells)], x)


@pytest.mark.thorough
@pytest.mark.parametrize("reverse", [True, False])
def test_a_long_loop_runs_in_chunks(reverse):
    gru, x = layer("gru"), normal(0, 64, 137, 3)
    file = check(
        lambda x, n: nnjax.gru(gru, x, lengths=n, reverse=reverse),
        x,
        np.arange(74, 138, dtype=np.int32),
    )
    assert file.kinds.count("WHILE") == 2
    check(lambda x: nnjax.gru(gru, x, reverse=reverse), x)


def test_padding_may_hold_nan():
    lengths = np.array([2, 5], np.int32)
    x = np.where(np.arange(5)[:, None] < lengths[:, None, None], X, np.nan)
    gru = layer("gru")
    file = exported(lambda x, lengths: nnjax.gru(gru, x, lengths=lengths)[0], x, lengths)
    (y,) = (
        Interpreter(model_content=file.content)
        .get_signature_runner()(x=x, lengths=lengths)
        .values()
    )
    assert_close(y, nnjax.gru(gru, x, lengths=lengths)[0])


@pytest.mark.parametrize("form", ["float", *thorough("symmetric")])
@pytest.mark.parametrize("time_major", [False, *thorough(True)])
def test_bidirectional_layers_are_two_operators(form, time_major):
    stack = [(LSTM, layer("lstm", seed=1)), (layer("rnn", 8, 2), layer("rnn", 8, 3, seed=1))]
    stack, atol = in_form(stack, form)
    file = check(lambda x: nnjax.stack(stack, x, time_major=time_major)[0], X, atol=atol)
    assert [file.kinds.count(kind) for kind in FUSED.values()] == [2, 2]


@pytest.mark.parametrize("form", ["float", *thorough("asymmetric")])
def test_streaming_in_litert_equals_the_offline_run(form):
    kinds = "lstm", "gru", "gru_reset_before", "svdf", "rnn"
    stack, atol = in_form([layer(kind, 3, 3) for kind in kinds], form)
    state = nnjax.zero_state(stack, 2)

    def step(x, state):
        return dict(zip(("y", "next"), nnjax.step(stack, x, state), strict=True))

    file = check(step, X[:, 0], random_state(stack, 2), atol=atol)
    assert "WHILE" not in file.kinds
    assert not file.warnings
    runner = Interpreter(model_content=file.content).get_signature_runner()
    carried, ys = dict(zip(list(file.model.inputs)[1:], jax.tree.leaves(state), strict=True)), []
    for t in range(5):
        outputs = runner(x=X[:, t], **carried)
        carried = {name: outputs[name.replace("state", "next")] for name in carried}
        ys.append(outputs["y"])
    assert_close((np.stack(ys, 1), *carried.values()), nnjax.stack(stack, X), atol)


def test_a_function_that_was_jitted_and_called_before():
    f = jax.jit(lambda x: jax.jit(nnjax.lstm)(LSTM, x)[0])
    before = f(X)
    for _ in range(2):
        assert check(f, X).kinds == ["FILL", "FILL", FUSED["lstm"]]
    assert_close(f(X), before, 0, 0)
    assert "nnjax" not in str(jax.make_jaxpr(f)(X))


def test_each_export_reads_the_weights_anew():
    weights = {"layer": RNN}

    def f(x):
        return nnjax.rnn(weights["layer"], x)[0]

    first = exported(f, X)
    weights["layer"] = layer("rnn", seed=5)
    assert check(f, X).content != first.content


@pytest.mark.thorough
def test_quantizing_inside_the_function_gives_the_same_file():
    q = nnjax.quantize(LSTM)
    expected = exported(lambda x: nnjax.lstm(q, x)[0], X).content
    assert exported(lambda x: nnjax.lstm(nnjax.quantize(LSTM), x)[0], X).content == expected
    assert exported(lambda x: nnjax.lstm(nnjax.fake_quantize(LSTM), x)[0], X).content == expected


def test_float_weights_can_be_inputs():
    params = layer("lstm_everything")
    assert FUSED["lstm"] in check(lambda params, x: nnjax.lstm(params, x)[0], params, X).kinds


@pytest.mark.parametrize("time_major", [True, *thorough(False)])
def test_vmap_joins_the_batch(time_major):
    def one(x):
        return nnjax.lstm(LSTM, x, time_major=time_major)[0]

    assert check(jax.vmap(jax.vmap(one), 1), normal(0, 2, 3, 5, 3)).kinds.count(FUSED["lstm"]) == 1

    def masked(x, mask, n):
        return nnjax.rnn(RNN, x, mask=mask, lengths=n, time_major=time_major)

    check(jax.vmap(masked, (None, 0, 0)), X[0], X[..., 0] > 0, np.array([4, 2], np.int32))


def test_vmap_over_weights_makes_an_operator_for_each():
    both = jax.tree.map(lambda *a: np.stack(a), RNN, layer("rnn", seed=1))
    file = check(lambda x: jax.vmap(lambda params: nnjax.rnn(params, x)[0])(both), X)
    assert file.kinds.count(FUSED["rnn"]) == 2


def test_operators_inside_a_loop_of_ones_own():
    def decode(x):
        def step(carry, _):
            y, state = nnjax.lstm_cell(LSTM, *carry)
            return (y[:, :3], state), nnjax.rnn(RNN, y[:, None, 1:] + x)[0]

        return jax.lax.scan(step, (x[:, 0], nnjax.zero_state(LSTM, 2)), length=3)[1]

    assert FUSED["rnn"] in check(decode, X).kinds


def test_the_float32_policy_casts_as_it_does_in_jax():
    half = jax.tree.map(lambda a: a.astype(jnp.float16), LSTM)
    assert (
        FUSED["lstm"]
        in check(lambda x: nnjax.with_policy(nnjax.lstm, "float32")(half, x)[0], X).kinds
    )


@pytest.mark.parametrize(
    ("kind", "form"),
    sweep_product(
        ["lstm", "gru"], ["float", "symmetric"], plain=[("lstm", "symmetric"), ("gru", "float")]
    ),
)
def test_a_file_is_hardly_larger_than_its_weights(kind, form):
    params, _ = in_form(layer(kind, 512, 512), form)
    x = jax.ShapeDtypeStruct((16, 200, 512), np.float32)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert 2**20 < 0.99 * size < len(exported(lambda x: run(params, x)[0], x).content) < 1.1 * size


@pytest.mark.parametrize("kind", ["lstm", *thorough("gru")])
def test_a_loaded_export_has_the_functions_gradient(kind):
    params = layer(kind)
    model = exported(lambda x: run(params, x)[0], X).model
    actual = jax.grad(lambda x: model(model.params, x)[0][0].sum())(X)
    assert_close(actual, jax.grad(lambda x: run(params, x)[0].sum())(X))


@pytest.mark.usefixtures("standard_promotion")
def test_a_users_cell_between_built_in_ones():
    w, r = normal(0, 5, 4), normal(1, 5, 5) / 2

    class Cell:
        def zero_state(self):
            return np.full(5, 0.5, np.float32)

        def __call__(self, x, h):
            h = 0.5 * h + jax.nn.silu(w @ x + r @ h)
            return h, h

    layers = [layer("rnn"), Cell(), layer("rnn", 5)]
    file = check(lambda x: nnjax.stack(layers, x)[0], X)
    assert (file.kinds.count("WHILE"), file.kinds.count("UNIDIRECTIONAL_SEQUENCE_RNN")) == (1, 2)


def test_a_reset_state_where_resets_fall_on_excluded_steps():
    params, x = layer("gru"), normal(0, 3, 7, 3)
    fresh = random_state(params, ())
    check(lambda x: run(params, x, mask=x[..., 0] > 0, reset=x[..., 1] > 0, reset_state=fresh), x)
