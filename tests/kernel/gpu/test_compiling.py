"""What XLA's compiler and `ptxas` make of our modules, for an H100 and an A100."""

import dataclasses
import functools
import importlib
import re
from unittest import mock

import cuda_compiler
import gpus
import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
import wide_cells
from cuda_compiler import assemble, compiled, kernels_in, launches_in_loops, lowered
from helpers import ROOT, layer, sweep_product
from random_steps import random_step
from wide_cells import INPUTS, built_in

import nnjax
from nnjax._kernel.gpu import device, launch

pytestmark = cuda_compiler.required
X = jax.ShapeDtypeStruct((16, 1024, INPUTS), np.float32)


def training(f):
    return jax.grad(lambda *a: jnp.square(f(*a)[0].astype(np.float32)).sum())


def assert_is_all_kernels(f, arguments, chip, count):
    with gpus.as_if_on(chip), nnjax.implementation("experimental"):
        module = compiled(lambda *a: f(*a), arguments, chip)
    assert launches_in_loops(module) == []
    usages = [assemble(ptx, chip) for ptx in kernels_in(module)]
    assert [(usage.spilled_bytes, usage.stack_bytes) for usage in usages] == [(0, 0)] * count


CASES = {
    "lstm": lambda: built_in("lstm", 128),
    "gru": lambda: built_in("gru", 64),
    "rnn": lambda: built_in("rnn", 200),
    "svdf": lambda: built_in("svdf", 64),
    "lstm with all options": lambda: built_in(
        "lstm", 96, layer_norm=True, peephole=True, projection=48, cell_clip=5.0
    ),
    "bfloat16": lambda: built_in("lstm", 160, "bfloat16"),
    "float16": lambda: built_in("gru", 128, "float16"),
    "relaxed": lambda: built_in("lstm", 64, "relaxed"),
    "diagonal": lambda: wide_cells.diagonal(1024),
    "selective": lambda: wide_cells.selective(128),
    "heads": lambda: wide_cells.multi_head(8, 64),
    "delta rule": lambda: wide_cells.delta_rule(4, 32),
}


@pytest.mark.parametrize(
    ("name", "chip"), sweep_product(CASES, cuda_compiler.CHIPS, plain=[("lstm", "H100")])
)
def test_training_has_no_loop_and_no_spills(name, chip):
    f, weights = CASES[name]()
    assert_is_all_kernels(training(f), (weights, X), chip, count=2)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_clusters_with_every_option_of_a_sequence(kind):
    f, weights = built_in(kind, 256)

    def padded(weights, x, lengths, reset):
        return f(weights, x, lengths=lengths, reset=reset, reverse=True)

    arguments = weights, X, np.zeros(16, np.int32), np.zeros((16, 1024), bool)
    assert_is_all_kernels(training(padded), arguments, "H100", count=2)


@pytest.mark.thorough
@pytest.mark.parametrize("chip", cuda_compiler.CHIPS)
def test_int8_weights_take_dp4a_and_no_rounding_is_fused(chip):
    arguments = nnjax.quantize(layer("lstm", INPUTS, 128), asymmetric_inputs=True), X
    assert_is_all_kernels(nnjax.lstm, arguments, chip, count=1)
    with gpus.as_if_on(chip), nnjax.implementation("kernel"):
        (ptx,) = kernels_in(lowered(lambda *a: nnjax.lstm(*a), arguments, chip))
    assert "dp4a.s32.s32" in ptx
    # `ptxas` may fuse a product and a sum that name no rounding.
    arithmetic = re.findall(r"\b(?:add|sub|mul)(\.\w+)?(?:\.ftz)?\.f32", ptx)
    assert set(arithmetic) == {".rn"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("implementation", "asymmetric"),
    [
        *[("scan", False), ("kernel", False), ("kernel", True)],
        pytest.param("scan", True, marks=pytest.mark.exhaustive),
    ],
)
def test_no_int8_code_comes_from_an_approximate_division(implementation, asymmetric, tmp_path):
    """The cell's activation is ReLU, so every division in the module leads to a code."""
    params = nnjax.quantize(
        layer("rnn", INPUTS, 8, activation="relu"), asymmetric_inputs=asymmetric
    )
    with gpus.as_if_on("H100"), nnjax.implementation(implementation):
        module = lowered(lambda *a: nnjax.rnn(*a), (params, X), "H100")
    module.compile(
        {
            "xla_dump_to": str(tmp_path),
            "xla_dump_emitter_re": ".*",
            "xla_backend_optimization_level": 3,
        }
    )
    code = "".join([*(path.read_text() for path in tmp_path.glob("*.ptx")), *kernels_in(module)])
    divisions = set(re.findall(r"\b(?:div|rcp)\.(\w+)(?:\.ftz)?\.f\d\d", code))
    assert divisions == {"rn"}


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(12))
def test_generated_steps_assemble(seed):
    step = dataclasses.replace(random_step(seed), countdown=None)  # a GPU's kernel has no until
    chip = [*cuda_compiler.CHIPS][seed % 2]
    with gpus.as_if_on(chip), nnjax.implementation("kernel"):
        module = lowered(functools.partial(step.run, nnjax.scan), [step.shapes()], chip)
    usages = [assemble(ptx, chip) for ptx in kernels_in(module)]
    assert {usage.spilled_bytes for usage in usages} == {0}, usages


@pytest.mark.thorough
def test_the_speaker_examples_training_step(monkeypatch, standard_promotion):
    pytest.importorskip("sktime", reason="needs the examples extra")
    monkeypatch.syspath_prepend(ROOT / "examples")
    speakers = importlib.import_module("speakers")
    model, (split, _) = speakers.init_model(jax.random.key(0)), speakers.vowels.load()
    adam = speakers.optax.adam(0.01)
    step = speakers.make_step(speakers.logits, adam)
    # The two directions share each launch.
    assert_is_all_kernels(step, (model, adam.init(model), split), "H100", count=2)

    def gradient(model):
        sgd = speakers.optax.sgd(1.0)
        moved, *_ = speakers.make_step(speakers.logits, sgd)(model, sgd.init(model), split)
        return jax.tree.map(jnp.subtract, model, moved)

    with gpus.kernels() as found:
        actual = kernels.under("kernel", gradient, model)
    assert len(found) == 4
    kernels.assert_same(actual, kernels.under("scan", gradient, model), 1e-6)


@pytest.mark.thorough
def test_shard_map_keeps_the_kernel_and_automatic_sharding_takes_the_scan():
    mesh = jax.sharding.Mesh(cuda_compiler.devices("H100", 2), ("d",))
    f, weights = built_in("gru", 32)

    def placed(a, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding)

    mapped = jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    with gpus.as_if_on("H100"), nnjax.implementation("experimental"):
        modules = [
            jax.jit(training(g)).lower(jax.tree.map(placed, weights), placed(X, "d"))
            for g in (mapped, f)
        ]
    assert [len(kernels_in(module)) for module in modules] == [2, 0]
    assert launches_in_loops(modules[0].compile()) == []


@pytest.mark.parametrize("kind", helpers.thorough("lstm", "gru"))
def test_the_scan_launches_few_kernels_at_each_step(kind):
    arguments = layer(kind, 64, 128), jax.ShapeDtypeStruct((16, 100, 64), np.float32)
    f = getattr(nnjax, kind)
    with gpus.as_if_on("H100"), nnjax.implementation("scan"):
        forward, both = (compiled(g, arguments, "H100") for g in (lambda *a: f(*a), training(f)))
        turns = re.findall(r'"known_trip_count":\{"n":"(\d+)"', forward.as_text())
    assert turns == ["25"]
    assert sum(launches_in_loops(forward)) / 4 <= 2.5
    assert sum(launches_in_loops(both)) / 4 <= 8


@pytest.mark.thorough
@pytest.mark.parametrize("chip", cuda_compiler.CHIPS)
def test_the_trial_kernel_assembles(chip):
    with (
        mock.patch.object(
            launch, "launch", side_effect=lambda _, operands, __: operands
        ) as launched,
        mock.patch.object(jax, "local_devices", return_value=jax.devices()),
    ):
        assert launch._try_a_launch(gpus.CHIPS[chip]) is None
    _, ptx = launch.compile_kernel(launched.call_args.args[0])
    assert (".reqnctapercluster 8" in ptx) == (chip == "H100")
    assert assemble(ptx, chip).spilled_bytes == 0


@pytest.mark.parametrize("implementation", ["scan", "kernel"])
def test_xla_gets_no_int8_product(implementation):
    """It can come out doubled. The last case maps over the weights."""
    params = nnjax.quantize([helpers.layer("gru", INPUTS, 8)])
    stacked = jax.tree.map(lambda a: np.stack([a, a]), params)
    frame = np.zeros((3, INPUTS), np.float32)
    cases = [
        (nnjax.stack, params, X),
        (nnjax.step, params, frame),
        (jax.vmap(nnjax.step, (0, None)), stacked, frame),
    ]
    for f, *arguments in cases:
        with gpus.as_if_on("H100"), nnjax.implementation(implementation):
            text = lowered(lambda *a, f=f: f(*a), arguments, "H100").as_text()
        products = re.findall(r"dot_general .*", text)
        assert products
        assert not any("xi8>" in product for product in products)


def lowered_kernels(implementation):
    f, weights = built_in("rnn", 8)
    with nnjax.implementation(implementation):
        return len(kernels_in(lowered(lambda *a: f(*a), (weights, X), "A100")))


def test_auto_takes_the_kernel_only_on_a_gpu_where_it_has_been_tested():
    with gpus.as_if_on("A100"):
        assert [lowered_kernels(name) for name in ("auto", "experimental", "scan")] == [0, 1, 0]
        with mock.patch.object(device, "_TESTED", {(8, 0)}):
            assert lowered_kernels("auto") == 1


@pytest.mark.skipif(gpus.is_real(), reason="the CPU stands for an XLA that lacks the call")
def test_without_xlas_call_for_ptx_the_scan_runs():
    with (
        mock.patch.object(device, "current", return_value=gpus.CHIPS["A100"]),
        mock.patch.object(launch, "_failure", launch._failure.__wrapped__),
        mock.patch.object(jax, "local_devices", return_value=jax.devices()),
    ):
        assert lowered_kernels("experimental") == 0
        with pytest.raises(NotImplementedError, match=r"XLA cannot launch.*xla\.gpu\.ptx"):
            lowered_kernels("kernel")


@pytest.mark.skipif(gpus.is_real(), reason="it needs a process with no GPU")
def test_a_process_with_no_gpu_lowers_for_one_as_the_scan():
    assert lowered_kernels("experimental") == 0
    with pytest.raises(NotImplementedError, match="this process has none"):
        lowered_kernels("kernel")


@pytest.mark.parametrize("chip", cuda_compiler.CHIPS)
def test_the_limits_come_from_the_device(chip):
    (gpu,) = cuda_compiler.devices(chip)
    names = "compute_capability", "core_count", "shared_memory_per_block_optin"
    stats = {"bytes_limit": gpus.CHIPS[chip].memory}
    standing_in = mock.Mock(memory_stats=lambda: stats, **{n: getattr(gpu, n) for n in names})
    assert device.described(standing_in) == gpus.CHIPS[chip]


def test_a_gpu_that_does_not_tell_its_limits_takes_the_scan():
    with (
        mock.patch.object(device, "current", device.current.__wrapped__),
        mock.patch.object(jax, "local_devices", return_value=jax.devices("cpu")),
    ):
        assert lowered_kernels("auto") == 0
        with pytest.raises(NotImplementedError, match="cannot read the GPU's limits"):
            lowered_kernels("kernel")
