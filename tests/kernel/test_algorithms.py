"""Sorting, linear algebra, convolutions, pooling and their kin on the kernel, against JAX's own."""

import functools
import itertools

import helpers
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax
from kernels import assert_same, mapped, under, with_gradients

import nnjax
from nnjax._jaxpr.equations import ALL_CALLS
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.simplify import simplify

pytestmark = kernels.with_a_kernel
ODD = np.float32([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, 1, -1])


def both(f, *arrays):
    return mapped(f, *arrays), jax.jit(jax.vmap(f))(*arrays)


def assert_same_bits(actual, expected):
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        np.testing.assert_array_equal(*(np.array(b).view(f"u{b.itemsize}") for b in (a, e)))


def with_ties(*shape):
    """Many equal values, and all the odd ones. The last row has nothing else."""
    rng = np.random.default_rng(0)
    x = np.where(rng.random(shape) < 0.2, rng.choice(ODD, shape), (9 * normal(0, *shape)).round())
    x[-1] = rng.choice(ODD[2:6], shape[1:])
    return x.astype(np.float32)


def integers(*shape):
    """The extremes are what the algorithms pad with. The last row has only the lowest."""
    limits = np.iinfo(np.int32)
    x = np.random.default_rng(1).choice([limits.min, limits.max, -3, 0, 5, 7], shape)
    x[-1] = limits.min
    return x.astype(np.int32)


def assert_same_recurrence(f, shape, *weights, tolerance=2e-5):
    """Compares `h = tanh(f(h + x, *weights))` with a plain scan, in values and gradients."""
    x, first = normal(5, 3, 2, *shape), normal(6, 2, *shape)

    def cell(weights, x, h):
        return (jnp.tanh(jnp.resize(f(h + x, *weights), shape)),) * 2

    def ours(x, *weights):
        step = functools.partial(cell, weights)
        return nnjax.scan(step, x, first, time_major=True, batch_ndim=1)[0]

    def plain(x, *weights):
        return lax.scan(lambda h, x: jax.vmap(functools.partial(cell, weights))(x, h), first, x)[1]

    expected = jax.jit(with_gradients(plain))(x, *weights)
    assert_same(under("kernel", with_gradients(ours), x, *weights), expected, tolerance)


@pytest.mark.parametrize("size", helpers.sweep([1, 2, 3, 16, 37, 129, 1000], 37))
def test_sort_is_stable_and_keeps_the_bits(size):
    def f(x, i):
        return lax.sort((x, jnp.arange(size))), lax.sort((i, x), num_keys=2)

    assert_same_bits(*both(f, with_ties(3, size), integers(3, size)))


@pytest.mark.thorough
def test_sort_on_any_axis_and_of_any_type():
    def f(x, i):
        others = x.astype(np.float16), x > 0, i.astype(np.uint8)
        return [jnp.argsort(x, axis) for axis in range(3)], [*map(jnp.argsort, others)]

    assert_same_bits(*both(f, with_ties(2, 5, 3, 6), integers(2, 5, 3, 6)))


SEARCHES = [(1, 1), (5, 0), (9, 9), (40, 3), (256, 2), (300, 5), (600, 40), (700, 600), (4096, 16)]


@pytest.mark.parametrize("case", helpers.sweep(SEARCHES, (300, 5)), ids=str)
def test_top_k(case):
    size, k = case

    def f(x, i):
        return lax.top_k(x, k), lax.top_k(i, k)

    assert_same_bits(*both(f, with_ties(3, size), integers(3, size)))


@pytest.mark.thorough
def test_top_k_of_several_vectors():
    def f(x):
        return lax.top_k(x, 2), lax.top_k(x, 2, axis=0), lax.top_k(x[:, :40].T, 1, axis=0)

    assert_same_bits(*both(f, with_ties(2, 3, 280)))


@pytest.mark.parametrize("size", helpers.thorough(50, 1000))
def test_our_own_top_k(size):
    def f(x):
        return [nnjax.top_k(x, 3, ties=ties) for ties in ("first", "last")]

    assert_same_bits(*both(f, with_ties(3, size)))


def test_searchsorted_has_the_order_of_sort():
    def f(x):
        return [jnp.searchsorted(np.sort(ODD[[0, 2, 4, 5, 6, 7]]), x, s) for s in ("left", "right")]

    assert_same_bits(*both(f, with_ties(2, 30)))


def positive_definite(a):
    return a @ a.mT + jnp.eye(a.shape[-1]).reshape((1,) * (a.ndim - 2) + a.shape[-2:])


@pytest.mark.parametrize("size", helpers.sweep([1, 2, 3, 5, 17], 5))
def test_cholesky_reads_one_triangle_and_fails_as_a_whole(size):
    a = np.array(positive_definite(normal(0, 3, 2, size, size)))
    a[1, 0, -1, -1], a[2, 1] = -1, 0
    a += np.triu(np.full((size, size), np.nan, np.float32), 1)
    ours, theirs = both(functools.partial(lax.linalg.cholesky, symmetrize_input=False), a)
    assert np.isnan(theirs).any((2, 3)).sum() == 2
    np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("size", [*helpers.thorough(1, 3, 6), *helpers.exhaustive(27)])
def test_triangular_solve_in_every_form(size):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"

    def f(a, b):
        for flags in itertools.product([False, True], repeat=4):
            matrix = jnp.where(np.tri(size, dtype=bool), a, np.nan)
            yield lax.linalg.triangular_solve(
                matrix if flags[1] else matrix.T,
                b if flags[0] else b.T,
                **dict(zip(names, flags, strict=True)),
            )

    a = normal(0, 2, size, size) / size + 4 * np.eye(size, dtype=np.float32)
    b = normal(1, 2, size, 4)
    assert_same(*both(lambda *a: [*f(*a)], a, b))
    assert_same(*both(lambda b: [*f(a[0], b)], b))  # with a matrix that all rows share


@pytest.mark.parametrize(
    "shape", helpers.sweep([(1, 1), (3, 3), (6, 6), (7, 4), (2, 5), (2, 5, 5)], (6, 6))
)
def test_lu_has_lapacks_pivots(shape):
    def f(a):
        factors, pivots, order = lax.linalg.lu(a)
        return factors, pivots, order, lax.linalg.lu_pivots_to_permutation(pivots, shape[-2] + 1)

    a = np.array(normal(0, 3, *shape))
    a[1, ..., 0] = 0  # singular
    a[2, ..., 0] = np.sign(a[2, ..., 0])  # every candidate for the first pivot is as good
    assert_same(*both(f, a))


def convolve(x, kernel, layout, strides, padding, lhs=None, rhs=None, groups=(1, 1)):
    return lax.conv_general_dilated(x, kernel, strides, padding, lhs, rhs, layout, *groups)


LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
# The shapes of the input and of the kernel, and the other arguments of `convolve`.
CONVOLUTIONS = {
    "channels last": ((1, 5, 4, 3), (3, 3, 3, 5), LAST, (1, 1), "SAME"),
    "channels first": ((2, 3, 5, 6), (4, 3, 2, 3), FIRST, (2, 1), "VALID"),
    "dilated": ((1, 4, 5, 2), (2, 3, 2, 4), LAST, (1, 2), [(2, -1), (0, 3)], (2, 1), (1, 2)),
    "groups": ((1, 4, 4, 6), (3, 1, 3, 8), LAST, (1, 1), "SAME", None, None, (2, 1)),
    "depthwise": ((1, 4, 5, 3), (3, 3, 1, 6), LAST, (1, 1), "SAME", None, None, (3, 1)),
    "depthwise first": ((1, 3, 4, 5), (3, 1, 2, 3), FIRST, (1, 2), "SAME", None, None, (3, 1)),
    "batch groups": ((4, 2, 3, 3), (8, 2, 2, 2), FIRST, (1, 1), "SAME", None, None, (1, 2)),
    "one axis": ((1, 9, 2), (4, 2, 5), ("NWC", "WIO", "NWC"), (1,), [(3, 0)]),
    "one output": ((1, 2, 9), (1, 2, 3), None, (2,), "SAME"),
    "three axes": ((1, 2, 3, 4, 3), (4, 2, 2, 2, 2), None, (1, 2, 1), "SAME"),
    "any layout": ((4, 2, 3, 5), (2, 4, 3, 2), ("HNCW", "WOIH", "CWNH"), (1, 1), "SAME"),
}


@pytest.mark.parametrize("name", helpers.sweep(CONVOLUTIONS, "dilated"))
def test_convolutions_and_their_gradients(name):
    shape, kernel, *options = CONVOLUTIONS[name]
    assert_same_recurrence(lambda h, w: convolve(h, w, *options), shape, normal(0, *kernel) / 4)


@pytest.mark.parametrize("layout", helpers.thorough(LAST, FIRST), ids=str)
def test_a_large_image_is_taken_in_bands(layout):
    sizes = {"N": 1, "C": 16, "H": 23, "W": 31, "I": 16, "O": 4}
    x = normal(0, 2, *(sizes[axis] for axis in layout[0]))
    kernel = normal(1, *((sizes | {"H": 3, "W": 3})[axis] for axis in layout[1]))
    assert_same(*both(lambda x: convolve(x, kernel, layout, (1, 1), "SAME"), x))


@pytest.mark.thorough
def test_a_kernels_gradient_under_further_transformations():
    shape, kernel, *options = CONVOLUTIONS["channels first"]
    x, w = normal(0, 3, 2, *shape), normal(1, *kernel) / 4

    def loss(w):
        def cell(x, h):
            return (jnp.tanh(jnp.resize(convolve(h + x, w, *options), shape)),) * 2

        padded = jnp.asarray(x).at[2, 1].set(np.nan)
        options_of_scan = {"time_major": True, "batch_ndim": 1, "lengths": np.int32([3, 2])}
        return jnp.sin(nnjax.scan(cell, padded, x[0], **options_of_scan)[0]).sum()

    def f(w):
        return jax.jvp(jax.grad(loss), (w,), (w,)), jax.vmap(jax.grad(loss))(jnp.stack([w, -w]))

    kernels.assert_agree(f, w, tolerance=1e-4)


@pytest.mark.thorough
def test_convolutions_with_a_rows_own_kernel_or_of_other_types():
    def f(x):
        for shape, kernel, *options in CONVOLUTIONS.values():
            yield convolve(jnp.resize(x, shape), jnp.resize(x[::-1], kernel), *options)
        image, weights = jnp.resize(9 * x, (1, 2, 9)), (9 * normal(0, 4, 2, 3)).round()
        for dtype, wide in (np.int8, np.int32), (jnp.bfloat16, np.float32):
            operands = image.astype(dtype), weights.astype(dtype)
            yield lax.conv(*operands, (1,), "SAME", preferred_element_type=wide)

    assert_same(*both(lambda x: [*f(x)], normal(0, 2, 50)))


def pooled(x, start, combine, *dilations):
    return lax.reduce_window(x, start, combine, (2, 3), (1, 2), [(1, 0), (1, 2)], *dilations)


@pytest.mark.thorough
def test_pooling_with_dilations():
    def f(x):
        i, limits = (9 * x).astype(np.int32), np.iinfo(np.int32)
        forms = (x, 0.0, lax.add), (x, -np.inf, lax.max), (i, np.int32(limits.max), lax.min)
        return [pooled(*form, (2, 1), (1, 2)) for form in forms]

    assert_same(*both(f, normal(0, 2, 4, 7)))


@pytest.mark.thorough
def test_the_derivatives_of_max_pooling_choose_the_first_of_equals():
    def f(x, t):
        pool = functools.partial(pooled, start=-np.inf, combine=lax.max)
        y, tangent = jax.jvp(pool, (x,), (t,))
        return y, jax.vjp(pool, x)[1](tangent)

    x, t = normal(0, 2, 4, 7).round(), normal(1, 2, 4, 7)
    assert_same(*both(f, x, t))


def square_root(x):
    return lax.custom_root(
        lambda y: y * y - x, x, lambda *_: jnp.sqrt(x), lambda g, y: y / g(jnp.ones_like(y))
    )


def shifted(a):
    return a + 6 * jnp.eye(len(a))


# Each takes a matrix of [4, 4].
FUNCTIONS = {
    "sort and top_k": lambda a: jnp.sort(a, 0) + lax.top_k(a.ravel(), 4)[0][None],
    "cho_solve": lambda a: jax.scipy.linalg.cho_solve(
        jax.scipy.linalg.cho_factor(positive_definite(a)), a
    ),
    "solve and inv": lambda a: (
        jnp.linalg.inv(shifted(a)) * jnp.linalg.solve(shifted(a), a[0])[None]
    ),
    "determinants": lambda a: (
        a * jnp.linalg.slogdet(shifted(a))[1] / jnp.linalg.det(shifted(a) / 4)
    ),
    "conjugate gradients": lambda a: jax.scipy.sparse.linalg.cg(
        positive_definite(a / 4), a[0], tol=1e-7
    )[0],
    "diagonals": lambda a: jnp.diag(jnp.diag(a)) + jnp.tril(a) * jnp.trace(a),
    "interp": lambda a: jnp.interp(a.ravel(), jnp.arange(4.0) - 2 + jnp.tanh(a[0]) / 3, a[1]),
    "polyval": lambda a: jnp.polyval(a.ravel() / 4, jnp.tanh(a)) + jnp.polyval(a[0], a / 4),
    "roll and cross": lambda a: jnp.cross(jnp.roll(a, a.argmax(), 0)[:, :3], a[:, 1:]),
    "convolve": lambda a: jnp.convolve(a.ravel(), a[0, :3], "same"),
    "cumlogsumexp": lambda a: lax.cumlogsumexp(a, 1, reverse=True),
    "pooling": lambda a: pooled(a, 0.0, lax.add)[:, :2] * pooled(a, -np.inf, lax.max)[:, :2],
    "custom_root": lambda a: square_root(1 + a * a),
    "slices": lambda a: jnp.stack([a[0] * a[3], a[1] * a[1], a[:, 1] * a[2], a[:, 3] * a[0]]),
    "overlapping slices": lambda a: a[:2] * a[1:3] + jnp.sin(a[:2]),
    "slices with gaps": lambda a: a[:, 2] * a[:, 0],
}


@pytest.mark.parametrize("name", helpers.sweep(FUNCTIONS, "diagonals", "slices"))
def test_functions_and_their_gradients(name):
    assert_same_recurrence(FUNCTIONS[name], (4, 4), tolerance=1e-4)


@pytest.mark.parametrize("dtype", helpers.sweep([np.float32, np.float16, jnp.bfloat16], np.float32))
def test_reduce_precision(dtype):
    def f(x):
        return [
            lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (4, 3), (2, 1), (9, 30)]
        ]

    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 65519, 65520, 2**-14, 2**-15, 3.4e38, 1.0625])
    x = np.concatenate([ODD, ties, normal(0, 99) * np.exp(5 * normal(1, 99))])
    with np.errstate(over="ignore"):
        x = x[None].astype(dtype)
    for ours, theirs in zip(*both(f, x), strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))


@pytest.mark.thorough
def test_a_shared_image_with_a_rows_own_kernel():
    image = normal(0, 1, 2, 7, 6)
    f = functools.partial(convolve, image, layout=FIRST, strides=(2, 1), padding="SAME", rhs=(1, 2))
    assert_same(*both(f, normal(1, 2, 5, 2, 3, 2)))


@kernels.on_cpu
@pytest.mark.parametrize("dtype", helpers.thorough(np.float32, np.float64))
def test_with_64_bit_types_enabled(dtype):
    def f(a):
        return (
            (jnp.argsort(a), lax.top_k(jnp.resize(a, 300), 3), nnjax.top_k(a, 2)),
            (jnp.linalg.cholesky(a @ a.T), jnp.linalg.inv(a), lax.reduce_precision(a, 5, 10)),
            convolve(a[None], np.ones((4, 5, 2), dtype), None, (1,), "SAME"),
            jax.grad(lambda a: pooled(a, -np.inf, lax.max).sum())(a),
        )

    with jax.enable_x64():
        a = (normal(0, 2, 5, 5) + 5 * np.eye(5)).astype(dtype)
        assert_same(*both(f, a), tolerance=100 * np.finfo(dtype).eps)


def simplified(f, *arguments):
    """The names of the equations that the kernel would get for f."""
    step = Step.read(jax.make_jaxpr(f)(*arguments), calls=ALL_CALLS)
    return [equation.name for equation in simplify(step, any_size=False).equations]


def test_equal_equations_are_computed_once():
    def f(x):
        return jnp.sin(x + 1) * jnp.sin(x + 1), x * 0.0, x * -0.0, x[1:], x[:-1]

    x = normal(0, 2, 3)
    assert simplified(f, x[0]) == ["add", "sin", "mul", "mul", "mul", "slice", "slice"]
    assert (
        simplified(lambda x: [lax.rng_uniform(x, x + 1, ()) for _ in "ab"], 0.0).count(
            "rng_uniform"
        )
        == 2
    )


def test_the_gradient_of_unpacking_is_one_concatenation():
    names = simplified(jax.grad(lambda z: (z[:2] * z[2:4] * z[5:]).sum()), normal(0, 7))
    assert (names.count("concatenate"), names.count("pad"), names.count("add_any")) == (1, 0, 0)


@pytest.mark.parametrize(("size", "is_rewritten"), [(8, True), (200, False)])
def test_a_large_factorization_is_left_to_xla(size, is_rewritten):
    names = simplified(jnp.linalg.cholesky, np.eye(size, dtype=np.float32))
    assert ("cholesky" not in names) == is_rewritten


def test_constants_in_a_select_are_converted_as_xla_does():
    def f(x):
        fills = (
            lax.convert_element_type(jnp.full(3, v), np.int8) for v in (2.0, -2.7, 300.0, np.nan)
        )
        return [jnp.where(x > 0, fill, np.int8(1)) for fill in fills], jnp.where(x > 0, x, -0.0)

    assert_same_bits(*both(f, np.float32([[1, -1, 2]])))


@kernels.on_cpu
def test_the_branch_for_the_platform_is_taken():
    def f(x):
        return (
            lax.platform_dependent(x, tpu=jnp.sin, cpu=jnp.cos, default=jnp.tan),
            lax.platform_dependent(x, tpu=jnp.sin, default=jnp.tanh),
        )

    x = normal(0, 2, 3)
    assert_same(mapped(f, x), (np.cos(x), np.tanh(x)))


def test_a_convolution_of_no_channels_is_zero():
    def f(a):
        return a[0, :5] + lax.conv(a[None, :0], a[None, :0, :2], (1,), "VALID")[0, 0]

    assert_same(*both(f, normal(0, 3, 2, 6)), 0)
