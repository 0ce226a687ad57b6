"""The benchmark's zoo of cells."""

import importlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import ROOT, exhaustive, thorough

BENCHMARK = ROOT / "examples" / "benchmark"
# One for each way to run a cell: with a context, with no gradient, in reverse, with no y, in x64.
FEW = "attention_decoder", "sampling_decoder", "advantages", "hmm_forward", "esn_float64"


@pytest.mark.parametrize("cells", [*thorough(FEW), *exhaustive(())], ids=["few", "all"])
def test_the_zoo_runs_and_agrees_with_lax_scan(cells, tmp_path):
    pytest.importorskip("matplotlib", reason="needs the examples extra")
    command = [sys.executable, BENCHMARK, "--seconds=0.001", "--only", "zoo"]
    command += ["--cells", *cells, "erf_gate"] if cells else []
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    zoo, apart = output.stdout.split("Apart from the zoo")
    rows = re.findall(r"^\| \w+ .*\| (?:yes|no) .*$", zoo, re.MULTILINE)
    assert len(rows) == (len(cells) or 23)
    assert f"{sum('| no ' not in row for row in rows)} of {len(rows)} cells on the kernel" in zoo
    assert "erf_gate" in apart
    assert (tmp_path / "zoo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_the_decoders_agree_with_their_peers(tmp_path):
    command = [sys.executable, BENCHMARK, "--seconds=0.001", "--only", "decoders"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    assert "30 of 512, forward, over while_loop" in output.stdout


@pytest.mark.parametrize(
    "other",
    [np.float32([1e-6, 1.1e-6]), np.float32([1e-6, np.nan]), np.int32([10**6, 10**6 + 1])],
    ids=["small", "nan", "integer"],
)
def test_the_benchmark_notices_a_disagreement(other, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    check = importlib.import_module("measure").agreeing_closely
    key, first = jax.random.key(0), np.full_like(other, other[0])
    check({"a": lambda: (key, first), "b": lambda: (key, first)})
    with pytest.raises(AssertionError, match="b disagrees"):
        check({"a": lambda: (key, first), "b": lambda: (key, other)})
