"""A program written against a release keeps working, and what it stored still opens."""

import json
import pickle

import numpy as np
import pytest
import releases
from helpers import assert_close

import nnjax

pytestmark = pytest.mark.parametrize(
    "folder", sorted(releases.FOLDER.iterdir()), ids=lambda f: f.name
)

# Parameters that were changed on purpose. The changelog has the upgrade steps for each.
CHANGED = {("nnjax.from_torch", "keyword_only activation 'tanh'"): "keyword_only activation None"}


def recorded(folder, name):
    return json.loads((folder / f"{name}.json").read_text("utf-8"))


def by_position(parameters):
    return [p for p in parameters if p.startswith(("positional", "var_positional"))]


def test_the_interface_has_only_grown(folder):
    now = releases.interface()
    for name, then in recorded(folder, "interface").items():
        assert name in now
        if not isinstance(then, list):
            assert now[name] == then, name
            continue
        then = [CHANGED.get((name, p), p) for p in then]
        assert set(then) <= set(now[name]), name
        assert by_position(now[name])[: len(by_position(then))] == by_position(then), name
        added = set(now[name]) - set(then)
        assert all(p.startswith("var_") or p.count(" ") > 1 for p in added), f"{name} needs more"


def test_pickled_layers_have_their_paths_and_give_their_results(folder):
    layers, results = pickle.loads((folder / "layers.pickle").read_bytes())
    for name, layer in layers.items():
        now = releases.outputs(layer)
        assert releases.paths((layer, now)) == recorded(folder, "paths")[name]
        assert_close(now, results[name], 1 / 127 if name == "hybrid" else 1e-5)


def test_pickled_states_are_taken(folder):
    layers, results = pickle.loads((folder / "layers.pickle").read_bytes())
    stack, state = [layers["lstm"]], results["lstm"][1]
    twice, _ = nnjax.stack(stack, np.tile(releases.X, (1, 2, 1)))
    assert_close(nnjax.stack(stack, releases.X, state)[0], twice[:, 5:])


def test_pickled_models_give_their_results(folder):
    if not (path := folder / "models.pickle").exists():
        pytest.skip("this release could not pickle a model")
    for model, x, expected in pickle.loads(path.read_bytes()):
        assert_close(model(model.params, x)[0][0], expected, 1e-5)


def test_exported_files_load_with_their_names(folder):
    for name, expected in np.load(folder / "outputs.npz").items():
        model = nnjax.tflite.load(folder / name)
        assert [*model.inputs, *model.outputs, *sorted(model.params)] == recorded(folder, "paths")[
            name
        ]
        assert_close(
            model(model.params, releases.X)[0], expected, 1 / 127 if "hybrid" in name else 1e-5
        )
