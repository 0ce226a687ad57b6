"""Tests get the compiler options that they ask for, and survive a JAX that hides the means.

Only the first test may depend on JAX's private names, and nothing here may do so on import.
"""

import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import quick_compile
from helpers import ROOT
from quick_compile import FUNCTION, MODULE, PARAMETER, REMEDY

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU compiles quickly"),
]


def test_the_marker_gives_xlas_defaults_and_a_switch_reuses_no_code(monkeypatch):
    if quick_compile.PROBLEM:
        pytest.fail(quick_compile.PROBLEM, pytrace=False)
    compiler, spied = importlib.import_module(MODULE), "compile_or_get_cached"
    assert hasattr(compiler, spied), f"Make this test spy on what has replaced {MODULE}.{spied}."
    overrides, compile_ = [], getattr(compiler, spied)

    def record(*args, **kwargs):
        (options,) = (arg for arg in args if hasattr(arg, "env_option_overrides"))
        overrides.append(dict(options.env_option_overrides))
        return compile_(*args, **kwargs)

    monkeypatch.setattr(compiler, spied, record)
    f, x = jax.jit(lambda x: x + 1), np.ones(3, np.float32)
    f(x)
    assert overrides == [{}]
    for on in True, False:
        quick_compile.switch(on)
        overrides.clear()
        f(x)
        (used,) = overrides
        assert ("xla_backend_optimization_level" in used) == on, REMEDY


@pytest.mark.parametrize(
    ("contents", "missing"),
    [
        (None, f"no module {MODULE}"),
        ({"renamed": lambda: None}, f"no function {MODULE}.{FUNCTION}"),
        ({FUNCTION: lambda renamed=None: None}, f"no parameter {PARAMETER}"),
    ],
    ids=["module", "function", "parameter"],
)
def test_after_a_renaming_jax_is_left_alone_and_the_problem_is_named(
    monkeypatch, contents, missing
):
    stand_in = contents and SimpleNamespace(**contents)
    monkeypatch.setitem(sys.modules, MODULE, stand_in)  # None makes its import fail
    spec = importlib.util.spec_from_file_location("fresh", quick_compile.__file__)
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))

    assert missing in fresh.PROBLEM
    assert REMEDY in fresh.PROBLEM
    for on in False, True:
        fresh.switch(on)
        assert getattr(stand_in, "__dict__", None) == contents


# Hides the parameter's name behind `**kwargs`, unless JAX has already renamed something.
_PYTEST_AFTER_A_RENAMING = f"""
import sys, jax, pytest
if usual := getattr(module := sys.modules.get({MODULE!r}), {FUNCTION!r}, None):
    setattr(module, {FUNCTION!r}, lambda *args, **kwargs: usual(*args, **kwargs))
pytest.main(sys.argv[1:])
"""


def test_after_a_renaming_the_suite_runs_and_says_so_once():
    options = "-q", "-n0", "-pno:cacheprovider", "-k", "not the_suite_runs"
    command = sys.executable, "-c", _PYTEST_AFTER_A_RENAMING, *options, __file__
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 3 passed" in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("The tests ran with XLA's default options") == 1
    assert REMEDY in done.stdout
