"""The map of the code is true."""

import ast
import re

from helpers import ROOT

PACKAGE = ROOT / "nnjax"
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
ROWS = re.findall(r"^\| (`.*?) \|", PAGE.partition("\n## ")[0], re.MULTILINE)
DEPTH = {name: depth for depth, row in enumerate(ROWS) for name in re.findall(r"`(\w+)`", row)}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, layer, *_ = *(prefix + alias.name).split("."), ""
                if package == "nnjax":
                    yield layer if layer in DEPTH else "__init__"


def test_the_table_lists_every_layer():
    assert set(DEPTH) == set(map(layer_of, PACKAGE.rglob("*.py")))


def test_imports_point_down_the_table():
    upward = [
        (str(path.relative_to(ROOT)), target)
        for path in PACKAGE.rglob("*.py")
        for target in imported_layers(path)
        if target != layer_of(path) and DEPTH[target] <= DEPTH[layer_of(path)]
    ]
    assert not upward


def test_the_files_that_it_names_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", PAGE)
    assert named
    assert not [name for name in named if not ((PACKAGE / name).exists() or (ROOT / name).exists())]
