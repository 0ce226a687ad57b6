"""Values that a loaded operator must give at its edges, and indices out of range."""

import jax
import numpy as np
import pytest
from helpers import assert_close, normal
from tflite_models import Builder, Tensor, chained, given, litert, one_operator, options, result

from nnjax._cli import main

ONES, TEN, TABLE = (
    given(np.ones((1, 2), np.float32)),
    np.arange(10, dtype=np.float32),
    normal(0, 3, 2),
)
W = Tensor(np.int8([[3, 4]]), 0.5)
OFFSET = options("StridedSlice", offset=True)
SMALL, LARGE = given(np.int8([1, 9]), 0.5), given(np.int8([4, 2]), 2.0)

CASES = {
    "hybrid weights as an input": (
        [[3.5]],
        "FULLY_CONNECTED",
        [ONES, W._replace(role="input"), None],
    ),
    "a bias of one row": ([[4.5]], "FULLY_CONNECTED", [ONES, W, np.float32([[1]])]),
    "int32 codes": (
        [10, -20, 100],
        "QUANTIZE",
        [given([100, -200, 1000], 0.01)],
        [result("int8", 0.1)],
    ),
    "a scale for each channel": (
        [[2, 10]],
        "QUANTIZE",
        [ONES],
        [result("int8", [0.5, 0.1], 0, 1, shape=(1, 2))],
    ),
    "an offset from the end": (
        [7, 8, 9],
        "STRIDED_SLICE",
        [given(TEN), [-3], [3], [1]],
        None,
        OFFSET,
    ),
    "an offset from a computed beginning": (
        [4, 5, 6],
        "STRIDED_SLICE",
        [given(TEN), given([4]), [3], [1]],
        None,
        OFFSET,
    ),
    "int32 sums": (
        [[11]],
        "BATCH_MATMUL",
        [given(np.int8([[1, 2]]), 0.5), Tensor(np.int8([[3], [4]]), 0.25)],
        [result("int32", 1.0)],
        options("BatchMatMul"),
    ),
    "a cast of codes": ([3, 4], "CAST", [Tensor(np.int8([3, 4]), 0.5, 1)]),
    "a maximum of codes": ([4, 9], "MAXIMUM", [SMALL, LARGE], [result("int8", 0.1)]),
    "a choice of codes": (
        [1, 2],
        "SELECT_V2",
        [np.array([True, False]), SMALL, LARGE],
        [result("int8", 0.1)],
    ),
    "a softmax at nearly 1/256": (
        [-123, 123],
        "SOFTMAX",
        [SMALL],
        [result("int8", 0.003906, -128)],
        options("Softmax", beta=1.0),
    ),
}


def check(builder, expected, folder):
    assert_close(chained(builder.load(folder), builder.feeds)[0][:1], [np.array(expected)])
    assert_close(litert(builder.content(), builder.feeds)[0][:1], [np.array(expected)])


@pytest.mark.parametrize("case", CASES)
def test_the_right_value(case, tmp_path):
    expected, kind, inputs, *rest = CASES[case]
    rest = rest or [None, options("FullyConnected") if kind == "FULLY_CONNECTED" else None]
    check(one_operator(kind, inputs, *rest), expected, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_hybrid_weights_that_another_operator_moves(tied, tmp_path):
    b, codes = Builder(), [result("int8", 0.5)]
    if tied:
        w = b.tensor(W)
        rows = b.op("GATHER", [w, b.tensor(given([0]))], codes, options("Gather"))
    else:
        column = b.tensor(W._replace(value=W.value.T.copy()))
        (w,), rows = b.op("TRANSPOSE", [column, b.tensor([1, 0])], codes), []
    table = options("FullyConnected")
    b.graph.outputs = b.op("FULLY_CONNECTED", [b.tensor(ONES), w, -1], table=table) + rows
    check(b, [[3.5]], tmp_path)


OUTSIDE = {
    "GATHER": ([TABLE, given([1, -1, 3])], options("Gather")),
    "EMBEDDING_LOOKUP": ([given([1, -1, 3]), Tensor(np.int8(40 * TABLE), 0.1)], None),
    "GATHER_ND": ([TABLE, given([[1], [-1], [3]])], None),
    "SLICE": ([TABLE, given([2, 0]), [2, 2]], None),
}


@pytest.mark.parametrize("kind", OUTSIDE)
def test_an_index_out_of_range(kind, tmp_path, capsys):
    builder = one_operator(kind, OUTSIDE[kind][0], None, OUTSIDE[kind][1])
    model, good = builder.load(tmp_path), int(kind != "SLICE")
    ((y,), _) = jax.device_get(model(model.params, *builder.feeds))
    assert np.isfinite(y[:good]).all()
    assert np.isnan(y[good:]).all()

    np.save(tmp_path / "x.npy", *builder.feeds)
    files = [str(tmp_path / name) for name in ("model.tflite", "x.npy", "y.npy")]
    assert main(["run", *files[:2], "-o", files[2]]) == 1
    assert f"error: {kind} (operator 0): " in capsys.readouterr().err
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize("kind", ["GATHER", "GATHER_ND"])
def test_narrow_indices_into_a_long_table(kind, tmp_path):
    table, indices = np.arange(40_000, dtype=np.float32), given(np.int16([[5], [30_000]]))
    settings = options("Gather") if kind == "GATHER" else None
    expected = [[5], [30_000]] if kind == "GATHER" else [5, 30_000]
    check(one_operator(kind, [table, indices], None, settings), expected, tmp_path)


def test_run_takes_a_counted_loop_whose_condition_gathers(tmp_path, capsys):
    b, ints = Builder(), [result("int32")]
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    b.graph.outputs = b.op("WHILE", map(b.tensor, [0, given(0.0)]), [*ints, result()], table)[1:]
    b.start_subgraph()
    i, _ = map(b.tensor, [given(0), given(0.0)])
    entry = b.op("GATHER", [b.tensor([0, 1, 2, 3]), i], ints, options("Gather"))
    b.graph.outputs = b.op("LESS", [*entry, b.tensor(3)], [result("bool")])
    b.start_subgraph()
    i, total = map(b.tensor, [given(0), given(0.0)])
    b.graph.outputs = b.op("ADD", [i, b.tensor(1)], ints) + b.op("ADD", [total, b.tensor(1.5)])
    b.load(tmp_path)
    np.save(tmp_path / "x.npy", np.float32(0))
    assert main(["run", str(tmp_path / "model.tflite"), str(tmp_path / "x.npy")]) == 0
    assert capsys.readouterr().out.endswith("4.5\n")


def test_an_int64_constant_is_refused_without_x64_unless_it_is_a_bound(tmp_path):
    x, huge = given(np.int64([1, 2])), np.int64([2**40, 1])
    summing = one_operator("ADD", [x, huge], [result("int64")], options("Add"))
    with pytest.raises(ValueError, match="values beyond int32, which need JAX's x64 mode"):
        summing.load(tmp_path)
    with jax.enable_x64():
        assert chained(summing.load(tmp_path), summing.feeds)[0][0].tolist() == [2**40 + 1, 3]
    limiting = one_operator("MINIMUM", [x, huge], [result("int64")])
    assert chained(limiting.load(tmp_path), limiting.feeds)[0][0].tolist() == [1, 1]
    with pytest.raises(ValueError, match="values beyond int32"):
        one_operator("MAXIMUM", [x, huge], [result("int64")]).load(tmp_path)


@pytest.mark.parametrize("is_limit", [True, False])
def test_a_huge_int64_may_limit_a_loop_but_not_start_it(is_limit, tmp_path):
    b, wide, huge = Builder(), result("int64"), np.array(2**40)
    count = given(np.array(0)) if is_limit else huge
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    b.graph.outputs = b.op("WHILE", map(b.tensor, [count, huge]), [wide, wide], table)[:1]
    b.start_subgraph()
    i, limit = (b.tensor(given(np.array(0))) for _ in range(2))
    least = b.op("MINIMUM", [limit, b.tensor(np.array(3))], [wide])
    b.graph.outputs = b.op("LESS", [i, *least], [result("bool")])
    b.start_subgraph()
    i, limit = (b.tensor(given(np.array(0))) for _ in range(2))
    b.graph.outputs = [*b.op("ADD", [i, b.tensor(np.array(1))], [wide], options("Add")), limit]
    if is_limit:
        assert chained(b.load(tmp_path), [np.array(0)])[0][0] == 3
    else:
        with pytest.raises(ValueError, match="values beyond int32"):
            b.load(tmp_path)
