"""The `nnjax conform` command."""

import copy
import gzip
import json
import subprocess
import sys

import helpers
import pytest

from nnjax._cli import main
from nnjax._conform import json_cases

SPEC = """# Größe
x, y = Input("x", "TENSOR_FLOAT32", "{3}"), Output("y", "TENSOR_FLOAT32", "{2}")
i = Output("i", "TENSOR_INT32", "{2}")
Model().Operation("TOPK_V2", x, 2).To(y, i)
Example({x: [1, 5, 3], y: [5, 3], i: [1, 2]}).AddRelaxed().DisableLifeTimeVariation()
"""


def operand(kind, dimensions, lifetime, data):
    fixed = {"name": "v", "scale": 0.0, "zero_point": 0, "channel_quant": None, "ignored": False}
    return {"type": kind, "dimensions": dimensions, "lifetime": lifetime, "data": data, **fixed}


CASE = {
    "name": "double",
    "relaxed": False,
    "expect_failure": False,
    "operands": [
        operand("TENSOR_FLOAT32", [2], "SUBGRAPH_INPUT", [1, 2]),
        operand("INT32", [], "CONSTANT_COPY", [0]),
        operand("TENSOR_FLOAT32", [2], "SUBGRAPH_OUTPUT", [2, 4]),
    ],
    "operations": [{"type": "ADD", "inputs": [0, 0, 1], "outputs": [2]}],
    "inputs": [0],
    "outputs": [2],
}


def document(*cases):
    return json.dumps({"format": "nnapi-cases/1", "cases": cases}, indent=1).encode()


def with_operand(index, **changes):
    case = copy.deepcopy(CASE)
    case["operands"][index] |= changes
    return case


@pytest.fixture
def conform(tmp_path, capsys):
    """Writes files into a folder, and runs the command on it."""

    def conform(files, *options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        status = main(["conform", str(tmp_path), *options])
        output = capsys.readouterr().out
        return status, output.splitlines()[-1], output

    return conform


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("implementation", "folder", "count"),
    [
        ("kernel", "nnapi-cases/recurrent", 259),
        ("kernel", "reference", 69),
        ("scan", "reference", 69),
        pytest.param("scan", "nnapi-cases/recurrent", 259, marks=pytest.mark.exhaustive),
    ],
    indirect=["implementation"],
)
@pytest.mark.optimized
def test_aosps_cases(implementation, folder, count, shared_data, capsys):
    assert main(["conform", str(shared_data / folder)]) == 0
    assert capsys.readouterr().out == f"{count} passed, 0 failed, 0 skipped\n"


@pytest.mark.thorough
@pytest.mark.parametrize("part", [0, 1, 3, 4, *helpers.exhaustive(2, 5, 6, 7)])
def test_aosps_cases_for_the_other_operations(part, shared_data, capsys):
    files = sorted((shared_data / "nnapi-cases" / "glue").iterdir())
    assert len(files) == 227
    assert main(["conform", *map(str, files[part::8])]) == 0
    assert capsys.readouterr().out.endswith(" passed, 0 failed, 0 skipped\n")


def test_files_as_people_save_them(conform, compilations):
    files = {
        "a b é.mod.py": b"\xef\xbb\xbf" + SPEC.replace("\n", "\r\n").encode(),
        "b.json": b"\xef\xbb\xbf" + document(CASE).replace(b"\n", b"\r\n"),
        "c.json.gz": gzip.compress(document(CASE)),
    }
    assert conform(files)[:2] == (0, "4 passed, 0 failed, 0 skipped")
    assert len(compilations) <= 3, "unknown output shapes reuse the compiled function"


def test_suffixes_in_any_case(conform):
    files = {"spec.mod.PY": SPEC, "B.JSON": document(CASE | {"expect_failure": True})}
    assert conform(files)[:2] == (1, "2 passed, 1 failed, 0 skipped")


def test_one_altered_value_fails(conform):
    status, summary, output = conform({"a.mod.py": SPEC.replace("y: [5, 3]", "y: [5, 3.001]")})
    assert (status, summary) == (1, "1 passed, 1 failed, 0 skipped")
    assert "a.mod.py: a\n    output 0 (y) differs in 1 of 2 elements" in output
    assert "The worst is [1]: got 3, expected 3.00099993, tolerance 1e-05 + 5.96e-07" in output


def test_an_index_that_is_off_by_one_fails(conform):
    assert conform({"a.mod.py": SPEC.replace("[1, 2]", "[1, 1]")})[1].startswith(
        "0 passed, 2 failed"
    )


def test_filters_skips_and_expected_failures(conform):
    unknown = CASE | {"name": "new", "operations": [{"type": "X\x1b", "inputs": [], "outputs": []}]}
    refused = with_operand(1, data=[9]) | {"name": "refused", "expect_failure": True}
    accepted = CASE | {"name": "accepted", "expect_failure": True}
    files = {"a.json": document(CASE, unknown, refused, accepted)}
    status, summary, output = conform(files)
    assert (status, summary) == (1, "2 passed, 1 failed, 1 skipped")
    assert "SKIPPED 1 with X\\x1b" in output
    assert conform(files, "-k", "dou", "-k", "ref")[:2] == (0, "2 passed, 0 failed, 0 skipped")
    assert conform(files, "-k", "new")[:2] == (1, "0 passed, 0 failed, 1 skipped")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated, or not JSON"),
        (b"[" * 10**5, "truncated, or not JSON"),
        (gzip.compress(document(CASE), mtime=0)[:-20], "gzip data is truncated"),
        (gzip.compress(b" " * 2**21, mtime=0), "over the limit of 1 MiB"),
        (b"[]", "the file must be an object"),
        (b'{"format": "other/2"}', "its format is 'other/2'"),
        (document(), "it holds no cases"),
        (document({"name": "x"}), "case 0 has no 'operands'"),
        (document(CASE | {"inputs": ["0"]}), "'inputs' of case 0 must hold integers"),
        (document(CASE | {"outputs": [7]}), "There is no operand 7"),
        (document(with_operand(0, type="REAL")), "'REAL' is no operand type"),
        (document(with_operand(0, data=["a"])), "data of operand 0 of case 0 must be numbers"),
        (document(with_operand(0, data=[1, [2]])), "must be flat"),
        (document(with_operand(0, dimensions=[1] * 70 + [2])), "has rank 71"),
        (document(with_operand(0, scale=10**400)), "has the scale inf"),
        (document(with_operand(1, lifetime="NO_VALUE")), "NO_VALUE, but has data"),
        (document(with_operand(1, data=[2**31])), "does not fit in a INT32"),
        (document(with_operand(2, data=[2])), "has 2 elements, but the case expects 1"),
        (document(with_operand(2, dimensions=[10**5] * 2)), "over the limit of 67,108,864"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_the_run_goes_on(content, cause, conform, monkeypatch):
    monkeypatch.setattr(json_cases, "MAX_FILE_BYTES", 2**20)
    status, summary, output = conform({"bad.json.gz": content, "good.json": document(CASE)})
    assert (status, summary) == (1, "1 passed, 1 failed, 0 skipped")
    assert "bad.json.gz" in output
    assert cause in output


def test_missing_paths_and_empty_folders_fail(conform, tmp_path, capsys):
    assert "the folder holds no file" in conform({})[2]
    assert main(["conform", str(tmp_path / "absent.mod.py")]) == 1
    assert "absent.mod.py\n    cannot be read: No such file" in capsys.readouterr().out


def test_progress_shows_on_a_terminal(tmp_path, capsys, monkeypatch):
    (tmp_path / "a.json").write_bytes(document(CASE))
    for terminal in False, True:
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        main(["conform", str(tmp_path)])
        assert ("[1/1] 1 passed" in capsys.readouterr().err) == terminal


@pytest.mark.thorough
def test_help_warns_that_a_spec_is_code():
    command = [sys.executable, "-m", "nnjax", "conform", "--help"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "running it runs its code" in " ".join(text.split())
