"""float64 on the kernel, against NumPy's long doubles, SciPy and XLA."""

import math

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from inverse_erf import erf_inv
from jax import lax
from kernels import assert_agree, assert_same, mapped, under

import nnjax
from nnjax._kernel.cpu import outer_sum

pytestmark = [kernels.with_a_kernel, pytest.mark.optimized]
targets = pytest.mark.parametrize("target", helpers.sweep(["host", "sse2"], "host"))
TINY = np.finfo(np.float64).tiny


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def in_doubles(f):
    return lambda x: f(x.astype(np.float64))


COMMON = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.tanh: np.tanh,
    lax.logistic: lambda x: 1 / (1 + np.exp(-x)),
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.sin: np.sin,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
}
RARER = {
    **{getattr(lax, name): getattr(np, name) for name in ("cos", "tan", "sinh", "cosh", "cbrt")},
    **{getattr(lax, f"a{name}"): getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{getattr(lax, f"a{name}"): getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    lax.exp2: np.exp2,
    lax.erf: in_doubles(np.vectorize(math.erf, [float])),
    lax.erfc: in_doubles(np.vectorize(math.erfc, [float])),
}
# A GPU leaves it to XLA, unless the next carry needs it.
INVERSE = pytest.param(
    {lax.erf_inv: in_doubles(erf_inv)}, marks=[pytest.mark.thorough, kernels.on_cpu]
)
BINARY = {lax.pow: np.power, lax.atan2: np.arctan2, lax.rem: np.fmod}
EDGES = np.array([np.nan, np.inf, 0, TINY, 0.5, 1, 2, 3, 26.5, 709.78, 710.47, 2**53, 1.7e308])


def any_doubles(rng, count):
    """Those of any exponent, but for subnormals, then those of ordinary sizes and those near 1."""
    sizes = [
        2 ** rng.uniform(-1022, 1023.9, count),
        2 ** rng.uniform(-60, 10, count),
        rng.uniform(0, 7, count),
        1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-53, 0, count),
    ]
    return np.concatenate(sizes) * rng.choice([-1, 1], 4 * count)


def worst_errors(references, *operands):
    """In units of the last place. NaN, infinities and the signs of zeros must be right."""
    operands = [np.resize(a, (-(-a.size // 64), 64)) for a in operands]
    results, errors = mapped(lambda *a: [f(*a) for f in references], *operands), {}
    for (f, reference), actual in zip(references.items(), map(np.asarray, results), strict=True):
        with np.errstate(all="ignore"):
            exact = reference(*(a.astype(np.longdouble) for a in operands))
            nearest = exact.astype(np.float64)
            finite, zeros = np.isfinite(nearest), exact == 0
            np.testing.assert_array_equal(actual[~finite], nearest[~finite], f.__name__)
            assert (np.signbit(actual[zeros]) == np.signbit(exact[zeros])).all(), f.__name__
            error = abs(actual - exact) / np.spacing(abs(nearest))
        underflows = (abs(exact) < 2 * TINY) & (abs(actual) <= 2 * TINY)
        errors[f.__name__] = round(float(error[finite & ~underflows].max()), 1)
    return errors


@targets
@pytest.mark.parametrize(
    "group", [COMMON, *helpers.thorough(RARER), INVERSE], ids=["common", "rarer", "erf_inv"]
)
def test_functions_are_within_a_few_ulp(group, target):
    # No float64 is closer to a multiple of pi / 2 than the first of these.
    angles = [6381956970095103 * 2.0**797, *np.pi / 2 * np.arange(200)]
    x = np.concatenate([EDGES, -EDGES, angles, any_doubles(np.random.default_rng(0), 2**14)])
    with kernels.target(target):
        errors = worst_errors(group, x)
    print(errors)
    assert max(errors.values()) <= 5, errors


@pytest.mark.thorough
@targets
def test_functions_of_two_operands(target):
    rng, count = np.random.default_rng(0), 2**14
    bases = 2 ** (rng.choice([-1, 1], count) * 2 ** rng.uniform(-50, 9.9, count))
    exponents = rng.uniform(-1030, 1030, count) / np.log2(bases)
    pairs = [
        np.meshgrid(*2 * [np.concatenate([EDGES, -EDGES])]),
        [rng.permutation(any_doubles(rng, count)) for _ in range(2)],
        (bases, exponents),
        (-bases, exponents.round()),
    ]
    x, y = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
    with kernels.target(target):
        errors = worst_errors(BINARY, x, y)
        neighbours = mapped(lax.nextafter, *pairs[0])
    print(errors)
    assert errors["rem"] == 0
    assert max(errors.values()) <= 4, errors
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(neighbours, np.nextafter(*pairs[0]))


@pytest.mark.thorough
def test_casts_and_roundings_are_xlas():
    ties = 1 + 2.0 ** -np.array([8, 11, 24]) + 2.0**-40 * np.array([[-1], [0], [1]])
    x = np.concatenate([EDGES, -EDGES, ties, [2.5, 2**31, 2.0**63, 2.0**64, 65519.999]], axis=None)

    def casts(x):
        types = "float32", "bfloat16", "int8", "int32", "int64", "uint64", "bool"
        narrow = [x.astype(dtype) for dtype in types]
        rounded = lax.floor(x), lax.ceil(x), lax.round(x), jnp.round(x), lax.sign(x)
        return *narrow, *(a.astype(x.dtype) for a in narrow), *rounded

    for actual, expected in zip(mapped(casts, x[None]), jax.jit(casts)(x[None]), strict=True):
        np.testing.assert_array_equal(*(np.asarray(a, np.longdouble) for a in (actual, expected)))
    with np.errstate(over="ignore"):
        halves = x[None].astype(np.float16)
    np.testing.assert_array_equal(mapped(lambda x: x.astype(np.float16), x[None]), halves)


@kernels.on_cpu
@targets
@pytest.mark.parametrize("rows", helpers.sweep([1, 11], 11))
def test_products_with_weights_in_either_orientation(rows, target):
    rng = np.random.default_rng(0)
    w, u, x = rng.normal(size=(83, 45)), rng.normal(size=(83, 32)), rng.normal(size=(rows, 2, 45))
    narrow = u.astype(np.float32)

    def cell(x, h):
        z = w @ (x * h)
        return (z @ u, lax.dot(z, narrow, preferred_element_type=z.dtype)), h * h

    with kernels.target(target), kernels.threads(3):
        actual = under("kernel", lambda x: nnjax.scan(cell, x, jnp.ones((rows, 1)))[0], x)
    assert_same(actual, (x @ w.T @ u, x @ w.T @ narrow), 1e-14)


@kernels.on_cpu
@targets
def test_sums_of_outer_products(target):
    a, b = (np.random.default_rng(size).normal(size=(517, size)) for size in (301, 283))
    with kernels.target(target), kernels.threads(3):
        assert_same(under("auto", outer_sum.call_kernel, a, b), a.T @ b, 1e-14)


@kernels.on_cpu
@pytest.mark.thorough
def test_a_padded_lstm_and_its_gradients():
    params, x = jax.tree.map(np.float64, (helpers.layer("lstm", 5, 19), helpers.normal(0, 3, 7, 5)))

    def loss(params, x):
        return jnp.sin(nnjax.lstm(params, x, lengths=np.array([7, 0, 4]))[0]).sum()

    assert_agree(jax.value_and_grad(loss, (0, 1)), params, x, tolerance=1e-13)


def test_x64_may_be_on_only_while_the_loop_is_traced():
    def f(x):
        with jax.enable_x64():
            y, _ = nnjax.scan(
                lambda x, h: 2 * (jnp.cumsum(h + 1e-12 * x),),
                x.astype("f8"),
                jnp.ones(2),
                batch_ndim=0,
            )
            return ((y[:, 0] - 1) * 1e12).astype("f4")

    x = helpers.normal(0, 5, 2)
    with jax.enable_x64(False):
        assert_same(under("kernel", f, x), x[:, 0].cumsum(), 1e-3)
