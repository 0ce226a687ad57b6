"""What all sections of the benchmark share: timing calls, checking them, and printing tables."""

import contextlib
import dataclasses
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Call = Callable[[], Any]


class Shape(NamedTuple):
    time: int
    batch: int
    inputs: int
    units: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def data(self) -> jax.Array:
        """Returns a random time-major input."""
        return jax.random.normal(jax.random.key(1), self[:3])


SHAPES = (
    Shape(100, 1, 40, 64),
    Shape(100, 1, 128, 256),
    Shape(1000, 1, 16, 16),
    Shape(100, 16, 64, 128),
    Shape(100, 32, 128, 256),
    Shape(50, 64, 512, 512),
)


class Speedup(NamedTuple):
    """nnjax's speed over a peer's, in each case of one table."""

    title: str
    ratios: list[float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


@dataclasses.dataclass
class Bench:
    """The command line's settings, and the speedups that have been measured so far."""

    shapes: Sequence[Shape]
    seconds: float
    models: Path | None
    cells: Sequence[str]  # the names of those to time in the zoo
    zoo_plot: Path
    speedups: list[Speedup] = dataclasses.field(default_factory=list)

    def race(self, calls: dict[str, Call]) -> dict[str, float]:
        """Returns each call's best time, in milliseconds.

        The calls take turns, so that noise on the machine affects all of them alike.
        """
        rounds, best = 5, dict.fromkeys(calls, np.inf)
        for call in calls.values():
            jax.block_until_ready(call())
        for _ in range(rounds):
            for name, call in calls.items():
                time.sleep(self.seconds / 10)  # lets the previous call's threads stop spinning
                deadline, end = time.perf_counter() + self.seconds / rounds, 0.0
                while end < deadline:
                    start = time.perf_counter()
                    jax.block_until_ready(call())
                    end = time.perf_counter()
                    best[name] = min(best[name], 1e3 * (end - start))
        return best

    @functools.cached_property
    def matrix_rate(self) -> float:
        """The floating-point operations per millisecond of XLA's large float32 matrix products."""
        sizes = (768, 1024, 1536) if on_cpu() else (8192,)
        times = self.race({str(n): forward(jnp.matmul, *jnp.ones((2, n, n))) for n in sizes})
        rate = max(2 * int(n) ** 3 / time for n, time in times.items())
        print(f"\nA large matrix product runs at {rate / 1e6:.0f} GFLOP/s.")
        return rate

    def compare(
        self,
        title: str,
        cases: Iterable[tuple[Any, dict[str, Call]]],
        *groups: Any,
        operations: Sequence[int] = (),
    ) -> None:
        """Prints each case's times, and nnjax's speed over the fastest of each group of peers.

        `operations` counts the floating-point operations in each case's products. With it, a
        further column gives nnjax's rate as a share of `matrix_rate`.
        """
        times = {str(case): self.race(calls) for case, calls in cases}
        names = list(next(iter(times.values())))
        rows = [
            [case, *(f"{t:.3g}" if t < 100 else f"{t:.0f}" for t in row.values())]
            for case, row in times.items()
        ]
        for group in groups:
            if peers := [name for name in group if name in names]:
                ratios = [min(row[name] for name in peers) / row["nnjax"] for row in times.values()]
                self.speedups.append(Speedup(f"{title}, over {' and '.join(peers)}", ratios))
                names.append(f"over {', '.join(peers)}")
                for row, ratio in zip(rows, ratios, strict=True):
                    row.append(f"{ratio:.2f}")
        if operations:
            names.append("of the matrix rate")
            for row, count, case in zip(rows, operations, times.values(), strict=True):
                row.append(f"{count / case['nnjax'] / self.matrix_rate:.0%}")
        table(title, ["", *names], rows)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in header, ["-" * width for width in widths], *rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def save_ratios(axes: Any, label: str, path: Path) -> None:
    """Finishes a plot that has ratios of speed along its x axis."""
    axes.axvline(1, color="gray")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=label)
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path)
    print(f"\nSaved {path}")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def installed(*modules: str) -> bool:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        print(f"\nLeft out, as it is not installed: {', '.join(missing)}")
    return not missing


def forward(f: Callable[..., Any], weights: Any, *inputs: Any) -> Call:
    """Returns a call of `f` under `jit`, with its arguments bound."""
    return functools.partial(jax.jit(f), weights, *inputs)


def gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the gradient of sum(f(...)**2) with respect to the first argument, the weights."""
    return jax.grad(lambda *arguments: jnp.square(f(*arguments)).sum())


def training(f: Callable[..., Any], weights: Any, *inputs: Any) -> Call:
    return forward(gradient(f), weights, *inputs)


def agreeing(calls: dict[str, Call], tolerance: float = 1e-4) -> dict[str, Call]:
    """Checks that every call gives the first one's output, and returns the calls."""
    if not on_cpu():  # an accelerator's products have less precision by default
        tolerance = max(tolerance, 0.05)
    expected, *others = (np.asarray(jax.device_get(_on_host(call()))) for call in calls.values())
    for name, actual in zip(list(calls)[1:], others, strict=True):
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=f"{name} disagrees")
    return calls


def agreeing_closely(calls: dict[str, Call]) -> dict[str, Call]:
    """Like `agreeing`, for calls that return pytrees.

    Floats must agree to 1e-4 of each array's largest magnitude, and all else exactly.
    """
    # With an accelerator's default precision, a decoder would soon pick another token.
    with contextlib.nullcontext() if on_cpu() else jax.default_matmul_precision("highest"):
        expected, *others = (jax.tree.leaves(call()) for call in calls.values())
    for name, leaves in zip(list(calls)[1:], others, strict=True):
        for a, b in zip(leaves, expected, strict=True):
            if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
            scale = np.abs(np.asarray(b)).max(initial=0) if a.dtype.kind in "fc" else 0
            np.testing.assert_allclose(a, b, 0, 1e-4 * scale, False, f"{name} disagrees")
    return calls


def _on_host(output: Any) -> Any:
    return output.cpu() if hasattr(output, "cpu") else output


def is_untrained(path: Path) -> bool:
    """Whether a model of the outside data is a fixture, or has random or scrambled weights."""
    is_fixture = path.name.startswith(("keyword_svdf", "litert_"))
    return is_fixture or path.parent.name in ("converted", "refused-models")
