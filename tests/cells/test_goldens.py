"""AOSP's golden numbers, through the public functions, at AOSP's tolerances."""

import dataclasses
import functools
import gzip
import json

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized
from helpers import assert_close, golden, is_thorough

import nnjax

TOLERANCES = {
    "float32": {"atol": 1e-5, "rtol": 5 * 2**-23},
    "relaxed": {"atol": 5 * 2**-10, "rtol": 5 * 2**-10},
    "float16": {"atol": 5 * 2**-10, "rtol": 5 * 2**-10},
}
POLICIES = list(TOLERANCES)

eager_and_jit = chex.variants(with_jit=True, without_jit=True)
# Each case compiles again under jit. A pytest marker cannot reach one of chex's variants.
eager_and_thorough_jit = chex.variants(with_jit=is_thorough(), without_jit=True)
each_policy = parameterized.parameters(POLICIES)


def floats(arrays):
    return {name: np.array(values, np.float32) for name, values in arrays.items()}


def assert_golden(actual, expected, policy):
    assert actual.dtype == ("float16" if policy == "float16" else "float32")
    assert_close(actual, np.asarray(expected), **TOLERANCES[policy])


def time_major(a):
    return np.swapaxes(a, 0, 1)


class Golden(chex.TestCase):
    implementation = "kernel" if jax.default_backend() in ("cpu", "gpu") else "auto"

    def setUp(self):
        super().setUp()
        self.enter_context(nnjax.implementation(self.implementation))


class RNNTest(Golden):
    def setUp(self):
        super().setUp()
        data = floats(golden("rnn"))
        self.x, self.fw_y, self.bw_y = (data.pop(name) for name in ("x", "fw_y", "bw_y"))
        self.params = nnjax.RNNParams(**data, activation="relu")

    def check(self, policy, params, x, expected, aux=None, **options):
        options = {"merge_outputs": False} | options
        op = nnjax.with_policy(functools.partial(nnjax.bidirectional, **options), policy)
        y, _ = self.variant(op)(params, params, x, aux=aux)
        for actual, wanted in zip([y] if options["merge_outputs"] else y, expected, strict=True):
            assert_golden(actual, wanted, policy)

    @eager_and_jit
    @each_policy
    def test_bidirectional(self, policy):
        self.check(policy, self.params, self.x, [self.fw_y, self.bw_y])

    @eager_and_thorough_jit
    @each_policy
    def test_time_major(self, policy):
        expected = time_major(self.fw_y), time_major(self.bw_y)
        self.check(policy, self.params, time_major(self.x), expected, time_major=True)

    @eager_and_thorough_jit
    @each_policy
    def test_time_major_merged(self, policy):
        x, y = time_major(self.x), time_major(np.concatenate([self.fw_y, self.bw_y], -1))
        self.check(policy, self.params, x, [y], time_major=True, merge_outputs=True)

    @eager_and_thorough_jit
    @each_policy
    def test_reversed_input(self, policy):
        self.check(policy, self.params, self.x[:, ::-1], [self.bw_y[:, ::-1], self.fw_y[:, ::-1]])

    @eager_and_thorough_jit
    @each_policy
    def test_aux_in_place_of_the_input(self, policy):
        w = self.params.input_weights
        params = dataclasses.replace(self.params, input_weights=0 * w, aux_weights=w)
        self.check(policy, params, 0 * self.x, [self.fw_y, self.bw_y], aux=self.x)

    @eager_and_thorough_jit
    @each_policy
    def test_aux_as_half_of_the_input(self, policy):
        w, aux_w = np.split(self.params.input_weights, 2, -1)
        x, aux = np.split(self.x, 2, -1)
        params = dataclasses.replace(self.params, input_weights=w, aux_weights=aux_w)
        self.check(policy, params, x, [self.fw_y, self.bw_y], aux=aux)

    @eager_and_thorough_jit
    @each_policy
    def test_one_direction(self, policy):
        y, _ = self.variant(nnjax.with_policy(nnjax.rnn, policy))(self.params, self.x)
        assert_golden(y, self.fw_y, policy)

    @eager_and_thorough_jit
    @each_policy
    def test_one_direction_time_major(self, policy):
        op = nnjax.with_policy(functools.partial(nnjax.rnn, time_major=True), policy)
        y, _ = self.variant(op)(self.params, time_major(self.x))
        assert_golden(y, time_major(self.fw_y), policy)


class LSTMTest(Golden):
    cases = parameterized.product(name=list(golden("lstm")), policy=POLICIES)

    def load(self, name):
        case = golden("lstm")[name]
        return nnjax.LSTMParams(**floats(case.pop("params"))), *floats(case).values()

    @eager_and_thorough_jit
    @cases
    def test_sequence(self, name, policy):
        params, x, expected = self.load(name)
        y, _ = self.variant(nnjax.with_policy(nnjax.lstm, policy))(params, x)
        assert_golden(y, expected, policy)

    @eager_and_jit
    @cases
    def test_step_by_step(self, name, policy):
        params, x, expected = self.load(name)
        cell, state = self.variant(nnjax.with_policy(nnjax.lstm_cell, policy)), None
        for t in range(x.shape[1]):
            y, state = cell(params, x[:, t], state)
            assert_golden(y, expected[:, t], policy)


class TopKTest(chex.TestCase):
    @eager_and_jit
    @parameterized.product(case=golden("top_k"), policy=POLICIES)
    def test_top_k(self, case, policy):
        op = nnjax.with_policy(functools.partial(nnjax.top_k, k=case["k"], ties="last"), policy)
        values, indices = self.variant(op)(np.array(case["x"], case["dtype"]))
        np.testing.assert_array_equal(indices, np.array(case["indices"], np.int32), strict=True)
        expected = np.array(case["values"], case["dtype"])
        if case["dtype"] == "float32":
            assert_golden(values, expected, policy)
        else:
            np.testing.assert_array_equal(values, expected, strict=True)


class LayerNormTest(Golden):
    @pytest.fixture(autouse=True)
    def _operands(self, shared_data):
        name = "V1_2__bidirectional_sequence_lstm_norm_fw_output.json.gz"
        text = gzip.decompress((shared_data / "nnapi-cases" / "recurrent" / name).read_bytes())
        case = json.loads(text)["cases"][0]
        arrays = [
            np.array(operand["data"], np.float32).reshape(operand["dimensions"])
            if operand["data"]
            else None
            for operand in case["operands"]
        ]
        self.inputs = [arrays[i] for i in case["operations"][0]["inputs"]]
        self.fw_y = arrays[case["outputs"][0]]

    def direction(self, block, norms):
        def joined(start, count):
            given = [a for a in self.inputs[start : start + count] if a is not None]
            return np.concatenate(given) if given else None

        return nnjax.LSTMParams(
            input_weights=joined(block, 4),
            recurrent_weights=joined(block + 4, 4),
            peephole_weights=joined(block + 8, 3),
            bias=joined(block + 11, 4),
            projection_weights=self.inputs[block + 15],
            projection_bias=self.inputs[block + 16],
            layer_norm_weights=joined(norms, 4),
        )

    @eager_and_jit
    @each_policy
    def test_bidirectional(self, policy):
        op = functools.partial(nnjax.bidirectional, merge_outputs=False, time_major=True)
        state = nnjax.LSTMState(*self.inputs[35:37]), nnjax.LSTMState(*self.inputs[37:39])
        (fw_y, _), _ = self.variant(nnjax.with_policy(op, policy))(
            self.direction(1, 53), self.direction(18, 57), self.inputs[0], state
        )
        assert_golden(fw_y, self.fw_y, policy)


@pytest.mark.thorough
class RNNScanTest(RNNTest):
    implementation = "scan"


@pytest.mark.thorough
class LSTMScanTest(LSTMTest):
    implementation = "scan"


@pytest.mark.thorough
class LayerNormScanTest(LayerNormTest):
    implementation = "scan"
