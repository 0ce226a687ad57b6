"""What a release promises to keep: its interface, and what users stored with it.

`python tests/support/releases.py` records the installed nnjax in `tests/data/releases/`.
"""

import contextlib
import enum
import importlib
import inspect
import io
import json
import pickle
import re
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from onnx_models import gru_step

import nnjax
from nnjax._cli import main

FOLDER = Path(__file__).parents[1] / "data" / "releases"
X = np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3)


def interface():
    """Each public name's parameters, or an enum member's value, and each command's flags."""
    found = {}
    for name in "nnjax", "nnjax.c", "nnjax.nnapi", "nnjax.onnx", "nnjax.tflite", "nnjax.flax":
        if importlib.util.find_spec(name):
            module = importlib.import_module(name)
            for member in module.__all__:
                found |= _described(f"{name}.{member}", getattr(module, member))
    for command in re.findall(r"^    (\w+) ", _help(), re.MULTILINE):
        flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", _help(command))
        found |= dict.fromkeys(f"nnjax {command} {flag}" for flag in sorted(flags))
    return found


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def _described(name, value):
    if isinstance(value, enum.EnumType):
        return {f"{name}.{member.name}": member.value for member in value}
    found = {name: None}
    # Users get these two classes only from `load`, so their constructors are no promise.
    if callable(value) and name not in ("nnjax.onnx.Model", "nnjax.tflite.Model"):
        found[name] = [
            " ".join([p.kind.name.lower(), p.name, *[repr(p.default)] * (p.default is not p.empty)])
            for p in inspect.signature(value).parameters.values()
        ]
    for cls in value.__mro__ if isinstance(value, type) else ():
        for member, inner in vars(cls).items() if cls.__module__.startswith("nnjax") else ():
            if member == "__call__" or not member.startswith("_"):
                found |= _described(
                    f"{name}.{member}", inner if inspect.isfunction(inner) else None
                )
    return found


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def outputs(layer):
    """Runs a layer of any class on X, converted to the type that the layer takes."""
    x = {nnjax.Int8LSTMParams: np.int8(100 * X), nnjax.Uint8LSTMParams: np.uint8(100 * X + 128)}
    aux = {"aux": -X} if getattr(layer, "aux_weights", None) is not None else {}
    if aux:
        return nnjax.rnn(layer, X, **aux)
    return nnjax.stack([layer], x.get(type(layer), X))


def _layers():
    key = jax.random.key(0)
    options = {"peephole": True, "projection": 2, "layer_norm": True, "cell_clip": 0.7}
    lstm = nnjax.init_lstm(key, 3, 4)
    q = nnjax.quantize(lstm, asymmetric_inputs=True)
    codes = {f: getattr(q, f).values for f in ("input_weights", "recurrent_weights")}
    return {
        "rnn": nnjax.init_rnn(key, 3, 4, aux_size=3, activation="relu"),
        "gru": nnjax.init_gru(key, 3, 4, reset_after=False),
        "lstm": nnjax.init_lstm(key, 3, 4, **options),
        "svdf": nnjax.init_svdf(key, 3, 4, memory=3, rank=2),
        "hybrid": q,
        "int8": nnjax.Int8LSTMParams(
            **codes,
            input_weights_scale=tuple(q.input_weights.scale.tolist()),
            recurrent_weights_scale=0.01,
            input_scale=0.01,
            output_scale=2**-7,
            output_zero_point=3,
            cell_scale=2**-11,
        ),
        "uint8": nnjax.Uint8LSTMParams(
            **{f: np.uint8(np.int32(w) + 128) for f, w in codes.items()}, weights_scale=0.01
        ),
    }


def _models(folder):
    """Returns a loaded model of each format, with an input and its output."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "gru.onnx").write_bytes(gru_step().SerializeToString())
        from_onnx = nnjax.onnx.load(path, state={"h": "h_out"})
    cases = (nnjax.tflite.load(folder / "gru.tflite"), X), (from_onnx, np.resize(X, (1, 2, 12)))
    return [(model, x, np.asarray(model(model.params, x)[0][0])) for model, x in cases]


def _record():
    folder, layers = FOLDER / nnjax.__version__, _layers()
    folder.mkdir(parents=True, exist_ok=True)
    results = {name: outputs(layer) for name, layer in layers.items()}
    (folder / "layers.pickle").write_bytes(pickle.dumps((layers, results)))
    names = {name: paths((layer, results[name])) for name, layer in layers.items()}
    expected = {}
    for name in "gru", "lstm", "hybrid":
        path = folder / f"{name}.tflite"
        with warnings.catch_warnings(action="ignore"):
            nnjax.tflite.export(path, lambda x, p=layers[name]: nnjax.stack([p], x)[0], X)
        model = nnjax.tflite.load(path)
        names[path.name] = [*model.inputs, *model.outputs, *sorted(model.params)]
        expected[path.name] = results[name][0]
    (folder / "models.pickle").write_bytes(pickle.dumps(_models(folder)))
    np.savez(folder / "outputs.npz", **expected)
    for name, record in {"interface": interface(), "paths": names}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    _record()
