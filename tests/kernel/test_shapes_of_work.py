"""The CPU's ways to lay a step on its registers, each against NumPy or a plain `lax.scan`."""

import contextlib
import functools
from unittest import mock

import helpers
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax
from kernels import assert_same, mapped, under, with_gradients
from plain_scan import plain_scan

import nnjax
from nnjax._kernel.cpu import call
from nnjax._kernel.program.stages import Product, walk

pytestmark = kernels.on_cpu


@contextlib.contextmanager
def layouts():
    """Yields a list of the kernels' layouts."""
    found, generate = [], call.generate
    with mock.patch.object(call, "generate", lambda a: found.append(a) or generate(a)):
        yield found


def products_in(layout):
    return [stage for stage in walk(layout.program.step) if isinstance(stage, Product)]


def assert_as_plain(cell, weights, x, state, transform=lambda f: f, **options):
    """Returns the layouts."""

    def run(scan, weights, x, state):
        return scan(functools.partial(cell, weights), x, state, batch_ndim=1, **options)

    ours, plain = (transform(functools.partial(run, scan)) for scan in (nnjax.scan, plain_scan))
    with layouts() as found:
        actual = under("kernel", ours, weights, x, state)
    assert_same(actual, under("scan", plain, weights, x, state))
    return found


SPECS = ["ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "ki,jk->ij", "gik,gk->gi", "gki,gk->gi", "k,k->"]


@pytest.mark.parametrize(
    ("target", "spec", "sizes"),
    helpers.sweep_product(
        ["host", "sse2"],
        SPECS,
        [(3, 13, 37, 71), (2, 32, 64, 32), (1, 300, 3, 5)],
        plain=[("host", spec, (3, 13, 37, 71)) for spec in SPECS[:2]],
        every=2,
    ),
)
def test_products_of_a_rows_own_values(target, spec, sizes):
    sides = spec.split("->")[0].split(",")
    a, b = (normal(i, 2, *(sizes["gijk".index(c)] for c in side)) for i, side in enumerate(sides))
    with kernels.target(target):
        actual = mapped(functools.partial(jnp.einsum, spec), a, b)
    expected = [np.einsum(spec, u.astype(np.float64), v) for u, v in zip(a, b, strict=True)]
    assert_same(actual, np.array(expected, np.float32))


@pytest.mark.parametrize("name", helpers.sweep(["max", "min", "sum", "any"], "max"))
@pytest.mark.parametrize("axis", helpers.sweep([0, 1, 2, (0, 2)], 2))
def test_each_total_of_a_tile_reaches_its_own_place(name, axis):
    x = np.random.default_rng(0).integers(-99, 99, (2, 7, 11, 21), np.int32)
    x = x > 95 if name == "any" else x
    actual = mapped(lambda a: getattr(jnp, name)(a, axis), x)
    assert_same(actual, np.array([getattr(np, name)(a, axis) for a in x], x.dtype))


def filtered(w, x, s):
    return w[0] @ s, jnp.tanh(w @ s + x)


def branching(w, x, s):
    def slow(s):
        return lax.fori_loop(0, 11, lambda i, s: jnp.sin(s + w[i % 2]), s)

    s = lax.switch((2 * x[0]).astype(int), [lambda s: s + x, slow, lambda s: -s], s)
    return s, s


def halving(w, x, s):
    def halve(s):
        return lax.cond(
            s[0] > 1, lambda: lax.fori_loop(0, 9, lambda _, s: s * 0.9, s), lambda: s / 2
        )

    s = lax.while_loop(lambda s: abs(s).sum() > 0.5, halve, s + 3 * x)
    return s, s


@pytest.mark.parametrize(
    ("cell", "rows", "time_major"),
    helpers.sweep_product(
        [filtered, branching, halving],
        [67, 301],
        [True, False],
        plain=[(filtered, 67, False), (branching, 301, True)],
    ),
)
def test_rows_of_a_few_numbers_run_in_groups(cell, rows, time_major):
    """The last group overlaps the one before it, and the padding would never leave the loop."""
    x, state = normal(0, *((5, rows) if time_major else (rows, 5)), 2), normal(1, rows, 2)
    mask = normal(2, *x.shape[:2]) > -0.5

    def with_bad_padding(f):
        is_ours = f.args[0] is nnjax.scan
        return lambda w, x, s: f(w, jnp.where(mask[..., None] | (not is_ours), x, np.inf), s)

    options = {"mask": mask, "time_major": time_major, "reverse": rows > 100}
    with kernels.threads(2):
        (layout,) = assert_as_plain(cell, normal(3, 2, 2), x, state, with_bad_padding, **options)
    assert layout.group > 1


def test_rows_that_read_at_their_own_places_run_alone():
    def cell(w, x, s):
        return s, s + w[(x > 0).astype(int)]

    (layout,) = assert_as_plain(cell, normal(0, 2), normal(1, 40, 5), normal(2, 40))
    assert layout.group == 1


def in_turn(w, x, h):
    return h, lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h + x, w)[0]


def by_a_counter_that_comes_apart(w, x, h):
    def layer(carry, _):
        i, h = carry
        return (i + 1 + (h[0] > 0).astype(int), jnp.tanh(w[i % 9].T @ h)), None

    return h, lax.scan(layer, (0, h + x), length=9)[0][1]


def computed_in_the_loop(w, x, h):
    return h, lax.scan(lambda h, w: (jnp.tanh(h @ jnp.sin(w)), None), h + x, w)[0]


@pytest.mark.parametrize(
    "cell",
    helpers.sweep(
        [in_turn, by_a_counter_that_comes_apart, computed_in_the_loop],
        by_a_counter_that_comes_apart,
    ),
)
@pytest.mark.parametrize("gradients", helpers.sweep([False, True], False))
def test_matrices_that_an_inner_loop_picks(cell, gradients):
    arguments = normal(0, 9, 35, 35) / 8, normal(1, 5, 3, 35), normal(2, 5, 35)
    transform = with_gradients if gradients else lambda f: f
    found = assert_as_plain(cell, *arguments, transform, lengths=np.array([3, 1, 2, 3, 0]))
    assert any(stage.layer for stage in products_in(found[0])) != (cell is computed_in_the_loop)


SUMS = {
    "rows": lambda w, h: (w[0] * h[0][None]).sum(1)[None],
    "columns": lambda w, h: (h[0][:, None] * w[1]).mean(0)[None],
    "heads": lambda w, h: (w * h[:, None]).sum(-1),
    "several vectors": lambda w, h: (w[0][None] * h[:, :, None]).sum(1, keepdims=True)[:, 0],
}


@pytest.mark.parametrize("name", helpers.sweep(SUMS, "rows"))
def test_a_product_that_is_written_as_a_sum(name):
    def cell(w, x, h):
        return h, jnp.tanh(SUMS[name](w, h) + x)

    arguments = normal(0, 2, 19, 19) / 4, normal(1, 3, 4, 2, 19), normal(2, 3, 2, 19)
    assert all(map(products_in, assert_as_plain(cell, *arguments, with_gradients)))


def test_a_large_state_is_stored_once_and_in_place():
    def cell(_, x, s):
        s = jnp.exp(x[0]) * s + jnp.outer(jnp.sin(x), x)
        return s @ x, s

    (layout,) = assert_as_plain(cell, (), normal(0, 2, 3, 64) / 4, normal(1, 2, 64, 64))
    assert layout.row_bytes < 1.2 * 4 * 64 * 64
