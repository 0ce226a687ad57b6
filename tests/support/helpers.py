"""Random layers and data for the tests, and the markers that leave slow cases to `--thorough`."""

import functools
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from reference import ACTIVATIONS

import nnjax

ROOT = Path(__file__).parents[2]

SEQUENCE = {
    nnjax.RNNParams: nnjax.rnn,
    nnjax.GRUParams: nnjax.gru,
    nnjax.LSTMParams: nnjax.lstm,
    nnjax.SVDFParams: nnjax.svdf,
}
ONE_STEP = {
    nnjax.RNNParams: nnjax.rnn_cell,
    nnjax.GRUParams: nnjax.gru_cell,
    nnjax.LSTMParams: nnjax.lstm_cell,
    nnjax.SVDFParams: nnjax.svdf_cell,
}
CELLS = {
    "rnn": nnjax.init_rnn,
    "gru": nnjax.init_gru,
    "gru_reset_before": functools.partial(nnjax.init_gru, reset_after=False),
    "lstm": nnjax.init_lstm,
    "lstm_everything": functools.partial(
        nnjax.init_lstm, peephole=True, projection=2, layer_norm=True, cell_clip=0.7, proj_clip=0.4
    ),
    "lstm_cifg": functools.partial(nnjax.init_lstm, cifg=True, peephole=True),
    "svdf": functools.partial(nnjax.init_svdf, memory=3, rank=2, activation="tanh"),
}


def is_thorough():
    return settings.get_current_profile_name() == "thorough"


def thorough(*values):
    """Parameters of a test that only `pytest --thorough` runs: compiling takes most of its time."""
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def exhaustive(*values):
    """Like `thorough`, for parameters that CI leaves out for time, as others cover their kind."""
    marks = [pytest.mark.thorough, pytest.mark.exhaustive]
    return [pytest.param(value, marks=marks) for value in values]


def sweep(values, *plain):
    """Marks a test's parameters: those in `plain` always run, and the rest with `--thorough`."""
    values = list(values)
    assert all(value in values for value in plain), plain
    return [value if value in plain else thorough(value)[0] for value in values]


def sweep_product(*axes, plain, every=1):
    """Like `sweep`, over every combination of the axes, for a `parametrize` with several names.

    Of the combinations that are not in `plain`, CI runs one in `every`, and the others are marked
    `exhaustive`. They are picked along diagonals, so that no axis is stuck on one value.
    """
    rows = list(itertools.product(*axes))
    assert all(row in rows for row in plain), plain
    marks = [pytest.mark.thorough, pytest.mark.exhaustive]
    diagonals = map(sum, itertools.product(*(range(len(axis)) for axis in axes)))
    return [
        row if row in plain else pytest.param(*row, marks=marks[: 1 + bool(i % every)])
        for i, row in zip(diagonals, rows, strict=True)
    ]


def costly(test):
    """Limits a property test that compiles much to two examples, except with `--thorough`."""
    return test if is_thorough() else settings(max_examples=2)(test)


def golden(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def randomized(tree, seed=0, scale=0.5):
    """Returns a random tree of the same shapes, so that no zero bias can hide a fault."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: (scale * rng.normal(size=a.shape)).astype(a.dtype), tree)


def layer(init, input_size=3, units=4, seed=0, **options):
    init = CELLS.get(init, init)
    shapes = jax.eval_shape(lambda: init(jax.random.key(0), input_size, units, **options))
    return randomized(shapes, seed)


def random_state(params, batch, seed=1):
    return randomized(jax.eval_shape(lambda: nnjax.zero_state(params, batch)), seed)


def run(params, x, state=None, **options):
    """Calls the sequence operator that belongs to the class of `params`."""
    return SEQUENCE[type(params)](params, x, state, **options)


def assert_close(actual, expected, atol=1e-5, rtol=1e-5):
    """Compares leaves in order. Shapes must be equal, and NaN equals nothing."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, rtol, atol, equal_nan=False, strict=True)


def equations(jaxpr):
    """Every equation of a jaxpr, those of loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


seeds = st.integers(0, 2**16)


@st.composite
def layers(draw, kind, activations=tuple(ACTIVATIONS)):
    """Any variant of a kind of cell, with small random sizes."""
    sizes, optional_size = st.integers(1, 5), st.none() | st.integers(1, 4)
    options = {"activation": st.sampled_from(activations)}
    if kind == "svdf":
        options |= {"memory": st.integers(1, 4), "rank": st.integers(1, 3)}
    else:
        options |= {"aux_size": optional_size}
    if kind == "gru":
        options |= {"reset_after": st.booleans()}
    if kind == "lstm":
        options |= dict.fromkeys(("cifg", "peephole", "layer_norm"), st.booleans())
        options |= dict.fromkeys(("cell_clip", "proj_clip"), st.sampled_from((0.0, 0.3, 1.0)))
        options |= {"projection": optional_size}
    options = draw(st.fixed_dictionaries(options))
    # Normalizing two values leaves only the sign of their difference, which is ill-conditioned.
    units = draw(st.integers(3, 5) if options.get("layer_norm") else sizes)
    params = layer(kind, draw(sizes), units, draw(seeds), **options)
    biases = [name for name, value in vars(params).items() if "bias" in name]
    absent = draw(st.sets(st.sampled_from(biases)))
    return type(params)(**vars(params) | dict.fromkeys(absent))


def aux_for(params, x, seed=2):
    """The `aux` argument, if the layer takes one."""
    weights = getattr(params, "aux_weights", None)
    return {} if weights is None else {"aux": normal(seed, *x.shape[:-1], weights.shape[1])}


def codes(rng, dtype, shape):
    """Draws integers over a type's whole range. A fifth are its lowest or its highest value."""
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max + 1, shape)
    ends = rng.choice([info.min, info.max], shape)
    return np.where(rng.random(shape) < 0.2, ends, values).astype(dtype)


@st.composite
def int8_lstms(draw, salt=0):
    """Draws any variant of the int8 LSTM, an input and a state. Large scales make it saturate."""
    rng = np.random.default_rng([draw(seeds), salt])
    cifg, peephole, norm, projected, biased = rng.random(5) < [0.4, 0.5, 0.5, 0.5, 0.8]
    gates, units, outputs = 3 if cifg else 4, 5, 4 if projected else 5
    gain = draw(st.sampled_from([0.5, 2, 30]))

    def scales(count, usual):
        return tuple((usual * gain * rng.uniform(0.3, 1, count)).tolist())

    def array(present, dtype, *shape):
        return codes(rng, dtype, shape) if present else None

    params = nnjax.Int8LSTMParams(
        input_weights=codes(rng, np.int8, (gates * units, 3)),
        recurrent_weights=codes(rng, np.int8, (gates * units, outputs)),
        bias=rng.integers(-(2**14), 2**14, gates * units, np.int32) * (1024 if norm else 1)
        if biased
        else None,
        peephole_weights=array(peephole, np.int16, (gates - 1) * units),
        layer_norm_weights=array(norm, np.int16, gates * units),
        projection_weights=array(projected, np.int8, outputs, units),
        projection_bias=rng.integers(-999, 999, outputs, np.int32)
        if projected and biased
        else None,
        input_weights_scale=scales(gates, 0.008),
        recurrent_weights_scale=scales(gates, 0.008),
        peephole_weights_scale=scales(gates - 1, 1e-5),
        layer_norm_weights_scale=scales(gates, 3e-5),
        projection_weights_scale=scales(1, 0.008)[0],
        gate_scale=tuple(rng.uniform(1e-4, 1e-3, gates).tolist()),
        input_scale=0.0078,
        output_scale=0.0091,
        hidden_scale=0.007,
        cell_scale=2.0 ** int(rng.integers(-15, -8)),
        input_zero_point=int(rng.integers(-128, 128)),
        output_zero_point=int(rng.integers(-60, 60)),
        hidden_zero_point=int(rng.integers(-60, 60)),
        cell_clip=float(rng.choice([0, 0.8, 1000])),
        proj_clip=float(rng.choice([0, 0.5, 1000])),
    )
    state = nnjax.LSTMState(codes(rng, np.int8, (8, outputs)), codes(rng, np.int16, (8, units)))
    return params, codes(rng, np.int8, (8, 4, 3)), state
