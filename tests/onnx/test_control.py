"""Loop, Scan and If, in the forms that exporters write them."""

import jax
import numpy as np
import pytest
from helpers import assert_close, normal, sweep
from onnx_models import (
    assert_on_kernel,
    assert_same,
    check,
    check_gradient,
    in_runtime,
    loaded,
    loss_of,
    parsed,
)

WEIGHTS = {"w": normal(1, 3, 4) / 2, "r": normal(2, 4, 4) / 2}
X = normal(0, 6, 2, 3)

# The length of x, and a zero state computed from its batch.
START = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    yes = Constant<value = bool {1}>()
    units = Constant<value_ints = [4]>()
    axis = Constant<value_ints = [0]>()
    shape = Shape(x)
    length = Gather(shape, zero)
    batch = Shape<start = 1, end = 2>(x)
    sizes = Concat<axis = 0>(batch, units)
    h0 = ConstantOfShape(sizes)
"""
CELL = "a = MatMul(frame, w) b = MatMul(h, r) c = Add(a, b) next = Tanh(c)"


def recurrence(text):
    graph = f"g (float[T, B, 3] x) => (float y, float last) {{ {START} {text} }}"
    model = parsed(graph.replace("CELL", CELL), **WEIGHTS)
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    return model


ROLLED = {
    # As tf2onnx writes a Keras layer: the body counts for itself, and has its limit handed on.
    "counter": """
        forever = Constant<value_int = 9223372036854775807>()
        starts = Less(zero, length)
        end, limit, last, y = Loop(forever, starts, zero, length, h0) <body = b
            (int64 i, bool going, int64 t, int64 n, float[B, 4] h)
            => (bool goes, int64 later, int64 same, float[B, 4] next, float[B, 4] row) {
            frame = Gather(x, t)  CELL  later = Add(t, one)  same = Identity(n)
            goes = Less(later, n)  row = Identity(next)
        }>""",
    # As TorchScript writes `for frame in x.unbind(): outputs.append(h)`.
    "append": """
        frames = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(frames)
        empty = SequenceEmpty()
        last, outputs = Loop(count, yes, h0, empty) <body = b
            (int64 i, bool going, float[B, 4] h, seq(float[B, 4]) before)
            => (bool goes, float[B, 4] next, seq(float[B, 4]) after) {
            frame = SequenceAt(frames, i)  CELL  after = SequenceInsert(before, next)
            goes = Identity(yes)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(outputs)""",
    "prepend": """
        first = SequenceConstruct(h0)
        last, outputs = Loop(length, yes, h0, first) <body = b
            (int64 i, bool going, float[B, 4] h, seq(float[B, 4]) before)
            => (bool goes, float[B, 4] next, seq(float[B, 4]) after) {
            minus = Neg(i)  t = Sub(minus, one)  frame = Gather(x, t)  CELL
            more = SequenceInsert(before, next, zero)  after = SequenceInsert(more, c, zero)
            goes = Identity(going)
        }>
        y = ConcatFromSequence<axis = 0>(outputs)""",
    "slice": """
        last, y = Loop(length, yes, h0) <body = b (int64 i, bool going, float[B, 4] h)
            => (bool goes, float[B, 4] next, float[B, 4] row) {
            later = Add(i, one)  begin = Unsqueeze(i, axis)  end = Unsqueeze(later, axis)
            part = Slice(x, begin, end, axis)  frame = Squeeze(part, axis)  CELL
            goes = Identity(going)  row = Identity(next)
        }>""",
    "write_in_place": """
        whole = Shape<end = 2>(x)  room = Concat<axis = 0>(whole, units)
        blank = ConstantOfShape(room)
        both = Constant<value_ints = [0, 1]>()
        last, y = Loop(length, yes, h0, blank) <body = b
            (int64 i, bool going, float[B, 4] h, float[T, B, 4] before)
            => (bool goes, float[B, 4] next, float[T, B, 4] after) {
            frame = Gather(x, i)  CELL  place = Unsqueeze(i, both)  row = Unsqueeze(next, axis)
            after = ScatterND(before, place, row)  goes = Identity(going)
        }>""",
    "state_in_a_sequence": """
        first = SequenceConstruct(h0, h0)
        states, y = Loop(length, yes, first) <body = b
            (int64 i, bool going, seq(float[B, 4]) before)
            => (bool goes, seq(float[B, 4]) after, float[B, 4] next) {
            h = SequenceAt(before, zero)  frame = Gather(x, i)  CELL
            rest = SequenceErase(before, zero)  after = SequenceInsert(rest, next)
            goes = Identity(going)
        }>
        last = SequenceAt(states, zero)""",
    "ends_early": """
        bound = Constant<value_float = 0.9>()
        last = Loop(length, yes, h0) <body = b (int64 i, bool going, float[B, 4] h)
            => (bool goes, float[B, 4] next) {
            frame = Gather(x, i)  CELL  most = ReduceMax<keepdims = 0>(next)
            goes = Less(most, bound)
        }>
        y = Identity(last)""",
    "scan": """
        last, y = Scan(h0, x) <num_scan_inputs = 1, scan_input_directions = [1],
            scan_output_directions = [1], scan_output_axes = [-1], body = b
            (float[B, 4] h, float[B, 3] frame) => (float[B, 4] next, float[B, 4] row) {
            CELL  row = Identity(next)
        }>""",
    "branch": """
        bound = Constant<value_float = 0.0>()
        last, y = Loop(length, yes, h0) <body = b (int64 i, bool going, float[B, 4] h)
            => (bool goes, float[B, 4] after, float[B, 4] row) {
            frame = Gather(x, i)  total = ReduceSum<keepdims = 0>(frame)
            loud = Greater(total, bound)
            after = If(loud) <then_branch = t () => (float[B, 4] next) { CELL },
                else_branch = e () => (float[B, 4] held) { held = Identity(h) }>
            goes = Identity(going)  row = Identity(after)
        }>""",
}
UNROLLED = {
    "growing_tensor": """
        last, y = Loop(length, yes, h0, h0) <body = b
            (int64 i, bool going, float[B, 4] h, float[N, 4] before)
            => (bool goes, float[B, 4] next, float[M, 4] after) {
            frame = Gather(x, i)  CELL  after = Concat<axis = 0>(before, next)
            goes = Identity(going)
        }>""",
    "growing_slice": """
        last, y = Loop(length, yes, h0) <body = b (int64 i, bool going, float[B, 4] h)
            => (bool goes, float[B, 4] next, float[B, 4] row) {
            begin = Unsqueeze(i, axis)  end = Unsqueeze(length, axis)
            part = Slice(x, begin, end, axis)  frame = ReduceSum<keepdims = 0>(part, axis)  CELL
            goes = Identity(going)  row = Identity(next)
        }>""",
    "reads_what_it_adds": """
        first = SequenceConstruct(h0)
        outputs = Loop(length, yes, first) <body = b (int64 i, bool going, seq(float[B, 4]) before)
            => (bool goes, seq(float[B, 4]) after) {
            h = SequenceAt(before, i)  frame = Gather(x, i)  CELL
            after = SequenceInsert(before, next)  goes = Identity(going)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(outputs)
        last = SequenceAt(outputs, length)""",
}
LOOPS = ROLLED | UNROLLED


@pytest.mark.parametrize("name", sweep(LOOPS, "counter", "append", "growing_slice"))
def test_a_loop_equals_the_runtime(name):
    message = recurrence(LOOPS[name])
    model = loaded(message)
    assert list(model.params) == ["w", "r"]
    assert_same(model(model.params, X)[0], in_runtime(message, X))


@pytest.mark.thorough
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_has_a_gradient(name):
    check_gradient(loaded(recurrence(LOOPS[name])), X)


@pytest.mark.parametrize("name", sweep(ROLLED, "slice"))
def test_a_long_loop_stays_one_loop_on_the_kernel(name):
    assert_on_kernel(loaded(recurrence(ROLLED[name])), normal(0, 2000, 2, 3))


def test_a_loop_of_no_steps():
    model = loaded(recurrence(ROLLED["counter"]))
    (y, last), _ = model(model.params, X[:0])
    assert y.shape == (0, 2, 4)
    np.testing.assert_array_equal(last, np.zeros((2, 4)))


def test_a_long_loop_that_must_be_unrolled_is_refused():
    model = loaded(recurrence(UNROLLED["growing_tensor"]))
    with pytest.raises(ValueError, match=r"must be unrolled, since the shape .* over 1,024 steps"):
        model(model.params, normal(0, 1025, 1, 3))


HALVING = """g (float[2] x, int64 most) => (float[2] y {rows}) {{
    yes = Constant<value = bool {{1}}>()  two = Constant<value_float = 2.0>()
    y {names} = Loop({most}, yes, x) <body = b (int64 i, bool going, float[2] a)
        => (bool goes, float[2] half {row}) {{
        half = Div(a, two)  top = ReduceMax<keepdims = 0>(half)  goes = {goes}
        copy = Identity(half)
    }}>
}}"""


def halving(most="most", goes="Greater(top, two)", stacks=False):
    parts = (", float[N, 2] rows", ", rows", ", float[2] copy") if stacks else ("", "", "")
    return parsed(HALVING.format(most=most, goes=goes, rows=parts[0], names=parts[1], row=parts[2]))


@pytest.mark.parametrize("most", ["most", '""'])
def test_a_while_loop_takes_its_count_from_values_under_jit(most):
    message = halving(most)
    model, x = loaded(message), np.float32([100, 7])
    run = jax.jit(model)
    for count in np.int64([3, 50]):
        assert_same(run(model.params, x, count)[0], in_runtime(message, x, count))


def test_a_count_that_decides_a_shape_must_be_at_hand():
    message, x = halving(goes="Identity(going)", stacks=True), np.float32([100, 7])
    for count in np.int64([3, 4]):
        model = check(message, x, count)
    with pytest.raises(ValueError, match=r"count is not known.*'most', give it in constants="):
        jax.jit(model)(model.params, x, 3)
    assert loaded(message, constants={"most": 3}).outputs["rows"].shape == (3, 2)


def test_an_endless_loop_is_refused():
    with pytest.raises(ValueError, match="runs more than 4,194,304 times"):
        loaded(halving('""', "Identity(going)"))


BRANCHES = """g (float[4] x, int64 mode) => (float[N] y) {{
    one = Constant<value_int = 1>()  chosen = Equal(mode, one)
    y = If(chosen) <then_branch = t () => (float[4] a) {{ a = Neg(x) }},
        else_branch = e () => (float[N] b) {{ b = {} }}>
}}"""


def test_a_branch_on_an_input_compiles_once(compilations):
    message, x = parsed(BRANCHES.format("Abs(x)")), normal(0, 4)
    model = loaded(message)
    for mode in np.int64([0, 1, 2]):
        assert_same(model({}, x, mode)[0], in_runtime(message, x, mode))
    assert len(compilations) == 1


def test_branches_of_different_shapes_need_the_conditions_value():
    message, x = parsed(BRANCHES.format("Concat<axis = 0>(x, x)")), normal(0, 4)
    model = loaded(message)
    for mode in np.int64([0, 1]):
        assert_same(model({}, x, mode)[0], in_runtime(message, x, mode))
    with pytest.raises(ValueError, match=r"differ in shape.*'mode', give it in constants="):
        jax.jit(model)({}, x, 1)


def test_only_the_inputs_that_must_be_known_compile_for_each_value(compilations):
    text = """g (float[4] x, int64[1] end, float gain) => (float[N] y) {
        part = Slice(x, start, end)  is_loud = Greater(gain, limit)
        y = If(is_loud) <then_branch = t () => (float[N] a) { a = Mul(part, gain) },
            else_branch = e () => (float[N] b) { b = Neg(part) }>
    }"""
    message = parsed(text, start=[0], limit=np.float32(1))
    model, x, end = loaded(message), normal(0, 4), np.int64([2])
    for gain in np.float32([0.5, 2, 3]):
        assert_same(model({}, x, end, gain)[0], in_runtime(message, x, end, gain))
    assert len(compilations) == 1


def test_a_loop_that_would_be_unrolled_may_have_no_steps():
    model = loaded(recurrence(UNROLLED["growing_tensor"]))
    np.testing.assert_array_equal(model(model.params, X[:0])[0], np.zeros((2, 2, 4)))


CONSTANT_BRANCH = """
    bound = Constant<value_float = 0.0>()  total = ReduceSum<keepdims = 0>(x)
    loud = Greater(total, bound)  frame = Gather(x, zero)  h = Identity(h0)
    y = If(loud) <then_branch = t () => (float[B, 4] next) { CELL },
        else_branch = e () => (float[B, 4] held) { held = Identity(h0) }>
    last = Identity(y)"""


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["counter", "slice", "ends_early", "branch", "constant branch"])
def test_shard_map(name):
    model = loaded(recurrence(ROLLED.get(name, CONSTANT_BRANCH)))
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    f, xs = jax.value_and_grad(loss_of(model)), np.stack([X, -X])

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    def total(params, xs):
        return jax.lax.psum(loss_of(model)(params, xs[0]), "d")

    expected = jax.tree.map(np.add, *(f(model.params, x) for x in xs))
    assert_close(jax.jit(jax.value_and_grad(total))(model.params, xs), expected)
