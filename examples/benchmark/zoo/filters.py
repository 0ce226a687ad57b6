"""Classical recurrences, with small states or little work at each step."""

from typing import Any

import jax.numpy as jnp
from jax import Array, nn
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.stats import multivariate_normal

from zoo.parts import BATCH, Cell, Random, Weights, zeros


def kalman(random: Random) -> Cell:
    """A Kalman filter of four states, which puts out the log-likelihood of each observation."""
    time, states, observed = 500, 4, 2

    def step(p: Weights, y: Array, state: Any) -> tuple[Array, Any]:
        mean, cov = state
        f, h = p["transition"], p["observation"]
        mean, cov = f @ mean, f @ cov @ f.T + jnp.diag(jnp.exp(p["log_process_noise"]))
        y_cov = h @ cov @ h.T + jnp.diag(jnp.exp(p["log_sensor_noise"]))
        residual = y - h @ mean
        gain = cho_solve(cho_factor(y_cov), h @ cov).T
        likelihood = multivariate_normal.logpdf(y, h @ mean, y_cov)
        cov = cov - gain @ y_cov @ gain.T
        return likelihood, (mean + gain @ residual, (cov + cov.T) / 2)

    weights = {
        "transition": jnp.eye(states) * 0.9 + random.normal(states, states, scale=0.02),
        "observation": random.normal(observed, states),
        "log_process_noise": zeros(states) - 2,
        "log_sensor_noise": zeros(observed),
    }
    state = zeros(1, states), jnp.eye(states)[None]
    return Cell(step, weights, random.normal(time, 1, observed), state)


def hmm_forward(random: Random) -> Cell:
    """The forward algorithm of a hidden Markov model, in logarithms."""
    time, states = 200, 32

    def step(transitions: Array, emission: Array, alpha: Array) -> tuple[Any, Array]:
        return (), nn.logsumexp(alpha[:, None] + nn.log_softmax(transitions), 0) + emission

    transitions, emissions = random.normal(states, states), random.normal(time, BATCH, states)
    return Cell(step, transitions, emissions, zeros(BATCH, states), differentiates_x=True)


def advantages(random: Random) -> Cell:
    """Generalized advantage estimation, which runs backward over many rows of scalars."""
    time, batch, discount, smoothing = 128, 1024, 0.99, 0.95

    def step(_: Any, x: Any, state: Any) -> tuple[Array, Any]:
        reward, value, done = x
        advantage, next_value = state
        error = reward + discount * next_value * (1 - done) - value
        advantage = error + discount * smoothing * (1 - done) * advantage
        return advantage, (advantage, value)

    x = random.normal(time, batch), random.normal(time, batch), random.flags(0.02, time, batch)
    return Cell(step, (), x, (zeros(batch), zeros(batch)), differentiates_x=True, reverse=True)


def delay_line(random: Random) -> Cell:
    """A comb filter on audio samples, with a ring buffer."""
    time, delay = 4000, 400

    def step(feedback: Array, x: Array, state: Any) -> tuple[Array, Any]:
        ring, position = state
        y = x + feedback * ring[position]
        return y, (ring.at[position].set(y), (position + 1) % delay)

    state = zeros(1, delay), jnp.zeros(1, jnp.int32)
    return Cell(step, jnp.float32(0.7), random.normal(time, 1), state)
