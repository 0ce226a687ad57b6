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


def try_files(count, is_compared):
    """Tries `count` seeds, and then more until one file has been compared with its runtime."""
    compared = [is_compared(seed) for seed in range(count)]
    assert any(compared) or any(map(is_compared, range(count, 40))), "every file was refused"


def test_it_fails_if_every_file_is_refused():
    with pytest.raises(AssertionError, match="every file was refused"):
        try_files(1, lambda seed: False)


@pytest.mark.parametrize("kind", helpers.sweep(RECIPES, *list(RECIPES)[::4]))
def test_against_litert(kind, runtime, tmp_path, request):
    def is_compared(seed):
        return random_files.check(random_files.sample(kind, seed, runtime), tmp_path) is None

    try_files(request.config.getoption("files") or (8 if helpers.is_thorough() else 1), is_compared)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [kind for kind in RECIPES if kind in micro.TYPES])
def test_what_is_judged_fit_for_micro_runs_there_as_in_nnjax(kind, runtime, tmp_path, request):
    def is_compared(seed):
        sample = random_files.sample(kind, seed, runtime, alone=True)
        if micro.problems_of(reader.parse(content := sample.builder.content())):
            return False
        (outputs,) = in_micro(content, sample.builder.feeds)
        expected = [a.reshape(e.shape) for a, e in zip(outputs, sample.expected, strict=True)]
        return random_files.check(sample._replace(expected=expected), tmp_path, "micro") is None

    try_files(request.config.getoption("files") or 4, is_compared)
