"""Which implementation runs, and what is said where the kernel cannot."""

import functools
import inspect
import os
import platform
import subprocess
import sys

import cells
import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import assert_close, layer, normal, run
from kernels import with_gradients

import nnjax
from nnjax._kernel.cpu import compiler, machine, runtime, windows
from nnjax._kernel.cpu.machine import host

pytestmark = kernels.on_cpu
X = normal(0, 2, 5, 3)


def spectrum(x):
    return jnp.fft.fft(x).real


def loops(f, *arguments):
    """How many loops run on the kernel, and how many as scans."""
    text = f.lower(*arguments).as_text()
    return text.count("custom_call @nnjax_row_scan"), text.count("stablehlo.while")


@pytest.mark.parametrize("name", helpers.CELLS)
def test_every_built_in_cell_gets_its_kernels(name):
    """A new version of JAX may bring primitives that the generator lacks."""
    f = functools.partial(run, lengths=np.array([5, 2]), reset=X[..., 0] > 0)
    with nnjax.implementation("kernel"):
        assert loops(jax.jit(with_gradients(f)), layer(name), X) == (2, 0)


@pytest.mark.parametrize("activation", helpers.sweep(helpers.ACTIVATIONS, "relu6"))
def test_every_activation_gets_its_kernels(activation):
    with nnjax.implementation("kernel"):
        assert loops(jax.jit(with_gradients(run)), layer("rnn", activation=activation), X)[1] == 0


def test_the_choice_is_part_of_jits_key():
    f, params = jax.jit(nnjax.rnn), layer("rnn")
    for name, expected in ("kernel", (1, 0)), ("scan", (0, 1)), ("kernel", (1, 0)):
        with nnjax.implementation(name):
            assert loops(f, params, X) == expected


def test_the_choice_holds_for_a_derivative_that_is_taken_outside():
    def loss(params):
        with nnjax.implementation("scan"):
            return nnjax.rnn(params, X)[0].sum()

    assert loops(jax.jit(jax.grad(loss)), layer("rnn")) == (0, 2)


@pytest.mark.parametrize(
    ("system", "architecture", "expected"),
    [
        ("Linux", "x86_64", (1, 0)),
        ("Linux", "aarch64", (1, 0)),
        ("Darwin", "arm64", (0, 1)),
        ("Windows", "AMD64", (0, 1)),
    ],
)
def test_auto_takes_the_kernel_only_where_it_was_tested(
    system, architecture, expected, monkeypatch
):
    host()  # the real one, for the generator to remember
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    assert loops(jax.jit(lambda params: nnjax.rnn(params, X)), layer("rnn")) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("auto", 0), ("experimental", 1), ("kernel", 1), ("scan", 0)]
)
def test_which_choices_take_untested_kernels(name, expected, monkeypatch):
    """The choice is made inside jit, so it is no longer in force when the function is lowered."""
    monkeypatch.setattr(machine, "is_tested", lambda: False)

    def chosen(f):
        def call(*arguments):
            with nnjax.implementation(name):
                return f(*arguments)

        return call

    training = jax.jit(with_gradients(chosen(nnjax.rnn))).lower(layer("rnn"), X).as_text()
    assert training.count("custom_call @nnjax_row_scan") == 2 * expected
    assert training.count("custom_call @nnjax_outer_sum") == 2 * expected
    step = chosen(lambda params, x: nnjax.rnn_cell(nnjax.quantize(params), x))
    streaming = jax.jit(step).lower(layer("rnn"), X[:, 0]).as_text()
    assert streaming.count("custom_call @nnjax_integer_product") == 2 * expected


def test_experimental_takes_the_scan_where_auto_would():
    with nnjax.implementation("experimental"):
        assert loops(jax.jit(nnjax.lstm), layer("lstm", 3, 128), normal(0, 1, 3))[0] == 0
        unknown = jax.jit(lambda x: nnjax.scan(lambda x, h: (x, spectrum(h + x)), x, x[:, 0]))
        assert loops(unknown, X) == (0, 1)


UNDER_A_VARIABLE = """
import jax, numpy as np, nnjax

w = np.ones((1, 1), np.float32)
f = jax.jit(lambda: nnjax.rnn(nnjax.RNNParams(input_weights=w, recurrent_weights=w), w))
with nnjax.implementation("kernel"):
    print("nnjax_row_scan" in f.lower().as_text())
print("nnjax_row_scan" in f.lower().as_text())
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("value", "printed", "error"),
    [
        ("scan", ["True", "False"], ""),
        ("experimental", ["True", "True"], ""),
        ("", ["True", str(machine.is_tested())], ""),
        ("fast", ["True"], "variable NNJAX_IMPLEMENTATION must be one of 'auto', 'experimental'"),
    ],
    ids=["scan", "experimental", "empty", "wrong"],
)
def test_a_variable_sets_the_default(value, printed, error):
    command = [sys.executable, "-c", UNDER_A_VARIABLE]
    environment = os.environ | {"NNJAX_IMPLEMENTATION": value}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == printed
    assert bool(done.returncode) == bool(error)
    assert error in done.stderr


@pytest.mark.parametrize(("time", "expected"), [(1, 0), (50, 1)])
def test_auto_does_not_pack_large_weights_for_a_few_steps(time, expected):
    assert loops(jax.jit(nnjax.lstm), layer("lstm", 3, 128), normal(0, time, 3))[0] == expected


def test_an_unknown_function_is_named_with_its_line():
    def cell(x, h):
        return x, jnp.fft.fft(h + x).real

    line = inspect.getsourcelines(cell)[1] + 1
    message = rf"no jnp.fft.fft \(.*test_implementation.py:{line}\)"
    with nnjax.implementation("kernel"), pytest.raises(NotImplementedError, match=message):
        nnjax.scan(cell, X, X[:, 0])


def exported():
    jax.clear_caches()  # or the line would be that of an earlier call with these types
    return jax.export.export(jax.jit(nnjax.rnn))(layer("rnn"), X).call(layer("rnn"), X)


def sharded():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    return nnjax.rnn(layer("rnn"), jax.device_put(X, jax.NamedSharding(mesh, jax.P("batch"))))


@pytest.mark.parametrize(
    ("call", "cause"),
    [(exported, "jax.export"), (sharded, "shard_map")],
)
def test_what_runs_as_the_scan(call, cause):
    message = rf"{cause}.*test_implementation.py:\d+"
    with nnjax.implementation("kernel"), pytest.raises(NotImplementedError, match=message):
        call()
    assert_close(call(), nnjax.rnn(layer("rnn"), X))


@pytest.mark.parametrize("implementation", ["kernel", "scan"])
def test_x64_that_is_on_only_while_the_loop_is_traced(implementation):
    def f():
        with jax.enable_x64():
            x = jnp.full((5, 1), 1e-10, np.float64)
            _, h = nnjax.scan(lambda x, h: ((), h + x), x, jnp.ones(1, np.float64))
            return (1e10 * (h - 1)).astype(np.float32)

    assert_close(kernels.under(implementation, f), np.float32([5]))


def test_a_tpu_has_no_kernel():
    with (
        nnjax.implementation("kernel"),
        pytest.raises(NotImplementedError, match="CPUs and NVIDIA"),
    ):
        jax.jit(nnjax.rnn).trace(layer("rnn"), X).lower(lowering_platforms=("tpu",))


def test_a_gradient_that_the_kernel_cannot_take_is_named():
    case = cells.CASES["a_product_in_custom_vjp"]
    f = with_gradients(lambda p, x, state: nnjax.scan(functools.partial(case.cell, p), x, state))
    with pytest.raises(NotImplementedError, match=r"gradient is formed inside .*cells.py:\d+"):
        kernels.under("kernel", f, *case.arguments(2, 3, batch=(2,)))


def test_without_jit():
    expected = nnjax.gru(layer("gru"), X)
    with jax.disable_jit():
        assert_close(nnjax.gru(layer("gru"), X), expected)


def test_unused_outputs_are_not_written():
    f = jax.jit(lambda params: nnjax.gru(params, X)[1])
    with nnjax.implementation("kernel"):
        assert "2x5x4xf32" not in f.lower(layer("gru")).as_text()


def test_what_the_kernel_lacks_is_computed_ahead_if_it_needs_no_state():
    def cell(x, h):
        return (h + spectrum(x),) * 2

    y, _ = kernels.under("kernel", lambda x: nnjax.scan(cell, x, np.zeros((2, 3), np.float32)), X)
    assert_close(y, np.fft.fft(X).real.cumsum(1))


def test_auto_takes_the_scan_if_xla_refuses_the_ffi_version(monkeypatch):
    version = f"store i32 {runtime.FFI_VERSION[0]}, ptr %major"
    monkeypatch.setattr(runtime, "TEXT", runtime.TEXT.replace(version, "store i32 99, ptr %major"))
    f, params = with_gradients(lambda params: nnjax.gru(params, X)), layer("gru")
    expected = kernels.under("scan", f, params)
    for _ in range(2):  # the second time, the refusal is remembered
        kernels.assert_same(kernels.under("auto", f, params), expected)
        with pytest.raises(NotImplementedError, match="XLA refused it"):
            kernels.under("kernel", f, params)


def test_auto_takes_the_scan_if_the_system_lacks_a_function(monkeypatch):
    monkeypatch.setattr(runtime, "TEXT", runtime.TEXT.replace("@malloc", "@nnjax_missing"))
    assert loops(jax.jit(lambda params: nnjax.rnn(params, X)), layer("rnn")) == (0, 1)
    with pytest.raises(NotImplementedError, match="could not link it"):
        kernels.under("kernel", nnjax.rnn, layer("rnn"), X)


@pytest.mark.skipif(sys.platform == "darwin", reason="objects are not ELF")
def test_the_symbols_to_look_up_on_windows_include_those_that_llvm_adds():
    text = """
        declare float @asinf(float)
        define float @f(float %a, float %b) {
          %c = call float @asinf(float %a)
          %d = frem float %c, %b
          ret float %d
        }"""
    assert sorted(windows.undefined_symbols(compiler._compile(text, host()))) == ["asinf", "fmodf"]


@pytest.mark.optimized
def test_xla_takes_a_long_call_for_costly():
    """It runs a computation of under 1,000 operations on the caller's thread, which then blocks."""
    x = jax.ShapeDtypeStruct((32, 1000, 3), np.float32)
    compiled = jax.jit(nnjax.rnn).lower(layer("rnn", 3, 256), x).compile()
    assert "nnjax_row_scan" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] >= 1000


def test_an_eager_call_compiles_once_with_a_custom_rule_in_a_loop(compilations):
    def call():
        def cell(x, h):
            return h, jax.lax.fori_loop(0, 3, lambda _, h: jax.nn.relu(h + x), h)

        return nnjax.scan(cell, X, X[:, 0])

    call()
    compilations.clear()
    call()
    assert not compilations


def test_the_eager_cache_tells_the_two_zeros_apart():
    def last(zero):
        def cell(x, h):
            axes, ids = jax.lax.GatherDimensionNumbers((), (0,), (0,)), np.array([[0], [9], [1]])
            return h, jax.lax.gather(h + x, ids, axes, (1,), mode="fill", fill_value=zero)

        return nnjax.scan(cell, X, X[:, 0])[1][0, 1]

    assert [np.signbit(last(zero)) for zero in (0.0, -0.0)] == [False, True]
