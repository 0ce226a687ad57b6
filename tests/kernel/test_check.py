"""The `nnjax check` command."""

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal

import nnjax
from nnjax._check import cases, compare
from nnjax._check.compare import Comparison
from nnjax._cli import main
from nnjax._kernel.llvm import instructions
from nnjax._loop import lowering

X = normal(0, 2, 5, 3)


def case_of(step, x=X):
    def f(x):
        return nnjax.scan(lambda x, h: (step(x, h),) * 2, x, x[:, 0])

    return cases.Case("Small", "values", f, (x,))


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command on these cases. Returns its status and its output."""
    monkeypatch.setattr(compare, "_SECONDS", 0)

    def run(*given):
        monkeypatch.setattr(cases, "cases_on", lambda _: given)
        return main(["check"]), capsys.readouterr().out

    return run


@pytest.fixture
def wrong_kernel(monkeypatch):
    """Renders a primitive as another instruction."""
    return lambda name, **kinds: monkeypatch.setitem(instructions._BINARY, name, kinds)


@kernels.on_cpu
@pytest.mark.parametrize("platform", [*helpers.thorough("cpu"), *helpers.exhaustive("gpu")])
def test_every_case_agrees(platform, check):
    status, text = check(*cases.cases_on(platform))
    count = {"cpu": 7, "gpu": 9}[platform]
    assert status == 0
    assert f"agrees with the scan in {count} of {count} cases." in text


@kernels.on_cpu
def test_a_refused_case_is_reported_with_its_cause(check):
    status, text = check(case_of(jnp.add), case_of(lambda x, h: jnp.fft.fft(x + h).real))
    assert status == 0
    assert f"jax {jax.__version__}" in text
    assert "Refused: The kernel cannot run this loop: it has no jnp.fft.fft" in text
    assert "agrees with the scan in 1 of 2 cases and refused the rest" in text


@kernels.on_cpu
def test_a_wrong_kernel_is_caught(check, wrong_kernel):
    wrong_kernel("sub", f="fadd")
    wrong_kernel("xor", iub="or")
    large = np.full(X.shape, 2**20, np.int32)
    status, text = check(
        case_of(lambda x, h: h - x / 1000),
        case_of(lambda x, h: (h | 1) ^ 1, large),  # off by one in a million
    )
    assert status == 1
    assert "WRONG in 2 of 2 cases" in text


@kernels.on_cpu
def test_a_kernel_that_is_wrong_only_in_gradients_is_caught(check, wrong_kernel, monkeypatch):
    wrong_kernel("add_any", f="fsub")
    monkeypatch.setattr(cases, "steps_on", lambda _: 4)
    status, text = check(*(case for case in cases.cases_on("cpu") if "Own" in case.name))
    assert status == 1
    assert "values     agrees" in text
    assert "gradients  differs" in text


@kernels.on_cpu
def test_a_case_that_fails_to_run_is_reported(check, monkeypatch):
    ffi_call = jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda _, types: ffi_call("nnjax_missing", types))
    status, text = check(case_of(jnp.add))
    assert status == 1
    assert "Failed: " in text
    assert "nnjax_missing" in text


def test_nan_is_an_error():
    expected = np.ones(2, np.float32)
    assert compare._error(np.array([1, np.nan], np.float32), expected) > compare.TOLERANCE


@pytest.mark.parametrize(
    ("outcome", "speedup", "is_tested", "chosen", "last_line"),
    [
        ("agrees", 3, True, "auto", '"auto" already takes the kernel here.'),
        ("agrees", 3, True, "scan", "here. NNJAX_IMPLEMENTATION is now scan."),
        ("agrees", 3, False, "auto", "Set NNJAX_IMPLEMENTATION=experimental to use it."),
        ("agrees", 0.5, False, "auto", '"auto" does not take the kernel here.'),
        ("agrees", 0.5, True, "auto", "Set NNJAX_IMPLEMENTATION=scan to keep it off."),
        ("differs", 3, True, "auto", "Set NNJAX_IMPLEMENTATION=scan to keep it off."),
        ("differs", 3, False, "experimental", "Set NNJAX_IMPLEMENTATION=scan to keep it off."),
        ("differs", 3, False, "auto", "Do not set NNJAX_IMPLEMENTATION=experimental."),
        ("refused", 1, False, "auto", "loops run as a lax.scan here."),
    ],
)
def test_the_verdict(outcome, speedup, is_tested, chosen, last_line, check, monkeypatch):
    case = case_of(jnp.add)
    found = Comparison(case, outcome, error=0, kernel_seconds=1, scan_seconds=speedup)
    monkeypatch.setattr(compare, "compare", lambda _: [found])
    monkeypatch.setattr(lowering, "is_tested", lambda _: is_tested)
    with nnjax.implementation(chosen):
        status, text = check(case)
    assert status == (outcome == "differs")
    assert text.endswith(f"{last_line}\n")
