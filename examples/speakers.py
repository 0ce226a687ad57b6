"""Trains a bidirectional LSTM to tell nine speakers apart, and takes it to LiteRT.

On the way it tries each dtype policy, fine-tunes for int8 and exports .tflite files.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import vowels
from ai_edge_litert.interpreter import Interpreter
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import nnjax

UNITS = 64
POLICIES = "float32", "relaxed", "float16", "bfloat16"

Model = dict[str, Any]


def init_model(key: Array) -> Model:
    fw_key, bw_key, head_key = jax.random.split(key, 3)
    return {
        "fw": nnjax.init_lstm(fw_key, vowels.FEATURES, UNITS),
        "bw": nnjax.init_lstm(bw_key, vowels.FEATURES, UNITS),
        "head": jax.nn.initializers.lecun_normal()(head_key, (2 * UNITS, vowels.SPEAKERS)),
        "bias": jnp.zeros(vowels.SPEAKERS),
    }


def features(model: Model, x: Array, lengths: Array) -> Array:
    """Returns both directions' outputs side by side, `[utterances, frames, 2 * UNITS]`."""
    return nnjax.bidirectional(model["fw"], model["bw"], x, lengths=lengths)[0]


def logits(model: Model, x: Array, lengths: Array) -> Array:
    """Returns a score for each speaker, from the mean of each utterance's features."""
    y = features(model, x, lengths)
    mean = y.sum(1, dtype=jnp.float32) / lengths[:, None]  # padded steps output zero
    return mean @ model["head"] + model["bias"]


def on_device(model: Model, x: Array, length: Array) -> dict[str, Array]:
    """The function that is exported: `logits` for one padded utterance, as a named output."""
    return {"logits": logits(model, x[None], length[None])[0]}


def in_litert(path: Path, split: vowels.Split) -> np.ndarray:
    """Runs an exported file in LiteRT, and returns each utterance's logits."""
    run = Interpreter(str(path)).get_signature_runner()
    pairs = zip(split.x, split.lengths, strict=True)
    return np.stack([run(x=x, length=np.array(length))["logits"] for x, length in pairs])


def accuracy(scores: Array | np.ndarray, split: vowels.Split) -> float:
    return float((scores.argmax(-1) == split.speakers).mean())


def make_step(forward: Callable[..., Array], optimizer: Any) -> Callable[..., Any]:
    """Returns a jitted function that takes one full-batch training step with `forward`."""

    def loss(model: Model, split: vowels.Split) -> Array:
        scores = forward(model, split.x, split.lengths)
        return optax.softmax_cross_entropy_with_integer_labels(scores, split.speakers).mean()

    @jax.jit
    def step(model: Model, optimizer_state: Any, split: vowels.Split) -> tuple[Model, Any, Array]:
        value, gradient = jax.value_and_grad(loss)(model, split)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(model, updates), optimizer_state, value

    return step


def train(
    model: Model,
    split: vowels.Split,
    steps: int = 100,
    learning_rate: float = 1e-2,
    forward: Callable[..., Array] = logits,
) -> tuple[Model, list[float]]:
    """Returns the trained model, and the loss at each step."""
    optimizer = optax.adam(learning_rate)
    step, optimizer_state = make_step(forward, optimizer), optimizer.init(model)
    losses = []
    progress = trange(steps, desc="training", mininterval=0.5)
    for _ in progress:
        model, optimizer_state, loss = step(model, optimizer_state, split)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return model, losses


def fine_tune_for_int8(model: Model, split: vowels.Split) -> Model:
    """Trains a few more steps with the rounding of int8 simulated. Returns float weights."""

    def forward(model: Model, x: Array, lengths: Array) -> Array:
        return logits(nnjax.fake_quantize(model), x, lengths)

    return train(model, split, steps=20, learning_rate=1e-3, forward=forward)[0]


def report_policies(model: Model, split: vowels.Split) -> None:
    """Prints each dtype policy's accuracy, and how far its logits are from those of float32."""
    print(f"\n{'policy':10}{'test accuracy':>15}{'largest change in a logit':>28}")
    scores = {
        policy: jax.jit(nnjax.with_policy(logits, policy))(model, split.x, split.lengths)
        for policy in POLICIES
    }
    for policy, values in scores.items():
        change = jnp.abs(values - scores["float32"]).max()
        print(f"{policy:10}{accuracy(values, split):15.1%}{change:28.1e}")


def export_and_report(models: dict[str, Model], split: vowels.Split, folder: Path) -> None:
    """Exports each model to a .tflite file, and compares the file in LiteRT with JAX."""
    print(f"\n{'file':28}{'accuracy in JAX':>16}{'in LiteRT':>11}{'largest gap':>13}{'bytes':>9}")
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        path = folder / f"speakers_{name}.tflite"
        nnjax.tflite.export(path, functools.partial(on_device, model), split.x[0], split.lengths[0])
        ours, theirs = jax.jit(logits)(model, split.x, split.lengths), in_litert(path, split)
        print(
            f"{path.name:28}{accuracy(ours, split):16.1%}{accuracy(theirs, split):11.1%}"
            f"{abs(ours - theirs).max():13.1e}{path.stat().st_size:9,}"
        )


def drift(model: Model, split: vowels.Split) -> Array:
    """Returns, for each frame, how far int8 weights move the forward LSTM's output.

    The distance is the RMS difference from float, over the utterances that have that frame.
    """
    exact, hybrid = (
        jax.jit(features)(m, split.x, split.lengths)[..., :UNITS]
        for m in (model, nnjax.quantize(model))
    )
    utterances = (jnp.arange(split.x.shape[1]) < split.lengths[:, None]).sum(0)
    return jnp.sqrt(jnp.square(hybrid - exact).mean(-1).sum(0) / utterances)


def plot(losses: list[float], drifts: dict[str, Array], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(losses)
    left.set(title="Training", xlabel="step", ylabel="loss")
    for name, values in drifts.items():
        right.plot(values, label=name)
    right.set(title="Drift of int8 from float", xlabel="frame", ylabel="RMS difference", ylim=0)
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nSaved {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="speakers.png", help="where to save the plot")
    parser.add_argument("--models", type=Path, default=".", help="the folder for .tflite files")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights")
    arguments = parser.parse_args()

    start = time.perf_counter()
    training, test = vowels.load()
    model, losses = train(init_model(jax.random.key(arguments.seed)), training)
    print(f"Trained in {time.perf_counter() - start:.1f} s, loading and compiling included.")
    tuned = fine_tune_for_int8(model, training)

    report_policies(model, test)
    hybrids = {"int8": model, "int8_tuned": tuned}
    export_and_report({"float": model, **nnjax.quantize(hybrids)}, test, arguments.models)
    plot(losses, {name: drift(m, test) for name, m in hybrids.items()}, arguments.plot)


if __name__ == "__main__":
    main()
