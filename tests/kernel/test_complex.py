"""Complex numbers on the kernel, against NumPy and against XLA."""

import functools

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax
from kernels import mapped, under

import nnjax
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.pairs.parts import split
from nnjax._kernel.program.pairs.rewriting import evaluate
from nnjax._loop import ahead

pytestmark = [kernels.with_a_kernel, pytest.mark.usefixtures("standard_promotion")]


def numbers(seed, *shape):
    return normal(seed, *shape) + 1j * normal(seed + 100, *shape)


def assert_same(actual, expected, tolerance=1e-5):
    def parts(tree):
        return jax.tree.map(lambda a: (a.real, a.imag) if a.dtype.kind == "c" else a, tree)

    kernels.assert_same(parts(actual), parts(expected), tolerance)


def assert_rows_agree(f, *arrays):
    assert_same(mapped(f, *arrays), jax.jit(jax.vmap(f))(*arrays))


FUNCTIONS = {
    "common": {
        **{name: getattr(np, name) for name in ("abs", "exp", "log", "tanh", "conj")},
        "sqrt": lambda z: np.sqrt(
            z + 0
        ),  # XLA takes -0.0 for 0.0 here, and adding zero does so too
        "reciprocal": np.reciprocal,
    },
    "rarer": {
        **{name: getattr(np, name) for name in ("expm1", "exp2", "sin", "cos", "tan", "sinh")},
        **{name: getattr(np, name) for name in ("cosh", "square")},
        "sign": lambda z: np.where(z == 0, 0, z / abs(z)),
        "log1p": lambda z: np.where(abs(z) < 1e-5, z - z * z / 2 + z**3 / 3, np.log1p(z)),
        "rsqrt": lambda z: 1 / np.sqrt(z),
        "logistic": lambda z: 1 / (1 + np.exp(-z)),
    },
}


@pytest.mark.parametrize(
    ("group", "dtype"),
    helpers.sweep_product(FUNCTIONS, ["complex64", "complex128"], plain=[("common", "complex64")]),
)
def test_functions_are_accurate_relative_to_their_magnitude(group, dtype):
    """The edges have both sides of each branch cut, and parts whose squares are out of range."""
    edges = [complex(x, y) for x in (0, -4, 2, 1e-25, -1e30) for y in (0.0, -0.0, 1e-25, 3)]
    z = np.concatenate([edges, *(size * numbers(0, 99) for size in (1e-9, 1, 9))]).astype(dtype)
    functions = [getattr(lax, name, None) or getattr(jnp, name) for name in FUNCTIONS[group]]
    with jax.enable_x64(dtype == "complex128"):
        results = mapped(lambda z: [f(z) for f in functions], z[None])
    limits = np.finfo(dtype)
    for (name, reference), actual in zip(FUNCTIONS[group].items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = reference(z.astype(np.clongdouble))
        kept = abs(exact) < limits.max
        # The argument of exp2 is rounded once more.
        relative = (40 if name == "exp2" else 10) * limits.eps
        np.testing.assert_allclose(
            np.asarray(actual)[0, kept], exact[kept], relative, limits.tiny, err_msg=name
        )


@pytest.mark.thorough
def test_arithmetic_powers_and_casts():
    def f(a, b, x):
        zero = jnp.where(x > 0, 0, a)
        return (
            (a + b, a - b, a * b, a / b, -a, x * a, x / a, a / x, x - a, 1j * x, jnp.exp(1j * x)),
            (a**b / 99, a**3, a**-2, a**x, a ** (2 * x).astype(int), zero**2.5, zero ** (0 * b)),
            (jnp.angle(a), a == zero, a != zero, zero.astype(bool), jnp.isfinite(a)),
            (jnp.sqrt(-abs(x).astype(a.dtype)), x.astype(int).astype(a.dtype), lax.complex(x, 1.0)),
        )

    assert_rows_agree(f, numbers(0, 2, 19), numbers(1, 2, 19), normal(2, 2, 19))


@pytest.mark.thorough
def test_moving_and_reducing():
    def f(a, i):
        return (
            (a.T, a[::-1, 1:], a.ravel(), jnp.tile(a, 2), jnp.roll(a, 1), jnp.split(a, [1])),
            (jnp.pad(a, 1, constant_values=2 - 1j), jnp.concatenate([a, a.real]), [*a]),
            (a[i[0]], a[:, i], jnp.take(a[0], i, fill_value=3 + 4j), lax.optimization_barrier(a)),
            (a.sum(0), a.mean(), a.prod(1), a[:0].prod(0), a.cumsum(1), a.cumprod(0)),
            (jnp.linalg.norm(a), a.var()),
        )

    assert_rows_agree(f, numbers(0, 2, 3, 5), np.int32([[0, 9], [-1, 2]]))


@pytest.mark.thorough
def test_writing_by_index():
    def f(a, i):
        return a.at[i].set(1j * a[0]), a.at[i, 1].add(2 + 1j), a.at[1].subtract(a[0].real)

    assert_rows_agree(f, numbers(0, 2, 3, 5), np.int32([[0, 9], [-1, 1]]))


@pytest.mark.thorough
def test_small_solvers_and_convolutions():
    def f(a):
        positive = a @ a.conj().T + jnp.eye(3)
        return (
            jnp.linalg.cholesky(positive),
            jnp.linalg.solve(positive + a, a[0]),
            jnp.diag(a),
            jnp.convolve(a.ravel(), numbers(1, 4)),
        )

    assert_rows_agree(f, numbers(0, 2, 3, 3))


@pytest.mark.thorough
def test_products():
    w, real = numbers(0, 5, 19), normal(1, 5, 19)

    def f(a, x):
        return a @ w, w.T @ a[0], x @ w, a @ real, a.conj() @ a.T, jnp.vdot(a, a), x @ a.T

    assert_rows_agree(f, numbers(2, 2, 3, 5), normal(3, 2, 5))


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda z, w: z @ w, 4),
        (lambda z, w: z.real @ w, 2),
        (lambda z, w: z @ w.real.astype(w.dtype), 2),
        (lambda z, w: (z @ w).real, 2),
    ],
)
def test_parts_that_are_zero_or_unused_cost_no_product(f, count):
    w = numbers(0, 3, 3)
    jaxpr = jax.make_jaxpr(f)(w, w)
    parted = jax.make_jaxpr(functools.partial(evaluate, jaxpr))([split(w), split(w)])
    assert sum(e.name == "dot_general" for e in Step.read(parted).equations) == count


@pytest.mark.thorough
def test_loops_and_branches():
    def f(a):
        return (
            lax.scan(lambda c, z: (c * 0.5j + z, c), a[0], a, reverse=True),
            lax.while_loop(lambda z: abs(z) < 9, lambda z: z * (1 + 1j), a[0]),
            lax.cond(a[0].real > 0, lambda: a * a, lambda: a.real.astype(a.dtype)),
        )

    assert_rows_agree(f, numbers(0, 6, 11))


def recurrent(p, x, h, **options):
    def cell(x, h):
        h = p["decay"] * h + 0.2 * jnp.tanh(0.1 * (h @ p["u"] + x @ p["b"]))
        return ((h @ p["c"]).imag, h), h

    return nnjax.scan(cell, x, h, **options)


def arguments(*batch):
    p = {
        "decay": 0.4 * numbers(0, 7),
        "u": numbers(1, 7, 7),
        "b": numbers(2, 3, 7),
        "c": normal(3, 7, 2),
    }
    return p, normal(4, *batch, 9, 3), numbers(5, *batch, 7)


def with_gradients(f):
    def loss(*arguments):
        results = f(*arguments)
        return sum(jnp.sin(a.real + 2 * a.imag).sum() for a in jax.tree.leaves(results)), results

    return jax.grad(loss, (0, 1, 2), has_aux=True)


def assert_agree(f, *arguments, tolerance=1e-5):
    assert_same(under("kernel", f, *arguments), under("scan", f, *arguments), tolerance)


@pytest.mark.parametrize(
    "double", [False, pytest.param(True, marks=[pytest.mark.thorough, kernels.on_cpu])]
)
def test_gradients_of_real_and_complex_weights(double):
    wide = jax.tree.map(
        lambda a: a.astype(np.result_type(a, "f8" if double else "f4")), arguments(3)
    )
    f = with_gradients(functools.partial(recurrent, lengths=np.array([9, 0, 4])))
    with jax.enable_x64(double):
        assert_agree(f, *wide, tolerance=1e-13 if double else 1e-5)


@pytest.mark.thorough
def test_a_chunk_of_steps_at_a_time(monkeypatch):
    monkeypatch.setattr(ahead, "_AHEAD", 2000)
    assert_agree(recurrent, *arguments(3))


@pytest.mark.thorough
def test_members_with_weights_of_their_own():
    u, (p, x, h) = 0.1 * numbers(0, 2, 7, 7), arguments(3)
    assert_agree(jax.vmap(lambda u: recurrent(p | {"u": u}, x, h)), u)


@pytest.mark.thorough
@kernels.on_cpu
def test_under_shard_map():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def cell(x, state):
        key, new = jax.random.split(state[1])
        noise = jax.random.normal(new, (2,), jnp.complex64)
        h = jnp.concatenate([x[:1].astype(noise.dtype), state[0][1:] * 1j + noise])
        return h, (h, key)

    f = jax.shard_map(
        functools.partial(nnjax.scan, cell), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")
    )
    state = numbers(0, 4, 3), jax.random.split(jax.random.key(0), 4)
    assert_agree(lambda *a: f(*a)[0], normal(1, 4, 5, 3), state)


def test_a_primitive_with_no_rule_is_an_obstacle_only_on_the_state():
    x, h = numbers(0, 2, 5, 4), numbers(1, 2, 4)
    assert_agree(functools.partial(nnjax.scan, lambda x, h: (h, 1j * h + jnp.fft.fft(x))), x, h)
    with pytest.raises(NotImplementedError, match=r"fft.*test_complex\.py"):
        under("kernel", functools.partial(nnjax.scan, lambda x, h: (h, jnp.fft.fft(h * x))), x, h)
