import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.thorough


def run_example(name, *arguments, cwd):
    pytest.importorskip("sktime", reason="needs the examples extra")
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_speakers(tmp_path):
    accuracies = re.findall(r"([\d.]+)%", run_example("speakers.py", cwd=tmp_path))
    assert len(accuracies) == 7
    assert min(map(float, accuracies)) >= 95
    assert (tmp_path / "speakers.png").read_bytes().startswith(b"\x89PNG")
