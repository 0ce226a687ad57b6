"""`nnjax run` as people type it, and saving to odd places."""

import io
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, normal
from tflite_models import Builder, given, loop_model, one_operator, options, result

from nnjax._cli import main
from nnjax.tflite._format.archive import with_archive_of

X = normal(0, 2, 3).astype(np.float16).astype(np.float32)
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and pipes")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return one_operator("NEG", [given(X)], [result(shape=X.shape)]).load(tmp_path)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8"])
def test_any_float_file_and_any_order(dtype, model):
    np.save("x.npy", X.astype(dtype))
    assert main(["run", "model.tflite", "-o", "Y.NPY", "x.npy"]) == 0
    assert_close(np.load("Y.NPY"), -X)


def test_arrays_without_names_and_names_given_twice(model, capsys):
    np.savez("x.npz", X)
    assert main(["run", "model.tflite", "x.npz", "-o", "y.npy"]) == 0
    assert_close(np.load("y.npy"), -X)
    for name in "a.npz", "b.npz":
        np.savez(name, **{"t0.0": X})
    assert main(["run", "model.tflite", "a.npz", "b.npz"]) == 1
    assert "'t0.0' is in both a.npz and b.npz" in capsys.readouterr().err


def test_an_index_out_of_range_inside_a_loop(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    builder = loop_model(trips=5)
    Path("model.tflite").write_bytes(builder.content())
    np.savez("x.npz", *builder.feeds)
    assert main(["run", "model.tflite", "x.npz"]) == 1
    assert "WHILE (operator 0): GATHER (operator 1 of subgraph 2)" in capsys.readouterr().err


def command(script, **options):
    script = f"import sys; from nnjax._cli import main, run; {script}; sys.exit(main())"
    words = [sys.executable, "-c", script, "run", "model.tflite", "x.npy"]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.thorough
def test_running_out_of_memory(tmp_path):
    one_operator("FILL", [[2**15, 2**15 - 1], given(1.0)]).load(tmp_path)
    np.save(tmp_path / "x.npy", np.float32(1))
    limit = """import jax, resource; jax.jit(abs)(1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)"""
    child = command(limit, cwd=tmp_path, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    last = child.communicate(timeout=100)[1].splitlines()[-1]
    assert child.returncode == 1
    assert last.startswith("nnjax: error:")
    assert "memory" in last


@posix
@pytest.mark.thorough
def test_ctrl_c_ends_an_endless_loop(tmp_path):
    b, table = Builder(), options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    b.graph.outputs = b.op("WHILE", [b.tensor(given(0.5))], table=table)
    b.start_subgraph()
    b.graph.outputs = b.op("LESS", [b.tensor(given(0.5)), b.tensor(2.0)], [result("bool")])
    b.start_subgraph()
    b.graph.outputs = b.op("COS", [b.tensor(given(0.5))])
    b.load(tmp_path)
    np.save(tmp_path / "x.npy", np.float32(0.5))
    # The signal comes two seconds after the call has started.
    script = """import os, signal, threading; usual = run.invoke
timer = threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT])
run.invoke = lambda *arguments: timer.start() or usual(*arguments)"""
    with command(script, cwd=tmp_path) as child:
        try:
            assert child.wait(60) == -signal.SIGINT
        finally:
            child.kill()


@posix
def test_saving_writes_into_a_pipe(model):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        model.save("pipe", model.params)
        assert pipe.read() == Path("model.tflite").read_bytes()
    assert Path("pipe").is_fifo()


def test_a_damaged_archive_is_kept_whole_or_refused():
    bare = one_operator(
        "ADD", [given(X[0, :1]), np.frombuffer(b"PK\x05\x06", np.float32)]
    ).content()
    assert with_archive_of(bare, bare) == bare
    files, both = {"labels.txt": b"yes\nno\n" * 9, "vocabulary": b"a"}, io.BytesIO(bare)
    with zipfile.ZipFile(both, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    refusals = []
    for position in range(len(bare), len(both.getvalue())):
        for bit in 1, 64:
            damaged = bytearray(both.getvalue())
            damaged[position] ^= bit
            try:
                saved = zipfile.ZipFile(io.BytesIO(with_archive_of(bytes(damaged), bare)))
            except ValueError as error:
                refusals.append(str(error))
            else:
                assert {name: saved.read(name) for name in saved.namelist()} == files
    assert {message.split(" (")[0] for message in refusals} == {
        "The model's zip archive is damaged"
    }
