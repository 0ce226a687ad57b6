"""Runs cases on the kernel and as the scan, and compares their results and their times."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from nnjax._base.implementation import Implementation, implementation
from nnjax._base.types import AnyArray, PyTree
from nnjax._check.cases import Case
from nnjax._kernel.cpu.machine import cores

# The error allowed, relative to an array's largest magnitude. Rounding gives about 1% of this.
TOLERANCE = 1e-4
_SECONDS = 0.2  # each function is timed for at least this long
_FEWEST_CALLS = 3


class Comparison(NamedTuple):
    """The result of one case. If it was refused or failed, it has a cause and no measurements."""

    case: Case
    outcome: Literal["agrees", "differs", "refused", "failed"]
    cause: str = ""
    error: float = math.nan
    kernel_seconds: float = math.nan
    scan_seconds: float = math.nan

    @property
    def speedup(self) -> float:
        return self.scan_seconds / self.kernel_seconds


def default_device() -> Any:
    return jax.device_put(np.float32(0)).device


def compare(cases: Sequence[Case]) -> Iterator[Comparison]:
    """Compiles all cases, and only then runs them, so that compiling disturbs no timing."""
    compiled: list[list[Future[Compiled]] | NotImplementedError] = []
    # Lowering holds the GIL and reads this thread's contexts. XLA's compiler does neither.
    pool = ThreadPoolExecutor(cores())
    try:
        for case in cases:
            try:
                compiled.append([pool.submit(_lower(case, n).compile) for n in ("kernel", "scan")])
            except NotImplementedError as refusal:
                compiled.append(refusal)
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C need not wait for the queue

    for case, pair in zip(cases, compiled, strict=True):
        if isinstance(pair, NotImplementedError):
            yield Comparison(case, "refused", str(pair))
            continue
        try:
            yield _measure(case, *(future.result() for future in pair))
        except jax.errors.JaxRuntimeError as error:
            yield Comparison(case, "failed", str(error))


def _lower(case: Case, name: Implementation) -> Lowered:
    with implementation(name), jax.default_matmul_precision("highest"), jax.enable_x64(False):
        return jax.jit(case.function).lower(*case.arguments)


def _measure(case: Case, kernel: Compiled, scan: Compiled) -> Comparison:
    arguments = jax.device_put(case.arguments)
    expected, first = jax.device_get((scan(*arguments), kernel(*arguments)))
    scan_seconds, _ = _timed(scan, arguments)
    kernel_seconds, last = _timed(kernel, arguments)
    # The last call is checked too, since a race or stale memory may not show in the first.
    error = max(jax.tree.leaves(jax.tree.map(_error, (first, last), (expected, expected))))
    outcome: Literal["agrees", "differs"] = "agrees" if error <= TOLERANCE else "differs"
    return Comparison(case, outcome, "", error, kernel_seconds, scan_seconds)


def _timed(f: Compiled, arguments: Sequence[PyTree]) -> tuple[float, PyTree]:
    """Calls `f` repeatedly. Returns the fastest call's seconds, and the last call's results."""
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or sum(times) < _SECONDS:
        start = time.perf_counter()
        results = jax.block_until_ready(f(*arguments))
        times.append(time.perf_counter() - start)
    return min(times), results


def _error(actual: AnyArray, expected: np.ndarray) -> float:
    """Returns the largest difference, for floats relative to the largest expected magnitude.

    For integers it is absolute, so any difference exceeds `TOLERANCE`. A NaN gives infinity.
    """
    difference = np.abs(np.asarray(actual, np.float64) - expected).max()
    scale = np.abs(expected).max() if expected.dtype.kind == "f" else 1
    error = float(difference / scale)
    return math.inf if math.isnan(error) else error
