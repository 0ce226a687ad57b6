"""Trains an LSTM data-parallel in two processes on this machine, with jax.distributed."""

import argparse
import socket
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import nnjax

BATCH, TIME, FEATURES, STEPS = 24, 20, 4, 50


def train(rank: int, processes: int) -> None:
    """Trains the LSTM to repeat its previous input. Each process holds a share of the batch."""
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Explicit,))
    rng = np.random.default_rng(0)
    data = rng.uniform(-0.5, 0.5, (BATCH, TIME, FEATURES)), rng.integers(5, TIME + 1, BATCH)
    x, lengths = (
        jax.make_array_from_process_local_data(
            NamedSharding(mesh, PartitionSpec("batch")), np.split(a, processes)[rank]
        )
        for a in data
    )
    optimizer = optax.adam(0.02)

    def loss(params: nnjax.LSTMParams, x: jax.Array, lengths: jax.Array) -> jax.Array:
        y, _ = nnjax.lstm(params, x, lengths=lengths)
        error = jnp.square(y[:, 1:] - x[:, :-1]).mean(-1)
        return error.mean(where=jnp.arange(1, TIME)[None] < lengths[:, None])

    @jax.jit
    def step(params: nnjax.LSTMParams, state: Any, *batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    with jax.set_mesh(mesh):
        params = nnjax.init_lstm(jax.random.key(0), FEATURES, 32, projection=FEATURES)
        state = optimizer.init(params)
        for count in range(1, STEPS + 1):
            params, state, value = jax.block_until_ready(step(params, state, x, lengths))
            if rank == 0 and count % 10 == 0:
                print(f"step {count}: loss {value:.7f}", flush=True)


def launch(processes: int) -> int:
    """Runs this script once for each rank, and returns the worst exit status."""
    # Find a free port for the coordinator.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--processes={processes}", f"--coordinator={address}"]
    workers = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(processes)]
    try:
        return max(abs(worker.wait()) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, choices=(1, 2, 3, 4))
    parser.add_argument("--coordinator", help="set by the launcher: the address of process 0")
    parser.add_argument("--rank", type=int, help="set by the launcher: which process this is")
    arguments = parser.parse_args()
    if arguments.rank is None:
        sys.exit(launch(arguments.processes))
    jax.config.update("jax_platforms", "cpu")  # processes on one machine cannot share a GPU
    if arguments.processes > 1:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.rank,
            coordinator_bind_address=arguments.coordinator,
        )
    train(arguments.rank, arguments.processes)


if __name__ == "__main__":
    main()
