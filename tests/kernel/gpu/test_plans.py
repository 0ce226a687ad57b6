"""Each of the GPU kernel's plans against the scan: on a GPU, or else on the emulator."""

import functools
from unittest import mock

import gpus
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
import wide_cells
from helpers import normal, sweep
from kernels import assert_same, under, with_gradients
from wide_cells import INPUTS, built_in

import nnjax
from nnjax._kernel.gpu import codegen

pytestmark = kernels.with_a_kernel
THOROUGH = pytest.mark.thorough
ROWS = 2
X = normal(0, ROWS, 5, INPUTS)


def agreeing_kernels(f, *arguments, chip="H100", tolerance=1e-5):
    with gpus.kernels(chip) as found:
        actual = under("kernel", f, *arguments)
    assert_same(actual, under("scan", f, *arguments), tolerance)
    return found


def needs_clusters():
    if gpus.is_real() and gpus.device.current().largest_cluster == 1:
        pytest.skip("this GPU has no clusters")


def barriers_in_a_step(kernel):
    return kernel.text.count("@gpu.barrier()") - (kernel.cluster == 1)  # one precedes the loop


def test_an_lstm_has_two_barriers_in_a_step_each_way():
    f, params = built_in("lstm", 40)
    found = agreeing_kernels(with_gradients(f), params, X)
    assert [barriers_in_a_step(kernel) for kernel in found] == [2, 2]


@pytest.mark.skipif(gpus.is_real(), reason="a GPU may get a race right by chance")
@pytest.mark.parametrize("missing", [0, 1])
def test_the_emulator_catches_either_barrier_missing(missing):
    f, params = built_in("lstm", 40)
    find = codegen.find_barriers

    def all_but_one(layout):
        needed = [stage for stage in layout.schedule.stages if stage in find(layout)]
        return {*needed} - {needed[missing]}

    with (
        mock.patch.object(codegen, "find_barriers", all_but_one),
        pytest.raises(jax.errors.JaxRuntimeError, match="depends on the order of the threads"),
    ):
        jax.block_until_ready(agreeing_kernels(f, params, X))


@pytest.mark.parametrize(
    ("kind", "units", "options"),
    [
        ("gru_reset_before", 150, {}),  # two products, and sizes that nothing divides
        pytest.param("lstm", 256, {}, marks=THOROUGH),
        pytest.param(
            "lstm", 301, {"projection": 130, "layer_norm": True, "peephole": True}, marks=THOROUGH
        ),
        pytest.param("rnn", 700, {}, marks=THOROUGH),
    ],
)
def test_a_cluster_shares_large_weights(kind, units, options):
    needs_clusters()
    f, params = built_in(kind, units, **options)
    padded = functools.partial(f, lengths=np.array([5, 3]), reverse=True)
    found = agreeing_kernels(with_gradients(padded), params, X)
    assert all(kernel.cluster > 1 for kernel in found)


@pytest.mark.parametrize(
    ("policy", "units", "tolerance"),
    [
        ("float32", 128, 1e-5),
        pytest.param("float16", 176, 2e-3, marks=THOROUGH),
        pytest.param("bfloat16", 176, 1.6e-2, marks=THOROUGH),
    ],
)
def test_weights_beyond_the_registers_stay_in_shared_memory_at_their_own_width(
    policy, units, tolerance
):
    f, params = built_in("lstm", units, policy)
    (kernel,) = agreeing_kernels(f, params, X, chip="A100", tolerance=tolerance)
    assert kernel.cluster == 1
    assert 2**15 < kernel.shared_bytes < 2**17


@pytest.mark.thorough
def test_int8_weights_in_a_cluster_give_the_scans_integers():
    needs_clusters()
    rng, units = np.random.default_rng(0), 330
    params = nnjax.Int8LSTMParams(
        input_weights=rng.integers(-127, 128, (4 * units, INPUTS), np.int8),
        recurrent_weights=rng.integers(-127, 128, (4 * units, units), np.int8),
        bias=rng.integers(-2000, 2000, 4 * units, np.int32),
        input_weights_scale=0.004,
        recurrent_weights_scale=0.001,
        input_scale=0.014,
        input_zero_point=3,
        output_scale=2**-7,
        cell_scale=2**-11,
    )
    (kernel,) = agreeing_kernels(nnjax.lstm, params, rng.integers(-128, 128, X.shape, np.int8))
    assert kernel.cluster > 1


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: wide_cells.selective(64), id="selective"),
        *(
            pytest.param(make, id=name, marks=THOROUGH)
            for name, make in {
                "diagonal": lambda: wide_cells.diagonal(1536),
                "heads": lambda: wide_cells.multi_head(3, 50),
                "as many heads as gates": lambda: wide_cells.multi_head(4, 64),
                "delta rule": lambda: wide_cells.delta_rule(2, 32),
            }.items()
        ),
    ],
)
def test_what_never_mixes_gets_blocks_of_its_own(make):
    f, weights = make()
    padded = functools.partial(f, mask=X[..., 0] > -1, reset=X[..., 1] > 1)
    found = agreeing_kernels(with_gradients(padded), weights, X)
    assert len(found) == 2
    assert all(kernel.blocks >= 2 * ROWS and kernel.cluster == 1 for kernel in found)


def test_a_diagonal_cell_needs_no_barrier_and_no_shared_memory():
    f, weights = wide_cells.diagonal(256)
    # The inputs are fetched several steps at a time, and this T is a multiple of no such number.
    (kernel,) = agreeing_kernels(f, weights, normal(0, ROWS, 37, INPUTS))
    assert (barriers_in_a_step(kernel), kernel.shared_bytes) == (0, 0)


MIXING = {
    "a shift": lambda h: jnp.roll(h, 1),
    "a flip": lambda h: h[::-1],
    "a transposition": lambda h: h.reshape(64, 64).T.ravel(),
    "a mean": lambda h: h - h.mean(),
    "a look-up": lambda h: h[np.arange(len(h)) * 5 % len(h)],
    "one element": lambda h: h * h[77],
}


@pytest.mark.parametrize("name", sweep(MIXING, "a shift"))
def test_a_state_that_mixes_is_not_cut_apart(name):
    def cell(x, h):
        return h, jnp.tanh(MIXING[name](h) + x)

    x, state = normal(0, ROWS, 4, 4096), normal(1, ROWS, 4096)
    (kernel,) = agreeing_kernels(functools.partial(nnjax.scan, cell), x, state)
    assert kernel.blocks == ROWS


@pytest.mark.parametrize("name", sweep(["square", "maximum", "offset"], "square"))
def test_only_a_plain_sum_across_the_parts_is_left_to_xla(name):
    output = {
        "square": lambda h: h.sum() ** 2,
        "maximum": lambda h: h.max(),
        "offset": lambda h: h.sum() + 100,
    }[name]

    def cell(x, h):
        return output(h), jnp.tanh(h + x)

    agreeing_kernels(functools.partial(nnjax.scan, cell), normal(0, 1, 4, 4096), normal(1, 1, 4096))


def test_all_members_of_a_vmap_over_weights_share_one_launch():
    f, params = built_in("gru", 9)
    members = jax.tree.map(lambda a: np.stack([a, -a, 2 * a]), params)
    x = X.swapaxes(0, 1)
    mapped = jax.vmap(functools.partial(f, time_major=True, lengths=np.array([5, 2])), (0, None))
    assert [kernel.blocks for kernel in agreeing_kernels(mapped, members, x)] == [3 * ROWS]


def test_what_does_not_fit_takes_the_scan():
    f, params = built_in("lstm", 512)
    with gpus.kernels() as found:
        with pytest.raises(NotImplementedError, match="do not fit in the GPU's on-chip memory"):
            under("kernel", f, params, X)
        with nnjax.implementation("experimental"):
            assert "while" in jax.jit(lambda *a: f(*a)).lower(params, X).as_text()
    assert not found


@pytest.mark.parametrize(("rows", "launches"), [(16, 1), (8192, 0)])
def test_a_batch_at_which_it_would_lose_takes_the_scan(rows, launches):
    f, params = built_in("lstm", 128)
    with gpus.kernels() as found, nnjax.implementation("experimental"):
        jax.jit(lambda *a: f(*a)).lower(params, jax.ShapeDtypeStruct((rows, 8, INPUTS), "float32"))
    assert len(found) == launches


@pytest.mark.thorough
def test_what_is_computed_ahead_is_taken_in_chunks():
    f, params = built_in("lstm", 8)
    small = gpus.CHIPS["H100"]._replace(memory=2**18)
    with mock.patch.dict(gpus.CHIPS, small=small):
        f = functools.partial(f, reverse=True)
        x = normal(0, ROWS, 41, INPUTS)
        agreeing_kernels(with_gradients(f), params, x, chip="small")
        with gpus.kernels("small"), nnjax.implementation("kernel"):
            assert "while" in jax.jit(lambda *a: f(*a)).lower(params, x).as_text()


def test_what_is_computed_afterwards_is_taken_in_chunks():
    def f(w, x, state):
        def cell(x, h):
            return jax.nn.logsumexp(w @ h), jnp.tanh(h + x)

        return nnjax.scan(cell, x, state)

    shapes = (50_000, 8), (64, 4096, 8), (64, 8)  # whose logits would take 52 GB
    with gpus.kernels() as found, nnjax.implementation("experimental"):
        module = jax.jit(f).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    assert found
    assert "4096x50000" not in module.as_text()


def test_a_while_that_would_never_end_on_zeros_stays_in_the_kernel():
    def f(w, x, state):
        def cell(x, h):
            y = jax.lax.while_loop(lambda a: abs(a).max() < 10, lambda a: 2 * a, w @ h)
            return y, jnp.tanh(h + x)

        return nnjax.scan(cell, x, state, lengths=np.array([5, 3]))

    arguments = normal(1, 3, INPUTS), X, normal(2, ROWS, INPUTS)
    with gpus.kernels(), nnjax.implementation("kernel"):
        assert "stablehlo.while" not in jax.jit(f).lower(*arguments).as_text()
    agreeing_kernels(f, *arguments)


def test_an_idle_thread_fetches_within_an_input_that_the_parts_walk_backwards():
    def cell(x, h):
        return h, jnp.tanh(h + x[::-1])

    x, state = normal(0, 1, 4, 7 * 601), normal(1, 1, 7 * 601)
    (kernel,) = agreeing_kernels(functools.partial(nnjax.scan, cell), x, state)
    assert kernel.blocks > 1
