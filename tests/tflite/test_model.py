"""A loaded model as a function: control flow, state, gradients and saving."""

import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, equations, normal, sweep
from jax.test_util import check_grads
from tflite_models import (
    Builder,
    Tensor,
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

X = normal(0, 2, 4)
CODES = np.random.default_rng(0).integers(-100, 100, (3, 4)).astype(np.int8)


def test_a_loop_with_a_known_count_has_gradients(tmp_path):
    builder = loop_model()
    model = builder.load(tmp_path)
    assert list(model.params) == ["w"]
    assert_close(chained(model, builder.feeds), litert(builder.content(), builder.feeds))
    check_grads(lambda *a: model(*a)[0], (model.params, *builder.feeds), 1, eps=1e-3)


def test_a_loop_whose_count_is_an_input(tmp_path):
    builder = loop_model(limit_is_input=True)
    model, counts, x = builder.load(tmp_path), np.array([1, 3], np.int32), builder.feeds[1]
    expected = litert(builder.content(), *([count, x] for count in counts))
    actual, _ = jax.vmap(lambda count: model(model.params, count, x))(counts)
    assert_close(actual, [np.stack(outputs) for outputs in zip(*expected, strict=True)])


def accumulator():
    """If its flag is set, it adds w * x to a resource variable, which starts at one."""
    b, like = Builder(), [result(shape=X.shape)]

    def handle():
        (index,) = b.op(
            "VAR_HANDLE", [], table=options("VarHandle", sharedName="sum", container="")
        )
        b.graph.tensors[index].type = schema.TensorType.RESOURCE
        return index

    b.op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    inputs = [b.tensor(given(np.array(True))), b.tensor(given(X))]
    y = b.op("IF", inputs, like, options("If", thenSubgraphIndex=2, elseSubgraphIndex=3))
    b.graph.outputs = y + b.op("READ_VARIABLE", [handle()], like)
    b.start_subgraph()
    b.op("ASSIGN_VARIABLE", [handle(), b.tensor(np.ones_like(X))], [])
    b.start_subgraph()
    term = b.op("MUL", [b.tensor(given(X)), b.tensor(X[0], "w")], like, options("Mul"))
    total = b.op("ADD", term + b.op("READ_VARIABLE", [handle()], like), like, options("Add"))
    b.op("ASSIGN_VARIABLE", [handle(), *total], [])
    b.graph.outputs = term
    b.start_subgraph()
    b.graph.outputs = b.op("NEG", [b.tensor(given(X))], like)
    return b


def test_branches_and_resource_variables(tmp_path):
    builder = accumulator()
    model, calls = builder.load(tmp_path), [[np.array(flag), X] for flag in (True, False, True)]
    assert_close(chained(model, *calls), litert(builder.content(), *calls))
    assert list(model.params) == ["w"]
    gradient = jax.grad(lambda params: model(params, True, X)[1]["sum"].sum())(model.params)
    assert_close(gradient["w"], X.sum(0))
    with pytest.raises(ValueError, match=r"state\['sum'\] has shape \(4,\), but must be \(2, 4\)"):
        model(model.params, True, X, state={"sum": X[0]})


def dense(weights):
    """FULLY_CONNECTED, by way of DEQUANTIZE if the weights are float16. The batch is open."""
    b = Builder()
    x, w = b.tensor(given(X)), b.tensor(weights, "w")
    b.graph.tensors[x].shapeSignature = [-1, 4]
    if getattr(weights, "dtype", None) == np.float16:
        (w,) = b.op("DEQUANTIZE", [w])
    b.graph.outputs = b.op(
        "FULLY_CONNECTED", [x, w, b.tensor(X[0, :3], "b")], table=options("FullyConnected")
    )
    names = [
        [schema.TensorMapT(name, i)] for name, i in (("audio", x), ("scores", *b.graph.outputs))
    ]
    b.model.signatureDefs = [schema.SignatureDefT(*names, "serve", 0)]
    return b


FORMS = {
    "float": normal(1, 3, 4),
    "float16": normal(1, 3, 4).astype(np.float16),
    "hybrid": Tensor(CODES, 0.013),
    "per-channel": Tensor(CODES, [0.013, 0.001, 0.07]),
    "uint8": Tensor(CODES.view(np.uint8), 0.013),
}


@pytest.mark.parametrize("form", sweep(FORMS, "float", "float16", "per-channel"))
def test_weights_are_float32_and_are_rounded_again(form, tmp_path):
    builder, path = dense(FORMS[form]), tmp_path / "model.tflite"
    model = builder.load(tmp_path)
    assert {w.dtype for w in model.params.values()} == {np.dtype(np.float32)}
    assert_close(chained(model, [X]), litert(builder.content(), [X]))
    model.save(path, model.params)
    assert path.read_bytes() == builder.content()

    gradient = jax.grad(lambda params: model(params, X)[0][0].sum())(model.params)
    assert_close(gradient["w"], np.tile(X.sum(0), (3, 1)), atol=0.02)
    params = jax.tree.map(lambda w, g: w - 3 * g, model.params, gradient)
    model.save(path, params)
    assert_close(litert(path.read_bytes(), [X]), chained(model, [X], params=params))
    assert_close(nnjax.tflite.load(path).params, params, atol=abs(params["w"]).max() / 250)


@pytest.mark.parametrize("form", sweep(["hybrid", "per-channel", "uint8"], "per-channel"))
def test_parameters_that_are_as_loaded_are_not_rounded_again(form, tmp_path):
    model = dense(FORMS[form]).load(tmp_path)
    copied = jax.tree.map(jnp.copy, model.params)
    assert_close(model(model.params, X), model(copied, X), atol=0, rtol=1e-6)
    loaded, other = (jax.make_jaxpr(lambda x, p=p: model(p, x))(X) for p in (model.params, copied))
    assert len([*equations(loaded)]) < len([*equations(other)]) - 10
    model.params["w"] = copied["w"] = 2 * copied["w"]
    assert_close(model(model.params, X), model(copied, X), atol=0, rtol=1e-6)


@pytest.mark.thorough
def test_a_long_chain_is_cut_for_the_compiler_and_keeps_its_gradient(tmp_path):
    b = Builder()
    values, shift = [b.tensor(given(X))], b.tensor(np.float32([0.01]), "shift")
    for _ in range(150):
        values = b.op("SIN", b.op("ADD", [*values, shift], table=options("Add")))
    b.graph.outputs = values
    model, y, slope = b.load(tmp_path), X.astype(np.float64), 1
    for _ in range(150):
        y, slope = np.sin(y + 0.01), slope * np.cos(y + 0.01)
    f = jax.jit(lambda x: model(model.params, x)[0][0])
    assert f.lower(X).as_text().count("optimization_barrier") == 2
    assert_close(f(X), y)
    assert_close(jax.grad(lambda x: f(x).sum())(X) / slope, np.ones_like(X), rtol=1e-3)


def test_one_row_is_exact_everywhere_and_avoids_the_cpus_slow_product(tmp_path):
    weights, x = normal(1, 3, 4), X[:1]
    model = dense(weights).load(tmp_path)
    assert_close(model(model.params, x)[0][0], x @ weights.T + X[0, :3])
    check_grads(lambda *a: model(*a)[0], (model.params, x), 1, eps=1e-2)
    traced = jax.jit(model).trace(model.params, x)
    on_cpu, on_tpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "tpu"))
    assert "HIGHEST" in on_tpu
    assert "accumulation_type" not in on_tpu
    assert "accumulation_type = f32" in on_cpu
    assert "HIGHEST" not in on_cpu


def test_a_hybrid_embedding_trains(tmp_path):
    b = Builder()
    inputs = [b.tensor(Tensor(CODES, 0.01), "table"), b.tensor(given([2, 2, 0]))]
    b.graph.outputs = b.op(
        "DEQUANTIZE", b.op("GATHER", inputs, [result("int8", 0.01)], options("Gather"))
    )
    model = b.load(tmp_path)
    assert_close(chained(model, b.feeds), litert(b.content(), b.feeds))
    gradient = jax.grad(lambda params: model(params, *b.feeds)[0][0].sum())(model.params)
    assert_close(gradient["table"][:, 0], np.array([1, 0, 2]))


def codes_through_gather():
    b = Builder()
    inputs = [b.tensor(Tensor(CODES, 0.01)), b.tensor(given([2, 2, 0]))]
    rows = b.op("GATHER", inputs, [result("int8", 0.01)], options("Gather"))
    b.graph.outputs = b.op("DEQUANTIZE", rows)
    return b


def codes_through_if():
    b, like = Builder(), [result(shape=(2, 3))]
    inputs = [b.tensor(t) for t in (given(np.array(True)), given(X), Tensor(CODES, 0.01))]
    b.graph.outputs = b.op(
        "IF", inputs, like, options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    )
    b.start_subgraph()
    inputs = [b.tensor(given(X)), b.tensor(given(CODES, 0.01)), -1]
    b.graph.outputs = b.op("FULLY_CONNECTED", inputs, like, options("FullyConnected"))
    return b


def equal_scales_for_each_channel():
    weights = Tensor(CODES.reshape(3, 1, 1, 4), [0.01] * 3)
    inputs = [given(X.reshape(1, 1, 2, 4)), weights, X[0, :3]]
    return one_operator("CONV_2D", inputs, table=options("Conv2D", strideW=1, strideH=1))


@pytest.mark.parametrize(
    "build", [codes_through_gather, codes_through_if, equal_scales_for_each_channel]
)
def test_litert_sees_the_new_scales(build, tmp_path):
    builder, path = build(), tmp_path / "tuned.tflite"
    model = builder.load(tmp_path)
    params = jax.tree.map(lambda w: 2.1 * w, model.params)
    model.save(path, params)
    assert_close(
        litert(path.read_bytes(), builder.feeds), chained(model, builder.feeds, params=params)
    )


def test_a_float16_initial_value_is_no_parameter(tmp_path):
    b = loop_model()
    b.graph = b.model.subgraphs[0]
    (zeros,) = b.op("DEQUANTIZE", [b.tensor(np.zeros((1, 3), np.float16))], [result(shape=(1, 3))])
    b.graph.operators.reverse()
    b.graph.operators[1].inputs[3] = zeros
    assert list(b.load(tmp_path).params) == ["w"]


def test_saving_parts_shared_buffers_and_keeps_the_rest(tmp_path):
    b, path = Builder(), tmp_path / "model é.tflite"
    x, first, second = b.tensor(given(X)), b.tensor(X, "w"), b.tensor(X, "w")
    b.graph.tensors[second].buffer = b.graph.tensors[first].buffer
    b.graph.outputs = [*b.op("MAXIMUM", [x, first]), *b.op("MAXIMUM", [x, second])]
    b.model.metadata = [schema.MetadataT("note", len(b.model.buffers))]
    b.model.buffers.append(schema.BufferT(list(b"kept")))
    path.write_bytes(b.content())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "yes\nno")

    model = nnjax.tflite.load(path)
    model.save(path, {"w": X + 1, "w#2": X})
    assert_close(litert(path.read_bytes(), [X - 9]), (X + 1, X))
    saved = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    assert bytes(saved.buffers[saved.metadata[0].buffer].data) == b"kept"
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"yes\nno"
    assert list(tmp_path.iterdir()) == [path]


def test_signature_names_and_open_sizes(tmp_path):
    model = dense(FORMS["float"]).load(tmp_path)
    assert (model.inputs["audio"].shape, list(model.outputs)) == ((None, 4), ["scores"])
    x = normal(2, 5, 4)
    assert_close(jax.jit(model)(model.params, audio=x)[0], x @ FORMS["float"].T + X[:1, :3])
    assert nnjax.tflite.load(tmp_path / "model.tflite", signature="serve").inputs == model.inputs
    with pytest.raises(ValueError, match="signature must be one of 'serve'"):
        nnjax.tflite.load(tmp_path / "model.tflite", signature="train")


def test_a_gradient_into_integers_names_the_place(tmp_path):
    b = one_operator("QUANTIZE", [given(X)], [result("int8", 0.1)])
    b.graph.outputs = b.op("DEQUANTIZE", b.graph.outputs)
    model = b.load(tmp_path)
    with pytest.raises(TypeError, match=r"cannot pass the QUANTIZE that writes 't0.1'"):
        jax.grad(lambda x: model({}, x)[0][0].sum())(X)


def test_wrong_arguments_are_refused_before_anything_is_written(tmp_path):
    model, target = dense(FORMS["float16"]).load(tmp_path), tmp_path / "new.tflite"
    params = model.params
    for inputs, error, message in (
        ([X[:, :3]], ValueError, r"input 'audio' has shape \(2, 3\), but must be \(None, 4\)"),
        ([X.astype(np.int32)], TypeError, "input 'audio' must be float32, got int32"),
        ([X, X], TypeError, r"takes the inputs \['audio'\], got 2"),
    ):
        with pytest.raises(error, match=message):
            model(params, *inputs)
    for bad, error, message in (
        (params | {"w": params["w"].T}, ValueError, r"params\['w'\] has shape \(4, 3\)"),
        (params | {"b": jnp.zeros(3, int)}, TypeError, r"params\['b'\] must be float32"),
        (
            params | {"w": params["w"] * 1e6},
            ValueError,
            r"params\['w'\] holds NaN, or a value beyond",
        ),
        ({"w": params["w"], "c": 0}, ValueError, r"lacks \['b'\], and has the unknown \['c'\]"),
    ):
        with pytest.raises(error, match=message):
            model.save(target, bad)
    assert not target.exists()
