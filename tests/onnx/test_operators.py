"""Attributes drawn at random, and older opsets, which ONNX's own suite hardly covers."""

import jax
import numpy as np
import pytest
from helpers import normal, sweep
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, check, check_gradient, loaded, one_node, parsed

X = normal(0, 2, 4, 7, 6)
AUTO_PADS = st.sampled_from(["NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])


def checked(kind, inputs, **options):
    message, fed = one_node(kind, inputs, **options)
    return check(message, *fed, atol=2e-5), fed


def sizes(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def windows(draw):
    rank, auto_pad = draw(st.integers(1, 2)), draw(AUTO_PADS)
    found = {"kernel_shape": draw(sizes(rank, 2, 3)), "strides": draw(sizes(rank, 1, 2))}
    if auto_pad == "NOTSET":
        found |= {"pads": draw(sizes(2 * rank, 0, 1)), "dilations": draw(sizes(rank, 1, 2))}
    return X if rank == 2 else X[..., 0], found | {"auto_pad": auto_pad}


@pytest.mark.parametrize("kind", sweep(["Conv", "ConvTranspose"], "ConvTranspose"))
@given(windows(), st.sampled_from([1, 2, 4]), st.booleans())
def test_convolutions(kind, window, group, extra):
    x, attributes = window
    channels = (8, 4 // group) if kind == "Conv" else (4, 8 // group)
    if kind == "ConvTranspose" and extra and attributes["auto_pad"] == "NOTSET":
        attributes |= {"output_padding": [stride - 1 for stride in attributes["strides"]]}
    w = normal(1, *channels, *attributes["kernel_shape"])
    checked(kind, [x, w, normal(2, 8)], group=group, **attributes)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_pooling(kind, window, ceil_mode, flag):
    x, attributes = window
    own = {"MaxPool": {"outputs": 1 + flag}, "AveragePool": {"count_include_pad": flag}}
    checked(kind, [x], opset=19, ceil_mode=ceil_mode, **attributes, **own.get(kind, {}))


ENDS = st.integers(-9, 9) | st.sampled_from([-(2**63), 2**63 - 1])


@given(ENDS, ENDS, st.sampled_from([-3, -1, 1, 2]), st.integers(-2, 2))
def test_slices(start, end, step, axis):
    checked("Slice", [X, [start], [end], [axis], [step]])


def _every(*spans):
    return np.stack(np.meshgrid(*spans, indexing="ij"), -1)


OLDER = {
    "softmax_flattens": ("Softmax", [X], {"axis": 2, "opset": 11}),
    "log_softmax_flattens": ("LogSoftmax", [X], {"opset": 9}),
    "slice_attributes": (
        "Slice",
        [X],
        {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3], "opset": 9},
    ),
    "pad_attributes": ("Pad", [X], {"pads": [0, 0, 1, -1, 0, 0, 2, 0], "value": 1.5, "opset": 10}),
    "reflect_and_crop": ("Pad", [X, [0, 0, 2, -1, 0, 0, 3, 1]], {"mode": "reflect"}),
    "clip_attributes": ("Clip", [X], {"min": -0.5, "opset": 9}),
    "top_k_attribute": ("TopK", [X], {"k": 2, "axis": 2, "outputs": 2, "opset": 9}),
    "split_attribute": ("Split", [X], {"split": [1, 3], "axis": 1, "outputs": 2, "opset": 11}),
    "squeeze_attribute": ("Squeeze", [X[:1, :1]], {"axes": [1], "opset": 11}),
    "sum_attribute": ("ReduceSum", [X], {"axes": [1, -1], "keepdims": 0, "opset": 11}),
    "unchanged_since_opset_7": ("Add", [X, X[0]], {"opset": 7}),
    "upsample": ("Upsample", [X, np.float32([1, 1, 2, 1.5])], {"mode": "linear", "opset": 9}),
    "resize_down": ("Resize", [X, np.float32([1, 1, 0.6, 2])], {"opset": 10}),
    "dropout": ("Dropout", [X], {"ratio": 0.5, "opset": 9}),
    "integer_division": ("Div", [np.int64([-7, 7, 8]), np.int64([2, -2, 2])], {}),
    "no_upper_limit": ("Min", [np.int64([-7, 7]), np.int64(2**63 - 1)], {}),
    "negative_base": ("Pow", [X, np.float32(3)], {}),
    "smallest_integers": (
        "TopK",
        [np.int32([3, -(2**31), 0, 0]), [3]],
        {"largest": 0, "outputs": 2},
    ),
    "scatter_block": ("ScatterND", [X, _every([1], [1, 2]), normal(1, 1, 2, 7, 6)], {}),
    "scatter_strided": ("ScatterND", [X, _every([0, 1], [1, 3]), normal(1, 2, 2, 7, 6)], {}),
    "scatter_shuffled": ("ScatterND", [X, _every([1, 0], [0, 3, 1]), normal(1, 2, 3, 7, 6)], {}),
    "transposed_with_no_padding_left": (  # on which XLA would abort
        "ConvTranspose",
        [X[:, :2, :2], normal(1, 2, 3, 3, 2)],
        {"strides": [1, 2], "pads": [0, 1, 1, 1]},
    ),
    "stft": ("STFT", [X.reshape(2, -1, 1), np.int64(5), normal(1, 16)], {}),
    "dft": ("DFT", [X[..., :2]], {"axis": 2}),
    "dilated_average": (
        "AveragePool",
        [X],
        {
            "kernel_shape": [2, 2],
            "strides": [3, 3],
            "dilations": [2, 2],
            "ceil_mode": 1,
            "count_include_pad": 1,
            "opset": 19,
        },
    ),
}


@pytest.mark.parametrize(
    "name", sweep(OLDER, "softmax_flattens", "no_upper_limit", "scatter_strided")
)
def test_a_form_that_the_suite_lacks(name):
    kind, inputs, options = OLDER[name]
    checked(kind, inputs, **options)


@pytest.mark.thorough
def test_the_layers_around_a_cell_have_gradients():
    message = parsed(
        """g (float[2, 4, 7, 6] x) => (float[2, 4, A, B] y) {
            a = Conv<group = 2>(x, w)  b = BatchNormalization(a, scale, bias, mean, variance)
            c = PRelu(b, slope)  d = ConvTranspose<group = 2, strides = [2, 2]>(c, w)
            e = MaxPool<kernel_shape = [2, 2], dilations = [2, 1]>(d)
            f = AveragePool<kernel_shape = [2, 2], ceil_mode = 1, strides = [2, 2]>(e)
            y = InstanceNormalization(f, scale, bias)
        }""",
        w=normal(1, 4, 2, 2, 2),
        slope=normal(2, 4, 1, 1),
        **{
            name: normal(i, 4) ** 2 + 0.5
            for i, name in enumerate(["scale", "bias", "mean", "variance"])
        },
    )
    model = check(message, X)
    assert sorted(model.params) == ["bias", "scale", "slope", "w"]
    check_gradient(model, X)


def test_an_index_out_of_range_is_an_error_if_known_and_else_gives_nan():
    table, indices = normal(0, 3, 2), np.int64([-1, 3])
    with pytest.raises(ValueError, match="the index 3 is out of range"):
        loaded(one_node("Gather", [table, indices])[0])
    model = loaded(one_node("Gather", [table, indices], given=[1])[0])
    (rows,), _ = model(model.params, indices)
    np.testing.assert_array_equal(rows, [table[-1], [np.nan] * 2])


def test_arithmetic_on_shapes_keeps_64_bits():
    message = parsed("""g (float[N] x) => (float[M] y) {
        huge = Constant<value_ints = [1099511627776]>()  size = Shape(x)
        scaled = Mul(size, huge)  end = Div(scaled, huge)  start = Constant<value_ints = [1]>()
        y = Slice(x, start, end)
    }""")
    check(message, normal(0, 5))


@pytest.mark.thorough
def test_float64_and_int64_in_x64_mode():
    x, numbers = np.float64([1, 1 + 1e-12]), np.int64([2**40, 3])
    with jax.enable_x64():
        model = loaded(one_node("Sub", [x, x[::-1]])[0])
        np.testing.assert_array_equal(model(model.params, x)[0][0], x - x[::-1])
        assert_same(loaded(one_node("Add", [numbers, numbers])[0])({}, numbers)[0], [2 * numbers])


def test_a_constant_that_needs_64_bits_is_refused_without_them():
    with pytest.raises(ValueError, match="the integer 2654435761 needs JAX's x64 mode"):
        loaded(one_node("Mul", [np.int64([1, 2]), np.int64(2654435761)])[0])


def test_long_known_vectors_stay_known():
    text = "g (float[3000] x) => (float[N] y) { kept = Equal(a, b)  y = Compress(x, kept) }"
    check(parsed(text, a=np.arange(3000) % 2, b=np.arange(3000) % 3), normal(0, 3000))


ROOTS = {
    "norm": ("y = ReduceL2<axes = [1]>(a)", lambda a: np.sqrt((a * a).sum(1))),
    "sqrt": ("b = Mul(a, a)  y = Sqrt(b)", np.abs),
    "power": ("b = Mul(a, a)  y = Pow(b, third)", lambda a: (a * a) ** (1 / 3)),
}


@pytest.mark.parametrize("name", sweep(ROOTS, "norm"))
def test_a_row_of_padding_adds_nothing_to_the_gradient_of_a_root(name):
    (nodes, f), w = ROOTS[name], normal(1, 3, 4)
    text = f"g (float[2, 3] x) => (float[2, N] y) {{ a = MatMul(x, w)  {nodes} }}"
    model, x = loaded(parsed(text, 17, w=w, third=np.float32(1 / 3))), normal(0, 2, 3)
    x[1] = 0
    gradient = jax.jit(jax.grad(lambda params: model(params, x)[0][0].sum()))(model.params)
    steps = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    expected = [(f(x @ (w + d)) - f(x @ (w - d))).sum() / 2e-6 for d in steps]
    np.testing.assert_allclose(gradient["w"].ravel(), expected, 1e-4)
