"""`nnjax.flax`: layers in Flax's modules and its serialization."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import linen, serialization, traverse_util
from flax_nnx import needs_nnx, nnx
from helpers import assert_close, layer, normal

import nnjax
import nnjax.flax

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = normal(0, 2, 6, 3)
KEY = jax.random.key(0)
CLASSES = [cls for cls in vars(nnjax).values() if dataclasses.is_dataclass(cls)]
CODES = nnjax.QuantizedWeights(
    np.arange(12, dtype=np.int8).reshape(4, 3), np.float32([0.1]), asymmetric_inputs=True
)
HYBRID = dataclasses.replace(layer("rnn", activation="relu"), input_weights=CODES)
STACK = [(layer("gru"), layer("lstm_cifg")), layer("rnn", 8, activation="relu")]


def filled(cls):
    """Returns an instance with a different value in each field, valid or not."""
    fields = enumerate(dataclasses.fields(cls))
    return cls(**{f.name: i if f.metadata.get("static") else normal(i, 2) for i, f in fields})


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e, strict=True)


class Holder(linen.Module):
    make: object

    @linen.compact
    def __call__(self):
        return nnjax.flax.linen_param(self, "rnn", lambda key: self.make())


EVERYTHING = pytest.mark.parametrize(
    "tree",
    [*map(filled, CLASSES), HYBRID, STACK, nnjax.LSTMState(normal(0, 2), normal(1, 2))],
    ids=lambda tree: type(tree).__name__,
)


@EVERYTHING
def test_bytes_round_trip(tree):
    target = jax.tree.map(np.zeros_like, tree)
    assert_same(serialization.from_bytes(target, serialization.to_bytes(tree)), tree)


def test_a_layer_is_stored_as_the_arrays_that_it_has():
    stored = serialization.msgpack_restore(serialization.to_bytes(HYBRID))
    expected = {
        "input_weights": {"values": CODES.values, "scale": CODES.scale},
        "recurrent_weights": HYBRID.recurrent_weights,
        "bias": HYBRID.bias,
    }
    assert_same(stored, expected)


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (layer("lstm", peephole=True), layer("lstm"), r"\./rnn holds .*peephole_weights.* needs"),
        (layer("lstm"), layer("lstm", peephole=True), "LSTMParams needs .*peephole_weights"),
        (HYBRID, layer("rnn"), "holds .*input_weights: {scale, values}.* needs"),
        (layer("rnn"), HYBRID, "needs .*input_weights: {scale, values}"),
        (X, HYBRID, "holds an array"),
    ],
)
def test_a_target_of_another_form_is_refused(saved, target, message):
    with pytest.raises(ValueError, match=message):
        serialization.from_bytes({"rnn": target}, serialization.to_bytes({"rnn": saved}))


@EVERYTHING
def test_path_aware_map_reaches_every_array_of_a_linen_param(tree):
    model = Holder(lambda: tree)
    negated = traverse_util.path_aware_map(lambda path, a: -a, model.init(KEY))
    assert_same(model.apply(negated), jax.tree.map(np.negative, tree))


def test_labels_from_path_aware_map_freeze_the_biases():
    model = Holder(lambda: STACK)
    params = model.init(KEY)
    labels = traverse_util.path_aware_map(lambda path, _: path[-1] == "bias", params)
    optimizer = optax.multi_transform({True: optax.set_to_zero(), False: optax.identity()}, labels)
    updates, _ = optimizer.update(params, optimizer.init(params))
    last = model.apply(updates)[1]
    assert not last.bias.any()
    assert_close(last.input_weights, STACK[1].input_weights)


def test_both_ways_to_declare_a_linen_param_draw_and_store_the_same():
    class Model(linen.Module):
        declare: object

        @linen.compact
        def __call__(self):
            return self.declare(self, "rnn", nnjax.init_rnn, 3, 4, activation="relu")

    ours, theirs = Model(nnjax.flax.linen_param), Model(linen.Module.param)
    variables = theirs.init(KEY)
    assert serialization.to_bytes(ours.init(KEY)) == serialization.to_bytes(variables)
    assert_same(ours.apply(ours.init(KEY)), theirs.apply(variables))


def test_stack_takes_the_tuple_that_linen_makes_of_a_list():
    class Model(linen.Module):
        def setup(self):
            self.layers = nnjax.flax.linen_param(self, "stack", lambda key: STACK)

        def __call__(self, x):
            assert type(self.layers) is tuple
            return nnjax.stack(self.layers, x)

    assert_close(Model().init_with_output(KEY, X)[0], nnjax.stack(STACK, X))


@needs_nnx
@EVERYTHING
def test_an_nnx_param_survives_split_and_merge(tree):
    assert_same(nnx.merge(*nnx.split(nnjax.flax.nnx_param(tree)))[...], tree)


@needs_nnx
def test_nnx_trains_the_floats_of_a_list_and_keeps_its_codes():
    model = nnjax.flax.nnx_param([HYBRID])
    optimizer = nnx.Optimizer(model, optax.sgd(0.25, momentum=0.0), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda model: (model[...][0].bias ** 2).sum())(model))
    assert_close(model[...], [dataclasses.replace(HYBRID, bias=HYBRID.bias / 4)])
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 2


@needs_nnx
def test_an_nnx_param_is_read_whole():
    with pytest.raises(TypeError, match=r"Read the layers with \[\.\.\.\]"):
        nnjax.flax.nnx_param(STACK)[0]


@pytest.mark.thorough
def test_importing_needs_no_nnx():
    script = "import sys; sys.modules['flax.nnx'] = None; from nnjax.flax import *"
    subprocess.run([sys.executable, "-c", script], check=True)
