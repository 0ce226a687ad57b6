"""Files that are damaged, too large, or use what nnjax lacks; and external data."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import is_thorough, normal, sweep
from onnx import helper, parser
from onnx_models import IR_VERSION, assert_same, check, in_runtime, loaded, one_node, parsed

import nnjax
from nnjax.onnx import _file

pytestmark = pytest.mark.usefixtures("in_a_folder")

X, W = normal(0, 2, 3), normal(1, 3, 4)


def product():
    return one_node("MatMul", [X, W])[0]


def test_one_error_lists_all_that_is_lacking():
    message = parsed(
        """g (float[2] x, string[1] words, seq(float[2]) items, bool which) => (float[2] y) {
            a = Det(x)  b = Det(x)  c = com.microsoft.FusedConv(x, x)  d = Cast<to = 17>(x)
            e = Pad<mode = "mirror">(x, x)  f = Relu<slope = 1>(x)
            y = If(which) <then_branch = t () => (float[2] g) { g = RandomNormalLike(x) },
                else_branch = e () => (float[2] h) { h = Identity(x) }>
        }""",
        z=np.complex64([1]),
    )
    with pytest.raises(ValueError, match="it uses what nnjax lacks") as raised:
        loaded(message)
    assert str(raised.value).split("\n  ")[1:] == [
        "Det (2 times)",
        "FusedConv, of the domain com.microsoft",
        "Cast to float8e4m3fn",
        "Pad with mode='mirror'",
        "Relu with the attribute slope",
        "RandomNormalLike",
        "a tensor of complex64",
        "the input 'words', which holds string",
        "the input 'items', which is no tensor but has the sequence type",
    ]


@pytest.mark.parametrize(
    ("opset", "error"),
    [(6, "Add as in opset 6: nnjax takes 9 to"), (999, "opset 999.*upgrade onnx")],
)
def test_opsets_out_of_range(opset, error):
    with pytest.raises(ValueError, match=error):
        loaded(one_node("Add", [X, X], opset=opset)[0])


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "it is empty"),
        (b"hello, world", "it is no ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (product().SerializeToString()[:-30], "truncated"),
    ],
    ids=range(4),
)
def test_what_is_no_model(content, error):
    Path("model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot load model.onnx: .*{error}"):
        nnjax.onnx.load("model.onnx")


@pytest.mark.parametrize(
    ("nodes", "error"),
    [
        ("y = Add(x, nothing)", "nothing gives the value 'nothing'"),
        ("y = Add(x, a)  a = Neg(y)", "depends on its own output"),
        ("y = Neg(x)  y = Abs(x)", "the name 'y' is given twice"),
        ("y = Add(x)", "has 1 inputs"),
        ('y = Add(x, "")', "lacks its input B"),
        ("y = Concat(x, x)", "lacks its attribute axis"),
        ("y = Concat<axis = 0.5>(x, x)", "the wrong type for its attribute axis"),
        ("y = Gelu(x)", "opset 18 has no Gelu"),
        ("y = Transpose<perm = [3]>(x)", r"the Transpose node 'y' cannot take float32\[2\]"),
        ("s = Constant<value_ints = [99999, 99999]>()  y = ConstantOfShape(s)", r"2\^31 elements"),
        ("s = Constant<value_ints = [9999999999]>()  y = Tile(x, s)", r"2\^31 elements"),
    ],
)
def test_a_damaged_graph(nodes, error):
    with pytest.raises(ValueError, match=error):
        loaded(parsed(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


@pytest.mark.parametrize("sizes", [[3, 5], [-1, 4], [2**40, 2**20]])
def test_a_tensor_that_its_data_does_not_fill(sizes):
    message = product()
    message.graph.initializer[0].dims[:] = sizes
    with pytest.raises(ValueError, match="the data of the tensor 'in1' does not fill"):
        loaded(message)


def test_changed_bytes_give_a_model_or_a_value_error():
    content, rng, refused = recurrent_file(), np.random.default_rng(0), 0
    for _ in range(1000 if is_thorough() else 60):
        changed = bytearray(content)
        changed[rng.integers(len(content))] = rng.integers(256)
        Path("model.onnx").write_bytes(changed)
        try:
            nnjax.onnx.load("model.onnx")
        except ValueError:
            refused += 1
    assert refused > 20


def recurrent_file():
    text = """g (float[3, 1, 1] x, bool c) => (float[3, 1, 1] y) {
        a = RNN<hidden_size = 1, activations = ["Relu"]>(x, w, w)
        axis = Constant<value = int64[1] {1}>()
        y = If(c) <then_branch = t () => (float[3, 1, 1] b) { b = Squeeze(a, axis) },
            else_branch = e () => (float[3, 1, 1] d) { d = Cast<to = 1>(x) }>
    }"""
    return parsed(text, w=normal(0, 1, 1, 1)).SerializeToString()


def test_nodes_may_be_out_of_order_and_unused_ones_do_not_run():
    check(parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(a)  a = Abs(x) }"), X)
    model = loaded(parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x)  a = NonZero(x) }"))
    assert_same(model({}, X)[0], [-X])


def test_initializers_that_are_listed_as_inputs_are_weights():
    message = product()
    message.graph.input.append(helper.make_tensor_value_info("in1", 1, W.shape))
    model = check(message, X)
    assert (list(model.inputs), list(model.params)) == (["in0"], ["in1"])


def nested(depth):
    text = "y0 = Neg(x)"
    for i in range(depth):
        otherwise = f"e () => (float z{i}) {{ z{i} = Abs(x) }}"
        then = f"t () => (float y{i}) {{ {text} }}"
        text = f"y{i + 1} = If(c) <then_branch = {then}, else_branch = {otherwise}>"
    return parsed(f"g (float x, bool c) => (float y{depth}) {{ {text} }}")


def test_the_limit_of_nesting():
    assert loaded(nested(16), constants={"c": True})({}, 1.0)[0][0] == -1
    with pytest.raises(ValueError, match="nest more than 16 deep"):
        loaded(nested(17))


def with_functions(*bodies):
    """Each may call the one before it."""
    imports = 'opset_import: ["": 18, "own": 1]'
    main = f"g (float[2, 3] x) => (float[2, 3] y) {{ y = own.f{len(bodies) - 1}(x) }}"
    functions = (
        f'<domain: "own", {imports}> f{i} (a) => (b) {{ {body} }}' for i, body in enumerate(bodies)
    )
    return parser.parse_model(
        "\n".join([f"<ir_version: {IR_VERSION}, {imports}>", main, *functions])
    )


def test_local_functions():
    check(with_functions("b = Tanh(a)", "c = own.f0(a)  b = own.f0(c)"), X)
    with pytest.raises(ValueError, match="nest more than 16 deep"):
        loaded(with_functions("b = own.f0(a)"))
    calls = (" ".join(f"{name} = own.f{i}(a)" for name in "bcdefghijk") for i in range(12))
    with pytest.raises(ValueError, match="more than 200,000 nodes"):
        loaded(with_functions("b = Tanh(a)", *calls))


def test_the_limit_of_size():
    with open("model.onnx", "wb") as file:
        file.truncate(_file.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="2 GiB or more"):
        nnjax.onnx.load("model.onnx")


HUGE = {
    "range": "b = Range(zero, n, one)",
    "cast": "a = ConstantOfShape(sizes)  b = Cast<to = 6>(a)",
    "window": "b = HannWindow(n)",
    "tile": "a = Unsqueeze(one, zero)  m = Unsqueeze(n, zero)  b = Tile(a, m)",
    "eye": "a = ConstantOfShape(sizes)  b = EyeLike(a)",
    "many": " ".join(f"b{i} = Range(zero, large, one)" for i in range(100))
    + f" b = Concat<axis = 0>({', '.join(f'b{i}' for i in range(100))})",
    "pool": "b = MaxPool<kernel_shape = [9999], dilations = [2], pads = [9998, 9998]>(x)",
}


@pytest.mark.parametrize("name", sweep(HUGE, "range", "cast"))
def test_loading_computes_no_large_tensor(name):
    text = f"g (float[1, 1, 1] x) => (float y) {{ {HUGE[name]}  y = Cast<to = 1>(b) }}"
    numbers = {"zero": 0, "one": 1, "large": 2**22, "n": 2**28, "sizes": [2**14] * 2}
    tracemalloc.start()
    loaded(parsed(text, **numbers))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**29


def external(location, sizes=W.shape, **entries):
    """Writes folder/model.onnx."""
    message = product()
    tensor = message.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location, tensor.dims[:] = tensor.EXTERNAL, sizes
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    os.makedirs("folder", exist_ok=True)
    Path("folder/model.onnx").write_bytes(message.SerializeToString())
    return "folder/model.onnx"


def test_external_data_is_read_from_beside_the_file_and_saved_inside_it():
    os.mkdir("folder")
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(product(), "folder/model.onnx", **options)
    Path("weights.bin").write_bytes(bytes(W.nbytes))
    model = nnjax.onnx.load("folder/model.onnx")
    model.save("tuned.onnx", model.params)
    assert_same([*model(model.params, X)[0], *in_runtime("tuned.onnx", X)], [X @ W] * 2)


def test_external_data_at_an_offset():
    path = external("weights.bin", offset=3, length=W.nbytes)
    Path("folder/weights.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    np.testing.assert_array_equal(nnjax.onnx.load(path).params["in1"], W)


@pytest.mark.parametrize(
    "location", ["../secret", "{}/secret", "link", "up/secret", "../folder2/secret"]
)
def test_external_data_is_read_from_nowhere_else(location, tmp_path):
    path = external(location.format(tmp_path))
    os.mkdir("folder2")
    for name in "secret", "folder2/secret":
        Path(name).write_bytes(W.tobytes())
    os.symlink("../secret", "folder/link")
    os.symlink("..", "folder/up")
    with pytest.raises(ValueError, match="is outside the model's folder"):
        nnjax.onnx.load(path)


@pytest.mark.parametrize(
    ("location", "options", "error"),
    [
        ("missing.bin", {}, "'missing.bin' is not beside it"),
        ("loop/../link", {}, "is not beside it"),
        pytest.param("x" * 5000, {}, "is not beside it", id="long"),
        ("pipe", {}, "'pipe' is not beside it"),
        ("weights.bin", {"offset": 1}, "ends before the tensor 'in1' does"),
        ("weights.bin", {"offset": -1}, "no proper place"),
        ("weights.bin", {"length": 4}, "no proper place"),
        ("weights.bin", {"sizes": [2**20, 2**20]}, "2 GiB or more"),
    ],
)
def test_damaged_external_data(location, options, error):
    path = external(location, **options)
    Path("folder/weights.bin").write_bytes(W.tobytes())
    os.mkfifo("folder/pipe")
    Path("secret").write_bytes(W.tobytes())
    os.symlink("../secret", "folder/link")
    os.symlink("loop", "folder/loop")
    with pytest.raises(ValueError, match=error):
        nnjax.onnx.load(path)
