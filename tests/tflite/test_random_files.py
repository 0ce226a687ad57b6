"""On random files, nnjax agrees with LiteRT's reference kernels or refuses by name."""

import helpers
import pytest
import random_files
from random_operators import RECIPES
from runtimes import Runtime, in_micro

from nnjax.tflite._format import reader
from nnjax.tflite._load.operators import SPECS
from nnjax.tflite._targets import micro


@pytest.fixture(scope="module")
def runtime():
    runtime = Runtime()
    yield runtime
    runtime.close()


def test_every_operator_has_a_recipe():
    assert SPECS.keys() - RECIPES.keys() == {k for k in SPECS if "TensorList" in k}


@pytest.mark.parametrize("kind", helpers.sweep(RECIPES, *list(RECIPES)[::4]))
def test_against_litert(kind, runtime, tmp_path, request):
    count = request.config.getoption("files") or (8 if helpers.is_thorough() else 1)
    samples = (random_files.sample(kind, seed, runtime) for seed in range(count))
    refusals = [random_files.check(sample, tmp_path) for sample in samples]
    assert None in refusals or count < 8, "every file was refused"


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [kind for kind in RECIPES if kind in micro.TYPES])
def test_what_is_judged_fit_for_micro_runs_there_as_in_nnjax(kind, runtime, tmp_path, request):
    for seed in range(request.config.getoption("files") or 4):
        sample = random_files.sample(kind, seed, runtime, alone=True)
        if not micro.problems_of(reader.parse(content := sample.builder.content())):
            (outputs,) = in_micro(content, sample.builder.feeds)
            expected = [a.reshape(e.shape) for a, e in zip(outputs, sample.expected, strict=True)]
            random_files.check(sample._replace(expected=expected), tmp_path, "micro")
