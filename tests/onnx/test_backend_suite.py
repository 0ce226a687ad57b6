"""ONNX's own backend test suite, for every operator in the table."""

import re

import jax
import numpy as np
import onnx_suite
import pytest
from helpers import exhaustive
from onnx_models import loaded

from nnjax.onnx._operators import OPERATORS

pytestmark = pytest.mark.thorough

# The cases that nnjax must refuse, by patterns for the name and for the error.
REFUSED = {
    r"(?i)float[468]e|int[24]|e8m0|string": "float[468]e|int[24]|string",  # types that nnjax lacks
    r"batchnorm_.*training_mode": "training_mode=1",  # a model is for inference
    r"training_dropout(?!_zero)": "random numbers",
    r"resize_.*(cubic|antialias|tf_crop|not_larger|not_smaller)": "Resize with",  # for images
    r"scatter.*_mean": "reduction='mean'",  # which ONNX Runtime lacks too
    r"^test_scan_sum$": "opset 8",
}
# The cases whose own tolerance nnjax misses, with the reason. Other tests cover these operators.
EXCLUDED = {
    r"logsoftmax_small_log_probability": "nnjax rounds a log-probability of -3e-8 to zero",
    r"attention_.*(bf|fp)16_expanded": "it allows no rounding, and XLA keeps some values wider",
    r"geglu_tanh_expanded": "it asks for three digits of 1 + tanh(x), where that is 1e-4",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts elements past the padding, which ONNX Runtime and PyTorch do not"
    ),
}


def _matching(patterns, case):
    return next(
        (value for pattern, value in patterns.items() if re.search(pattern, case.name)), None
    )


def _check(case, *, as_constants):
    message, inputs, expected = onnx_suite.with_tensors_only(case)
    model = loaded(message, constants=inputs if as_constants else None)
    outputs, _ = model(model.params, *([] if as_constants else inputs.values()))
    for a, e in zip(outputs, expected, strict=True):
        assert a.dtype == e.dtype, case.name
        a, e = (x if x.dtype.kind in "biu" else np.float64(x) for x in (np.asarray(a), e))
        # The DFT's cases ask for 1e-7 beside values of 500, and so for NumPy's own rounding errors.
        atol = 1e-6 * np.abs(e).max() if case.name.startswith("test_dft") else case.atol
        np.testing.assert_allclose(a, e, case.rtol, atol, err_msg=case.name, strict=True)


def _judge(cases, ways):
    with jax.enable_x64():
        for case in cases:
            if error := _matching(REFUSED, case):
                with pytest.raises(ValueError, match=error):
                    _check(case, as_constants=False)
            elif not _matching(EXCLUDED, case):
                for as_constants in ways:
                    _check(case, as_constants=as_constants)


def _cases(*, expanded):
    """An expanded case spells an operator out in simpler ones."""
    found = (case for case in onnx_suite.cases() if ("_expanded" in case.name) == expanded)
    return [case for case in found if onnx_suite.operators_of(case) <= OPERATORS.keys()]


@pytest.mark.parametrize("part", range(2))
def test_with_inputs(part):
    _judge(_cases(expanded=False)[part::2], [False])


@pytest.mark.parametrize("part", exhaustive(0, 1))
def test_with_constants(part):
    """These are computed while tracing, most of them in NumPy."""
    _judge(_cases(expanded=False)[part::2], [True])


@pytest.mark.parametrize("part", exhaustive(0, 1))
def test_expanded_cases(part):
    _judge(_cases(expanded=True)[part::2], [False])


def test_every_operator_has_a_case_and_every_pattern_is_needed():
    cases = _cases(expanded=False)
    passing = (c for c in cases if not _matching(REFUSED | EXCLUDED, c))
    assert set().union(*map(onnx_suite.operators_of, passing)) == OPERATORS.keys()
    for pattern in REFUSED | EXCLUDED:
        assert any(re.search(pattern, case.name) for case in onnx_suite.cases()), pattern
