import contextlib
import gc
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cuda_compiler
import gpus
import hypothesis
import jax
import pytest
import quick_compile

import nnjax

os.environ.setdefault("KERAS_BACKEND", "jax")
cuda_compiler.quiet_the_plugin()
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Accelerators default to fewer bits than the tests' tolerances assume.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="add the slow tests, and more random examples"
    )
    parser.addoption(
        "--every-float", action="store_true", help="test the kernel's functions on all of float32"
    )
    parser.addoption(
        "--emulate", choices=gpus.CHIPS, help="run every kernel as this GPU's, on the emulator"
    )
    parser.addoption("--examples", type=int, help="how many random examples a property gets")
    parser.addoption("--files", type=int, help="how many random files to try for each operator")
    parser.addoption(
        "--optimized", action="store_true", help="compile every test with XLA's default options"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only with --thorough")
    config.addinivalue_line("markers", "exhaustive: a thorough test that CI leaves out for time")
    config.addinivalue_line("markers", "optimized: always compiles with XLA's default options")
    config.addinivalue_line("markers", "on_cpu: tests the CPU's kernel in particular")
    profile = "thorough" if config.getoption("thorough") else "plain"
    hypothesis.settings.register_profile(
        profile,
        derandomize=True,
        # Shrinking a failure would compile for many minutes.
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        database=None,
        deadline=None,
        max_examples=config.getoption("examples") or {"plain": 4, "thorough": 10}[profile],
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile(profile)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        slow = [item for item in items if item.get_closest_marker("thorough")]
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=slow)
    # Run the `optimized` tests together, since each switch of XLA's options empties JAX's caches.
    items.sort(key=lambda item: not item.get_closest_marker("optimized"))


def pytest_deselected(items):
    """Sends a worker's deselected tests to xdist's controller, which would not hear of them."""
    if items and hasattr(config := items[0].config, "workeroutput"):
        config.workeroutput.setdefault("deselected", []).extend(item.nodeid for item in items)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Counts the deselected tests in the summary. All workers have the same list."""
    reporter = node.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (deselected := getattr(node, "workeroutput", {}).get("deselected")):
        reporter.stats["deselected"] = [SimpleNamespace(nodeid=name) for name in deselected]


def pytest_terminal_summary(terminalreporter):
    """Reports a failure to compile quickly. Only xdist's controller prints, so it appears once."""
    if quick_compile.PROBLEM:
        notice = f"The tests ran with XLA's default options, which is slow. {quick_compile.PROBLEM}"
        terminalreporter.write_line(notice, yellow=True)


def pytest_collection_finish():
    # The garbage collector would otherwise walk every imported module, over and over.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    is_cpu = jax.default_backend() == "cpu" and not item.config.getoption("emulate")
    if item.get_closest_marker("on_cpu") and not is_cpu:
        pytest.skip("it tests the CPU's kernel")
    optimized = item.config.getoption("optimized") or item.get_closest_marker("optimized")
    quick_compile.switch(not optimized)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of outside test data, which is not part of the repository."""
    if not (folder := os.environ.get("NNJAX_TEST_DATA")):
        pytest.skip("NNJAX_TEST_DATA does not name the folder of outside test data")
    return Path(folder)


@contextlib.contextmanager
def _recorded_compilations():
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compilations():
    """A list that grows each time that XLA compiles."""
    with _recorded_compilations() as events:
        yield events


@pytest.fixture(params=["kernel", "scan"])
def implementation(request):
    """Runs a test twice: on the kernel, and on the scan."""
    if request.param == "kernel" and jax.default_backend() not in ("cpu", "gpu"):
        pytest.skip("this platform has no kernel")
    with nnjax.implementation(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _emulated_gpu(request):
    """With `--emulate`, runs each test's loops as kernels for that GPU."""
    if not (chip := request.config.getoption("emulate")):
        yield
        return
    # The tests' sequences are short, and many would otherwise take the scan.
    with gpus.kernels(chip), mock.patch.object(gpus.on_gpu, "_FEWEST_STEPS", 1):
        yield


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    """Changes to a temporary folder, for tests that write files by relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def standard_promotion():
    """Allows dtype and rank promotion, for tests that run other libraries' code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="session")
def _kept_compilations():
    with _recorded_compilations() as events:
        yield events


@pytest.fixture(autouse=True)
def _free_compiled_code(_kept_compilations):
    """Empties JAX's caches now and then, or compiled code would exhaust the memory mappings."""
    yield
    if len(_kept_compilations) > 600:
        _kept_compilations.clear()
        jax.clear_caches()
