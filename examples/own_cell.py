"""Trains two cells that nnjax has never heard of, beside the LSTM, to tell nine speakers apart.

They are in `custom_cells.py`. The table gives each one's test accuracy, and the
time of a training step on `nnjax.scan` and on a hand-written `lax.scan` of the same cell.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import speakers
import vowels
from custom_cells import CELLS, Cell, init_weights
from jax import Array

import nnjax

UNITS = 64


def by_hand(step: Callable[..., Any], x: Array, state: Any, *, lengths: Array) -> tuple[Array, Any]:
    """Computes the same as `nnjax.scan`, in the way that one would write it with `lax.scan`."""

    def advance(state: Any, now: tuple[Array, Array]) -> tuple[Any, Array]:
        x, t = now
        y, after = jax.vmap(step)(x, state)
        keep = functools.partial(jnp.where, (t < lengths)[:, None])
        return jax.tree.map(keep, after, state), keep(y, 0)

    state, y = jax.lax.scan(advance, state, (x.swapaxes(0, 1), jnp.arange(x.shape[1])))
    return y.swapaxes(0, 1), state


def logits(cell: Cell, scan: Callable[..., Any], model: Any, x: Array, lengths: Array) -> Array:
    """Scores each speaker from the cell's mean output, with `scan` as the loop over time."""
    state = (jnp.zeros((len(x), UNITS)),) * cell.states
    y, _ = scan(functools.partial(cell.step, model["cell"]), x, state, lengths=lengths)
    return y.sum(1) / lengths[:, None] @ model["head"]


def milliseconds(forwards: list[Callable[..., Array]], model: Any, split: Any) -> list[float]:
    """Returns the best time of a training step with each of the `forwards`.

    They take turns, so that noise on the machine affects all of them alike.
    """
    optimizer = optax.adam(1e-2)
    steps = [speakers.make_step(forward, optimizer) for forward in forwards]
    arguments, best = (model, optimizer.init(model), jax.device_put(split)), [1e9] * len(steps)
    for _ in range(20):
        for i, step in enumerate(steps):
            start = time.perf_counter()
            jax.block_until_ready(step(*arguments))
            best[i] = min(best[i], 1e3 * (time.perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights")
    cell_key, head_key = jax.random.split(jax.random.key(parser.parse_args().seed))
    training, test = vowels.load()
    head = jax.nn.initializers.lecun_normal()(head_key, (UNITS, vowels.SPEAKERS))

    rows = [
        f"{'cell':8}{'test accuracy':>15}{'nnjax.scan, ms':>16}{'lax.scan, ms':>14}{'speed':>8}"
    ]
    for name, cell in CELLS.items():
        ours, theirs = (functools.partial(logits, cell, scan) for scan in (nnjax.scan, by_hand))
        model = {"cell": init_weights(cell_key, cell, vowels.FEATURES, UNITS), "head": head}
        model, _ = speakers.train(model, training, forward=ours)
        accuracy = speakers.accuracy(jax.jit(ours)(model, test.x, test.lengths), test)
        fast, plain = milliseconds([ours, theirs], model, training)
        rows.append(f"{name:8}{accuracy:15.1%}{fast:16.1f}{plain:14.1f}{plain / fast:7.1f}x")
    print("", *rows, sep="\n")


if __name__ == "__main__":
    main()
