"""The sections that compare `nnjax.scan` with the same step in a hand-written loop."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import measure
from jax import Array, lax
from measure import Bench, Speedup
from zoo import CELLS, PITFALLS
from zoo.parts import Cell, Random

import nnjax

MODES = "forward", "gradient"

Run = Callable[..., Any]  # (cell, weights, x, state, context) -> (y, state)


class Timing(NamedTuple):
    on_kernel: bool
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


Timings = dict[str, dict[str, Timing]]  # by cell, and then by mode


def with_nnjax(cell: Cell, weights: Any, x: Any, state: Any, context: Any) -> Any:
    def run(x: Any, state: Any, context: Any, **layout: Any) -> Any:
        def step(x: Any, state: Any) -> Any:
            return cell.step(weights, x, state, *context)

        return nnjax.scan(step, x, state, reverse=cell.reverse, **layout)

    if context:  # the step closes over a row's own constants, under vmap
        return jax.vmap(functools.partial(run, batch_ndim=0), (1, 0, 0), (1, 0))(x, state, context)
    return run(x, state, (), time_major=True, batch_ndim=1)


def with_lax_scan(cell: Cell, weights: Any, x: Any, state: Any, context: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        return jax.vmap(functools.partial(cell.step, weights))(x, state, *context)[::-1]

    return lax.scan(step, state, x, reverse=cell.reverse)[::-1]


def _in_mode(mode: str, run: Run, cell: Cell) -> Callable[..., Any]:
    """Returns the function to time: the loop itself, or its gradient.

    The loss is sum(y**2). For a cell that has no y, it is the last state's sum of squares.
    """

    def loss(*arguments: Any) -> Array:
        y, state = run(cell, *arguments)
        return sum((a * a).sum() for a in jax.tree.leaves(y) or jax.tree.leaves(state))

    if mode == "forward":
        return functools.partial(run, cell)
    return jax.grad(loss, (0, 1, 3) if cell.differentiates_x else (0, 3))


def _race(bench: Bench, name: str, ours: Any, theirs: Any, *arguments: Any) -> Timing:
    calls = {"nnjax": measure.forward(ours, *arguments), name: measure.forward(theirs, *arguments)}
    times = bench.race(measure.agreeing_closely(calls))
    return Timing(nnjax.explain(ours, *arguments).on_kernel, *times.values())


def _time_cells(bench: Bench, title: str, cells: dict[str, Any]) -> Timings:
    found: Timings = {}
    for name in filter(bench.cells.__contains__, cells):
        with jax.enable_x64(name.endswith("float64")):
            cell, found[name] = cells[name](Random()), {}
            arguments = cell.weights, cell.x, cell.state, cell.context
            for mode in MODES if cell.has_gradient else MODES[:1]:
                pair = (_in_mode(mode, run, cell) for run in (with_nnjax, with_lax_scan))
                found[name][mode] = _race(bench, "lax.scan", *pair, *arguments)
    header = [text for mode in MODES for text in (f"{mode}: nnjax", "lax.scan", "ratio", "kernel")]
    rows = [
        [name, *(text for mode in MODES for text in _columns(timings.get(mode)))]
        for name, timings in found.items()
    ]
    if rows:
        measure.table(title, ["", *header], rows)
    return found


def _columns(timing: Timing | None) -> list[str]:
    if timing is None:
        return [""] * 4
    on_kernel = "yes" if timing.on_kernel else "no"
    return [f"{timing.ours:.3g}", f"{timing.theirs:.3g}", f"{timing.ratio:.2f}", on_kernel]


def zoo(bench: Bench) -> None:
    if found := _time_cells(bench, "The zoo", CELLS):
        speedups = [
            Speedup(f"Zoo {m}, over lax.scan", r) for m in MODES if (r := _ratios(found, m))
        ]
        bench.speedups += speedups
        count = sum(all(t.on_kernel for t in timings.values()) for timings in found.values())
        means = ", ".join(f"{m} {s.mean:.2f}" for m, s in zip(MODES, speedups, strict=False))
        worst = min((t.ratio, n, m) for n, timings in found.items() for m, t in timings.items())
        print(f"\n{count} of {len(found)} cells on the kernel. Geometric means: {means}.")
        print("The worst: {:.2f} ({}, {}).".format(*worst))
        if measure.installed("matplotlib"):
            _plot(found, bench.zoo_plot)
    _time_cells(bench, "Apart from the zoo", PITFALLS)


def _ratios(found: Timings, mode: str) -> list[float]:
    return [timings[mode].ratio for timings in found.values() if mode in timings]


def _plot(found: Timings, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.26 * len(found)), layout="constrained")
    axes = figure.subplots()
    names = sorted(found, key=lambda name: found[name]["forward"].ratio)
    for mode, color, marker in zip(MODES, ("C0", "C1"), "oD", strict=True):
        if not (ratios := _ratios(found, mode)):
            continue
        mean = statistics.geometric_mean(ratios)
        axes.axvline(mean, color=color, linestyle=":")
        axes.plot([], [], marker, color=color, label=f"{mode}, geometric mean {mean:.1f}")
        for row, name in enumerate(names):
            if timing := found[name].get(mode):
                fill = "full" if timing.on_kernel else "none"
                axes.plot(timing.ratio, row, marker, color=color, fillstyle=fill)
    if not all(timing.on_kernel for timings in found.values() for timing in timings.values()):
        axes.plot([], [], "o", color="gray", fillstyle="none", label="not on the kernel")
    axes.set_yticks(range(len(names)), names)
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    measure.save_ratios(axes, f"nnjax's speed over lax.scan's, on JAX {jax.__version__}", path)
