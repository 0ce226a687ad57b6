"""Decoders that end early, in the real runtimes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from exporting import check, exported
from helpers import layer, normal, sweep
from tflite_models import litert

import nnjax

WORDS, UNITS, BEAMS, END = 6, 8, 3, 3
GRU, TABLE, HEAD = layer("gru", 4, UNITS), normal(1, WORDS, 4), 2 * normal(2, UNITS, WORDS)


class Greedy(NamedTuple):
    word: jax.Array
    h: jax.Array


def greedy(h, length=12):
    def cell(_, state):
        h, _ = nnjax.gru_cell(GRU, jnp.asarray(TABLE)[state.word], state.h)
        word = (h @ HEAD).argmax()
        return word + 1, Greedy(word, h)

    first = Greedy(jnp.ones(h.shape[0], jnp.int32), h)
    return nnjax.scan(cell, None, first, length=length, batch_ndim=1, until=lambda s: s.word == END)


def beam_search(h):
    def cell(_, state):
        words, h, scores = state
        h, _ = nnjax.gru_cell(GRU, jnp.asarray(TABLE)[words], h)
        stay = jnp.where(jnp.arange(WORDS) == END, 0, -1e9)[None]
        gains = jnp.where(words[:, None] == END, stay, jax.nn.log_softmax(h @ HEAD))
        scores, best = nnjax.top_k((scores[:, None] + gains).ravel(), BEAMS)
        return best, (best % WORDS, h[best // WORDS], scores)

    def one_row(h):
        first = jnp.ones(BEAMS, jnp.int32), jnp.tile(h, (BEAMS, 1)), -1e3 * jnp.arange(3.0)
        return nnjax.scan(
            cell, None, first, length=12, batch_ndim=0, until=lambda s: s[0][0] == END
        )

    return jax.vmap(one_row)(h)


def over_an_input(x, lengths):
    return nnjax.scan(GRU, x, lengths=lengths, reverse=True, until=lambda h: h[0] > 0.3)


@pytest.mark.parametrize("target", sweep(["litert", "micro"], "litert"))
def test_greedy(target):
    h = normal(3, 5, UNITS)
    lengths = (np.asarray(greedy(h)[0]) > 0).sum(1)
    assert 1 <= lengths.min() < lengths.max()
    assert "WHILE" in check(greedy, h, target=target).kinds


@pytest.mark.thorough
def test_beam_search():
    h = normal(3, 4, UNITS)
    assert not beam_search(h)[0][:, -1].any(1).all()
    assert "TOPK_V2" in check(beam_search, h).kinds


@pytest.mark.thorough
def test_micro_refuses_beam_search():
    with pytest.raises(ValueError, match=r"TFLite Micro cannot run(.|\n)*TOPK_V2"):
        exported(beam_search, normal(3, 2, UNITS), target="micro")


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["litert", "micro"])
def test_a_built_in_cell_with_lengths(target):
    check(over_an_input, normal(3, 4, 9, 4), np.int32([9, 0, 4, 7]), target=target)


@pytest.mark.thorough
def test_litert_ends_the_loop():
    """To the end, it would take an hour."""
    half = np.eye(1024, dtype=np.float32) / 2

    def halvings(h):
        return nnjax.scan(
            lambda _, h: ((), h @ half), None, h, length=2**25, until=lambda h: h[0] < 1
        )[1]

    h = np.full(1024, 8, np.float32)
    ((found,),) = litert(exported(halvings, h).content, [h])
    np.testing.assert_array_equal(found, h / 16)


@pytest.mark.thorough
@pytest.mark.parametrize("reverse", [False, True])
def test_large_outputs_are_filled_by_two_nested_loops(reverse):
    def count_down(left):
        def cell(_, left):
            return jnp.full(200, left), left - 1

        options = {"length": 103, "batch_ndim": 1, "reverse": reverse}
        return nnjax.scan(cell, None, left, until=lambda left: left == 0, **options)

    assert check(count_down, np.int32([0, 25, 7])).kinds.count("WHILE") == 2


@pytest.mark.thorough
def test_an_open_batch():
    (rows,) = jax.export.symbolic_shape("rows")
    file, h = exported(greedy, jax.ShapeDtypeStruct((rows, UNITS), "float32")), normal(3, 5, UNITS)
    words = Interpreter(model_content=file.content).get_signature_runner()(h=h)["output_0"]
    np.testing.assert_array_equal(words, greedy(h)[0])
