"""Decoders of sequences, each with a GRU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from zoo.parts import BATCH, Cell, Random, Weights, gru, keys, zeros

VOCABULARY, EMBEDDING, UNITS = 96, 32, 128


def attention_decoder(random: Random) -> Cell:
    """A decoder with additive attention over its own row of an encoder's output."""
    time, source = 30, 50

    def step(p: Weights, x: Array, h: Array, values: Array, keys: Array) -> tuple[Array, Array]:
        attention = nn.softmax(jnp.tanh(keys + h @ p["query"]) @ p["score"])
        h = gru(p["gru"], jnp.concatenate([x, attention @ values]), h)
        return h, h

    weights = {
        "query": random.matrix(UNITS, UNITS),
        "score": random.normal(UNITS, scale=0.1),
        "gru": random.gru_weights(EMBEDDING + UNITS, UNITS),
    }
    x = random.normal(time, BATCH, EMBEDDING)
    context = random.normal(BATCH, source, UNITS), random.normal(BATCH, source, UNITS)
    return Cell(step, weights, x, zeros(BATCH, UNITS), context)


def greedy_decoder(random: Random) -> Cell:
    """A decoder that feeds back its most likely token."""
    time, batch = 200, 4

    def step(p: Weights, _: Array, state: Any) -> tuple[Array, Any]:
        token, h = state
        h = gru(p["gru"], p["embedding"][token], h)
        token = jnp.argmax(h @ p["out"])
        return token, (token, h)

    state = random.integers(VOCABULARY, batch), zeros(batch, UNITS)
    return Cell(step, _weights(random), zeros(time, batch, 0), state, has_gradient=False)


def sampling_decoder(random: Random) -> Cell:
    """A decoder that draws each token, with a PRNG key in its state."""
    time, batch = 200, 4

    def step(p: Weights, _: Array, state: Any) -> tuple[Array, Any]:
        token, h, key = state
        h = gru(p["gru"], p["embedding"][token], h)
        logits = h @ p["out"]
        key, drawn = jax.random.split(key)
        token = jax.random.categorical(drawn, logits)
        return token, (token, h, key)

    state = random.integers(VOCABULARY, batch), zeros(batch, UNITS), keys(batch)
    return Cell(step, _weights(random), zeros(time, batch, 0), state, has_gradient=False)


def beam_search(random: Random) -> Cell:
    """A beam search, which keeps the best four continuations and reorders their states."""
    time, batch, beams = 50, 2, 4

    def step(p: Weights, _: Array, state: Any) -> tuple[Array, Any]:
        tokens, h, scores = state
        h = jax.vmap(lambda x, h: gru(p["gru"], x, h))(p["embedding"][tokens], h)
        scores, best = lax.top_k((scores[:, None] + nn.log_softmax(h @ p["out"])).ravel(), beams)
        return best, (best % VOCABULARY, h[best // VOCABULARY], scores)

    weights, tokens = _weights(random), random.integers(VOCABULARY, batch, beams)
    state = tokens, zeros(batch, beams, UNITS), random.normal(batch, beams)
    return Cell(step, weights, zeros(time, batch, 0), state, has_gradient=False)


def _weights(random: Random) -> Weights:
    return {
        "embedding": random.normal(VOCABULARY, EMBEDDING),
        "gru": random.gru_weights(EMBEDDING, UNITS),
        "out": random.matrix(UNITS, VOCABULARY),
    }
