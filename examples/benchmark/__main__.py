"""Times nnjax against its peers in one process, on whichever device JAX finds."""

import argparse
import platform
import sys
from pathlib import Path

import jax

sys.path.insert(1, str(Path(__file__).parent.parent))  # for the other examples

import against_peers
import against_scan
import c_code
import decoders
import integers
import long_loops
import measure
import own_costs
import streams
import zoo

SECTIONS = {
    "scale": own_costs.scale,  # first, since it times compiling and must not find kernels cached
    "lstm": against_peers.lstm,
    "gru": against_peers.gru,
    "rnn": against_peers.rnn,
    "padded": against_peers.padded_stack,
    "own_cell": against_peers.own_cell,
    "zoo": against_scan.zoo,
    "decoders": decoders.ending_early,
    "long_loops": long_loops.against_peers,
    "hybrid": against_peers.hybrid,
    "top_k": against_peers.top_k,
    "speakers": against_peers.speaker_model,
    "tflite": against_peers.tflite_models,
    "onnx": streams.against_runtime,
    "integers": integers.accuracy,
    "fine_tuning": integers.fine_tuning,
    "cortex_m4": c_code.on_cortex_m4,
    "c": c_code.against_litert,
    "variants": own_costs.variants,
    "checkpoint": own_costs.checkpoint,
    "nnapi": own_costs.nnapi_overhead,
    "export": own_costs.export,
}


def plot(speedups: list[measure.Speedup], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.4 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    for row, speedup in enumerate(speedups):
        axes.plot(speedup.ratios, [row] * len(speedup.ratios), "o", color="C0", alpha=0.35)
        axes.plot(speedup.mean, row, "D", color="C1")
    axes.set_yticks(range(len(speedups)), [speedup.title for speedup in speedups])
    axes.invert_yaxis()
    label = "Speed ratio: each case, and the geometric mean"
    measure.save_ratios(axes, label, path)


def shape(text: str) -> measure.Shape:
    sizes = [int(size) for size in text.split(",")]
    if len(sizes) != 4 or min(sizes) < 1:
        raise ValueError(text)
    return measure.Shape(*sizes)


def main() -> None:
    usual = [name for name in SECTIONS if name != "long_loops" or not measure.on_cpu()]
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=usual)
    parser.add_argument(
        "--shapes", nargs="+", type=shape, default=measure.SHAPES, metavar="T,BATCH,INPUTS,UNITS"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for each entry")
    parser.add_argument("--models", type=Path, help="a folder of .tflite and ONNX files to time")
    parser.add_argument("--plot", type=Path, default="benchmark.png", help="where to save the plot")
    cells = [*zoo.CELLS, *zoo.PITFALLS]
    parser.add_argument("--cells", nargs="+", choices=cells, default=cells, help="of the zoo")
    parser.add_argument("--zoo-plot", type=Path, default="zoo.png", help="where to save the zoo's")
    arguments = parser.parse_args()

    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device} ({platform.machine()}). Times are in milliseconds.")
    bench = measure.Bench(
        arguments.shapes, arguments.seconds, arguments.models, arguments.cells, arguments.zoo_plot
    )
    for name in arguments.only:
        SECTIONS[name](bench)
        jax.clear_caches()
    if bench.speedups:
        rows = [[s.title, f"{s.mean:.2f}", f"{min(s.ratios):.2f}"] for s in bench.speedups]
        measure.table("nnjax's speed over its peers'", ["", "geometric mean", "worst case"], rows)
        if measure.installed("matplotlib"):
            plot(bench.speedups, arguments.plot)


main()
