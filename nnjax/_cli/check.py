"""`nnjax check`."""

import argparse
import importlib.metadata
import platform
import statistics
from collections.abc import Sequence

import nnjax
from nnjax._base.implementation import VARIABLE, current_implementation
from nnjax._check import cases, compare
from nnjax._check.compare import Comparison
from nnjax._loop import lowering

_ROW = "{:<26}{:<11}{:<9}{:>7}{:>11}{:>10}{:>9}"


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "check",
        help="compare the compiled kernels with lax.scan on this machine",
        description="Runs a few recurrent cells on JAX's default device, both with nnjax's "
        "compiled kernel and with lax.scan, and compares their values, gradients and run times. "
        "The exit status is 1 if any results differ or a case fails to run.",
    )
    parser.set_defaults(command=_run)


def _run(_: argparse.Namespace) -> int:
    chosen, device = current_implementation(), compare.default_device()
    kind = device.platform
    versions = [f"{n} {importlib.metadata.version(n)}" for n in ("jax", "jaxlib", "llvmlite")]
    print(f"Device:   {device.device_kind} ({device}), {platform.system()} on {platform.machine()}")
    print(f"Versions: nnjax {nnjax.__version__}, {', '.join(versions)}")
    print(f"Cases:    batch {cases.BATCH}, {cases.steps_on(kind)} steps, highest matmul precision")
    header = _ROW.format("Case", "Result", "Outcome", "Error", "Kernel ms", "Scan ms", "Speedup")
    print(f"\n{header}", flush=True)

    found = []
    for one in compare.compare(cases.cases_on(kind)):
        found.append(one)
        print(_row(one), flush=True)
    for outcome, cause in dict.fromkeys((one.outcome, one.cause) for one in found if one.cause):
        print(f"\n{outcome.capitalize()}: {cause}")
    wrong = sum(one.outcome in ("differs", "failed") for one in found)
    print("", *_verdict(found, wrong, chosen, lowering.is_tested(kind)), sep="\n")
    return 1 if wrong else 0


def _row(one: Comparison) -> str:
    times = (f"{1000 * seconds:.2f}" for seconds in (one.kernel_seconds, one.scan_seconds))
    figures = [f"{one.error:.2g}", *times, f"{one.speedup:.1f}x"]
    if one.outcome in ("refused", "failed"):
        figures = [""] * len(figures)
    return _ROW.format(one.case.name, one.case.result, one.outcome, *figures).rstrip()


def _verdict(found: Sequence[Comparison], wrong: int, chosen: str, is_tested: bool) -> list[str]:
    """Returns the closing lines: what was found, and what the user should do about it."""
    use_scan = f"Set {VARIABLE}=scan to keep it off."
    by_default = f'"auto" {"already takes" if is_tested else "does not take"} the kernel here.'
    if wrong:
        finding = (
            f"The kernel is WRONG in {wrong} of {len(found)} cases. Please report this output."
        )
        if is_tested or lowering.tries_kernel(chosen, is_tested):
            return [finding, use_scan]
        return [finding, f"{by_default} Do not set {VARIABLE}=experimental."]

    speedups = [one.speedup for one in found if one.outcome == "agrees"]
    if not speedups:
        return ["The kernel refused every case, so loops run as a lax.scan here."]
    mean = statistics.geometric_mean(speedups)
    finding = (
        f"The kernel agrees with the scan in {len(speedups)} of {len(found)} cases"
        f"{' and refused the rest' if len(speedups) < len(found) else ''}.\n"
        f"It is {mean:.1f} times as fast (geometric mean), "
        f"and slower in {sum(speedup < 1 for speedup in speedups) or 'none'} of them."
    )
    advice = [by_default]
    if mean < 1 and lowering.tries_kernel(chosen, is_tested):
        advice.append(use_scan)
    elif mean >= 1 and not is_tested:
        advice.append(f"Set {VARIABLE}=experimental to use it.")
    if chosen != "auto":
        advice.append(f"{VARIABLE} is now {chosen}.")
    return [finding, " ".join(advice)]
