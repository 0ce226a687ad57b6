"""The products that have kernels of their own, and the packing of weights, against NumPy."""

import functools

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import layer, normal
from kernels import assert_agree, assert_same, under, with_gradients

import nnjax
from nnjax._kernel.cpu import integer_product, outer_sum

pytestmark = kernels.with_a_kernel
targets = pytest.mark.parametrize("target", helpers.sweep(kernels.TARGETS, "host", "avx2"))


def custom_calls(implementation, f, *arguments):
    with nnjax.implementation(implementation):
        return jax.jit(lambda *a: f(*a)).lower(*arguments).as_text().count("custom_call @nnjax")


@kernels.on_cpu
@targets
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (517, 301, 283), *helpers.thorough((3, 17, 700), (900, 5, 33), (0, 2, 3))]
)
def test_sums_of_outer_products(target, sizes):
    depth, height, width = sizes
    a, b = normal(0, depth, height), normal(1, depth, width)
    with kernels.target(target), kernels.threads(3):
        actual = under("auto", outer_sum.call_kernel, a, b)
    assert_same(actual, (a.T.astype(np.float64) @ b).astype(np.float32))


@kernels.on_cpu
@targets
@pytest.mark.parametrize(
    "sizes", [(3, 37, 131), *helpers.thorough((1, 1, 1), (2, 64, 256), (1, 5, 4099))]
)
def test_a_few_int8_rows(target, sizes):
    rows, columns, depth = sizes
    rng = np.random.default_rng(0)
    v, matrix = (helpers.codes(rng, np.int8, (size, depth)) for size in (rows, columns))
    v[0], matrix[0] = -128, -128  # the largest sum
    with kernels.target(target):
        actual = under("auto", integer_product.call_kernel, v, matrix)
    assert_same(actual, v.astype(np.int32) @ matrix.T)


@targets
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_are_packed_from_either_orientation(target, transposed):
    w, x = normal(0, 83, 45), normal(1, 11, 2, 45)

    def f(w, x):
        def cell(x, h):
            return (x * h) @ w if transposed else w @ (x * h), h

        return nnjax.scan(cell, x, jnp.ones((11, 1)))[0]

    with kernels.target(target), kernels.threads(3):
        actual = under("kernel", f, w.T.copy() if transposed else w, x)
    assert_same(actual, x @ w.T)


@pytest.mark.thorough
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_rows_of_any_lengths_are_dealt_to_the_threads(threads):
    lengths = np.random.default_rng(0).permutation(29) % 14
    f = with_gradients(functools.partial(nnjax.gru, lengths=lengths))
    with kernels.threads(threads):
        assert_agree(f, layer("gru", 5, 9), normal(0, 29, 13, 5))


def test_rows_are_dealt_on_a_mesh_of_one_device():
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:1])
    params = layer("gru")
    with jax.set_mesh(mesh), kernels.threads(2):
        x, lengths = jax.device_put((normal(0, 6, 5, 3), np.arange(6)), jax.P("d"))
        assert_agree(with_gradients(lambda p: nnjax.gru(p, x, lengths=lengths)), params)


@pytest.mark.optimized
@kernels.on_cpu
def test_a_streaming_int8_step_has_kernels_unless_the_scan_is_asked_for():
    arguments = nnjax.quantize([layer("lstm", 9, 7)]), normal(0, 2, 9)
    assert custom_calls("auto", nnjax.step, *arguments) == 2
    assert custom_calls("scan", nnjax.step, *arguments) == 0
    assert_same(*(under(name, nnjax.step, *arguments) for name in ("auto", "scan")))


@pytest.mark.parametrize("axes", [(None, 1), (0, None)])
def test_vmap_over_an_int8_step(axes):
    members = [nnjax.quantize([layer("rnn", 9, 7, seed)]) for seed in range(3)]
    x = normal(0, 2, 3, 9)
    if axes[0] is None:
        arguments, each = (members[0], x), [(members[0], x[:, i]) for i in range(3)]
    else:
        stacked = jax.tree.map(lambda *a: np.stack(a), *members)
        arguments, each = (stacked, x[:, 0]), [(p, x[:, 0]) for p in members]
    expected = np.stack([under("scan", nnjax.step, *a)[0] for a in each])
    assert_same(under("auto", jax.vmap(nnjax.step, axes), *arguments)[0], expected)


@kernels.on_cpu
def test_training_under_the_scan_has_no_kernel():
    arguments = with_gradients(nnjax.lstm), layer("lstm"), normal(0, 2, 5, 3)
    assert custom_calls("scan", *arguments) == 0
    assert custom_calls("kernel", *arguments) == 4  # two loops, and two matrices' gradients
