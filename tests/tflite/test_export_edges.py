"""Exported files at their edges: other shapes, operators' versions, and extreme values."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from exporting import check, exported
from helpers import layer, normal
from jax import enable_x64

import nnjax
from nnjax.tflite._format import reader
from nnjax.tflite._targets import versions

FLAGS, FIVE = normal(0, 3, 4) > 0, normal(0, 2, 3, 2, 3, 2)


@pytest.mark.parametrize("kernels", [OpResolverType.AUTO, OpResolverType.BUILTIN_REF])
@pytest.mark.parametrize("shape", [(1, 9, 4), (1, 1, 4), (2, 3, 4), (2, 6, 4), (6, 1, 4)])
def test_another_shape_fails(shape, kernels):
    params = layer("lstm", 4, 3)
    file = exported(lambda x: nnjax.lstm(params, x)[0][:, -1], normal(0, 1, 6, 4))
    interpreter = Interpreter(model_content=file.content, experimental_op_resolver_type=kernels)
    run = interpreter.get_signature_runner()
    assert run(x=normal(0, 1, 6, 4))["output_0"].shape == (1, 3)
    with pytest.raises(RuntimeError):
        run(x=normal(0, *shape))


@pytest.mark.parametrize("shape", [(), (4,), (1, 1, 1, 1, 1, 4)])
def test_a_longer_input_of_any_rank_fails(shape):
    file = exported(lambda x: 2 * x.ravel()[-1], np.ones(shape, np.float32))
    run = Interpreter(model_content=file.content).get_signature_runner()
    assert run(x=np.ones(shape, np.float32))["output_0"] == 2
    with pytest.raises(RuntimeError):
        run(x=np.ones((*shape[:-1], 8), np.float32))


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (
            lambda x: (x.T, x[jnp.argmax(x[0])], x[::2], jnp.flip(x), jnp.pad(x, 1)),
            FLAGS,
            {"TRANSPOSE": 3, "GATHER": 3, "ARG_MAX": 3, "REVERSE_V2": 2, "PAD": 5},
        ),
        (lambda x: x[x[0, 0] % 2].astype(float), np.int8(FLAGS), {"CAST": 3, "GATHER": 2}),
        (lambda x: (x + x) * x - 2, np.int64(FLAGS), {"ADD": 4, "SUB": 4, "MUL": 5}),
        (
            lambda x: jnp.pad(jnp.maximum((x.T - x[:1]) / x[:1], x[:1]), 1),
            FIVE,
            {"TRANSPOSE": 4, "SLICE": 5, "PAD": 4, "SUB": 3, "DIV": 2, "MAXIMUM": 3},
        ),
    ],
    ids=["bool", "int8", "int64", "five axes"],
)
@pytest.mark.usefixtures("standard_promotion")
def test_versions(f, x, expected):
    with enable_x64(x.dtype == np.int64):
        (graph,) = reader.parse(check(f, x).content).graphs
    assert {
        k: max(op.version for op in graph.operators if op.kind == k) for k in expected
    } == expected


def test_versions_are_those_of_tensorflows_converter(shared_data):
    """It gives all operators of one kind the highest version that any of them needs."""
    differing = set()
    for path in (shared_data / "tflite-models" / "converted").glob("*.tflite"):
        ours, theirs = collections.Counter(), collections.Counter()
        for graph in reader.read(path).graphs:
            for op in graph.operators:
                ours |= {op.kind: versions.version(op, graph)}
                theirs |= {op.kind: op.version}
        differing |= {
            (kind, ours[kind], theirs[kind]) for kind in ours if ours[kind] != theirs[kind]
        }
    assert differing == set()


def test_the_lowest_integer_divides_as_in_jax():
    a, b = np.meshgrid(
        np.int32([-(2**31), -7, 0, 7, 2**31 - 1]), np.int32([-(2**31), -3, -1, 0, 10])
    )
    check(lambda a, b: (a % 10, a % b, jnp.fmod(a, b), a // b), a, b, atol=0)


def test_a_refusal_lists_causes_and_not_their_consequences():
    params = layer("lstm", 3, 3)
    with pytest.raises(ValueError, match="no TFLite form") as caught:
        exported(
            lambda z: nnjax.lstm(params, abs(jnp.float16(z)).astype(z.dtype))[0], normal(0, 1, 4, 3)
        )
    assert "nnjax operator" not in str(caught.value)
    assert "abs" not in str(caught.value)
