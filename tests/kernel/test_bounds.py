"""Cells that could blow up: their memory beside a plain `lax.scan`'s, and their code's size."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal, sweep, sweep_product
from jax import lax
from kernels import assert_same, under, with_gradients
from plain_scan import plain_scan

import nnjax
from nnjax._kernel.cpu import compiler
from nnjax._loop import ahead, chunks

pytestmark = [kernels.on_cpu, pytest.mark.usefixtures("standard_promotion")]
KEYS = jax.random.key(0).dtype


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def noise(scan, keys, h):
    return scan(lambda key, h: (h.sum(), h + jax.random.normal(key, h.shape)), keys, h)


def chosen_matrix(scan, w, ids, h):
    return scan(lambda i, h: ((), jnp.tanh(w[i] @ h)), ids, h)


def context(scan, w, x, h, c):
    def one(x, h, c):
        return scan(lambda x, h: ((), jnp.tanh(w @ h + x + c)), x, h, batch_ndim=0)

    return jax.vmap(one)(x, h, c)


def attention(scan, w, x, h, table):
    def cell(w, x, state):
        h, table = state
        h = jnp.tanh(w @ (jax.nn.softmax(table @ h) @ table) + x)
        return h, (h, table)

    def loss(w, table):
        return (scan(functools.partial(cell, w), x, (h, table))[0] ** 2).sum()

    return jax.grad(loss, (0, 1))(w, table)


def stencil(scan, x, h):
    def cell(x, h):
        for _ in range(10):
            p = jnp.pad(h, 1)
            h = (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) / 4 + x
        return (), h

    return scan(cell, x, h)


def rnn(scan, w, x, h):
    return scan(lambda x, h: ((), jnp.tanh(w @ h + x.sum())), x, h)[1]


def ensemble(scan, w, x, h):
    return jax.vmap(lambda w: rnn(scan, w, x, h))(w)


def shared_input(scan, w, x, h):
    return jax.vmap(lambda h: rnn(scan, w, x, h))(h)


def forward_mode(scan, w, x, h):
    return jax.jvp(lambda w: rnn(scan, w, x, h), (w,), (w,))


def linear_gradient(scan, w, x, h):
    """A scan's gradient stores nothing at all here."""
    return jax.grad(lambda w: (scan(lambda x, h: ((), h / 2 + w @ x), x, h)[1] ** 2).sum())(w)


def checkpoint_inside(scan, w, x, h):
    def loss(w):
        cell = jax.checkpoint(lambda x, h: ((), jnp.tanh(w @ h + x.sum()) @ w / 99))
        return scan(cell, x, h)[1].sum()

    return jax.grad(loss)(w)


# Each with the shapes of large arguments, then of small ones. Keys and ids are second to last.
CASES = {
    noise: ([(256, 4000), (256, 512)], [(3, 19), (3, 5)]),
    chosen_matrix: ([(9, 256, 256), (32, 1000), (32, 256)], [(9, 5, 5), (3, 19), (3, 5)]),
    context: (
        [(2048, 2048), (512, 16, 2048), (512, 2048), (512, 2048)],
        [(5, 5), (3, 19, 5), (3, 5), (3, 5)],
    ),
    attention: (
        [(256, 256), (32, 200, 256), (32, 256), (32, 500, 256)],
        [(5, 5), (3, 19, 5), (3, 5), (3, 7, 5)],
    ),
    stencil: ([(96, 3), (96, 512, 512)], [(3, 2), (3, 70, 70)]),
    ensemble: ([(64, 512, 512), (8, 20, 2), (8, 512)], [(2, 5, 5), (3, 19, 2), (3, 5)]),
    shared_input: ([(64, 64), (1, 9000, 64), (256, 1, 64)], [(5, 5), (3, 19, 2), (2, 3, 5)]),
    forward_mode: ([(256, 256), (64, 1009, 2), (64, 256)], [(5, 5), (3, 19, 2), (3, 5)]),
    linear_gradient: ([(512, 2), (64, 2000, 2), (64, 512)], [(5, 2), (3, 19, 2), (3, 5)]),
    checkpoint_inside: ([(2048, 64), (64, 500, 2), (64, 64)], [(20, 5), (3, 19, 2), (3, 5)]),
}


def types(case, shapes):
    found = [shaped(*shape) for shape in shapes]
    if dtype := {noise: KEYS, chosen_matrix: np.int32}.get(case):
        found[-2] = shaped(*shapes[-2], dtype=dtype)
    return found


def with_scan(case, scan, **options):
    return functools.partial(case, functools.partial(scan, batch_ndim=1, **options))


def temporaries(f, arguments):
    lowered = jax.jit(f).lower(*arguments)
    return lowered.compile().memory_analysis().temp_size_in_bytes, "nnjax_row" in lowered.as_text()


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("case", "implementation"),
    sweep_product(CASES, ["auto", "scan"], plain=[(context, "auto"), (stencil, "auto")]),
)
def test_at_most_twice_the_scans_temporaries_and_32_megabytes(case, implementation):
    arguments = types(case, CASES[case][0])
    with nnjax.implementation(implementation):
        ours, has_kernel = temporaries(with_scan(case, nnjax.scan), arguments)
    assert ours <= 2 * temporaries(with_scan(case, plain_scan), arguments)[0] + 32e6
    assert has_kernel == (implementation == "auto")


@pytest.mark.optimized
@pytest.mark.thorough
def test_the_tangent_of_large_element_wise_weights_is_not_copied_for_each_row():
    def f(scan, p, x, h):
        return jax.grad(
            lambda p: scan(lambda x, h: ((), jnp.tanh(h + (p * x).sum(1))), x, h)[1].sum()
        )(p)

    arguments = shaped(1024, 1024), shaped(256, 8, 1024), shaped(256, 1024)
    ours, plain = (
        temporaries(with_scan(f, scan), arguments)[0] for scan in (nnjax.scan, plain_scan)
    )
    assert ours <= 2 * plain + 32e6


@pytest.mark.optimized
@pytest.mark.thorough
def test_weights_that_are_too_large_to_pack_take_the_scan():
    arguments = shaped(4096, 4096), shaped(8, 20, 2), shaped(8, 4096)
    ours, has_kernel = temporaries(with_scan(rnn, nnjax.scan), arguments)
    assert (ours < 32e6, has_kernel) == (True, False)


@pytest.mark.parametrize(
    ("case", "implementation", "padded"),
    sweep_product(
        CASES,
        ["kernel", "scan"],
        [False, True],
        plain=[(noise, "kernel", False), (attention, "kernel", True)],
        every=2,
    ),
)
def test_the_same_results_in_chunks(case, implementation, padded):
    """With little room, the 19 steps are cut into chunks that overlap."""

    def value(i, aval):
        if aval.dtype == KEYS:
            return jax.random.split(jax.random.key(i), aval.shape)
        numbers = normal(i, *aval.shape) / 2
        return numbers if aval.dtype == np.float32 else abs(5 * numbers).astype(np.int32)

    arguments = [value(*item) for item in enumerate(types(case, CASES[case][1]))]
    padded = padded and case is not context
    options = {"reverse": True, "lengths": np.array([19, 0, 11])} if padded else {}
    expected = jax.jit(with_scan(case, plain_scan, **options))(*arguments)
    room = 6000 if case is noise else 800
    with (
        mock.patch.multiple(ahead, _AHEAD=room, ALLOWANCE=room, SHORTEST_CHUNK=2),
        mock.patch.object(chunks, "_SMALLEST_SHARE", 1),  # or they would have one step each
    ):
        actual = under(implementation, with_scan(case, nnjax.scan, **options), *arguments)
    assert_same(actual, expected)


@pytest.mark.thorough
def test_overlapping_chunks_under_a_users_checkpoint_with_a_step_that_is_singular_at_zero():
    def f(scan, w, x, h):
        @jax.checkpoint
        def loss(w):
            return scan(lambda x, h: (h, jnp.tanh(h + w @ (x / jnp.linalg.norm(x)))), x, h)[0].sum()

        return jax.grad(loss)(w)

    arguments = normal(0, 5, 2), normal(1, 3, 101, 2), normal(2, 3, 5)
    with mock.patch.object(ahead, "_AHEAD", 6000):
        actual = under("auto", with_scan(f, nnjax.scan), *arguments)
    assert_same(actual, jax.jit(with_scan(f, plain_scan))(*arguments))


def nested_loops(w, x, h):
    def repeated(f):
        return lambda h: lax.fori_loop(0, 8, lambda _, h: f(h), h)

    return repeated(repeated(repeated(lambda h: jnp.tanh(w @ h / 9 + x))))(h)


def chain(f, count):
    return lambda w, x, h: functools.reduce(lambda h, _: f(w, x, h), range(count), h)


LONG = {
    "nested loops": (nested_loops, 6000),
    "tanh": (chain(lambda w, x, h: jnp.tanh(h) + x, 1000), 9000),
    "products": (chain(lambda w, x, h: jnp.tanh(w @ h / 9 + x), 30), 14000),
}


@pytest.mark.parametrize("name", sweep(LONG, "nested loops"))
def test_long_steps_make_little_code(name):
    """LLVM compiles about 18,000 lines in a second."""
    step, most_lines = LONG[name]

    def f(scan, w, x, h):
        return scan(lambda x, h: ((), step(w, x, h)), x, h)

    arguments = normal(0, 35, 35), normal(1, 3, 2, 35), normal(2, 3, 35)
    with mock.patch.object(compiler, "register", wraps=compiler.register) as register:
        actual = under("auto", with_scan(f, nnjax.scan), *arguments)
    assert register.call_args.args[1].count("\n") < most_lines
    assert_same(actual, jax.jit(with_scan(f, plain_scan))(*arguments))


def counted_down(w, x, h):
    return lax.while_loop(lambda h: h > 0, lambda h: h - jnp.arange(1.0, 5)[h.astype(int)], h + x)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("step", "x"),
    [
        (chain(lambda w, x, h: jnp.roll(h, 1) / 2 + x, 250), normal(0, 2, 3, 35)),
        (counted_down, normal(0, 64, 3)),
        (lambda w, x, h: jnp.linalg.cholesky(jnp.eye(70) + h @ h.T / 9), normal(0, 2, 3, 70, 70)),
    ],
    ids=["slow to compile", "a scalar's while loop that reads a table", "a large factorization"],
)
def test_auto_takes_the_scan_where_the_kernel_would_lose(step, x):
    def f(scan, x):
        return scan(lambda x, h: ((), step(None, x, h)), x, x[:, 0])

    ours = with_scan(f, nnjax.scan)
    assert "nnjax_row_scan" not in jax.jit(ours).lower(x).as_text()
    assert_same(under("kernel", ours, x), jax.jit(with_scan(f, plain_scan))(x))


@pytest.mark.parametrize(
    "axes", sweep([(0, None, 0), (None, None, 0), (None, 0, None), (0, 0, None)], (None, 0, None))
)
@pytest.mark.parametrize("rows", sweep([1, 3], 1))
@pytest.mark.parametrize("inside", sweep([False, True], False))
def test_vmap_over_weights_inputs_and_tables(axes, rows, inside):
    """The table is too large to copy, and the two vmaps take it through each of its kinds."""

    def f(scan, w, x, table):
        def cell(x, state):
            h, table = state
            h = jnp.tanh(w @ (jax.nn.softmax(table @ h) @ table) + x)
            return h, (h, table)

        return scan(cell, x, (x[:, 0], table))[0]

    shapes = (5, 5), (rows, 4, 5), (rows, 300, 5)
    arguments = [
        normal(i, *(() if axis is None else (2, 2)), *shape) / 2
        for i, (axis, shape) in enumerate(zip(axes, shapes, strict=True))
    ]

    def mapped(scan):
        g = with_gradients(with_scan(f, scan)) if inside else with_scan(f, scan)
        g = jax.vmap(jax.vmap(g, axes), axes)
        return g if inside else with_gradients(g)

    assert_same(
        under("kernel", mapped(nnjax.scan), *arguments), jax.jit(mapped(plain_scan))(*arguments)
    )


@pytest.mark.thorough
@pytest.mark.optimized
def test_the_gradient_of_an_input_that_a_vector_multiplies_is_not_copied():
    def loss(w, x, h):
        def cell(x, h):
            return (), jnp.tanh(h + w @ x)

        return nnjax.scan(cell, x, h, batch_ndim=1, time_major=True)[1].sum()

    arguments = shaped(256), (x := shaped(100, 8, 256, 129)), shaped(8, 129)
    assert temporaries(jax.grad(loss, (0, 1)), arguments)[0] < x.size  # a quarter of its bytes
