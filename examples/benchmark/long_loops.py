"""Times long sequences in a small batch, where a GPU's time goes into launching kernels."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_peers
import measure
import native_peers
import numpy as np
from against_peers import KEY, sequence
from jax import Array
from jax.nn import sigmoid, softplus
from measure import Bench, Call, Shape, agreeing, installed

import nnjax

TIME, BATCH = 1024, 16


class Own(NamedTuple):
    """A user's cell, with the shapes of its weights and of one row's state."""

    step: Callable[..., Any]
    weights: dict[str, tuple[int, ...]]
    state: list[tuple[int, ...]]


def diagonal(p: Any, x: Array, state: Any) -> Any:
    gate = sigmoid(p["gate"] @ x + p["r"] * state[0])
    h = gate * state[0] + (1 - gate) * jnp.tanh(p["w"] @ x)
    return h, [h]


def selective(p: Any, x: Array, state: Any) -> Any:
    """Mamba's recurrence."""
    dt = softplus(p["dt"] @ x)
    decay = jnp.exp(-dt[:, None] * jnp.exp(p["a"]))
    h = decay * state[0] + jnp.outer(dt * (p["w"] @ x), p["b"] @ x)
    return h @ (p["c"] @ x), [h]


def multi_head(p: Any, x: Array, state: Any) -> Any:
    """An LSTM whose recurrent matrix has a block for each head."""
    i, f, g, o = p["w"] @ x + jnp.einsum("gnij,nj->gni", p["r"], state[0])
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return h, [h, c]


INPUTS = 128
OWN = {
    "Diagonal, 1,024 channels": Own(
        diagonal, {"gate": (1024, INPUTS), "w": (1024, INPUTS), "r": (1024,)}, [(1024,)]
    ),
    "Selective, 256 x 16": Own(
        selective,
        {"a": (256, 16)}
        | dict.fromkeys(["dt", "w"], (256, INPUTS))
        | dict.fromkeys("bc", (16, INPUTS)),
        [(256, 16)],
    ),
    "LSTM, 8 heads of 64": Own(
        multi_head, {"w": (4, 8, 64, INPUTS), "r": (4, 8, 64, 64)}, [(8, 64)] * 2
    ),
}


def _under(implementation: Any, f: Callable[..., Array], *arguments: Any) -> Array:
    with nnjax.implementation(implementation):
        return f(*arguments)


def _ours(wrap: Any, f: Callable[..., Array], *arguments: Any) -> dict[str, Call]:
    names = {"nnjax": "experimental", "our scan": "scan"}
    return {k: wrap(functools.partial(_under, name, f), *arguments) for k, name in names.items()}


def _built_in(init: Any, units: int, wrap: Any) -> dict[str, Call]:
    p, x = init(KEY, units, units), Shape(TIME, BATCH, units, units).data()
    found = _ours(wrap, sequence, p, x)
    if installed("flax"):
        found["Flax"] = wrap(*jax_peers.flax(p), x)
    if installed("torch"):
        found["PyTorch"] = native_peers.pytorch([p], x, train=wrap is measure.training)
    return found


def _own(cell: Own, wrap: Any) -> dict[str, Call]:
    rng, x = np.random.default_rng(0), Shape(TIME, BATCH, INPUTS, 0).data()
    p = {k: rng.normal(0, s[-1] ** -0.5, s).astype(np.float32) for k, s in cell.weights.items()}
    p, state = jax.device_put(p), [np.zeros((BATCH, *shape), np.float32) for shape in cell.state]

    def ours(p: Any, x: Array) -> Array:
        return nnjax.scan(functools.partial(cell.step, p), x, state, time_major=True)[0] / 16

    def plain(p: Any, x: Array) -> Array:
        step = jax.vmap(functools.partial(cell.step, p))
        return jax.lax.scan(lambda state, x: step(x, state)[::-1], state, x)[1] / 16

    return _ours(wrap, ours, p, x) | {"lax.scan": wrap(plain, p, x)}


def against_peers(bench: Bench) -> None:
    """Times built-in cells and users' cells against the peers. On a GPU, PyTorch runs cuDNN."""
    sizes = [("LSTM", nnjax.init_lstm, units) for units in (32, 64, 128, 256, 512)]
    sizes += [("GRU", nnjax.init_gru, units) for units in (128, 256)]
    groups = {
        "Built-in cells": {f"{n}, {u}": functools.partial(_built_in, f, u) for n, f, u in sizes},
        "Users' cells": {name: functools.partial(_own, cell) for name, cell in OWN.items()},
    }

    def compiled(make: Any, wrap: Any) -> dict[str, Call]:
        calls = make(wrap)
        jax.block_until_ready([call() for call in calls.values()])
        return agreeing(calls) if wrap is measure.forward else calls

    # Compile everything in parallel, and finish that before any timing starts.
    with ThreadPoolExecutor(native_peers.THREADS) as pool:
        tables = {
            f"{title}, {wrap.__name__}, T {TIME} and batch {BATCH}": {
                name: pool.submit(compiled, make, wrap) for name, make in cases.items()
            }
            for title, cases in groups.items()
            for wrap in (measure.forward, measure.training)
        }
    for title, table in tables.items():
        cases = ((name, future.result()) for name, future in table.items())
        bench.compare(title, cases, ["our scan"], ["Flax", "lax.scan"], ["PyTorch"])
