"""Files that cannot be loaded, and the `inspect` and `run` commands."""

import sys

import numpy as np
import pytest
from helpers import assert_close, normal
from tflite_models import given, loop_model, one_operator, options, result, schema

import nnjax
from nnjax._cli import main

X = normal(0, 2, 4)


def edited(edit, **arguments):
    builder = loop_model(**arguments)
    edit(builder.model, builder.model.subgraphs[2])
    return builder.content()


def recursive(model, body):
    model.subgraphs[0].operators[0].builtinOptions.bodySubgraphIndex = 0


BAD = {
    "it is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not a TFLite model": b"\x89HDF\r\n\x1a\n" + bytes(99),
    "truncated or damaged": loop_model().content()[:700],
    "refers to tensor 99": edited(lambda m, g: setattr(g.operators[0], "inputs", [99])),
    "refers to buffer 99": edited(lambda m, g: setattr(g.tensors[5], "buffer", 99)),
    "refers to operator code 99": edited(lambda m, g: setattr(g.operators[0], "opcodeIndex", 99)),
    "refers to subgraph 2": edited(lambda m, g: m.subgraphs.pop()),
    "its buffer has 36 bytes": edited(lambda m, g: setattr(g.tensors[5], "shape", [3, 4])),
    "over the limit of 2 GiB": edited(lambda m, g: setattr(g.tensors[6], "shape", [2**20] * 2)),
    "form a cycle": edited(lambda m, g: g.operators.reverse()),
    "call themselves": edited(recursive),
    "runs more than 4,194,304 times": loop_model(trips=2**31 - 1).content(),
    "over 4 GiB": one_operator("FILL", [[2**20, 2**20], 1.0]).content(),
}


@pytest.mark.parametrize("cause", BAD)
def test_the_error_names_the_file_and_the_cause(cause, tmp_path):
    (path := tmp_path / "bad.tflite").write_bytes(BAD[cause])
    with pytest.raises(ValueError, match=f"Cannot load .*bad.tflite: .*{cause}"):
        nnjax.tflite.load(path)


def test_corrupted_bytes_load_or_raise_value_error(tmp_path, request):
    content, path, rng = loop_model().content(), tmp_path / "bad.tflite", np.random.default_rng(0)
    outcomes = []
    for _ in range(600 if request.config.getoption("thorough") else 60):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.choice([0, 1, 2, 7, 127, 255], 2)
        path.write_bytes(damaged.tobytes())
        try:
            outcomes.append(type(nnjax.tflite.load(path)))
        except ValueError:
            outcomes.append(ValueError)
    assert set(outcomes) == {nnjax.tflite.Model, ValueError}


def with_unsupported_parts():
    b = one_operator("RFFT2D", [given(X)])
    b.graph.tensors[0].name = "x\x1b[31m"
    b.op("CUSTOM", [0])
    b.model.operatorCodes[-1].customCode = "FlexTensorListStack\n"
    b.op("FULLY_CONNECTED", [0, 0], table=options("FullyConnected", weightsFormat=1))
    b.graph.tensors[b.op("CAST", [0])[0]].type = schema.TensorType.STRING
    return b


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    with pytest.raises(ValueError, match="does not support") as caught:
        with_unsupported_parts().load(tmp_path)
    assert str(caught.value).splitlines()[1:] == [
        "  RFFT2D",
        "  custom operator FlexTensorListStack\\n",
        "  FULLY_CONNECTED with shuffled or specially quantized weights",
        "  CAST with string tensors",
    ]


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(ImportError, match=r"pip install 'nnjax\[tflite\]'"):
        nnjax.tflite.load(tmp_path / "any.tflite")


def test_inspect(tmp_path, capsys):
    path = tmp_path / "model.tflite"
    path.write_bytes(loop_model().content())
    assert main(["inspect", str(path)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for part in "Inputs: t0.9 float32[4, 1, 3]", "State: none", "SLICE 2", "Weights, 36 bytes: w":
        assert part in output
    path.write_bytes(with_unsupported_parts().content())
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert "x\\x1b[31m" in output
    assert "Unsupported:\n  RFFT2D" in output


def test_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one_operator("MAXIMUM", [given(X), given(X)], [result(shape=X.shape)]).load(tmp_path)
    np.save("a.npy", X)
    np.save("b.npy", -X.astype(np.float64))
    (tmp_path / "damaged.npy").write_bytes((tmp_path / "a.npy").read_bytes().replace(b")", b"("))
    np.savez("both.npz", **{"t0.1": -X, "t0.0": X})
    assert main(["run", "model.tflite", "a.npy", "b.npy", "-o", "y.npy"]) == 0
    assert main(["run", "model.tflite", "both.npz", "-o", "y.npz"]) == 0
    assert_close((np.load("y.npy"), np.load("y.npz")["t0.2"]), (abs(X), abs(X)))
    for arguments, message in (
        (["model.tflite", "a.npy"], "takes the inputs"),
        (["model.tflite", "model.tflite"], "Cannot read model.tflite as .npy"),
        (["model.tflite", "both.npz", "-o", "y.txt"], "y.txt must end in"),
        (["model.tflite", "damaged.npy"], "Cannot read damaged.npy"),
        (["absent.tflite"], "No such file"),
    ):
        assert main(["run", *arguments]) == 1
        assert message in capsys.readouterr().err
