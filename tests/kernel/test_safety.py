"""The kernel is machine code: its memory, its threads, and its place in the process."""

import concurrent.futures
import mmap
import os
import re
import shutil
import subprocess
import sys

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import ROOT, assert_close, layer, normal

import nnjax
from nnjax._kernel.cpu import compiler, runtime

pytestmark = [kernels.on_cpu, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
SUPPORT = ROOT / "tests" / "support"


def python(*arguments, **variables):
    """The output of a new process, which can import the tests' helpers."""
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("target", kernels.CPUS)
def test_no_access_outside_a_buffer_and_no_growing_stack(target):
    with kernels.target(target):
        sweep = ["thorough"] * (helpers.is_thorough() and target == "host")
        assert int(python(SUPPORT / "guarded.py", target, *sweep).split()[0]) >= 5


@pytest.mark.thorough
@pytest.mark.parametrize("time_major", [False, True])
def test_offsets_beyond_32_bits(time_major):
    """x has 2**32 elements and more, in pages that are never touched but for the last step's."""
    time, batch, width = 2**15 + 1, 4, 2**15
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    x = np.frombuffer(mmap.mmap(-1, 4 * time * batch * width, flags), np.float32)
    x = x.reshape((time, batch, width) if time_major else (batch, time, width))
    mask = np.zeros(x.shape[:2], bool)
    mask[-1, -1], x[-1, -1] = True, normal(0, width)
    params = nnjax.RNNParams(
        input_weights=normal(1, 2, width) / 256, recurrent_weights=normal(2, 2, 2)
    )
    with nnjax.implementation("kernel"):
        y, _ = nnjax.rnn(params, jnp.from_dlpack(x), mask=mask, time_major=time_major)
    assert_close(y[-1, -1], np.tanh(params.input_weights @ x[-1, -1].astype(np.float64)))


MANY_CALLERS = """
import concurrent.futures, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, kernels, nnjax, numpy as np
from helpers import layer, normal

params, xs = layer("gru", 9, 96), [normal(i, int(sys.argv[2]), 30, 9) for i in range(8)]
params = params.replace(recurrent_weights=params.recurrent_weights / 8)
with nnjax.implementation("kernel"):
    with kernels.threads(1):
        alone = jax.jit(lambda x: nnjax.gru(params, x)[0]).lower(xs[0]).compile()
    with kernels.threads(5):
        shared = jax.jit(lambda x: nnjax.gru(params, x)[0]).lower(xs[0]).compile()
first = [np.asarray(shared(x)) for x in xs]
for x, y in zip(xs, first):
    np.testing.assert_allclose(y, alone(x), atol=1e-4)
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    same = pool.map(lambda i: np.array_equal(shared(xs[i % 8]), first[i % 8]), range(800))
    print(sum(same))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cores", "rows"), helpers.sweep_product([1, 64], [2, 21], plain=[(64, 21)], every=2)
)
def test_many_callers_get_the_same_bits_and_no_deadlock(cores, rows):
    """Threads share the rows between them, or with few rows each product."""
    assert python("-c", MANY_CALLERS, str(cores), str(rows)) == "800\n"


def test_threads_can_compile_at_once():
    def error(units):
        params, x = layer("rnn", 3, units), normal(0, 2, 4, 3)
        kernel, scan = (kernels.under(name, nnjax.rnn, params, x)[0] for name in ("kernel", "scan"))
        return abs(kernel - scan).max()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, [11, 11, 12, 13])) < 1e-5


def test_every_thread_flushes_subnormals():
    tiny = np.full((64, 2000, 1), 1e-30, np.float32)
    with kernels.threads(4):
        y, _ = kernels.under(
            "kernel", lambda x: nnjax.scan(lambda x, s: (x * 1e-10, s), x, ()), tiny
        )
    assert not np.asarray(y).view(np.int32).any()


def test_lengths_directions_and_layouts_share_one_kernel():
    params, names = layer("lstm"), set()
    for time in range(1, 9):
        options = {"reverse": time % 2 == 0, "time_major": time % 3 == 0}
        x = jax.ShapeDtypeStruct((time, 2, 3) if options["time_major"] else (2, time, 3), "float32")
        with nnjax.implementation("kernel"):
            text = (
                jax.jit(nnjax.lstm, static_argnames=options).lower(params, x, **options).as_text()
            )
        names.update(re.findall(r"nnjax_row_scan_\w+", text))
    assert len(names) == 1
    assert names <= compiler._handlers.keys()


GROWTH = """
import sys, jax, nnjax
from helpers import layer, normal

def resident():
    return int(open("/proc/self/statm").read().split()[1])

params = layer("lstm", 8, 16)
with nnjax.implementation(sys.argv[1]):
    nnjax.lstm(params, normal(0, 4, 201, 8))
    before = resident()
    for time in range(1, int(sys.argv[2]) + 1):
        jax.block_until_ready(nnjax.lstm(params, normal(0, 4, time, 8)))
print(resident() - before)
"""


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_many_lengths_grow_the_process_less_than_under_the_scan():
    kernel, scan = (int(python("-c", GROWTH, name, "30")) for name in ("kernel", "scan"))
    assert kernel <= scan


CACHED = """
import jax, kernels, nnjax
from helpers import layer, normal

hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
y, _ = kernels.under("kernel", nnjax.gru, layer("gru"), normal(0, 2, 5, 3))
print(sum(hits), y.tobytes().hex())
"""


@pytest.mark.thorough
def test_the_persistent_cache_in_a_second_process(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (python("-c", CACHED, **settings, PYTHONHASHSEED=s).split() for s in "12")
    assert (first[0], second[0]) == ("0", "1")
    assert first[1] == second[1]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_offsets_are_those_of_jaxlibs_header():
    claims = [
        f"offsetof(XLA_FFI_{name.replace('.', ', ', 1)}) == {offset}"
        for name, offset in runtime.OFFSETS.items()
    ]
    claims += [
        f"XLA_FFI_Extension_Metadata == {runtime.METADATA_EXTENSION}",
        f"XLA_FFI_API_MAJOR == {runtime.FFI_VERSION[0]}",
        f"XLA_FFI_API_MINOR >= {runtime.FFI_VERSION[1]}",
        "XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE == 40",
        "XLA_FFI_Error_Destroy_Args_STRUCT_SIZE == 24",
    ]
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f"static_assert({c});\n" for c in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
