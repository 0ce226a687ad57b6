"""The kernel against the scan that defines it."""

import functools

import gpus
import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import layer, normal, random_state, run
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from kernels import assert_agree, with_gradients

import nnjax

pytestmark = kernels.with_a_kernel
KINDS = "rnn", "gru", "lstm", "svdf"


def random_call(rng, kind):
    """A function and its arguments, with sizes on both sides of every vector's width."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def size():
        return pick(1, 3, 4, 7, 8, 16, 17, 33, 50)

    options = {"activation": pick(*helpers.ACTIVATIONS)}
    if kind == "svdf":
        options |= {"memory": pick(1, 2, 5, 18), "rank": pick(1, 2, 3)}
    else:
        options |= {"aux_size": pick(None, size())}
    if kind == "gru":
        options |= {"reset_after": pick(False, True)}
    if kind == "lstm":
        options |= {name: pick(False, True) for name in ("cifg", "peephole", "layer_norm")}
        options |= {name: pick(0.0, 0.7) for name in ("cell_clip", "proj_clip")}
        options |= {"projection": pick(None, size())}
    # Normalizing a few values is ill-conditioned.
    inputs, units = size(), max(size(), 7 if options.get("layer_norm") else 1)
    params = jax.tree.map(
        lambda a: a / np.float32(np.sqrt(a.shape[-1]) if a.ndim > 1 else 1),
        layer(kind, inputs, units, int(rng.integers(99)), **options),
    )

    batch, time = pick((), (1,), (2,), (5,), (13,), (3, 2), (59,)), pick(1, 2, 5, 5)
    static = {"reverse": pick(False, True), "time_major": pick(False, True)}
    leading = (time, *batch) if static["time_major"] else (*batch, time)
    static["checkpoint"] = pick(None, None, 2)
    static["lengths"] = pick(None, np.asarray(rng.integers(0, time + 1, batch), np.int32))
    static["mask"] = pick(None, rng.random(leading) < 0.7)
    static["reset"] = pick(None, rng.random(leading) < 0.3)
    x = normal(1, *leading, inputs)
    more = helpers.aux_for(params, x) | {"reset_state": pick(None, random_state(params, ()))}

    def f(params, x, state, more):
        return run(params, x, state, **static, **more)

    return f, params, x, random_state(params, batch), more


@pytest.mark.parametrize(
    ("kind", "target"),
    helpers.sweep_product(
        KINDS,
        ["host", "avx2", "sse2", "A100", "tiny"],
        plain=[("lstm", "host"), ("gru", "avx2"), ("svdf", "sse2")],
        every=2,
    ),
)
@helpers.costly
@given(seed=helpers.seeds, threads=st.integers(1, 3))
def test_random_cells_options_and_sizes(kind, target, seed, threads):
    rng = np.random.default_rng([seed, KINDS.index(kind), kernels.TARGETS.index(target)])
    f, *arguments = random_call(rng, kind)
    with kernels.target(target), kernels.threads(threads):
        assert_agree(with_gradients(f), *arguments)


@pytest.mark.parametrize("empty", ["batch", "time", "inputs", "units"])
def test_a_size_of_zero(empty):
    sizes = {"batch": 3, "time": 4, "inputs": 5, "units": 6} | {empty: 0}
    batch, time, inputs, units = sizes.values()
    params = nnjax.RNNParams(
        input_weights=normal(0, units, inputs),
        recurrent_weights=normal(1, units, units) / 3,
        bias=normal(2, units),
    )
    f = functools.partial(nnjax.rnn, lengths=np.arange(batch))
    assert_agree(with_gradients(f), params, normal(3, batch, time, inputs), normal(4, batch, units))


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [1, 3])
def test_few_rows_whose_products_come_first_or_are_shared(rows):
    params = jax.tree.map(lambda a: a / 8, layer("gru_reset_before", 70, 150))
    f = functools.partial(nnjax.gru, lengths=np.arange(rows) + 2)
    with kernels.threads(3):
        assert_agree(with_gradients(f), params, normal(0, rows, 4, 70))


@pytest.mark.thorough
@pytest.mark.optimized
@pytest.mark.parametrize("policy", ["float32", "relaxed", "float16", "bfloat16"])
def test_policies(policy):
    layers = [(layer("lstm_cifg", 3, 9), layer("gru", 3, 8)), layer("svdf", 17, 5)]
    f = nnjax.with_policy(functools.partial(nnjax.stack, lengths=np.array([4, 2])), policy)
    # One operand that rounds the other way moves a result by the type's last place.
    rounding = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}.get(policy, jnp.float16)
    tolerance = max(1e-5, 2 * float(jnp.finfo(rounding).eps))
    assert_agree(with_gradients(f), layers, normal(0, 2, 4, 3), tolerance=tolerance)


@pytest.mark.optimized
@pytest.mark.parametrize("target", helpers.sweep(kernels.TARGETS, "host", "avx2"))
@pytest.mark.parametrize("asymmetric", helpers.sweep([False, True], True))
def test_hybrid_cells(target, asymmetric):
    params = nnjax.quantize(layer("gru", 37, 18), asymmetric_inputs=asymmetric)
    with kernels.target(target):
        assert_agree(lambda x: nnjax.gru(params, x), normal(0, 5, 2, 37))


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["host", "sse2", "H100"])
@helpers.costly
@given(cell=helpers.int8_lstms())
def test_integer_cells_bit_for_bit(target, cell):
    with kernels.target(target):
        assert_agree(nnjax.lstm, *cell)


@pytest.mark.parametrize(
    "axes", helpers.sweep([(0, None), (None, 0), (None, 2), (0, 1)], (0, None), (None, 2))
)
@pytest.mark.parametrize("inside", helpers.sweep([False, True], False))
def test_vmap_over_weights_and_inputs(axes, inside):
    members = jax.tree.map(lambda *a: np.stack(a), *(layer("gru", seed=i) for i in range(2)))
    params = layer("gru") if axes[0] is None else members
    x = normal(0, 2, 2, 3) if axes[1] is None else normal(0, 2, 2, 2, 3)
    f = functools.partial(nnjax.gru, lengths=np.array([2, 1]))
    f = jax.vmap(with_gradients(f), axes) if inside else with_gradients(jax.vmap(f, axes))
    assert_agree(f, params, x)


@pytest.mark.parametrize("split", ["batch", "weights"])
def test_shard_map(split):
    count = min(2, jax.device_count())
    mesh = jax.make_mesh((count,), ("devices",), (jax.sharding.AxisType.Auto,))
    params, x, specs = layer("gru"), normal(0, 4, 5, 3), (P(), P("devices"))
    if split == "weights":
        members = (layer("gru", seed=seed) for seed in range(count))
        params = jax.tree.map(lambda *a: np.concatenate(a), *members)
        specs = specs[::-1]
    f = jax.shard_map(
        lambda p, x: nnjax.gru(p, x, mask=x[..., 0] > -1, reset=x[..., 1] > 0),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("devices"),
    )
    assert_agree(with_gradients(f), params, x)


def test_forward_mode_and_second_derivatives():
    def f(params, x):
        gradient = jax.grad(lambda p: jnp.sin(nnjax.gru(p, x, lengths=np.array([4, 2]))[0]).sum())
        return jax.jvp(gradient, (params,), (params,))

    assert_agree(f, layer("gru"), normal(0, 2, 4, 3))


SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 3e38, -3e38, 1], np.float32)


@pytest.mark.optimized
@pytest.mark.parametrize("activation", helpers.sweep(helpers.ACTIVATIONS, "relu", "tanh"))
@pytest.mark.parametrize("kind", helpers.sweep(KINDS, "rnn"))
def test_special_values_in_the_input_and_the_state(kind, activation):
    params = layer(kind, 1, 3, activation=activation, **({"memory": 2} if kind == "svdf" else {}))
    params = params.replace(bias=None)
    special = SPECIAL
    if gpus.is_real():  # whose scan keeps subnormal numbers, unlike the kernel and any CPU code
        special = np.where(abs(SPECIAL) < 1e-38, 0 * np.sign(SPECIAL), SPECIAL)
    x, first = (a.reshape(-1, 1) for a in np.meshgrid(special, special[:7]))
    state = jax.tree.map(
        lambda a: np.broadcast_to(first, a.shape), nnjax.zero_state(params, len(x))
    )
    # XLA's simplifier departs from IEEE 754: it makes NaN * False zero, for one.
    exact = jax.jit(run, compiler_options={"xla_disable_hlo_passes": "algsimp"})
    with kernels.threads(2), nnjax.implementation("kernel"):
        actual = exact(params, x[:, None], state)
    with nnjax.implementation("scan"):
        expected = exact(params, x[:, None], state)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        np.testing.assert_allclose(a, e, 1e-5, 0, equal_nan=True)
        np.testing.assert_array_equal(np.signbit(a[e == 0]), np.signbit(e[e == 0]))
