"""Loops that are wide enough to reach each of a GPU kernel's plans.

Each builder returns a function `f(weights, x)` and its weights.
"""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

import nnjax

INPUTS = 12


def scaled(tree):
    """Random values, small enough that the recurrence does not magnify rounding errors."""
    return jax.tree.map(
        lambda a: a / np.float32(np.sqrt(a.shape[-1]) if a.ndim > 1 else 2),
        helpers.randomized(tree),
    )


def shapes(**named):
    return scaled({name: np.zeros(shape, np.float32) for name, shape in named.items()})


def built_in(kind, units, policy=None, **options):
    f = nnjax.with_policy(helpers.run, policy) if policy else helpers.run
    return f, scaled(helpers.layer(kind, INPUTS, units, **options))


def own(cell, *states):
    def f(p, x, **options):
        state = [jnp.full((len(x), *shape), 0.1, jnp.float32) for shape in states]
        return nnjax.scan(functools.partial(cell, p), x, state, **options)

    return f


def diagonal(units):
    def cell(p, x, state):
        gate = sigmoid(p["w"] @ x + p["r"] * state[0])
        h = gate * state[0] + (1 - gate) * jnp.tanh(p["v"] @ x)
        return h, [h]

    return own(cell, (units,)), shapes(w=(units, INPUTS), v=(units, INPUTS), r=(units,))


def selective(channels, size=16):
    """Mamba's recurrence. Its output, and the gradients of b and c, sum over all channels."""

    def cell(p, x, state):
        dt = jax.nn.softplus(p["dt"] @ x)[:, None]
        h = jnp.exp(-dt * jnp.exp(p["a"])) * state[0] + dt * jnp.tanh(p["b"] @ x)[None]
        return p["out"] @ (h @ (p["c"] @ x)), [h]

    sizes = {"dt": (channels, INPUTS), "b": (size, INPUTS), "c": (size, INPUTS)}
    return own(cell, (channels, size)), shapes(**sizes, a=(channels, size), out=(5, channels))


def multi_head(heads, units):
    def cell(p, x, state):
        i, f, g, o = p["w"] @ x + jnp.einsum("gnij,nj->gni", p["r"], state[0])
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return h, [h, c]

    weights = shapes(w=(4, heads, units, INPUTS), r=(4, heads, units, units))
    return own(cell, *[(heads, units)] * 2), weights


def delta_rule(heads, size):
    """The delta rule. Each head's state is a matrix, which the gradient reads along both axes."""

    def cell(p, x, state):
        q, k, v = p["w"] @ x / 4
        error = v - jnp.einsum("nk,nkv->nv", k, state[0])
        s = p["decay"][:, None, None] * state[0] + k[:, :, None] * error[:, None, :]
        return jnp.einsum("nk,nkv->nv", q, s), [s]

    return own(cell, (heads, size, size)), shapes(w=(3, heads, size, INPUTS), decay=(heads,))
