import re
import shlex
import subprocess

import pytest
from c_programs import needs_a_compiler
from c_runner import STRICT
from helpers import ROOT
from onnx_models import gru_step
from tflite_models import loop_model

from nnjax._cli import main
from nnjax.onnx._operators import OPERATORS

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^nnjax ((?:convert|inspect|run) .*)", re.MULTILINE)


def run_blocks(page):
    """Runs the page's Python, and its commands that work on models, in the page's order."""
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for found in sorted([*BLOCK.finditer(text), *COMMAND.finditer(text)], key=re.Match.start):
        if found.re is COMMAND:
            assert main(shlex.split(found[1])) == 0, found[0]
        else:
            lines_above = "\n" * text.count("\n", 0, found.start(1))
            exec(compile(lines_above + found[1], page, "exec"), names)
    return names


@pytest.mark.thorough
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    for name in "torch", "keras":
        if f"import {name}" in text:
            pytest.importorskip(name, reason="needs the frameworks extra")
    if re.search(r"import .*\bnnx\b", text):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(loop_model().content())
    (tmp_path / "model.onnx").write_bytes(gru_step().SerializeToString())
    run_blocks(page)


@pytest.mark.thorough
@needs_a_compiler
def test_the_c_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(loop_model().content())
    (tmp_path / "model.onnx").write_bytes(gru_step().SerializeToString())
    run_blocks(page := ROOT / "docs" / "c.md")
    program, conversions, self_test = re.findall(
        r"^```c\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    )
    checks = (
        "to_code(-0.25f, 0.5f, 3) != 2 || to_code(99, 0.5f, 3) != 127 || to_value(5, 2, 3) != 4"
    )
    program = program.replace("return 0;", f"{self_test}return wrong || {checks};")
    (tmp_path / "main.c").write_text(
        f"#include <math.h>\n#include <stdint.h>\n{conversions}{program}"
    )
    subprocess.run(["cc", *STRICT, "-DMETER_SELF_TEST", "main.c", "meter.c", "-lm"], check=True)
    assert len(set(subprocess.check_output("./a.out").split())) == 3


@pytest.mark.usefixtures("standard_promotion", "implementation")
def test_the_readmes_code_runs_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_blocks(ROOT / "README.md")
    assert names["y"].shape == (3, 20, 64)
    assert (tmp_path / "lstm.tflite").exists()


def test_each_task_page_has_code_before_its_first_section():
    groups = re.findall(
        r"- (?:Research|Devices): \[(.*)\]", (ROOT / "mkdocs.yml").read_text("utf-8")
    )
    assert len(groups) == 2
    for name in ", ".join(groups).split(", "):
        assert BLOCK.search((ROOT / "docs" / name).read_text("utf-8").split("\n## ")[0]), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_files_on_the_map_of_the_code_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs" / "architecture.md").read_text("utf-8"))
    assert named
    assert not [n for n in named if not ((ROOT / "nnjax" / n).exists() or (ROOT / n).exists())]


def test_the_list_of_onnx_operators_is_the_table():
    section = (ROOT / "docs" / "onnx.md").read_text("utf-8").split("\n## Operators\n")[1]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`(\w+)`", rows)) == sorted(OPERATORS)
