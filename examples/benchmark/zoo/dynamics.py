"""Learned and simulated dynamical systems."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from zoo.parts import BATCH, Cell, Random, Weights, keys, zeros


def rssm(random: Random) -> Cell:
    """Dreamer's imagination rollout: an actor, a GRU and a categorical latent state."""
    time, batch, units, hidden, groups, classes, actions = 15, 32, 256, 128, 16, 16, 6
    weights = {
        "actor": random.matrix(units + groups * classes, hidden),
        "action": random.matrix(hidden, actions),
        "in": random.matrix(groups * classes + actions, hidden),
        "gates": random.matrix(hidden + units, 3 * units),
        "out": random.matrix(units, hidden),
        "latent": random.matrix(hidden, groups * classes),
    }

    def step(p: Weights, key: Array, state: Any) -> tuple[Array, Any]:
        h, z = state
        action_key, latent_key = jax.random.split(key)
        z = z.ravel()
        features = nn.silu(_norm(jnp.concatenate([h, z]) @ p["actor"]))
        action = _sample(action_key, features @ p["action"])
        x = nn.silu(_norm(jnp.concatenate([z, action]) @ p["in"]))
        reset, new, update = jnp.split(_norm(jnp.concatenate([x, h]) @ p["gates"]), 3)
        update = nn.sigmoid(update - 1)
        h = update * jnp.tanh(nn.sigmoid(reset) * new) + (1 - update) * h
        logits = nn.silu(_norm(h @ p["out"])) @ p["latent"]
        return h, (h, _sample(latent_key, logits.reshape(groups, classes)))

    state = random.normal(batch, units), zeros(batch, groups, classes)
    return Cell(step, weights, keys(time, batch), state)


def neural_ode(random: Random) -> Cell:
    """A small neural ODE, integrated by the fourth-order Runge-Kutta method."""
    time, batch, size, hidden = 100, 16, 4, 64

    def step(layers: Any, dt: Array, y: Array) -> tuple[Array, Array]:
        def slope(y: Array) -> Array:
            return jnp.tanh(jnp.tanh(y @ layers[0]) @ layers[1]) @ layers[2]

        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        k4 = slope(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    layers = random.matrix(size, hidden), random.matrix(hidden, hidden), random.matrix(hidden, size)
    return Cell(step, layers, zeros(time, batch) + 0.02, random.normal(batch, size))


def spiking(random: Random) -> Cell:
    """Leaky integrate-and-fire neurons, with a surrogate gradient from a `custom_vjp`."""
    time, batch, inputs, units = 100, 16, 64, 128

    @jax.custom_vjp
    def spike(v: Array) -> Array:
        return (v > 0).astype(v.dtype)

    spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 10 * jnp.abs(v)) ** 2,))

    def step(p: Weights, x: Array, state: Any) -> tuple[Array, Any]:
        voltage, current, spikes = state
        current = 0.8 * current + x @ p["input"] + spikes @ p["recurrent"]
        voltage = (0.9 * voltage + current) * (1 - lax.stop_gradient(spikes))
        spikes = spike(voltage - 1)
        return spikes, (voltage, current, spikes)

    weights = {
        "input": random.matrix(inputs, units),
        "recurrent": random.matrix(units, units) * 0.3,
    }
    return Cell(step, weights, random.flags(0.1, time, batch, inputs), (zeros(batch, units),) * 3)


def esn_float64(random: Random) -> Cell:
    """An echo state network in float64. It needs `jax.enable_x64`."""
    time, inputs, units = 200, 3, 96
    weights = {
        "recurrent": random.matrix(units, units).astype(np.float64) * 0.9,
        "input": random.matrix(inputs, units).astype(np.float64),
    }

    def step(p: Weights, x: Array, h: Array) -> tuple[Array, Array]:
        h = 0.7 * h + 0.3 * jnp.tanh(h @ p["recurrent"] + x @ p["input"])
        return h, h

    x = random.normal(time, BATCH, inputs, dtype=np.float64)
    return Cell(step, weights, x, jnp.zeros((BATCH, units), np.float64))


def _norm(v: Array) -> Array:
    return (v - v.mean(-1, keepdims=True)) * lax.rsqrt(v.var(-1, keepdims=True) + 1e-5)


def _sample(key: Array, logits: Array) -> Array:
    """Draws a one-hot sample, with the straight-through gradient of its probabilities."""
    classes = logits.shape[-1]
    probabilities = 0.99 * nn.softmax(logits) + 0.01 / classes
    drawn = nn.one_hot(jax.random.categorical(key, jnp.log(probabilities)), classes)
    return drawn + probabilities - lax.stop_gradient(probabilities)
