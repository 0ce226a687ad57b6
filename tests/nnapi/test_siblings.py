"""The NNAPI operations that no golden case reaches, against NumPy."""

import numpy as np
import pytest
from helpers import assert_close, normal
from nnapi_models import Typed, compute

from nnjax.nnapi import OperandCode as Type

X, ROW = normal(0, 2, 3), normal(1, 3)
POSITIVE, FLAGS, AXES = abs(X), X > 0, np.array([-1], np.int32)
PAIRS = np.array([[1, 0], [0, 2]], np.int32)
BINARY = "MAXIMUM MINIMUM EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
REDUCTIONS = {"MAX": X, "MIN": X, "PROD": X, "SUM": X, "ALL": FLAGS, "ANY": FLAGS}

CASES = {
    **{n: ([X], getattr(np, n.lower())(X)) for n in ("ABS", "EXP", "FLOOR", "SIN")},
    **{n: ([POSITIVE], getattr(np, n.lower())(POSITIVE)) for n in ("LOG", "SQRT")},
    **{n: ([X, X[0]], getattr(np, n.lower())(X, X[0])) for n in BINARY.split()},
    **{
        f"REDUCE_{n}": ([x, AXES, True], getattr(np, n.lower())(x, -1, keepdims=True))
        for n, x in REDUCTIONS.items()
    },
    "ARGMIN": ([X, 0], X.argmin(0).astype(np.int32)),
    "HARD_SWISH": ([X], X * (X + 3).clip(0, 6) / 6),
    "LOGICAL_AND": ([FLAGS, ROW < 0], FLAGS & (ROW < 0)),
    "LOGICAL_NOT": ([FLAGS], ~FLAGS),
    "LOGICAL_OR": ([FLAGS, ROW < 0], FLAGS | (ROW < 0)),
    "NEG": ([X], -X),
    "PAD": ([X, PAIRS], np.pad(X, PAIRS)),
    "POW": ([POSITIVE, ROW], POSITIVE**ROW),
    "PRELU": ([X, ROW], np.where(FLAGS, X, ROW * X)),
    "RSQRT": ([POSITIVE], POSITIVE**-0.5),
    "SELECT": ([FLAGS, X, 2 * X], np.where(FLAGS, X, 2 * X)),
    "TILE": ([X, PAIRS[0] + 1], np.tile(X, (2, 1))),
}


def typed(value):
    return Typed(Type.TENSOR_BOOL8, value) if getattr(value, "dtype", None) == "bool" else value


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(name):
    inputs, expected = CASES[name]
    kinds = {"b": Type.TENSOR_BOOL8, "i": Type.TENSOR_INT32, "f": Type.TENSOR_FLOAT32}
    output = Typed(kinds[expected.dtype.kind], expected)
    assert_close(compute(name, list(map(typed, inputs)), [output]), expected)
