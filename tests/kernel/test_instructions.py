"""Each primitive on the kernel, against NumPy in float64 or against XLA."""

import functools

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import codes, normal
from jax import lax
from kernels import assert_same, mapped

pytestmark = [kernels.on_cpu, pytest.mark.optimized]
TARGETS = helpers.sweep(["host", "avx2", "sse2"], "host")
TINY = np.finfo(np.float32).tiny

EXACT = {
    lax.exp: np.exp,
    lax.tanh: np.tanh,
    lax.logistic: lambda x: 1 / (1 + np.exp(-x)),
    lax.expm1: np.expm1,
    lax.exp2: np.exp2,
    lax.log: np.log,
    lax.log1p: np.log1p,
    jnp.log2: np.log2,
}


def worst_error(f, bits):
    """In units of the last place. XLA's threads take values below the normal range as zero."""
    x = bits.view(np.float32)
    with np.errstate(all="ignore"):
        actual = np.asarray(mapped(f, x.reshape(-1, 64))).ravel().astype(np.float64)
        exact = EXACT[f](np.where(abs(x) < TINY, 0 * x, x).astype(np.float64))
        nearest = exact.astype(np.float32)
        finite = np.isfinite(nearest)
        np.testing.assert_array_equal(actual[~finite], nearest[~finite])
        errors = abs(actual - exact) / np.ldexp(1.0, np.frexp(np.maximum(abs(exact), TINY))[1] - 24)
    flushed = (abs(exact) < TINY * (1 + 2**-21)) & (abs(actual) <= TINY)
    return errors[finite & ~flushed].max(initial=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("f", EXACT, ids=lambda f: f.__name__)
def test_within_four_ulp(f, target, request):
    """`--every-float` tries all of float32, which takes some minutes for each function."""
    step = (
        1 if request.config.getoption("every_float") else 1021 if helpers.is_thorough() else 32749
    )
    count = min(2**24, 2**32 // step // 64 * 64)
    starts = range(0, 2**32 // step - count + 1, count)
    with kernels.target(target):
        chunks = ((np.arange(start, start + count) * step).astype(np.uint32) for start in starts)
        worst = max(worst_error(f, bits) for bits in chunks)
    print(f"{f.__name__} on {target}: {worst:.2f} ulp")
    assert worst <= 4


def cast_to(dtype):
    return functools.partial(lax.convert_element_type, new_dtype=dtype)


EDGES = [
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    -0.0,
    1e-40,
    -1e-40,
    3e38,
    -3e38,
    0.5,
    -0.5,
    1,
    -1,
    2.5,
    -1.5,
]
FLOATS = np.concatenate([EDGES, 3 * normal(0, 6)], dtype=np.float32)
UNARY = [
    *(lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite),
    *(lax.sqrt, lax.rsqrt, lax.square),
    # NumPy alone judges log2: for a subnormal, newer versions of XLA return -150.
    *(f for f in EXACT if f is not jnp.log2),
    *(functools.partial(lax.integer_pow, y=y) for y in (0, 3, -2)),
    *(cast_to(t) for t in (bool, "int8", "uint8", "int32", "uint32")),
]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
BINARY = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, *COMPARISONS]


def each(functions, *arrays):
    """Every function's results on the kernel, with XLA's."""

    def apply(*arrays):
        return [f(*arrays) for f in functions]

    results = zip(functions, mapped(apply, *arrays), jax.jit(apply)(*arrays), strict=True)
    return [(str(f), np.asarray(actual), np.asarray(expected)) for f, actual, expected in results]


@pytest.mark.parametrize("target", TARGETS)
def test_floats_at_their_edges(target):
    a, b = np.meshgrid(FLOATS, FLOATS)
    with kernels.target(target):
        results = each(UNARY, FLOATS[None]) + each(BINARY, a, b)
    for name, actual, expected in results:
        # Whether a subnormal that is only passed on becomes zero depends on the instructions.
        actual, expected = (
            np.where(abs(r) < TINY, np.copysign(0, r), r) if r.dtype.kind == "f" else r
            for r in (actual, expected)
        )
        np.testing.assert_allclose(actual, expected, 1e-6, equal_nan=True, err_msg=name)
        zeros = expected == 0
        assert (np.signbit(actual[zeros]) == np.signbit(expected[zeros])).all(), name


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", helpers.sweep(["int8", "uint16", "int32", "uint32"], "int32"))
def test_integers_never_trap(dtype, target):
    values = np.concatenate(
        [
            np.array([0, 1, -1, 7, 8, 31, 32]).astype(dtype),
            codes(np.random.default_rng(0), dtype, 30),
        ]
    )
    a, b = np.meshgrid(values, values)
    unary = [lax.neg, lax.sign, lax.bitwise_not, lax.clz, lax.population_count, jnp.abs]
    unary += [cast_to(t) for t in (bool, "int16", "uint8", "float32")]
    shifts = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    binary = [*BINARY, *shifts, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    with kernels.target(target):
        for name, actual, expected in each(unary, a) + each(binary, a, b):
            np.testing.assert_array_equal(actual, expected, name, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_half_and_every_tie_between_two(dtype, target):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 32)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = ((wide.astype(np.float64) + np.roll(wide, 1)) / 2).astype(np.float32)
        near = np.concatenate(
            [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0), 2 * wide]
        )
        narrow = near.astype(dtype).astype(np.float32)
    with kernels.target(target):
        widened = mapped(lambda a: a.astype(jnp.float32), halves)
        narrowed = np.asarray(mapped(lambda a: a.astype(dtype), near)).astype(np.float32)
    for actual, expected in (np.asarray(widened), wide), (narrowed, narrow):
        numbers = ~np.isnan(expected)
        assert np.isnan(actual[~numbers]).all()
        np.testing.assert_array_equal(
            actual[numbers].view(np.int32), expected[numbers].view(np.int32)
        )


ACTIVATIONS = [
    *("celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_tanh", "identity"),
    *("leaky_relu", "log_sigmoid", "log_softmax", "logsumexp", "mish", "relu", "relu6", "selu"),
    *("sigmoid", "silu", "soft_sign", "softmax", "softplus", "sparse_plus", "sparse_sigmoid"),
    *("squareplus", "standardize", "tanh"),
]
MATHS = [
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arctanh"),
    *(
        "cbrt",
        "log10",
        "exp2",
        "sinc",
        "reciprocal",
        "trunc",
        "nan_to_num",
        "prod",
        "var",
        "cumsum",
    ),
]
OTHERS = {
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "erf": lax.erf,
    "arccosh": lambda x: jnp.arccosh(x + 1),
    "pow": lambda x: x ** x[::-1],
    "arctan2": lambda x: jnp.arctan2(x, x[::-1]),
    "hypot": lambda x: jnp.hypot(x, x[::-1]),
    "logaddexp": lambda x: jnp.logaddexp(x, x[::-1]),
    "mod": lambda x: 7 * x % 0.9,
    "clamp": lambda x: lax.clamp(0.3, x, 0.6),
    "select_n": lambda x: lax.select_n((3 * x).astype(jnp.int32), x, -x, 2 * x),
    "one_hot": lambda x: jax.nn.one_hot(jnp.argmin(x), 20) * x.sum(),
    "halves": lambda x: (x.astype(jnp.float16) * 4).astype(jnp.float32),
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("group", helpers.sweep(["activations", "maths", "others"], "activations"))
def test_values_and_gradients_of_jax_functions(group):
    functions, x = OTHERS, np.random.default_rng(0).uniform(0.1, 0.9, (3, 18)).astype(np.float32)
    if group == "activations":
        functions, x = {name: getattr(jax.nn, name) for name in ACTIVATIONS}, 4 * normal(0, 3, 18)
    elif group == "maths":
        functions = {name: getattr(jnp, name) for name in MATHS}

    def apply(x):
        return {
            n: (f(x), jax.grad(lambda x, f=f: (f(x) ** 2).sum())(x)) for n, f in functions.items()
        }

    assert_same(mapped(apply, x), jax.jit(jax.vmap(apply))(x))


@pytest.mark.parametrize("target", TARGETS)
def test_reductions_over_any_axes(target):
    def reduce(x):
        every = [None, 0, 1, 2, (0, 2), (1, 2)]
        floats = [f(x, axes) for f in (jnp.sum, jnp.max) for axes in every]
        return (
            floats,
            (x > 2).any(2),
            (x > -2).all(0),
            (9 * x).astype(jnp.int32).min(1),
            x[:0].sum(0),
        )

    x = normal(0, 2, 3, 6, 19)
    with kernels.target(target):
        assert_same(mapped(reduce, x), jax.jit(jax.vmap(reduce))(x))


@pytest.mark.parametrize("target", TARGETS)
def test_products_in_any_orientation(target):
    sizes = dict(zip("ghijkn", (2, 3, 5, 2, 7, 19), strict=True))
    forms = ["k,nk->n", "k,kn->n", "jk,kn->nj", "gk,gnk->gn", "kg,nkg->gn", "ghjk,hgkn->ghjn"]
    forms += ["ik,ikn->n", "k,ikn->in", "i,n->in", "k,k->", "gk,gk->g"]
    shapes = [
        [[sizes[c] for c in side] for side in form.split("->")[0].split(",")] for form in forms
    ]
    rows = [normal(i, 5, *own) for i, (own, _) in enumerate(shapes)]
    weights = [normal(i, *shared) for i, (_, shared) in enumerate(shapes)]

    def multiply(*rows):
        results = []
        for form, v, w in zip(forms, rows, weights, strict=True):
            (a, b), out = form.split("->")[0].split(","), form.split("->")[1]
            results += [jnp.einsum(form, v, w), jnp.einsum(f"{b},{a}->{out}", w, v)]
        return results, rows[2].T @ rows[2], jnp.einsum("gk,ghjk->hj", rows[3], rows[5])

    with kernels.target(target):
        assert_same(mapped(multiply, *rows), jax.jit(jax.vmap(multiply))(*rows))


@pytest.mark.parametrize("dtype", helpers.sweep([jnp.bfloat16, jnp.float16], jnp.bfloat16))
def test_long_sums_of_narrow_floats_do_not_stall(dtype):
    def reduce(x):
        sums = lax.reduce_sum(x, [0]), lax.reduce_sum(x[:, 0], [0]), lax.reduce_sum(x.T, [1])
        return *sums, lax.cumsum(x, 0)[-1], x[:, 0] @ x, lax.reduce_prod(x * (1 + 2**-7), [0]) > 6e4

    *sums, grew = mapped(reduce, np.ones((1, 4096, 9), dtype))
    assert all(a.dtype == dtype and (np.asarray(a, np.float32) == 4096).all() for a in sums)
    assert grew.all()


@pytest.mark.parametrize("dtype", helpers.sweep([np.int32, np.int8, np.uint32], np.int32))
def test_computed_indices_follow_jaxs_rules_out_of_range(dtype):
    table = normal(0, 5, 4, 3)

    def index(x, i):
        return [
            *(lax.dynamic_slice(a, [i[0], i[1], i[2]], (2, 4, 1)) for a in (x, table)),
            *(jnp.take(a, i[0], axis=1, fill_value=7) for a in (x, table)),
            *(
                jnp.take(x, i, axis=axis, mode=m, fill_value=7)
                for axis in (0, 2)
                for m in ("clip", "fill")
            ),
            jnp.take(x[::-1, 1, 0], i, fill_value=7),
            (x > 0)[:, 0, 0].at[i].get(mode="clip"),
            x.at[i[:, None], i].get(mode="clip"),
        ]

    x, i = normal(1, 3, 5, 4, 3), np.array([[1, 0, 2], [-1, 9, -7], [127, 3, 4]]).astype(dtype)
    assert_same(mapped(index, x, i), jax.jit(jax.vmap(index))(x, i))
