"""`explain`, against the module that an ordinary `jax.jit` lowers."""

import functools
import linecache
from unittest import mock

import gpus
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import layer, normal, sweep, thorough
from jax import lax

import nnjax
from nnjax._kernel.cpu import machine
from nnjax._loop import ahead

pytestmark = kernels.on_cpu
X, W = normal(0, 2, 5, 4), normal(1, 4, 4)
RNN = layer("rnn", 4, 4)


def explained(f, *arguments):
    """Also checks that the module calls a kernel if and only if the report has one."""
    report = nnjax.explain(f, *arguments)
    text = jax.jit(lambda *a: f(*a)).lower(*arguments).as_text()
    assert ("custom_call @nnjax_row_scan" in text) == any(loop.on_kernel for loop in report.loops)
    assert all(bool(loop.reasons) != loop.on_kernel for loop in report.loops)
    return report


def code_at(line):
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip()


def causes(loop):
    return [reason.cause for reason in loop.reasons]


def places(report):
    return [(loop.role, loop.runs_on) for loop in report.loops]


def recurrence(f, x=X, **options):
    """The sum of squares of h = f(h + x)."""
    y, _ = nnjax.scan(lambda x, h: (f(h + x),) * 2, x, x[:, 0], **options)
    return (y * y).sum()


class Accumulator:
    def zero_state(self):
        return jnp.zeros(4)

    def __call__(self, x, h):
        return h, h + x


def twice(x):
    first, _ = nnjax.rnn(RNN, x)
    second, _ = nnjax.rnn(RNN, first)
    return (second * second).sum()


def spectral(h):
    spectrum = jnp.fft.rfft(h)
    h = jnp.fft.irfft(spectrum * spectrum)
    return jnp.linalg.eigh(jnp.outer(h, h))[0]


def noisy(h):
    jax.debug.print("{}", h)
    return jnp.fft.fft(h).real


@pytest.mark.parametrize("wrap", [jax.jit, *thorough(lambda f: f, jax.checkpoint)])
def test_two_identical_loops_and_their_gradients_after_an_ordinary_call(wrap):
    f = jax.value_and_grad(wrap(twice))
    jax.jit(f).lower(X)
    for _ in range(2):
        report = nnjax.explain(f, X)
        found = [(loop.role, code_at(loop.line).split(",")[0]) for loop in report.loops]
        forward = [("forward", "first"), ("forward", "second")] * (1 + (wrap is jax.checkpoint))
        assert found == [*forward, ("backward", "second"), ("backward", "first")]
        assert {(k.steps, k.rows, k.runs_on) for k in report.loops} == {(5, 2, "cpu kernel")}
        assert report.on_kernel


def test_tangents_and_second_derivatives():
    f = functools.partial(recurrence, jnp.tanh)
    report = explained(lambda x: jax.jvp(f, (x,), (x,)), X)
    assert places(report) == [("forward", "cpu kernel"), ("tangent", "cpu kernel")]
    report = nnjax.explain(lambda x: jax.jvp(jax.grad(f), (x,), (x,)), X)
    roles = ["forward", "tangent", "backward", "tangent of backward"]
    assert [loop.role for loop in report.loops] == roles


@pytest.mark.parametrize("wrap", [jax.jit, *thorough(lambda f: f)])
def test_every_obstacle_is_named_once_as_the_user_wrote_it(wrap):
    report = explained(jax.grad(functools.partial(recurrence, wrap(spectral))), X)
    assert places(report) == [("forward", "scan"), ("backward", "scan")]
    names = "jnp.fft.rfft", "jnp.fft.irfft", "jnp.linalg.eigh"
    assert causes(report.loops[0]) == [f"it has no {name}" for name in names]
    assert set(causes(report.loops[1])) <= set(causes(report.loops[0]))
    for reason in report.loops[0].reasons + report.loops[1].reasons:
        assert reason.cause.split()[-1] in code_at(reason.line)
        assert f"- {reason.cause} ({reason.line})\n       {code_at(reason.line)}" in str(report)


def halved(h):
    return h.astype(jnp.float8_e4m3fn).astype(np.float32) / 2


NAMED = {
    "it has no jnp.linalg.eigvalsh": lambda h: jax.vmap(jnp.linalg.eigvalsh)(h[:, None, None])[
        :, 0
    ],
    "it has no jnp.linalg.pinv": lambda h: lax.map(jnp.linalg.pinv, h[:, None, None]).ravel(),
    "it has no jax.scipy.linalg.eigh": lambda h: jax.scipy.linalg.eigh(jnp.diag(h))[0],
    "it has no jax.scipy.fft.dct": lambda h: lax.cond(h[0] > 0, jax.scipy.fft.dct, jnp.sin, h),
    "it has no jax.pure_callback": lambda h: jax.pure_callback(
        np.sin, jax.ShapeDtypeStruct((4,), np.float32), h, vmap_method="expand_dims"
    ),
    "it has no jnp.dot with precision=F16_F16_F16": lambda h: jnp.dot(
        W, h, precision="F16_F16_F16"
    ),
    "it has no float8_e4m3fn, which h.astype uses": halved,
}


@pytest.mark.parametrize("cause", sweep(NAMED, *[*NAMED][-2:]))
@pytest.mark.usefixtures("standard_promotion")
def test_the_name_of_an_obstacle(cause):
    (loop,) = explained(functools.partial(recurrence, NAMED[cause]), X).loops
    assert causes(loop) == [cause]
    assert loop.reasons[0].line.startswith(__file__)


@pytest.mark.parametrize("f", [noisy, *thorough(spectral)])
def test_kernel_raises_with_the_reasons_that_explain_reports(f):
    f = jax.jit(functools.partial(recurrence, f))
    with nnjax.implementation("kernel"):
        (loop,) = nnjax.explain(f, X).loops
        with pytest.raises(NotImplementedError) as caught:
            f(X)
    assert loop.runs_on == "refused"
    assert len(loop.reasons) > 1
    listed = [line for line in str(caught.value).splitlines() if line.startswith("  - ")]
    assert listed == [f"  - {reason}" for reason in loop.reasons]
    assert loop.line in str(caught.value)


def test_a_side_effect_under_jaxs_own_transformations(capsys):
    f = functools.partial(recurrence, noisy)
    report = explained(jax.vmap(jax.grad(f)), np.stack([X] * 3))
    assert places(report) == [("forward", "scan"), ("backward", "scan")]
    for loop in report.loops:
        assert (loop.steps, loop.rows, loop.notes) == (5, 6, ())
        assert causes(loop) == ["jax.debug.print has a side effect", "it has no jnp.fft.fft"]
        assert "nnjax.scan" in code_at(loop.line)
    report = nnjax.explain(lambda x: jax.jvp(f, (x,), (x,)), X)
    assert places(report) == [("forward and tangent", "scan")]
    jax.effects_barrier()
    assert not capsys.readouterr().out


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"lengths": np.array([5, 2])}, {"checkpoint": 2}])
def test_a_write_to_a_ref(options):
    def f(x):
        total = jax.new_ref(jnp.zeros(4))

        def cell(x, h):
            total[...] += h
            return h, h + x

        given = {k: v[0] if k == "lengths" else v for k, v in options.items()}
        return nnjax.scan(cell, x[0], x[0, 0], **given), total[...]

    (loop,) = explained(f, X).loops
    assert all("side effect" in cause for cause in causes(loop))
    assert {code_at(reason.line) for reason in loop.reasons} == {"total[...] += h"}


@pytest.mark.parametrize("steps", [5, *thorough(1)])
def test_a_derivative_that_jax_must_take(steps):
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def f(w):
        return recurrence(lambda h: jnp.tanh(clipped(w) @ h), X[:, :steps])

    assert nnjax.explain(f, W).on_kernel
    report = explained(jax.grad(f), W)
    assert places(report) == [("forward", "scan"), ("backward", "scan")]
    for loop in report.loops:
        (reason,) = loop.reasons
        assert "custom_vjp" in reason.cause
        assert "clipped(w)" in code_at(reason.line)


def test_a_vmap_that_would_copy_too_much():
    def f(h, x):
        return nnjax.scan(lambda x, h: ((), jnp.tanh(h + x.sum())), x, h)[1]

    h, x = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((64, 2, 4), (2, 500, 2000)))
    (loop,) = explained(jax.vmap(f, (0, None)), h, x).loops
    assert (loop.steps, loop.rows, loop.runs_on) == (500, 128, "scan")
    assert causes(loop) == ["under vmap it would need much more memory than the scan"]


def test_what_auto_leaves_to_the_scan_and_kernel_does_not():
    arguments = layer("rnn", 3, 256), normal(0, 1, 3)
    (loop,) = explained(nnjax.rnn, *arguments).loops
    assert causes(loop) == ["the sequence is too short"]
    assert "nnjax.explain" in code_at(loop.line)
    with nnjax.implementation("kernel"):
        assert nnjax.explain(nnjax.rnn, *arguments).on_kernel


def test_the_implementation_in_force_at_each_loop():
    def f(x):
        with nnjax.implementation("scan"):
            x, _ = nnjax.rnn(RNN, x)
        return nnjax.rnn(RNN, x)

    assert [*map(causes, explained(f, X).loops)] == [['the implementation is "scan"'], []]


def test_an_untested_platform_hides_no_other_obstacle(monkeypatch):
    monkeypatch.setattr(machine, "is_tested", lambda: False)
    (loop,) = explained(functools.partial(recurrence, halved), X).loops
    untested, missing = causes(loop)
    assert '"experimental"' in untested
    assert "float8" in missing


@pytest.mark.parametrize("kind", sweep(["Auto", "Explicit"], "Auto"))
def test_sharding(kind):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType[kind],))
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P("batch")))
    (loop,) = explained(functools.partial(recurrence, halved), x).loops
    assert ["shard_map" in cause for cause in causes(loop)] == [True, False]
    (loop,) = explained(functools.partial(nnjax.rnn, RNN), x).loops
    assert ["shard_map" in cause for cause in causes(loop)] == [True]
    f = jax.shard_map(
        functools.partial(nnjax.rnn, RNN),
        mesh=mesh,
        out_specs=jax.P("batch"),
        in_specs=jax.P("batch"),
    )
    (loop,) = explained(f, x).loops
    assert (loop.on_kernel, loop.rows) == (True, 1)


@pytest.mark.thorough
def test_chunks():
    report = explained(jax.grad(functools.partial(recurrence, jnp.tanh, checkpoint=2)), X)
    assert [loop.role for loop in report.loops] == ["forward", "forward", "backward"]
    assert all(loop.steps == 2 and "up to 3 times" in loop.notes[0] for loop in report.loops)

    def f(x):
        return nnjax.scan(lambda x, h: (h, h + jnp.fft.fft(x).real), x, x[:, 0])

    x = normal(0, 2, 50, 4)
    assert nnjax.explain(f, x).loops[0].notes == ()
    with mock.patch.object(ahead, "_AHEAD", 2000):
        (loop,) = explained(f, x).loops
    assert (loop.on_kernel, loop.steps) == (True, 50)
    assert "in chunks of at most" in loop.notes[0]


@pytest.mark.thorough
def test_a_loop_inside_a_step():
    def inner(h):
        return nnjax.rnn(RNN, jnp.stack([h] * 3))[1]

    (loop,) = explained(functools.partial(recurrence, inner), X).loops
    assert loop.notes == ("The loops inside its step are part of the kernel.",)
    outer, loop = explained(functools.partial(recurrence, lambda h: halved(inner(h))), X).loops
    assert (outer.on_kernel, loop.on_kernel, loop.steps, loop.rows) == (False, True, 3, 2)
    assert "nnjax.rnn" in code_at(loop.line)
    assert "up to 5 times" in loop.notes[0]


@pytest.mark.thorough
def test_only_this_platforms_loops_are_listed():
    """On an accelerator the two directions would share a loop."""
    report = explained(lambda x: nnjax.bidirectional(RNN, RNN, x), X)
    assert [(loop.on_kernel, loop.rows) for loop in report.loops] == [(True, 2)] * 2


@pytest.mark.thorough
def test_a_gpus_kernel():
    def lower(traced):
        return real(traced, lowering_platforms=("cuda",))

    real = jax.stages.Traced.lower
    with gpus.as_if_on("H100"), mock.patch.object(jax.stages.Traced, "lower", lower):
        assert "untested" in causes(nnjax.explain(nnjax.rnn, RNN, X).loops[0])[0]
        with nnjax.implementation("kernel"):
            assert places(nnjax.explain(nnjax.rnn, RNN, X)) == [("forward", "gpu kernel")]


def test_one_jitted_loop_whose_unused_output_is_its_only_obstacle():
    @jax.jit
    def run(x):
        return nnjax.scan(lambda x, h: (halved(h), h + x), x, x[:, 0])

    def f(x):
        run(x + 1)
        return run(x)[1], run(x)[0]

    assert [loop.on_kernel for loop in explained(f, X).loops] == [True, False]


def test_arguments_of_every_kind_and_nothing_is_compiled(compilations):
    def f(x, times, *, activation, label):
        for _ in range(times):
            x, _ = nnjax.scan(lambda x, h: (activation(h + x),) * 2, x, x[:, 0])
        return {label: x, "note": "not an array"}

    x = jax.ShapeDtypeStruct((7, 1000, 4), np.float32)
    report = nnjax.explain(f, x, 2, activation=jnp.tanh, label="y")
    assert not compilations
    assert repr(report) == str(report)
    assert str(report).startswith("2 of 2 loops on the kernel.\n\n1. Forward loop at ")
    assert ": 1,000 steps of 7 rows\n   Runs on the CPU's kernel.\n\n2. " in str(report)


def test_a_loop_that_runs_only_for_its_side_effect():
    def f(x):
        recurrence(noisy, x)

    assert places(explained(f, X)) == [("forward", "scan")]


@pytest.mark.parametrize("f", [jnp.tanh, *thorough(halved, noisy)])
def test_a_decoder(f):
    def decode(h):
        options = {"length": 100, "batch_ndim": 1, "until": lambda h: h[0] > 0.5}
        return nnjax.scan(lambda _, h: (h, f(h)), None, h, **options)

    (loop,) = explained(decode, X[:, 0]).loops
    assert (loop.steps, loop.rows, loop.on_kernel) == (100, 2, f is jnp.tanh)
    assert loop.notes == ("It ends early, once `until` holds for every row.",)


def test_a_masked_step_is_no_loop():
    def f(x):
        return nnjax.step([Accumulator()], x, mask=np.array([True, False]))

    assert nnjax.explain(f, X[:, 0]).loops == ()


def test_no_loop_and_no_function():
    report = nnjax.explain(jnp.cumsum, X)
    assert (report.loops, report.on_kernel) == ((), False)
    assert "no loop" in str(report)
    with pytest.raises(TypeError, match="f must be a function"):
        nnjax.explain(X)


def test_it_leaves_no_trace():
    f = jax.jit(functools.partial(recurrence, noisy))
    nnjax.explain(f, X)
    with pytest.raises(ZeroDivisionError):
        nnjax.explain(lambda x: f(x) + 1 / 0, X)
    assert "nnjax_mark" not in str(jax.make_jaxpr(f)(X))
