"""Each primitive on the kernel, against NumPy in float64 or against XLA."""

import contextlib
import functools
import itertools
import math
from unittest import mock

import gpus
import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import codes, normal
from inverse_erf import erf_inv
from jax import lax
from kernels import assert_same, mapped
from llvmlite import binding

from nnjax._kernel.llvm import instructions
from nnjax._kernel.llvm.instructions import INSTRUCTIONS, Lanes
from nnjax._kernel.llvm.ir import Writer
from nnjax._kernel.program import functions as own

pytestmark = [kernels.with_a_kernel, pytest.mark.optimized]
TARGETS = helpers.sweep(["host", "avx2", "sse2"], "host")
TINY = np.finfo(np.float32).tiny
MOST_ULP = 6 if gpus.is_real() else 4  # a GPU's fast division may be off by 2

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
# Steps seldom have these, so the plain suite tries them all in one kernel.
RARER = {
    lax.sin: np.sin,
    lax.cos: np.cos,
    lax.tan: np.tan,
    lax.asin: np.arcsin,
    lax.acos: np.arccos,
    lax.atan: np.arctan,
    lax.sinh: np.sinh,
    lax.cosh: np.cosh,
    lax.asinh: np.arcsinh,
    lax.acosh: np.arccosh,
    lax.atanh: np.arctanh,
    lax.cbrt: np.cbrt,
    lax.erf: np.vectorize(math.erf, [float]),
    lax.erfc: np.vectorize(math.erfc, [float]),
}
REFERENCES = EXACT | RARER | {lax.pow: np.power, lax.atan2: np.arctan2, lax.erf_inv: erf_inv}
# A GPU leaves it to XLA, unless the next carry needs it.
ERF_INV = pytest.param(lax.erf_inv, marks=[pytest.mark.thorough, kernels.on_cpu])


def flushed(x):
    """XLA's threads take values below the normal range as zero."""
    return np.where(abs(x) < TINY, np.copysign(0, x), x) if x.dtype.kind == "f" else x


def in_rows(values):
    """Repeats the first few, to fill the last row."""
    return np.resize(values, (-(-values.size // 64), 64))


def worst_error(f, actual, *operands):
    """Returns the largest error in ulp. NaN, infinities and the signs of zeros must be right."""
    with np.errstate(all="ignore"):
        actual = np.asarray(actual).astype(np.float64)
        exact = REFERENCES[f](*(flushed(x).astype(np.float64) for x in operands))
        nearest = exact.astype(np.float32)
        finite, zeros = np.isfinite(nearest), exact == 0
        np.testing.assert_array_equal(actual[~finite], nearest[~finite], f.__name__)
        assert (np.signbit(actual[zeros]) == np.signbit(exact[zeros])).all(), f.__name__
        errors = abs(actual - exact) / np.ldexp(1.0, np.frexp(np.maximum(abs(exact), TINY))[1] - 24)
    underflows = (abs(exact) < TINY * (1 + 2**-21)) & (abs(actual) <= TINY)
    return errors[finite & ~underflows].max(initial=0)


def worst_errors(functions, *operands):
    results = mapped(lambda *operands: [f(*operands) for f in functions], *operands)
    return {
        f.__name__: worst_error(f, actual, *operands)
        for f, actual in zip(functions, results, strict=True)
    }


def spread_floats(step):
    """One in every `step` of all float32, in chunks."""
    count = min(2**24, 2**32 // step // 64 * 64)
    for start in range(0, 2**32 // step - count + 1, count):
        bits = (np.arange(start, start + count) * step).astype(np.uint32)
        yield bits.view(np.float32).reshape(-1, 64)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "f", [*EXACT, *helpers.thorough(*RARER), ERF_INV], ids=lambda f: f.__name__
)
def test_within_four_ulp(f, target, request):
    """`--thorough --every-float` tries all of float32, which takes minutes for each function."""
    step = (
        1 if request.config.getoption("every_float") else 1021 if helpers.is_thorough() else 32749
    )
    with kernels.target(target):
        errors = [worst_error(f, mapped(f, x), x) for x in spread_floats(step)]
    print(f"{f.__name__} on {target}: {np.max(errors):.2f} ulp")
    assert np.max(errors) <= MOST_ULP


def around(values):
    """The values with their neighbours, of both signs."""
    bits = np.asarray(values, np.float32).view(np.int32)[:, None] + np.int32([-1, 0, 1])
    return np.concatenate([bits.view(np.float32), -bits.view(np.float32)], axis=None)


def hard_floats():
    """Where a function changes its method or overflows, with a sample of all the others."""
    limits = around([TINY, 0.5, 1, 2, 4, 8, 9.19, 9.5, 89.41598, 89.5, 2**25, np.inf])
    # Of all float32, the last two are the closest to a multiple of pi / 2.
    right_angles = around([*np.pi / 2 * np.arange(1, 200), 16367173 * 2.0**72, 10741887 * 2.0**11])
    parts = [np.float32(EDGES), limits, right_angles, *spread_floats(131071)]
    return in_rows(np.concatenate(parts, axis=None))


def hard_pairs():
    """Every pair of edges, any two floats, two of like size, and powers of any size in range."""
    rng, count = np.random.default_rng(0), 2**20 if helpers.is_thorough() else 2**13
    edges = np.float32([*EDGES, 2, -2, 3, -3, *around([TINY, 1, 2**23, 2**24, np.inf])])
    anything = rng.integers(2**32, size=(2, count), dtype=np.uint32).view(np.float32)
    bases = 2 ** (rng.choice([-1, 1], count) * 2 ** rng.uniform(-22, 6.9, count))
    exponents = rng.uniform(-130, 130, count) / np.log2(bases)
    pairs = [np.meshgrid(edges, edges), anything, 9 * normal(0, 2, count)]
    pairs += [(bases, exponents), (-bases, exponents.round())]
    return [
        in_rows(np.concatenate([np.asarray(a, np.float32) for a in side], axis=None))
        for side in zip(*pairs, strict=True)
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_rarer_functions_where_they_are_hardest(target):
    with kernels.target(target):
        errors = worst_errors(RARER, hard_floats())
        errors |= worst_errors([lax.pow, lax.atan2], *hard_pairs())
    assert all(error <= MOST_ULP for error in errors.values()), errors


@contextlib.contextmanager
def rough_division(places):
    """Moves each normal quotient by so many floats, as a GPU's fast division may."""
    apply = Lanes.apply

    def moved(q):
        other = lax.bitcast_convert_type(lax.bitcast_convert_type(q, jnp.int32) + places, q.dtype)
        return jnp.where((abs(q) > 2 * TINY) & (abs(q) < 3e38), other, q)

    def rough(lanes, name, dtype, *operands, **options):
        result = apply(lanes, name, dtype, *operands, **options)
        return lanes._inline(moved, [result]) if name == "div" else result

    with mock.patch.object(Lanes, "apply", rough):
        yield


@pytest.mark.thorough
@pytest.mark.parametrize("places", [-2, 2])
def test_no_function_needs_an_exact_quotient(places):
    x, y = hard_pairs()
    with rough_division(places):
        errors = worst_errors([*EXACT, *RARER], hard_floats())
        errors |= worst_errors([lax.pow, lax.atan2], x, y)
        assert_exact_remainders(mapped(lax.rem, x, y), x, y)
    assert all(error <= 4 + abs(places) for error in errors.values()), errors


def assert_same_bits(actual, expected):
    actual, expected = (np.where(np.isnan(a), np.float32(np.nan), a) for a in (actual, expected))
    np.testing.assert_array_equal(actual.view(np.int32), expected.view(np.int32))


def assert_exact_remainders(actual, x, y):
    with np.errstate(all="ignore"):
        assert_same_bits(flushed(np.asarray(actual)), flushed(np.fmod(x, flushed(y))))


@pytest.mark.parametrize("target", TARGETS)
def test_rem_and_nextafter_are_exact(target):
    x, y = hard_pairs()
    with kernels.target(target):
        remainders, neighbours = mapped(lambda x, y: (lax.rem(x, y), lax.nextafter(x, y)), x, y)
    assert_exact_remainders(remainders, x, y)
    with np.errstate(all="ignore"):
        assert_same_bits(neighbours, np.nextafter(x, y))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", helpers.sweep(["int8", "int32", "uint32", "int64"], "int32"))
def test_powers_with_integer_exponents(dtype, target):
    """Beyond 2**24, float32 has neither an exponent's parity nor its last digits."""
    large = [127, 2**24 + 1, 2**29 + 31, 2**31 - 1, -(2**31), -(2**27) - 3]
    exponents = np.array([*range(-9, 30), *large]).astype(dtype)
    x, y = np.meshgrid(np.float32([*EDGES, *around([1]), *range(-20, 20)]), exponents)
    with kernels.target(target), jax.enable_x64(dtype == "int64"):
        actual = np.asarray(mapped(lax.pow, x, y))
    assert worst_error(lax.pow, actual, x, y) <= MOST_ULP
    with np.errstate(all="ignore"):
        exact = x.astype(np.float64) ** y
        whole = (exact == exact.round()) & (abs(exact) < 2**24)
    np.testing.assert_array_equal(actual[whole], exact[whole])


def every_instruction(dtypes):
    """Each primitive's name, with the types of its operands and result, and its parameters."""
    tables = instructions._BINARY, instructions._INTRINSICS, instructions._METHODS
    binary = {*instructions._BINARY, *instructions._COMPARISONS, "max", "min", "pow", "atan2"}
    binary |= {"rem", "nextafter", *(name for name in instructions._METHODS if "shift" in name)}
    ternary = {"clamp", "fmuladd", "funnel_shift", "multiply_add", "polynomial"}
    names = itertools.chain(*tables, instructions._COMPARISONS, own.FOR_FLOATS, own.FOR_NUMBERS)
    settings = {
        "integer_pow": [{"y": -3}],
        "round": [{"rounding_method": method} for method in lax.RoundingMethod],
    }
    flag, int32 = np.dtype(bool), np.dtype(np.int32)
    for name, dtype in itertools.product(dict.fromkeys(names), dtypes):
        operands = [dtype] * (3 if name in ternary else 2 if name in binary else 1)
        result = flag if name in (*instructions._COMPARISONS, "is_finite") else dtype
        # JAX itself refuses these for the other types.
        if name in own.FOR_NUMBERS and (dtype == flag or (name == "rsqrt" and dtype.kind in "iu")):
            continue
        if INSTRUCTIONS.has(name, operands, [result]):
            yield from ((name, operands, result, params) for params in settings.get(name, [{}]))
    yield "threefry", 4 * [np.dtype(np.uint32)], np.dtype(np.uint32), {"words": (0, 1)}
    for dtype in dtypes:
        yield "select_n", [int32, dtype, dtype, dtype], dtype, {}
        base = dtype if dtype == np.float64 else np.dtype(np.float32)
        yield "pow", [base, int32 if dtype == flag else dtype], base, {}
        yield from (("convert_element_type", [dtype], to, {}) for to in INSTRUCTIONS.types)


@pytest.mark.parametrize(
    "dtypes",
    [["float32", "int32", "bool"], *helpers.thorough(list(INSTRUCTIONS.types))],
    ids=["common", "all"],
)
def test_every_instruction_compiles_for_a_gpu_with_no_library(dtypes):
    w, entries = Writer(), []
    lanes, pointers = Lanes(w, 1), ["%a", "%b", "%c", "%d"]
    for name, operands, result, params in every_instruction(list(map(np.dtype, dtypes))):
        values = map(lanes.load, pointers, operands)
        lanes.store(lanes.apply(name, result, *values, params=params), "%a")
        header = f"ptx_kernel void @{name}_{len(entries)}(ptr %a, ptr %b, ptr %c, ptr %d)"
        entries.append(w.function(header))

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_80")
    with binding.parse_assembly("\n".join([*entries, w.declarations()])) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        declared = [f.name for f in module.functions if f.is_declaration]
        assert all(name.startswith("llvm.") for name in declared), declared
        assembly = target.emit_assembly(module)
    assert assembly.count(".entry") == len(entries)
    assert ".extern" not in assembly
    assert not any("frem" in entry for entry in entries)  # NVPTX compiles it, but inexactly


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
    """Every function's results on the kernel, with XLA's on a CPU, which flushes subnormals."""

    def apply(*arrays):
        return [f(*arrays) for f in functions]

    on_cpu = jax.jit(apply)(*jax.device_put(arrays, jax.devices("cpu")[0]))
    results = zip(functions, mapped(apply, *arrays), on_cpu, strict=True)
    return [(str(f), np.asarray(actual), np.asarray(expected)) for f, actual, expected in results]


@pytest.mark.parametrize("target", TARGETS)
def test_floats_at_their_edges(target):
    a, b = np.meshgrid(FLOATS, FLOATS)
    with kernels.target(target):
        results = each(UNARY, FLOATS[None]) + each(BINARY, a, b)
    for name, actual, expected in results:
        # Whether a subnormal that is only passed on becomes zero depends on the instructions.
        actual, expected = flushed(actual), flushed(expected)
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


@pytest.mark.thorough
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("group", ["activations", "maths", "others"])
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
@kernels.on_cpu  # too large for a GPU's block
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
