"""Files that converters and apps ship in odd forms, and what converting them must keep."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from exporting import check, exported
from helpers import assert_close, layer, normal, sweep_product, thorough
from quantizing import check_quantized, reloaded
from runtimes import in_micro
from tflite_models import (
    Builder,
    chained,
    given,
    litert,
    loop_model,
    one_operator,
    options,
    result,
    schema,
)

import nnjax
from nnjax._cli import main

pytestmark = pytest.mark.usefixtures("standard_promotion", "in_a_folder")

X, W = normal(0, 2, 3), normal(1, 4, 3)


def convert(builder, *arguments):
    Path("model.tflite").write_bytes(builder.content())
    np.save("x.npy", builder.feeds[0])
    return main(["convert", "model.tflite", "-o", "new.tflite", *arguments])


def new():
    return Path("new.tflite").read_bytes()


def dense(b, weights=W):
    inputs = b.tensor(given(X)), b.tensor(weights), -1
    b.graph.outputs = b.op("FULLY_CONNECTED", inputs, [result(shape=(2, 4))])
    return b


def with_two_signatures():
    b = dense(Builder())
    b.start_subgraph()
    dense(b, -W)
    b.model.signatureDefs = [
        schema.SignatureDefT(
            [schema.TensorMapT("x", 0)], [schema.TensorMapT("y", 2)], key, subgraphIndex=i
        )
        for i, key in enumerate(["plus", "minus"])
    ]
    return b


def test_no_signature_is_lost(capsys):
    b, integers = with_two_signatures(), ("--quantize=int8", "--data=x.npy", "--float-io")
    assert convert(b, *integers) == 1
    assert "the signatures ['plus', 'minus']" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"load\(path, signature=...\)"):
        nnjax.tflite.quantize(nnjax.tflite.load("model.tflite"), [(X,)])
    assert convert(b, *integers, "--signature=minus") == 0
    interpreter = Interpreter("new.tflite")
    assert list(interpreter.get_signature_list()) == ["minus"]
    assert_close(interpreter.get_signature_runner()(x=X)["y"], -X @ W.T, 0.05)
    for arguments in (), ("--quantize=float16",):
        assert convert(b, *arguments) == 0
        assert sorted(Interpreter("new.tflite").get_signature_list()) == ["minus", "plus"]


@pytest.mark.parametrize(("stated", "needed"), [(b"1.5.0", b"2.3.0"), (b"2.10.0", b"2.10.0")])
def test_metadata_stays_true_or_is_said_to_go(stated, needed, capsys):
    """LiteRT has the 16x8 FULLY_CONNECTED from 2.3.0."""
    b, entries = dense(Builder()), {"min_runtime_version": stated.ljust(16, b"\0")}
    entries |= {"OfflineMemoryAllocation": bytes(12), "notes": b"ours"}
    b.model.metadata = [
        schema.MetadataT(name, len(b.model.buffers) + i) for i, name in enumerate(entries)
    ]
    b.model.buffers += [schema.BufferT(np.frombuffer(data, np.uint8)) for data in entries.values()]
    assert convert(b, "--quantize=16x8", "--data=x.npy") == 0
    model = schema.ModelT.InitFromPackedBuf(new())
    kept = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    assert kept == {b"min_runtime_version": needed.ljust(16, b"\0"), b"notes": b"ours"}
    assert "'OfflineMemoryAllocation' was left out" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="'OfflineMemoryAllocation' was left out"):
        nnjax.tflite.quantize(nnjax.tflite.load("model.tflite"), mode="float16")


def upsampler():
    b = Builder()
    table = options("TransposeConv", padding=0, strideH=1, strideW=2, fusedActivationFunction=1)
    inputs = (
        [1, 2, 6, 2],
        normal(2, 2, 1, 4, 1) / 2,
        given(X[None, ..., None]),
        np.float32([0.1, 0]),
    )
    b.graph.outputs = b.op(
        "TRANSPOSE_CONV", [*map(b.tensor, inputs)], [result(shape=inputs[0])], table
    )
    return b


@pytest.mark.parametrize(
    ("mode", "target"),
    sweep_product(["int8", "16x8"], ["litert", "micro"], plain=[("int8", "micro")]),
)
def test_a_transposed_convolution_is_quantized(mode, target, tmp_path):
    data = [(normal(seed, 1, 2, 3, 1),) for seed in range(6)]
    check_quantized(upsampler().load(tmp_path), data, mode, target, 0.03)


@pytest.mark.thorough
def test_a_transposed_convolution_in_hybrid_form(tmp_path):
    b = upsampler()
    assert convert(b, "--quantize=hybrid") == 0
    small = nnjax.tflite.load("new.tflite")
    assert_close(chained(small, b.feeds), litert(new(), b.feeds))
    assert_close(chained(small, b.feeds), litert(b.content(), b.feeds), 0.02)


@pytest.mark.thorough
def test_a_speech_decoder_with_transposed_convolutions(shared_data):
    path, calls = shared_data / "audio-models" / "lyra_decoder.tflite", normal(0, 4, 1, 1, 1, 64)
    expected = litert(path.read_bytes(), *calls)
    assert_close(chained(nnjax.tflite.load(path), *calls), expected, 1e-4)
    assert main(["convert", str(path), "-o", "new.tflite", "--target=micro"]) == 0
    assert_close(
        in_micro(new(), *calls), chained(nnjax.tflite.load(path, target="micro"), *calls), 1e-4
    )


def without_shapes():
    """Every tensor after the loop declares the shape []."""
    b = loop_model()
    b.graph, (rows, _) = b.model.subgraphs[0], b.model.subgraphs[0].outputs
    b.graph.tensors[rows].shape = []
    shape = b.op(
        "SHAPE", [rows], [result("int32")], options("Shape", outType=schema.TensorType.INT32)
    )
    same = b.op("RESHAPE", [rows, *shape])
    b.graph.outputs = b.op("FULLY_CONNECTED", [*same, b.tensor(W), -1])
    return b


def test_a_declared_shape_is_not_trusted(tmp_path, capsys):
    b = without_shapes()
    model, expected = b.load(tmp_path), litert(b.content(), b.feeds)
    assert [info.shape for info in model.outputs.values()] == [(4, 4)]
    assert_close(chained(model, b.feeds), expected)
    assert main(["inspect", "model.tflite", "--target=micro"]) == 1
    assert "declared shape is not its true one" in capsys.readouterr().out
    assert convert(b, "--target=micro") == 0
    assert_close(in_micro(new(), b.feeds), expected)


@pytest.mark.parametrize("target", thorough("litert", "micro"))
def test_a_file_without_shapes_is_quantized(target, tmp_path):
    b = without_shapes()
    check_quantized(b.load(tmp_path), [tuple(b.feeds)], "int8", target, 0.15)


def test_an_open_size_whose_placeholder_is_too_small(tmp_path):
    b = one_operator("RESHAPE", [given(X[0, :1]), [-1, 3]], [result(shape=(1, 3))])
    b.graph.tensors[0].shapeSignature = [-1]
    model = b.load(tmp_path)
    assert_close(model(model.params, X.ravel(), state={})[0], X)
    with pytest.raises(ValueError, match="RESHAPE"):
        model(model.params, X[0, :1])


TABLE, GRU = normal(2, 40_000, 3), layer("gru")


def embedded(ids):
    """As Keras's `Embedding(mask_zero=True)`, whose input is float unless one says otherwise."""
    return nnjax.gru(
        GRU, jnp.asarray(TABLE)[ids[:, ::-1].astype(jnp.int32)], mask=(ids != 0) & (ids >= 1.5)
    )[1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "float_io"),
    sweep_product(["litert", "micro"], [False, True], plain=[("litert", False)]),
)
def test_token_ids_that_arrive_as_floats(target, float_io):
    data = [(np.float32([[39_999, 7, 0, 33_001, seed]]),) for seed in range(4)]
    model = exported(embedded, *data[0]).model
    small = check_quantized(model, data, "int8", target, 0.05, float_io=float_io)
    assert (small.inputs["ids"].dtype, small.inputs["ids"].scale) == (
        (np.float32, None) if float_io else (np.int32, 1)
    )
    if target == "micro":
        trainable = reloaded(small, target=target, trainable=True)
        assert_close(chained(trainable, data[0]), chained(model, data[0]), 0.05)


def counted_in_int64(step):
    """Adds x[i] for i = 0, step, ... below 2 * step, and gives the last i too."""
    b, wide = Builder(), result("int64")
    zero, carried = (
        np.array(0, np.int64),
        [result("int64"), result(shape=(3,)), result(shape=(2, 3))],
    )
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    _, total, _ = b.op("WHILE", map(b.tensor, [zero, 0 * X[0], given(X)]), carried, table)
    b.graph.outputs = [total]
    b.start_subgraph()
    i, *_ = (b.tensor(given(t.value)) for t in carried)
    b.graph.outputs = b.op("LESS", [i, b.tensor(np.array(2 * step))], [result("bool")])
    b.start_subgraph()
    i, total, x = (b.tensor(given(t.value)) for t in carried)
    index = b.op("FLOOR_DIV", [i, b.tensor(np.array(step))], [wide]) if step > 1 else [i]
    row = b.op("GATHER", [x, *index], [result(shape=(3,))], options("Gather"))
    after = b.op("ADD", [i, b.tensor(np.array(step))], [wide], options("Add"))
    b.graph.outputs = [*after, *b.op("ADD", [total, *row], [result(shape=(3,))], options("Add")), x]
    return b


def test_a_loop_that_counts_in_int64_is_narrowed_for_micro(capsys):
    assert convert(counted_in_int64(1), "--target=micro") == 0
    assert_close(in_micro(new(), [X]), X.sum(0))
    with jax.enable_x64():
        assert convert(counted_in_int64(2**31), "--target=micro") == 1
    assert "ADD on int64" in capsys.readouterr().err


@pytest.mark.thorough
def test_export_narrows_the_counter_of_x64_mode():
    with jax.enable_x64():
        check(lambda x: jax.lax.fori_loop(0, 3, lambda _, a: jnp.tanh(a), x), X, target="micro")
        check(
            lambda x: jax.lax.fori_loop(0, 2, lambda i, a: a + x.ravel()[2 * i + 1], x),
            X,
            target="micro",
        )
        with pytest.raises(ValueError, match="ADD on int64"):
            exported(lambda n: n + 1, np.int64([1]), target="micro")
        with pytest.raises(ValueError, match="MUL on int64"):
            exported(
                lambda x: jax.lax.fori_loop(0, 3, lambda i, a: a + (i * 2**30).astype("f"), x),
                X,
                target="micro",
            )


def with_a_variable_in_a_loop(is_filled):
    """The loop gets the handle as an input, and the main graph never touches the variable."""
    b, table = Builder(), options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    carried = result("int32"), result("int32"), result(shape=X.shape)

    def typed(indices):
        b.graph.tensors[indices[1]].type = schema.TensorType.RESOURCE
        return indices

    (handle,) = b.op("VAR_HANDLE", [], carried[:1], options("VarHandle", sharedName="gain"))
    inputs = typed([b.tensor(0), handle, b.tensor(given(X))])
    b.graph.outputs = typed(b.op("WHILE", inputs, carried, table))[2:]
    b.start_subgraph()
    i, *_ = typed([b.tensor(given(t.value)) for t in carried])
    b.graph.outputs = b.op("LESS", [i, b.tensor(2)], [result("bool")])
    b.start_subgraph()
    i, handle, x = typed([b.tensor(given(t.value)) for t in carried])
    if is_filled:
        b.op("ASSIGN_VARIABLE", [handle, x], [])
    value = b.op("READ_VARIABLE", [handle], carried[2:])
    after = b.op("ADD", [i, b.tensor(1)], carried[:1], options("Add"))
    b.graph.outputs = [*after, handle, *b.op("ADD", [x, *value], carried[2:], options("Add"))]
    return b


def test_a_variable_that_is_never_filled_is_named(tmp_path, capsys):
    assert_close(chained(with_a_variable_in_a_loop(True).load(tmp_path), [X]), 4 * X)
    message = "the variable 'gain', which the file reads but never fills"
    with pytest.raises(ValueError, match=message):
        with_a_variable_in_a_loop(False).load(tmp_path)
    assert main(["inspect", "model.tflite"]) == 0
    assert message in capsys.readouterr().out
    assert main(["inspect", "model.tflite", "--target=micro"]) == 1
