"""The same layers in Flax and Equinox, each in its fastest ordinary form, with nnjax's weights.

A `Peer` is a function `f(weights, x, ...)` and its weights. By default, x is time-major.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import nnjax

Peer = tuple[Callable[..., Array], Any]


def flax_cell(p: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the Flax cell that matches nnjax's parameters, and its variables for `linen.RNN`."""
    from flax import linen

    units = p.recurrent_weights.shape[1]
    cell, inputs, hiddens = {
        nnjax.RNNParams: (linen.SimpleCell, ["i"], ["h"]),
        nnjax.GRUParams: (linen.GRUCell, ["ir", "iz", "in"], ["hr", "hz", "hn"]),
        nnjax.LSTMParams: (linen.OptimizedLSTMCell, *([a + b for b in "ifgo"] for a in "ih")),
    }[type(p)]
    weights: dict[str, Any] = {}
    for names, matrix in (inputs, p.input_weights), (hiddens, p.recurrent_weights):
        weights |= {
            n: {"kernel": w.T} for n, w in zip(names, jnp.split(matrix, len(names)), strict=True)
        }
    biased = hiddens if isinstance(p, nnjax.LSTMParams) else inputs
    for name, bias in zip(biased, jnp.split(p.bias, len(biased)), strict=True):
        weights[name]["bias"] = bias
    if isinstance(p, nnjax.GRUParams):
        weights["hn"]["bias"] = p.recurrent_bias
    return cell(units), {"params": {"cell": weights}}


def flax(p: Any) -> Peer:
    from flax import linen

    cell, weights = flax_cell(p)
    return linen.RNN(cell, time_major=True).apply, weights


def flax_bidirectional(layers: list[Any], time_major: bool = True) -> Peer:
    from flax import linen

    cells = [[flax_cell(p)[0] for p in pair] for pair in layers]
    weights = [
        {
            "params": {
                "forward_rnn": flax_cell(fw)[1]["params"],
                "backward_rnn": flax_cell(bw)[1]["params"],
            }
        }
        for fw, bw in layers
    ]

    def f(weights: Any, x: Array, lengths: Array) -> Array:
        for pair, variables in zip(cells, weights, strict=True):
            layer = linen.Bidirectional(*map(linen.RNN, pair), time_major=time_major)
            x = layer.apply(variables, x, seq_lengths=lengths)
        within = jnp.arange(x.shape[0 if time_major else 1]) < lengths[:, None]
        return jnp.where((within.T if time_major else within)[..., None], x, 0)

    return f, weights


def equinox(p: nnjax.LSTMParams) -> Peer:
    import equinox as eqx

    units = p.recurrent_weights.shape[1]
    cell = eqx.tree_at(
        lambda cell: (cell.weight_ih, cell.weight_hh, cell.bias),
        eqx.nn.LSTMCell(p.input_weights.shape[1], units, key=jax.random.key(0)),
        (p.input_weights, p.recurrent_weights, p.bias),
    )

    def f(cell: Any, x: Array) -> Array:
        def body(state: Any, x: Array) -> tuple[Any, Array]:
            state = jax.vmap(cell)(x, state)
            return state, state[0]

        zeros = jnp.zeros((x.shape[1], units))
        return jax.lax.scan(body, (zeros, zeros), x)[1]

    return f, cell
