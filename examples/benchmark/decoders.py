"""Times a greedy decoder that ends early, against the loops that one would write by hand."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from measure import Bench, Call, agreeing, forward, training

import nnjax

LENGTH, LAST_END, WORDS, EMBEDDING = 512, 30, 96, 32
SIZES = (1, 256), (4, 64), (32, 128)  # rows and units


class State(NamedTuple):
    word: Array
    h: Array
    left: Array  # steps to go; it replaces an end word, which random weights might never pick


def cell(p: Any, _: None, state: State) -> tuple[Array, State]:
    x, h = jnp.split(p["table"][state.word] @ p["w"], 3), jnp.split(state.h @ p["u"], 3)
    update, reset = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    new = update * state.h + (1 - update) * jnp.tanh(x[2] + reset * h[2])
    logits = new @ p["head"]
    return logits, State(logits.argmax(), new, state.left - 1)


def has_ended(state: State) -> Array:
    return state.left <= 0


def ours(p: Any, state: State) -> Array:
    step = functools.partial(cell, p)
    return nnjax.scan(step, None, state, length=LENGTH, batch_ndim=1, until=has_ended)[0]


def as_scan(p: Any, state: State) -> Array:
    with nnjax.implementation("scan"):
        return ours(p, state)


def masked_step(p: Any, state: State) -> tuple[State, Array]:
    """Runs the cell for one row. A row that has ended keeps its state, and outputs zeros."""
    logits, after = cell(p, None, state)
    hold = functools.partial(jnp.where, has_ended(state))
    return jax.tree.map(hold, state, after), hold(0, logits)


def with_while_loop(p: Any, state: State) -> Array:
    def advance(carried: Any) -> Any:
        t, state, ys = carried
        state, y = jax.vmap(masked_step, (None, 0))(p, state)
        return t + 1, state, ys.at[:, t].set(y)

    def goes_on(carried: Any) -> Array:
        return (carried[0] < LENGTH) & ~has_ended(carried[1]).all()

    return lax.while_loop(goes_on, advance, (0, state, jnp.zeros((len(state.h), LENGTH, WORDS))))[2]


def with_lax_scan(p: Any, state: State) -> Array:
    """Runs all `LENGTH` steps. Training needs this, as `lax.while_loop` has no reverse mode."""
    step = jax.vmap(functools.partial(masked_step, p))
    return lax.scan(lambda state, _: step(state), state, length=LENGTH)[1].swapaxes(0, 1)


def ending_early(bench: Bench) -> None:
    def calls(rows: int, units: int, wrap: Any, peer: dict[str, Any]) -> dict[str, Call]:
        shapes = {"table": (WORDS, EMBEDDING), "w": (EMBEDDING, 3 * units)}
        shapes |= {"u": (units, 3 * units), "head": (units, WORDS), "h": (rows, units)}
        keys, matrix = jax.random.split(jax.random.key(0), 5), jax.nn.initializers.lecun_normal()
        p = {name: matrix(key, shapes[name]) for name, key in zip(shapes, keys, strict=True)}
        left = jnp.linspace(LAST_END, LAST_END // 2, rows).astype(jnp.int32)
        state = State(jnp.zeros(rows, jnp.int32), p.pop("h"), left)
        loops = {"nnjax": ours, 'nnjax, "scan"': as_scan, **peer}
        agreeing({name: forward(f, p, state) for name, f in loops.items()})
        return {name: wrap(f, p, state) for name, f in loops.items()}

    peers = {forward: {"while_loop": with_while_loop}, training: {"lax.scan": with_lax_scan}}
    for wrap, peer in peers.items():
        cases = ((f"batch {rows}, {n} units", calls(rows, n, wrap, peer)) for rows, n in SIZES)
        bench.compare(
            f"Decoder that ends at step {LAST_END} of {LENGTH}, {wrap.__name__}", cases, peer
        )
