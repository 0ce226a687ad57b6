"""AOSP's `.mod.py` language."""

import textwrap

import numpy as np
import pytest

from nnjax._conform import json_cases, spec
from nnjax._conform.case import CaseError


@pytest.fixture
def read(tmp_path):
    def read(source):
        (path := tmp_path / "t.v2.mod.py").write_text(textwrap.dedent(source))
        return {case.name: case for case in spec.read(path)}

    return read


def operands(case):
    return {operand.name: operand for operand in case.operands}


def plain(case):
    """In a form that `==` compares. Generated names and the order of operations are free."""
    listed = [
        operand._replace(
            name="",
            scale=np.float32(operand.scale),
            data=None if operand.data is None else operand.data.tolist(),
        )
        for operand in case.operands
    ]
    return case._replace(operands=listed, operations=sorted(case.operations))


@pytest.mark.parametrize("stem", ["topk_v2", "bidirectional_sequence_rnn"])
def test_specs_give_the_cases_that_aosps_generator_gave(stem, shared_data):
    ours = spec.read(shared_data / "reference" / f"{stem}.mod.py")
    theirs = json_cases.read(shared_data / f"nnapi-cases/recurrent/V1_2__{stem}.json.gz")
    assert list(map(plain, ours)) == list(map(plain, theirs))


def test_operands_and_plain_values(read):
    (case,) = read("""
        x = Input("x", "TENSOR_QUANT8_ASYMM", "{1, 2}, 0.5f, 128")
        again = Input("x", ["TENSOR_INT32", [2], 0.25])
        absent = Parameter("absent", ("TENSOR_FLOAT32", [0]), None)
        channels = SymmPerChannelQuantParams(channelDim=0, scales=[0.5])
        w = Parameter("w", "TENSOR_QUANT8_SYMM_PER_CHANNEL", "{1}", 3, extraParams=channels)
        y, z = Output("y", "INT32", ""), IgnoredOutput("z", ("BOOL", []))
        t = Internal("t", "BOOL", "{}")
        Configuration.use_shm_for_weights = True
        model = Model("m").Operation("A", again, x, True, 1, 1.5, [], [1, 2.5], absent, w)
        model.To([t, z])
        model.Operation("B", t, Model()).To(y).IdentifyInputs(again, x).IntroducedIn("V1_3")
        import copy
        feed = {copy.deepcopy(x): [1.9, 2], again: [], y: 7}
        Example(feed, model=model.RelaxedExecution(True), name="e").ExpectFailure()
        Example.SetVersion("V1_0", "t_m_e")
    """).values()
    assert case[:3] == ("t_m_e", True, True)
    assert (case.inputs, case.outputs) == ((0, 1), (10, 12))
    assert [(o.name, o.type.name) for o in case.operands[:7]] == [
        ("x1", "TENSOR_INT32"),
        ("x", "TENSOR_QUANT8_ASYMM"),
        ("param", "BOOL"),
        ("param1", "INT32"),
        ("param2", "FLOAT32"),
        ("param3", "TENSOR_INT32"),
        ("param4", "TENSOR_FLOAT32"),
    ]
    found = operands(case)
    assert (*found["x"][2:5], found["x"].data.tolist()) == ((1, 2), 0.5, 128, [1, 2])
    assert (found["absent"].constant, found["absent"].data) == (True, None)
    assert (found["w"].channel_quant, found["z"].ignored) == ((0, [0.5]), True)


ONE_ADD = """
x, y = Input("x", ("TENSOR_FLOAT32", [4])), Output("y", ("TENSOR_FLOAT32", [4]))
w, act = Parameter("w", ("TENSOR_FLOAT32", [1]), [0.75]), Int32Scalar("act", 0)
Model().Operation("ADD", x, w, act).To(y)
feed = {x: [-2, 0.25, 0.75, 300], y: [-1.25, 1, 1.5, 300.75]}
"""


def test_groups_multiply_and_lifetime_variations_follow(read):
    cases = read(ONE_ADD + 'Example(feed).AddVariations("relaxed", "float16")')
    tensors, internal = "_all_tensors_as_inputs", "_all_inputs_as_internal"
    tails = "", internal, tensors, tensors + internal
    assert list(cases) == [
        f"t{base}{tail}" for base in ("", "_relaxed", "_float16") for tail in tails
    ]
    last = cases[f"t_float16{tensors}{internal}"]
    assert [last.operands[i].name[:5] for i in last.inputs] == ["x_new", "w_new"]
    assert {operand.type.name for operand in last.operands} == {"TENSOR_FLOAT16", "INT32"}
    assert "t" + internal not in read(ONE_ADD + "x.ShouldNeverBeInternal(); Example(feed)")


def test_examples_without_variations_merge(read):
    source = "Example(feed).DisableLifeTimeVariation(); Example((feed, feed))"
    assert list(read(ONE_ADD + source)) == ["t", "t_2"]


def test_a_feed_may_be_changed_for_the_next_example(read):
    cases = read(ONE_ADD + "Example(feed); feed[x] = [0] * 4; Example(feed, name='b')")
    assert [cases[name].operands[0].data[0] for name in ("t", "t_b")] == [-2, 0]


def test_retyping_and_activations(read):
    cases = read(f"""{ONE_ADD}
channels = SymmPerChannelQuantParams(0, [0.001], hide=True)
chosen = DataTypeConverter().Identify(
    {{x: ("TENSOR_INT32", 0.25), w: ("TENSOR_QUANT8_SYMM_PER_CHANNEL", 0, 0, channels)}})
quant8 = DataTypeConverter("quant8", scale=0.5, zeroPoint=3)
example = Example(feed).AddVariations(quant8, chosen, "int32", includeDefault=False)
example.AddAllActivations(y, act).DisableLifeTimeVariation()
Example(feed).AddVariations(AllOutputsAsInternalCoverter(name="out"), includeDefault=False)
""")

    def data(case, name):
        return operands(cases[case])[name].data.tolist()

    assert data("t_quant8_none", "x") == [0, 4, 4, 255]  # halves go to even
    assert (data("t_quant8_relu6", "y"), data("t_quant8_relu6", "act")) == ([3, 5, 6, 15], [3])
    assert data("t_channelQuant8_relu1", "x") == [-8, 1, 3, 1200]
    assert data("t_channelQuant8_relu1", "w") == [127]
    assert operands(cases["t_channelQuant8_relu1"])["w"].channel_quant is None
    assert data("t_channelQuant8_relu1", "y") == [-1, 1, 1, 1]
    assert data("t_int32_relu", "y") == [0, 1, 2, 301]
    assert cases["t_out"].operations[1] == ("ADD", (3, 4, 5), cases["t_out"].outputs)


AXES = """
x, y = Input("x", ("TENSOR_FLOAT32", {0})), Output("y", ("TENSOR_FLOAT32", {0}))
axis, layout = Int32Scalar("axis", 1), BoolScalar("layout", False)
sizes = Int32Vector("v", [1, 2, 3, 4])
Model().Operation("OP", x, axis, layout, sizes).To(y)
example = Example({{x: list(range(24)), y: list(range(24))}}).DisableLifeTimeVariation()
"""


def test_layouts(read):
    cases = read(AXES.format([1, 2, 3, 4]) + "example.AddNchw(x, layout, sizes)")
    assert list(cases) == ["t_nhwc", "t_nchw"]
    x, _, layout, sizes, y = cases["t_nchw"].operands
    assert (x.dimensions, y.dimensions) == ((1, 4, 2, 3), (1, 2, 3, 4))
    assert (x.data[:3].tolist(), layout.data[0], sizes.data.tolist()) == (
        [0, 4, 8],
        1,
        [1, 4, 2, 3],
    )


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("AddAxis([0, -1], ", ["", "3_axis0", "3_axis2_neg"]),
        ("AddDims(2, ", ["", "2_axis0"]),
        ("AddAllPositiveAxis(", ["3_axis0", "3_axis1", "3_axis2"]),
        ("AddAllAxis(", [f"3_axis{p}{neg}" for neg in ("_neg", "") for p in range(3)]),
        ("AddAllDims(", ["3_axis1", "2_axis0", "1_axis0"]),
        ("AddAllDimsAndPositiveAxis(", [f"{r}_axis{p}" for r in (3, 2, 1) for p in range(r)]),
        (
            "AddAllDimsAndAxis(",
            [f"{r}_axis{p}{neg}" for r in (3, 2, 1) for p in range(r) for neg in ("", "_neg")],
        ),
    ],
)
def test_axis_variations_keep_the_axis(method, names, read):
    cases = read(AXES.format([2, 3, 4]) + f"example.{method}x, y, axis)")
    assert list(cases) == [f"t_dim{name}" if name else "t" for name in names]
    for case in cases.values():
        x, axis = case.operands[:2]
        rows = np.moveaxis(x.data.reshape(x.dimensions), axis.data[0], -1).reshape(-1, 3)
        assert rows[0].tolist() == [0, 4, 8]
        assert (axis.data[0] < 0) == case.name.endswith("_neg")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        ("raise SystemExit(0)", "line 1: SystemExit"),
        (ONE_ADD + "Model().Operation(x, x)", "needs the operation's name"),
        (ONE_ADD + "Example(feed).AddRelu(Int32Scalar('a', 0))", "a, which is not in the model"),
        ("x = (", "SyntaxError"),
        (ONE_ADD + "Example({x: [0] * 4})", "no data for the output y"),
        (ONE_ADD + "Example(feed).AddVariations('fast')", "line 6: 'fast' is no variation"),
        ("IgnoredOutput('y', ('TENSOR_INT32', [10**6] * 2))", "y has the dimensions .* over the"),
    ],
)
def test_a_faulty_spec_is_reported_with_its_cause(source, message, read):
    with pytest.raises(CaseError, match=message):
        read(source)
