"""The public and converted `.tflite` models among the outside test data, and inputs for them."""

import os
from pathlib import Path

import numpy as np
from tflite_models import schema

SHARED = Path(os.environ.get("NNJAX_TEST_DATA", "unset"))
FOLDER = SHARED / "tflite-models"
FILES = {path.stem: path for path in sorted(FOLDER.rglob("*.tflite"))}
# LiteRT crashes on it.
ONLY_FOR_MICRO = "keyword_svdf_state8"


def moving_inputs(model, path, seed):
    """Returns inputs with structure as well as noise.

    A trained classifier gives the same answer for all plain noise, which would test little.
    """
    rng, inputs = np.random.default_rng(seed), []
    graph = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0]
    for index, info in zip(graph.inputs, model.inputs.values(), strict=True):
        shape = tuple(graph.tensors[index].shape)
        x = rng.normal(size=shape) * 0.3 + rng.normal(size=(1,) * (len(shape) - 1) + shape[-1:])
        if "embed" in path.name or "masked" in path.name:
            x = rng.integers(0, 20, shape) * (rng.random(shape) < 0.8)
        elif info.scale is not None:
            x = (60 * x).clip(-128, 127) * 256 ** (info.dtype.itemsize - 1)
        elif "captcha" in path.name:
            x = np.kron(rng.random((1, 20, 10, 1)) < 0.7, np.ones((1, 10, 5, 1)))
        elif "mycroft" in path.name:
            x = x / 3
        inputs.append(x.astype(info.dtype))
    return inputs


def is_integer(name):
    return any(mark in name for mark in ("int8", "16x8", "svdf"))
