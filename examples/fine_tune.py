"""Fine-tunes a .tflite model to match targets, saves it, and checks the file in LiteRT.

Without arguments it makes an int8 LSTM, and teaches it the running mean of its input.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ai_edge_litert.interpreter import Interpreter
from tqdm import trange

import nnjax


def own_task() -> tuple[nnjax.tflite.Model, np.ndarray, np.ndarray]:
    """Returns the default task: an LSTM with int8 weights, its inputs, and their running means."""
    x = np.random.default_rng(0).uniform(-1, 1, (64, 20, 1, 16)).astype(np.float32)
    y = x.cumsum(1) / np.arange(1, 21, dtype=np.float32)[:, None, None]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lstm.tflite"
        params = nnjax.quantize(nnjax.init_lstm(jax.random.key(0), 16, 16))
        nnjax.tflite.export(path, lambda x: nnjax.lstm(params, x, time_major=True)[0], x[0])
        return nnjax.tflite.load(path), x, y


def in_litert(path: Path, x: np.ndarray) -> np.ndarray:
    """Returns the file's first output for each example.

    Each example gets a fresh interpreter, so that it starts from the initial state.
    """
    outputs = []
    for example in x:
        interpreter = Interpreter(model_path=str(path))
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], example)
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return np.stack(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a float or hybrid model with one input")
    parser.add_argument("--data", type=Path, help=".npz: x and y, the inputs and targets stacked")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    parser.add_argument("--output", type=Path, default="tuned.tflite")
    arguments = parser.parse_args()
    if (arguments.model is None) != (arguments.data is None):
        parser.error("--model and --data go together")
    if arguments.model is None:
        model, x, y = own_task()
    else:
        model, data = nnjax.tflite.load(arguments.model), np.load(arguments.data)
        x, y = data["x"].astype(next(iter(model.inputs.values())).dtype), data["y"]

    @jax.jit
    def error(params: Any) -> jax.Array:
        # A loaded model is a JAX function, so `vmap` and `grad` apply to it.
        outputs, _ = jax.vmap(model, (None, 0))(params, x)
        return jnp.square(outputs[0] - y.reshape(outputs[0].shape)).mean()

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(error)(params), state)
        return optax.apply_updates(params, updates), state

    optimizer = optax.adam(arguments.learning_rate)
    params, state = model.params, optimizer.init(model.params)
    for _ in trange(arguments.steps, desc="fine-tuning"):
        params, state = jax.block_until_ready(step(params, state))
    model.save(arguments.output, params)

    in_file = np.square(in_litert(arguments.output, x).ravel() - y.ravel()).mean()
    print(f"Before: error {error(model.params):.5f}")
    print(f"After: error {error(params):.5f}")
    print(f"{arguments.output} in LiteRT: error {in_file:.5f}")


if __name__ == "__main__":
    main()
