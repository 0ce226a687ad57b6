"""What the compiled program looks like under sharding and checkpoints, and with symbolic sizes."""

import functools
import re

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, layer, normal, run
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nnjax


def gradient(params, x, **options):
    return jax.grad(lambda p: jnp.square(run(p, x, **options)[0]).sum())(params)


def collectives_by_loop_depth(text):
    """The number of loops around each collective in a compiled module."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) (.*?)^}", text, re.MULTILINE | re.DOTALL))

    def walk(name, depth):
        for line in bodies[name].splitlines():
            if re.search(r" (all-|collective-|reduce-scatter)[a-z-]*\(", line):
                yield depth
            for called in set(re.findall(r"%[\w.-]+", line)) & bodies.keys():
                yield from walk(called, depth + (" while(" in line))

    return list(walk(re.search(r"^ENTRY (\S+)", text, re.MULTILINE)[1], 0))


@pytest.mark.optimized
@pytest.mark.parametrize("checkpoint", [None, *helpers.thorough(2)])
@pytest.mark.parametrize("kind", ["explicit", *helpers.thorough("auto", "shard_map")])
def test_a_sharded_batch_needs_no_collective_at_each_step(kind, checkpoint):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    f = functools.partial(gradient, checkpoint=checkpoint)
    if kind == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(0, 4, 6, 3), NamedSharding(mesh, P("batch")))
        text = jax.jit(f).lower(layer("lstm_everything"), x).compile().as_text()
    depths = collectives_by_loop_depth(text)
    assert depths
    assert [depth for depth in depths if depth] in ([[], [1]] if checkpoint else [[]])


@pytest.mark.optimized
def test_checkpoints_save_memory():
    params, x = layer("lstm", 32, 128), jax.ShapeDtypeStruct((16, 4096, 32), jnp.float32)

    def memory(checkpoint):
        f = jax.grad(lambda p, x: nnjax.lstm(p, x, checkpoint=checkpoint)[1].h.sum())
        return jax.jit(f).lower(params, x).compile().memory_analysis().temp_size_in_bytes

    assert memory(None) >= 8 * memory(64)


@pytest.mark.parametrize("quantized", helpers.thorough(False, True))
def test_export_with_a_symbolic_batch_and_time(quantized):
    layers = [(layer("lstm_everything"), layer("gru")), layer("svdf", 6)]

    def f(x, lengths, **options):
        def loss(x):
            used = nnjax.quantize(layers) if quantized else layers
            y, _ = nnjax.stack(used, x, lengths=lengths, reset=x[..., 0] > 1, **options)
            return jnp.sin(y).sum(), nnjax.top_k(y, 2)

        return jax.grad(loss, has_aux=True)(x)

    batch, time = jax.export.symbolic_shape("batch, time")
    specs = (
        jax.ShapeDtypeStruct((batch, time, 3), "float32"),
        jax.ShapeDtypeStruct((batch,), "int32"),
    )
    arguments = normal(0, 2, 5, 3), np.array([5, 3], np.int32)
    assert_close(jax.export.export(jax.jit(f))(*specs).call(*arguments), jax.jit(f)(*arguments))
    with pytest.raises(ValueError, match="checkpoint needs a known number of steps"):
        jax.export.export(jax.jit(functools.partial(f, checkpoint=2)))(*specs)


@pytest.mark.parametrize("quantized", [False, True])
def test_on_an_accelerator_the_inputs_product_comes_before_the_loop(quantized):
    params = nnjax.quantize(layer("lstm")) if quantized else layer("lstm")
    exported = jax.export.export(jax.jit(nnjax.lstm), platforms=["cuda"])(
        params, normal(0, 2, 5, 3)
    )
    products = re.findall(r"dot_general.* -> tensor<(\w+)x[if]32>", exported.mlir_module())
    # Newer versions of JAX write the step out once for each time that it is unrolled.
    assert sorted(products) in (["2x16", "5x2x16"], ["2x16"] * 5 + ["5x2x16"])
