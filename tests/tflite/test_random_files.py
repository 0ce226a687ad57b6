"""On random files, nnjax agrees with LiteRT's reference kernels or refuses by name."""

import helpers
import pytest
import random_files
from random_operators import RECIPES
from runtimes import Runtime

from nnjax.tflite._load.operators import ROWS


@pytest.fixture(scope="module")
def runtime():
    runtime = Runtime()
    yield runtime
    runtime.close()


def test_every_operator_has_a_recipe():
    assert ROWS.keys() - RECIPES.keys() == {k for k in ROWS if "TensorList" in k}


@pytest.mark.parametrize("kind", RECIPES)
def test_against_litert(kind, runtime, tmp_path, request):
    count = request.config.getoption("files") or (8 if helpers.is_thorough() else 1)
    samples = (random_files.sample(kind, seed, runtime) for seed in range(count))
    refusals = [random_files.check(sample, tmp_path) for sample in samples]
    assert None in refusals or count < 8, "every file was refused"
