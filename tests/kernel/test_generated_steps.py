"""Generated steps against a plain `lax.scan`: values, derivatives and memory.

The judge gets ordinary numbers at the excluded steps, and nnjax gets NaN and bad ids there.
A failure prints the step's source. `--examples N` gives each test at least N seeds.
"""

import contextlib
import dataclasses
import functools
from typing import NamedTuple
from unittest import mock

import chex
import gpus
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import sweep
from plain_scan import plain_scan
from random_steps import LARGE_SIZES, SMALL_SIZES, random_step, recipes_for, seeds_for_every_recipe
from step_recipes import RECIPES

import nnjax
from nnjax._kernel.cpu import groups

TOLERANCE = 1e-4
NARROWER_IN_FLOAT64 = 1e-8  # the ratio of the two types' rounding errors, nearly
MEGABYTE = 2**20


class Seeds(NamedTuple):
    """A round of seeds draws every recipe. Tests start at different rounds, to get other steps."""

    mode: str
    first_round: float
    rounds: float  # with `--thorough`
    plain: int | None = None  # the index of the one seed that runs without `--thorough`

    def numbers(self, at_least=0):
        in_a_round = seeds_for_every_recipe(self.mode)
        start = int(self.first_round * in_a_round)
        return range(start, start + max(int(self.rounds * in_a_round), at_least))


SEEDS = {
    "test_values": Seeds("values", 0, 1.5, plain=0),
    "test_forward_mode": Seeds("forward", 0, 1, plain=0),
    "test_reverse_mode": Seeds("reverse", 0, 1, plain=8),
    "test_grad_of_squared_grad": Seeds("reverse", 1, 0.35),
    "test_jvp_of_grad": Seeds("reverse", 1.5, 0.35),
    "test_values_in_groups": Seeds("values", 0, 0.5, plain=0),
    "test_reverse_mode_in_groups": Seeds("reverse", 0, 0.2),
    "test_values_under_scan": Seeds("values", 2, 0.25, plain=0),
    "test_reverse_mode_under_scan": Seeds("reverse", 3, 0.25),
    "test_memory_of_values": Seeds("values", 0, 1, plain=0),
    "test_memory_of_gradients": Seeds("reverse", 0, 0.3),
    "test_the_judge_equals_a_python_loop": Seeds("values", 0, 0.2),
}


def pytest_generate_tests(metafunc):
    if seeds := SEEDS.get(metafunc.function.__name__):
        numbers = seeds.numbers(metafunc.config.getoption("examples") or 0)
        plain = [] if seeds.plain is None else [numbers[seeds.plain]]
        metafunc.parametrize("seed", sweep(numbers, *plain))


# What is compared. Each takes a function of some float arrays, the arrays, and their tangents.


def values(f, floats, tangents):
    return f(floats)


def reverse_mode(f, floats, tangents):
    return jax.grad(lambda floats: loss(f(floats)))(floats)


def forward_mode(f, floats, tangents):
    return jax.jvp(lambda floats: float_leaves(f(floats)), (floats,), (tangents,))


def reverse_over_reverse(f, floats, tangents):
    def squared(floats):
        return sum(jnp.sum(g**2) for g in reverse_mode(f, floats, None).values())

    return jax.grad(squared)(floats)


def forward_over_reverse(f, floats, tangents):
    return jax.jvp(lambda floats: reverse_mode(f, floats, None), (floats,), (tangents,))


def loss(results):
    """Neighbouring elements get different cotangents, so that a misplaced one shows."""

    def phases(shape):
        return sum(jnp.indices(shape, float, sparse=True)) % 5

    return sum(jnp.sin(a + phases(a.shape)).sum() for a in float_leaves(results).values())


def by_path(tree):
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path): a for path, a in jax.tree.leaves_with_path(tree)}


def float_leaves(tree):
    return {path: a for path, a in by_path(tree).items() if a.dtype.kind == "f"}


def program(quantity, step, scan):
    """A jitted function of the step's arguments and their tangents."""
    paths = list(float_leaves(step.shapes()))
    if step.seed % 3 == 2:  # the other arguments are constants, whose tangents are symbolic zeros
        paths = np.random.default_rng(step.seed).permutation(paths)[: len(paths) // 2].tolist()

    def compute(arguments, tangents):
        def f(floats):
            leaves = (by_path(arguments) | floats).values()
            return step.run(scan, jax.tree.unflatten(jax.tree.structure(arguments), leaves))

        return quantity(
            f, *({p: by_path(tree)[p] for p in paths} for tree in (arguments, tangents))
        )

    return jax.jit(compute)


@contextlib.contextmanager
def listed(step):
    try:
        yield
    except Exception as error:
        error.add_note(f"\n{step}")
        raise


@contextlib.contextmanager
def varied_machine(seed):
    if jax.default_backend() != "cpu":
        yield
        return
    threads = kernels.threads(3) if seed % 2 else contextlib.nullcontext()
    with kernels.target(("host", "sse2", "host", "avx2", "host")[seed % 5]), threads:
        yield


def errors(actual, expected):
    """Each leaf's largest error, relative to its largest value. Integers must be equal.

    An array whose terms cancel holds only rounding errors, so none counts as smaller than a
    hundredth of the largest.
    """
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    actual, expected = by_path(jax.device_get(actual)), by_path(jax.device_get(expected))
    scales = {path: np.abs(e).max() for path, e in expected.items() if e.dtype.kind == "f"}
    assert np.isfinite(list(scales.values())).all(), "the judge's results must be finite"
    floor = max(*scales.values(), 1e-6) / 100

    def error(path, a, e):
        if path not in scales:
            return 0.0 if np.array_equal(a, e) else np.inf
        return float(np.abs(a - e).max() / max(scales[path], floor))

    return {path: error(path, actual[path], e) for path, e in expected.items()}


def precision():
    return NARROWER_IN_FLOAT64 if jax.config.jax_enable_x64 else 1


def assert_same(actual, expected):
    found, tolerance = errors(actual, expected), TOLERANCE * precision()
    wrong = [f"{path} by {e:.1e}" for path, e in found.items() if not e <= tolerance]
    assert not wrong, f"{len(wrong)} of {len(found)} arrays differ: {', '.join(wrong)}"


def well_conditioned(step, judge):
    """Arguments and tangents on which rounding moves the judge by far less than the tolerance.

    The first draw nearly always serves. Another may be near a threshold, or amplify errors.
    """
    rng = np.random.default_rng(step.seed)

    def nudged(a):
        if a.dtype.kind != "f":
            return a
        return np.asarray(a * (1 + 2e-7 * precision() * rng.normal(size=a.shape)), a.dtype)

    for salt in range(0, 20, 2):
        inputs = step.arguments(salt), step.arguments(salt + 1)
        expected = judge(*inputs)
        moved = (errors(judge(*jax.tree.map(nudged, inputs)), expected) for _ in range(4))
        if all(max(each.values()) <= TOLERANCE * precision() / 5 for each in moved):
            return inputs
    raise AssertionError("The step is ill-conditioned, which is a fault of one of its recipes.")


def strictest(quantity, step):
    """The implementation that demands the kernel, unless the step is known to take the scan."""
    is_cpu = jax.default_backend() == "cpu" and not gpus.is_emulated()
    if quantity is values:
        return "kernel" if is_cpu or not (step.countdown or step.x64) else "experimental"
    derives = all(RECIPES[name].derives_on_kernel for name in step.recipes)
    return "kernel" if is_cpu and derives else "experimental"


def check(quantity, step, implementation=None):
    implementation = implementation or strictest(quantity, step)
    scan = functools.partial(nnjax.scan, checkpoint=step.checkpoint)
    with listed(step), jax.enable_x64(step.x64):
        judge = program(quantity, step, plain_scan)
        clean = well_conditioned(step, judge)
        expected = judge(*clean)
        spoiled = [step.spoiled(tree, clean[0]["options"]) for tree in clean]
        with nnjax.implementation(implementation), varied_machine(step.seed):
            actual = program(quantity, step, scan)(*spoiled)
        assert_same(actual, expected)


def check_in_groups(quantity, step):
    """Counts each stage as so costly that any group which fits the cache is worth it."""
    with mock.patch.object(groups, "_A_STAGE", 10**6):
        check(quantity, step)


def check_memory(quantity, step):
    """Runs nothing. It leaves out the checkpoints, which the judge does not have."""
    step = dataclasses.replace(step, batch=(8, 8) if len(step.batch) == 2 else (64,), time=1000)

    def temporaries(scan):
        compiled = program(quantity, step, scan).lower(step.shapes(), step.shapes()).compile()
        return compiled.memory_analysis().temp_size_in_bytes / MEGABYTE

    with listed(step), nnjax.implementation("auto"):
        ours, judges = temporaries(nnjax.scan), temporaries(plain_scan)
        assert ours <= 2 * judges + 32, f"{ours:.0f} MB of temporaries against {judges:.0f}"


@kernels.with_a_kernel
def test_values(seed):
    check(values, random_step(seed))


def test_reverse_mode(seed):
    check(reverse_mode, random_step(seed, "reverse"))


def test_forward_mode(seed):
    check(forward_mode, random_step(seed, "forward"))


def test_grad_of_squared_grad(seed):
    check(reverse_over_reverse, random_step(seed, "reverse"))


def test_jvp_of_grad(seed):
    check(forward_over_reverse, random_step(seed, "reverse"))


@kernels.on_cpu
def test_values_in_groups(seed):
    check_in_groups(values, random_step(seed, sizes=SMALL_SIZES))


@kernels.on_cpu
def test_reverse_mode_in_groups(seed):
    check_in_groups(reverse_mode, random_step(seed, "reverse", SMALL_SIZES))


def test_values_under_scan(seed):
    check(values, random_step(seed), "scan")


def test_reverse_mode_under_scan(seed):
    check(reverse_mode, random_step(seed, "reverse"), "scan")


@kernels.on_cpu
@pytest.mark.optimized
def test_memory_of_values(seed):
    check_memory(values, random_step(seed, sizes=LARGE_SIZES))


@kernels.on_cpu
@pytest.mark.optimized
def test_memory_of_gradients(seed):
    check_memory(reverse_mode, random_step(seed, "reverse", LARGE_SIZES))


@pytest.mark.thorough
@pytest.mark.parametrize("test", [name for name, seeds in SEEDS.items() if seeds.rounds >= 1])
def test_the_seeds_draw_every_recipe(test):
    mode = SEEDS[test].mode
    steps = [random_step(seed, mode) for seed in SEEDS[test].numbers()]
    assert set().union(*(step.recipes for step in steps)) == set(recipes_for(mode))


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["values", "reverse"])
def test_the_seeds_draw_every_option(mode):
    numbers = {seed for seeds in SEEDS.values() if seeds.mode == mode for seed in seeds.numbers()}
    steps = [random_step(seed, mode) for seed in numbers]
    options = set().union(*(step.options for step in steps))
    assert options == {"lengths", "mask", "reset", "reset_state"}
    assert {len(step.batch) for step in steps} == {0, 1, 2}
    assert {step.mapped for step in steps} == {None, "context", "weights"}
    for name in "reverse", "time_major", "checkpoint", "countdown", "x64":
        assert {bool(getattr(step, name)) for step in steps} == {False, True}, name


def test_a_seed_gives_the_same_step_every_time():
    first, second = random_step(3), random_step(3)
    assert str(first) == str(second)
    jax.tree.map(np.testing.assert_array_equal, first.arguments(), second.arguments())


def python_loop(cell, x, state, *, batch_ndim, reverse, time_major, reset_state, until, **options):
    cell = jax.jit(cell)
    leading = jax.tree.leaves(x)[0].shape[: batch_ndim + 1]
    time, batch = (leading[0], leading[1:]) if time_major else (leading[-1], leading[:-1])
    mask = options.get("mask", np.ones(leading, bool))
    reset = options.get("reset", np.zeros(leading, bool))
    lengths = options.get("lengths", np.full(batch, time))

    def read(tree, index):
        return jax.tree.map(lambda a: a[index], tree)

    def write(tree, index, value):
        jax.tree.map(lambda a, b: a.__setitem__(index, b), tree, value)

    y, _ = cell(read(x, (0,) * len(leading)), read(state, (0,) * batch_ndim))
    ys = jax.tree.map(lambda a: np.zeros(leading + a.shape, a.dtype), y)
    last = jax.tree.map(np.zeros_like, state)
    for row in np.ndindex(batch):
        h, at = read(state, row), [(t, *row) if time_major else (*row, t) for t in range(time)]
        ended = until and until(h)
        for t in reversed(range(time)) if reverse else range(time):
            if (cut := t + reverse) < time and reset[at[cut]]:
                h = reset_state or jax.tree.map(np.zeros_like, h)
            if mask[at[t]] and t < lengths[row] and not ended:
                y, h = cell(read(x, at[t]), h)
                write(ys, at[t], y)
                ended = until and until(h)
        write(last, row, h)
    return ys, last


def test_the_judge_equals_a_python_loop(seed):
    options = {"lengths", "mask", "reset", "reset_state"}
    step = random_step(seed)
    if seed % 2 and not step.nonzero_state:
        options.remove("reset_state")
    step = dataclasses.replace(step, options=options, reverse=seed % 4 < 2)
    arguments = step.arguments()
    arguments["weights"] = jax.device_put(arguments["weights"])  # to be indexed by tracers
    if step.mapped:
        arguments[step.mapped] = jax.tree.map(lambda a: a[0], arguments[step.mapped])
        step = dataclasses.replace(step, mapped=None)
    with listed(step):
        actual = jax.jit(functools.partial(step.run, plain_scan))(arguments)
        assert_same(actual, step.run(python_loop, arguments))
