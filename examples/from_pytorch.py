"""Takes a whole PyTorch model through ONNX, fine-tunes it in JAX, and ships it.

The model tells nine speakers apart. It learns that in PyTorch, and then meets a worse microphone,
to which JAX adapts it. The results are an ONNX file, and a .tflite file for TFLite Micro.
"""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import optax
import torch
import vowels
from ai_edge_litert.interpreter import Interpreter
from torch import nn
from tqdm import trange

import nnjax


class Speakers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convolution = nn.Conv1d(vowels.FEATURES, 32, 3, padding=1)
        self.front = nn.Sequential(convolution, nn.BatchNorm1d(32), nn.ReLU())
        self.lstm = nn.LSTM(32, 32, batch_first=True)
        self.head = nn.Linear(32, vowels.SPEAKERS)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        y, _ = self.lstm(self.front(frames.transpose(1, 2)).transpose(1, 2))
        return self.head(y.mean(1))


def train_in_pytorch(x: np.ndarray, speakers: np.ndarray, steps: int, path: Path) -> None:
    """Trains the model, and exports it to an ONNX file with open batch and time axes."""
    torch.manual_seed(0)
    module, frames, labels = Speakers(), torch.tensor(x), torch.tensor(speakers).long()
    optimizer = torch.optim.Adam(module.parameters(), 1e-2)
    for _ in trange(steps, desc="training in PyTorch"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(frames), labels).backward()
        optimizer.step()
    names = {"input_names": ["frames"], "output_names": ["scores"]}
    open_sizes = {"frames": {0: "batch", 1: "time"}}
    # The older exporter (`dynamo=False`) warns, but it can leave an LSTM's time axis open.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), (frames[:1],), path, dynamo=False, dynamic_axes=open_sizes, **names
        )


def tune_in_jax(model: nnjax.onnx.Model, x: np.ndarray, speakers: np.ndarray, steps: int) -> Any:
    """Fine-tunes the loaded model's weights with Optax, and returns them."""

    def loss(params: Any) -> jax.Array:
        (scores,), _ = model(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(scores, speakers).mean()

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    optimizer = optax.adam(1e-2)
    params, state = model.params, optimizer.init(model.params)
    for _ in trange(steps, desc="fine-tuning in JAX"):
        params, state = jax.block_until_ready(step(params, state))
    return params


def recorded(split: vowels.Split, *, badly: bool) -> np.ndarray:
    """Returns the utterances, each resampled to 16 frames.

    `badly` simulates the worse microphone. A microphone's response adds a constant vector to the
    cepstrum of every frame.
    """
    picks = (np.linspace(0, 1, 16) * (split.lengths[:, None] - 1)).round().astype(int)
    x = np.take_along_axis(split.x, picks[..., None], 1)
    return x + badly * np.random.default_rng(0).normal(0, 1.5, vowels.FEATURES).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="in each of the two frameworks")
    parser.add_argument("--output", type=Path, default=".", help="the folder for the three files")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    first, tuned = arguments.output / "speakers.onnx", arguments.output / "tuned.onnx"
    shipped = tuned.with_suffix(".tflite")
    training, test = vowels.load()
    x = recorded(test, badly=True)

    def report(title: str, scores: Any) -> None:
        print(f"{title}: {np.mean(np.argmax(scores, -1) == test.speakers):.1%}")

    train_in_pytorch(recorded(training, badly=False), training.speakers, arguments.steps, first)
    model = nnjax.onnx.load(first)
    params = tune_in_jax(model, recorded(training, badly=True), training.speakers, arguments.steps)
    model.save(tuned, params)
    options = ["-o", shipped, "--shape", "frames=1,16,12", "--target", "micro"]
    subprocess.run([sys.executable, "-m", "nnjax", "convert", tuned, *options], check=True)

    (scores,), _ = model(model.params, recorded(test, badly=False))
    report("PyTorch's weights, with the old microphone", scores)
    report("PyTorch's weights, with the new microphone", model(model.params, x)[0][0])
    report("Fine-tuned, in JAX", model(params, x)[0][0])
    (scores,) = onnxruntime.InferenceSession(tuned).run(None, {"frames": x})
    report(f"{tuned} in ONNX Runtime", scores)
    run = Interpreter(str(shipped)).get_signature_runner()
    report(f"{shipped} in LiteRT", [run(frames=utterance[None])["scores"][0] for utterance in x])


if __name__ == "__main__":
    main()
