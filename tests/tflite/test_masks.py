"""Quantizing a softmax to whose input a mask is added."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import exported
from helpers import assert_close, normal, sweep_product
from quantizing import check_quantized
from tflite_models import chained

from nnjax.tflite import quantize

pytestmark = pytest.mark.usefixtures("standard_promotion")

W, FIXED = normal(0, 3, 6) / 2, np.float32([0, 0, 1, 0, 1, 0])
DATA = [
    (normal(seed, 2, 4, 3), np.float32(np.arange(6) < [[1 + seed % 6], [4]])) for seed in range(12)
]
LOGITS = {
    "in a bias": lambda x, keep: x @ W + FIXED * -1e9,
    "a constant with a bias in it": lambda x, keep: 2 * jnp.tanh(x @ W) + (W[0] - 1e4 * FIXED),
    "as Keras writes it": lambda x, keep: x @ W + (1 - keep[:, None]) * -1e9,
    "subtracted": lambda x, keep: x @ W - (1e9 * (1 - keep))[:, None],
    "from below": lambda x, keep: x @ W + (keep[:, None] - 1) * 400,
    "the lowest float": lambda x, keep: (keep[:, None] < 0.5) * np.finfo("f").min + x @ W,
    "chosen": lambda x, keep: x @ W + jnp.where(keep > 0.5, 0.0, -np.inf)[:, None],
    "chosen if true": lambda x, keep: x @ W + jnp.where(keep < 0.5, -1e4, 0.0)[:, None],
}


@pytest.mark.parametrize(
    ("name", "mode", "target"),
    sweep_product(
        LOGITS,
        ["int8", "16x8"],
        ["litert", "micro"],
        plain=[("as Keras writes it", "int8", "micro")],
        every=3,
    ),
)
def test_an_added_mask_leaves_the_logits_their_codes(name, mode, target):
    model = exported(lambda x, keep: jax.nn.softmax(LOGITS[name](x, keep)), *DATA[0]).model
    check_quantized(model, DATA, mode, target, 0.02)


@pytest.mark.thorough
def test_a_mask_that_is_an_input_needs_max_error():
    data = [(x, (keep[:, None] - 1) * 1e9) for x, keep in DATA]
    model = exported(lambda x, mask: jax.nn.softmax(x @ W + mask), *data[0]).model
    with pytest.raises(ValueError, match=r"SOFTMAX reaches -1e\+09.*where.*max_error"):
        quantize(model, data)
    with pytest.warns(UserWarning, match="float32: ADD"):
        wide = quantize(model, data, max_error=0.05, float_io=True)
    assert_close(chained(wide, data[0]), chained(model, data[0]), 0.03, 0)


@pytest.mark.thorough
def test_a_steep_penalty_is_no_mask():
    data = [(x, np.float32((np.arange(6) + seed) % 6 + 1) / 6) for seed, (x, _) in enumerate(DATA)]
    model = exported(lambda x, cost: jax.nn.softmax(x @ W - 1000 * cost), *data[0]).model
    check_quantized(model, data, "int8", "litert", 0.01)


@pytest.mark.thorough
def test_a_masked_log_softmax_is_refused():
    def scores(x, keep):
        return jax.nn.log_softmax(jnp.where(keep[:, None] > 0.5, x @ W, -1e9))

    with pytest.raises(ValueError, match="leaves no codes for its other values"):
        quantize(exported(scores, *DATA[0]).model, DATA)
