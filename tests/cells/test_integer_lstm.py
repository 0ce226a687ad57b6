"""The two integer cells. AOSP's cases for them run in nnapi/test_conform.py."""

import dataclasses

import calibration
import helpers
import integer_reference
import jax
import numpy as np
import pytest
from helpers import assert_close, layer
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import nnjax

X = np.random.default_rng(0).uniform(-1, 1, (4, 12, 3)).astype(np.float32)
INT8_X = np.round(120 * X + 5).astype(np.int8)
UINT8_X = np.round(128 * X + 128).clip(0, 255).astype(np.uint8)


def assert_exact(params, x, state):
    y, (h, c) = nnjax.lstm(params, x, state)
    assert (y.dtype, h.dtype, c.dtype) == (x.dtype, x.dtype, np.int16)
    assert (y.tolist(), h.tolist(), c.tolist()) == integer_reference.run(params, x, state)


@pytest.mark.optimized
@pytest.mark.parametrize("seed", [0, *helpers.thorough(1)])
@helpers.costly
@given(data=st.data())
def test_int8_against_unbounded_integers(data, seed):
    params, x, state = data.draw(helpers.int8_lstms(seed))
    assert_exact(params, x, state)


@pytest.mark.optimized
@helpers.costly
@given(helpers.seeds, st.sampled_from([1e-5, 0.004, 0.3]), st.integers(0, 255))
def test_uint8_against_unbounded_integers(seed, scale, zero_point):
    def codes(dtype, *shape):
        return helpers.codes(rng, dtype, shape)

    rng = np.random.default_rng(seed)
    params = nnjax.Uint8LSTMParams(
        input_weights=codes(np.uint8, 20, 3),
        recurrent_weights=codes(np.uint8, 20, 5),
        bias=codes(np.int16, 20).astype(np.int32) if seed % 3 else None,
        weights_scale=scale,
        weights_zero_point=zero_point,
    )
    x = codes(np.uint8, 8, 4, 3)
    assert_exact(params, x, nnjax.LSTMState(codes(np.uint8, 8, 5), codes(np.int16, 8, 5)))


@pytest.mark.parametrize(
    "variant",
    [
        {},
        *helpers.thorough(
            {"cifg": True, "peephole": True, "cell_clip": 0.5},
            {"peephole": True, "projection": 6, "layer_norm": True},
        ),
    ],
)
def test_a_calibrated_int8_cell_tracks_the_float_one(variant):
    params = layer("lstm", 3, 16, **variant)
    params = dataclasses.replace(params, recurrent_weights=params.recurrent_weights / 2)
    integer, expected = calibration.to_int8(params, X), nnjax.lstm(params, X)[0]
    codes = np.asarray(nnjax.lstm(integer, INT8_X)[0], np.float32)
    step = integer.output_scale
    assert_close((codes - integer.output_zero_point) * step, expected, atol=5 * step)


def test_a_calibrated_uint8_cell_tracks_the_float_one():
    params = layer("lstm")
    codes = np.asarray(nnjax.lstm(calibration.to_uint8(params), UINT8_X)[0], np.float32)
    assert_close((codes - 128) / 128, nnjax.lstm(params, X)[0], atol=2 / 128)


@pytest.fixture(params=["int8", "uint8"])
def cell(request):
    """Returns a cell's parameters, an input for it, and its output's zero point."""
    if request.param == "uint8":
        return calibration.to_uint8(layer("lstm")), UINT8_X, 128
    params = calibration.to_int8(layer("lstm_cifg"), X)
    assert params.output_zero_point != 0
    return params, INT8_X, params.output_zero_point


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("cell", ["uint8", "int8"], indirect=True)
@pytest.mark.optimized
def test_steps_vmap_and_policies_change_no_bit(cell):
    params, x, _ = cell
    expected, ys, state = nnjax.lstm(params, x), [], None
    for t in range(x.shape[1]):
        y, state = jax.jit(nnjax.lstm_cell)(params, x[:, t], state)
        ys.append(y)
    assert_equal((np.stack(ys, 1), state), expected)
    assert_equal(jax.vmap(nnjax.lstm, (None, 0))(params, x), expected)
    assert_equal(nnjax.with_policy(nnjax.lstm, "float16")(params, x, checkpoint=5), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("cell", ["int8", "uint8"], indirect=True)
def test_the_zero_point_stands_for_zero(cell):
    params, x, zero_point = cell
    h, c = nnjax.zero_state(params, 4)
    assert (h == zero_point).all()
    assert not c.any()
    reset = np.tile(np.arange(12) == 4, (4, 1))
    y, state = nnjax.lstm(params, x, lengths=np.full(4, 8), reset=reset)
    assert_equal((y[:, 4:8], state), nnjax.lstm(params, x[:, 4:8], nnjax.LSTMState(h, c)))
    assert (y[:, 8:] == zero_point).all()


@pytest.mark.parametrize("cell", ["uint8", *helpers.thorough("int8")], indirect=True)
def test_explicit_sharding_and_serialization(cell):
    params, x, _ = cell
    expected = nnjax.lstm(params, x)
    stored = jax.export.export(jax.jit(nnjax.lstm))(params, x).serialize()
    assert_equal(jax.export.deserialize(stored).call(params, x), expected)
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
        assert_equal(nnjax.lstm(params, x), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cell_scale": 3e-4}, ValueError, r"cell_scale must be a power of two .* got 0.0003"),
        ({"cell_scale": 2**-8}, ValueError, r"from 2\*\*-15 to 2\*\*-9"),
        ({"input_scale": 0.0}, ValueError, "input_scale must be positive"),
        ({"output_zero_point": 128}, ValueError, "output_zero_point must be at most 127"),
        ({"input_weights_scale": (0.1, 0.1)}, ValueError, "a number or a tuple of 4"),
        ({"input_weights_scale": [0.1] * 4}, TypeError, "a number or a tuple of 4, got a list"),
        ({"peephole_weights": np.zeros(12, np.int16)}, TypeError, "peephole_weights_scale must"),
        ({"bias": np.zeros(16, np.float32)}, TypeError, "bias must be int32, got float32"),
    ],
)
def test_bad_parameters(change, error, message):
    params = dataclasses.replace(calibration.to_int8(layer("lstm"), X), **change)
    with pytest.raises(error, match=message):
        nnjax.lstm(params, INT8_X)


def test_floats_and_mismatched_codes_are_refused(cell):
    params, x, _ = cell
    with pytest.raises(TypeError, match=f"x must be {x.dtype}, got float32. Quantize it"):
        nnjax.lstm(params, X)
    with pytest.raises(ValueError, match="params is quantized already"):
        nnjax.quantize(params)
    with pytest.raises(ValueError, match=r"zero point .* the input of layers\[1\] is float"):
        nnjax.stack([params, layer("rnn", 4)], x)
    with pytest.raises(ValueError, match="merge_outputs=False"):
        nnjax.bidirectional(layer("rnn"), params, X, backward_x=x)


def test_both_directions_must_read_x_alike():
    fw = calibration.to_int8(layer("lstm"), X)
    with pytest.raises(ValueError, match=r"zero point 5, but the input of bw .* zero point 0"):
        nnjax.bidirectional(fw, dataclasses.replace(fw, input_zero_point=0), INT8_X)
