"""The files that people ship, `nnjax convert`, and a file's cells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import Exported, exported
from helpers import assert_close, layer, normal, run, sweep_product, thorough
from quantizing import decoded, encoded
from runtimes import in_micro
from tflite_models import Builder, chained, given, litert, loop_model, result, schema

import nnjax
from nnjax._cli import main

pytestmark = pytest.mark.usefixtures("in_a_folder")

SHIPPED = {
    "keras2_lstm_flex": {0},
    "keras2_masked_bigru_flex": {0, 1},
    "keras2_conv_rnn_flex": {0, 1},
    "keras3_lstm_flex": {0, 1},
    "keras3_lstm32_hybrid_flex": {0},
    "loop_constants_as_inputs": set(),
}
X = normal(0, 2, 5, 3)


@pytest.fixture
def shipped(name, shared_data):
    path = shared_data / "refused-models" / f"{name}.tflite"
    recorded = np.load(path.with_suffix(".npz"))
    return path, nnjax.tflite.load(path), recorded["x"], recorded["y"]


def converted(path, *arguments):
    assert main(["convert", str(path), "-o", "new.tflite", *arguments]) == 0
    with open("new.tflite", "rb") as file:
        return Exported(file.read(), nnjax.tflite.load("new.tflite"), [])


@pytest.mark.parametrize("name", thorough(*SHIPPED))
def test_shipped_files_run_and_fine_tune(name, shipped):
    _, model, x, y = shipped
    assert_close(model(model.params, x)[0], y)
    (info,) = model.inputs.values()
    assert {axis for axis, size in enumerate(info.shape) if size is None} == SHIPPED[name]
    if SHIPPED[name]:
        assert_close(model(model.params, x[[1, 0, 1, 1, 0]])[0], y[[1, 0, 1, 1, 0]])
    if name == "keras3_lstm_flex":
        assert_close(model(model.params, x[:, :2])[0], y[:, :2])

    loss = jax.value_and_grad(lambda params: jnp.sin(3 * model(params, x)[0][0]).sum())
    before, gradient = loss(model.params)
    params = jax.tree.map(lambda w, g: w + 0.003 * np.sign(g), model.params, gradient)
    model.save("tuned.tflite", params)
    tuned = nnjax.tflite.load("tuned.tflite")
    assert loss(tuned.params)[0] > before
    assert_close(tuned(tuned.params, x)[0], model(params, x)[0])


@pytest.mark.parametrize(
    ("name", "target"),
    sweep_product(SHIPPED, ["litert", "micro"], plain=[("keras3_lstm_flex", "micro")]),
)
def test_shipped_files_convert(name, target, shipped, capsys):
    path, model, x, y = shipped
    shape = f"--shape={next(iter(model.inputs))}={','.join(map(str, x.shape))}"
    if "hybrid" in name and target == "micro":
        assert main(["convert", str(path), "-o", "new.tflite", "--target=micro"]) == 1
        assert "FULLY_CONNECTED with hybrid weights" in capsys.readouterr().err
        return
    content = converted(path, shape, "--target", target).content
    assert_close((in_micro if target == "micro" else litert)(content, [x]), y)
    if SHIPPED[name] == {0}:
        assert_close(litert(converted(path).content, [x[:1]]), y[:1])


@pytest.mark.parametrize("name", ["keras3_lstm_flex"])
def test_shapes_that_are_missing_or_do_not_fit(shipped, capsys):
    for arguments, message in (
        ([], "--shape keras_tensor=?,?,4"),
        (["--shape", "keras_tensor=1,5,3"], "is [?,?,4], which [1, 5, 3] does not fit"),
        (["--shape", "x=1,5,4"], "'keras_tensor'"),
        (["--quantize", "int8"], "needs --data"),
        (["--float-io"], "go with --quantize"),
    ):
        assert main(["convert", str(shipped[0]), "-o", "new.tflite", *arguments]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["convert", str(shipped[0]), "-o", "new.tflite", "--shape", "1,5,4"])
    assert "as in x=1,20,4" in capsys.readouterr().err


def test_sizes_stay_open_where_nothing_needs_them_fixed():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 1, 3"), np.float32)
    nnjax.tflite.export("model.tflite", jnp.tanh, shape)
    assert converted("model.tflite").model.inputs["x"].shape == (None, 1, 3)
    assert converted("model.tflite", "--shape=x=7,1,3").model.inputs["x"].shape == (7, 1, 3)


def test_micros_own_custom_operators_are_listed(tmp_path, capsys):
    b = Builder()
    b.graph.outputs = b.op("CUSTOM", [b.tensor(given(X))])
    b.model.operatorCodes[-1].customCode = "SignalRfft"
    (tmp_path / "model.tflite").write_bytes(b.content())
    assert main(["inspect", "model.tflite", "--target", "micro"]) == 0
    assert "  AddRfft()\n" in capsys.readouterr().out


def test_every_list_operator(tmp_path):
    b, rows = Builder(), X[0]

    def flex(name, inputs, kind="variant", shape=()):
        (index,) = b.op(
            "CUSTOM", inputs, [result("int32" if name == "Length" else "float32", shape=shape)]
        )
        b.model.operatorCodes[-1].customCode = f"FlexTensorList{name}"
        b.graph.tensors[index].type = (
            schema.TensorType.VARIANT if kind == "variant" else b.graph.tensors[index].type
        )
        return index

    unknown, i = b.tensor(-1), b.tensor(given(np.int32(3)))
    items = flex("FromTensor", [b.tensor(given(rows)), unknown])
    count, item = (
        flex("Length", [items], "int"),
        flex("GetItem", [items, i, unknown], "float", (3,)),
    )
    written = flex("SetItem", [flex("Reserve", [unknown, count]), b.tensor(1), item])
    b.graph.outputs = [flex("Stack", [written, unknown], "float", rows.shape)]
    expected = np.zeros_like(rows)
    expected[1] = rows[3]
    assert_close(chained(b.load(tmp_path), b.feeds), expected)
    assert_close(litert(converted("model.tflite").content, b.feeds), expected)


def test_a_row_write_whose_bounds_have_no_known_length(tmp_path):
    """The rank of a tensor in a loop is known only while it runs."""
    b = loop_model()
    body = b.model.subgraphs[2]
    row = next(
        op.inputs[0]
        for op in body.operators
        if b.model.operatorCodes[op.opcodeIndex].builtinCode == schema.BuiltinOperator.EXPAND_DIMS
    )
    tail, ints = body.operators[3:], result("int32")
    first = next(i for i, op in enumerate(tail) if row in op.outputs) + 1
    body.operators = body.operators[:3] + tail[:first]
    length = b.op("RESHAPE", [*b.op("RANK", [row], [ints]), b.tensor([1])], [ints])
    for op in tail[first:]:
        if (
            b.model.operatorCodes[op.opcodeIndex].builtinCode
            == schema.BuiltinOperator.CONCATENATION
            and len(op.inputs) == 2
        ):
            value = np.frombuffer(b.model.buffers[body.tensors[op.inputs[1]].buffer].data, np.int32)
            (op.inputs[1],) = b.op("FILL", [*length, b.tensor(int(value[0]))], [ints])
        body.operators.append(op)
    expected = litert(b.content(), b.feeds)
    assert_close(chained(b.load(tmp_path), b.feeds), expected)
    assert_close(in_micro(converted("model.tflite", "--target=micro").content, b.feeds), expected)


@pytest.mark.parametrize("stream", [True, *thorough(False)])
def test_what_micro_lacks_is_written_with_what_it_has(stream, capsys):
    stack = [layer("lstm_cifg"), layer("rnn", 4), layer("lstm", 4)]

    def f(x, state=None):
        y, state = nnjax.stack(stack, x, state)
        return (jnp.tile(y, 2), state) if stream else jnp.tile(y, 2)

    nnjax.tflite.export("model.tflite", f, X, state=nnjax.zero_state(stack, 2) if stream else None)
    assert main(["inspect", "model.tflite", "--target", "micro"]) == 1
    lacking = capsys.readouterr().out.partition("What TFLite Micro cannot run:")[2]
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM with CIFG and peepholes: nnjax convert" in lacking
    assert "UNIDIRECTIONAL_SEQUENCE_RNN: nnjax convert" in lacking

    file = converted("model.tflite", "--target", "micro")
    assert_close(
        in_micro(file.content, [X], [-X]), chained(nnjax.tflite.load("model.tflite"), [X], [-X])
    )
    assert (file.kinds.count("WHILE"), file.kinds.count("UNIDIRECTIONAL_SEQUENCE_LSTM")) == (2, 1)
    assert main(["inspect", "new.tflite", "--target", "micro"]) == 0
    output = capsys.readouterr().out
    for part in (
        "  AddUnidirectionalSequenceLSTM()\n",
        "  AddFullyConnected()\n",
        "cannot run: none",
    ):
        assert part in output
    assert f"Resource variables to allocate: {3 * stream}" in output


@pytest.mark.parametrize("layout", thorough("streams", "samples", "no batch", "by columns"))
def test_quantizing_by_command(layout, capsys):
    gru, head = layer("gru"), normal(1, 4, 2)

    def f(frame, state):
        y, state = nnjax.gru_cell(gru, frame * np.float32([[1, 1, 0.01]]), state)
        return {"scores": y @ head}, state

    nnjax.tflite.export("model.tflite", f, X[0, :1], state=nnjax.zero_state(gru, 1))
    frames = normal(0, 6, 9, 1, 3) * np.float32([1, 1, 100])[None, None, None]
    arrays = {"streams": frames, "samples": frames[:, 0], "no batch": frames[:, :, 0]}
    np.savez_compressed("data.npz", frame=arrays.get(layout, np.asfortranarray(frames)))
    file = converted("model.tflite", "--quantize=int8", "--data=data.npz", "--target=micro")
    output, progress = capsys.readouterr()
    assert "calibrating: 100%" in progress
    assert ("6 samples" if layout == "samples" else "6 streams of 9 invocations") in output
    errors, losses = output.split("Error against the float model:")[1].split("Main causes")

    model, gaps = nnjax.tflite.load("model.tflite"), []
    for stream in frames[None, :, 0] if layout == "samples" else frames:
        results = in_micro(file.content, *(encoded([x], file.model.inputs) for x in stream))
        ys = [decoded(y, file.model.outputs) for y in results]
        gaps.append(abs(np.array(ys) - np.array(chained(model, *stream[:, None]))).max())
    assert errors.split()[:3] == ["scores", "largest", f"{max(gaps):.3g}"]
    assert len(losses.splitlines()) == 6
    assert "  frame " in losses


def test_data_that_does_not_fit(capsys):
    nnjax.tflite.export("model.tflite", lambda a, b: a + b, X, X)
    samples = np.stack([X, X])
    for arrays, message in (
        ({"a": samples}, "it has the arrays ['a'], but the inputs are ['a', 'b']"),
        ({"a": samples, "b": X}, "'b' has the shape (2, 5, 3), but must be"),
        ({"a": samples, "b": samples[:1]}, "differ in their numbers of samples"),
        ({"a": samples[:0], "b": samples[:0]}, "the data is empty"),
        ({"arr_0": samples, "arr_1": samples * np.nan}, "data[0] holds NaN"),
        (None, "Cannot read data.npz as .npz data"),
    ):
        np.savez("data.npz", **arrays) if arrays else open("data.npz", "w").close()
        assert (
            main(
                [
                    "convert",
                    "model.tflite",
                    "-o",
                    "new.tflite",
                    "--quantize=int8",
                    "--data=data.npz",
                ]
            )
            == 1
        )
        assert message in capsys.readouterr().err
    with pytest.raises(FileNotFoundError):
        nnjax.tflite.load("new.tflite")


@pytest.mark.parametrize("form", thorough("float", "hybrid", "float16"))
def test_cells_run_and_train_on_sequences_of_any_length(form):
    stack = [layer("lstm_everything"), layer("rnn", 2), layer("svdf", 4)]
    state = nnjax.zero_state(stack, 2)
    model = exported(lambda x, s: nnjax.step(stack, x, s), X[:, 0], state=state).model
    model = model if form == "float" else nnjax.tflite.quantize(model, mode=form)
    cells = model.cells()
    assert [(type(c), c.activation) for c in cells] == [(type(c), c.activation) for c in stack]
    assert (cells[0].cell_clip, cells[2].rank) == (np.float32(0.7), 2)
    assert_close(cells, stack, 0 if form == "float" else 0.01)

    gradient = jax.grad(lambda params: nnjax.stack(model.cells(params), X)[0].sum())(model.params)
    expected = jax.grad(lambda cells: nnjax.stack(cells, X)[0].sum())(cells)
    flat = [
        np.sort(np.concatenate([g.ravel() for g in jax.tree.leaves(t)]))
        for t in (gradient, expected)
    ]
    assert_close(*flat)


@pytest.mark.parametrize("name", thorough("keras2_stacked_int8"))
def test_the_cells_of_an_integer_file(name, shared_data):
    path = shared_data / "tflite-models" / "converted" / f"{name}.tflite"
    cells, floats = (nnjax.tflite.load(path, trainable=t).cells() for t in (False, True))
    assert [type(cell) for cell in cells + floats] == [nnjax.Int8LSTMParams] * 2 + [
        nnjax.LSTMParams
    ] * 2
    codes = np.int8(normal(0, 1, 20, 4) * 30)
    x = (np.float32(codes) - cells[0].input_zero_point) * np.float32(cells[0].input_scale)
    y = (np.float32(nnjax.lstm(cells[0], codes)[0]) - cells[0].output_zero_point) * cells[
        0
    ].output_scale
    assert_close(y, run(floats[0], x)[0], 0.02)


def test_weights_that_are_inputs_make_no_cell():
    params = layer("rnn")
    model = exported(lambda params, x: nnjax.rnn(params, x)[0], params, X).model
    with pytest.raises(ValueError, match=r"The weights '.*' depend on an input"):
        model.cells()
