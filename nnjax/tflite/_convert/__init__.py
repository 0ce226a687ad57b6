"""Passes from a file to one that computes the same, in a form that a runtime takes."""

from collections.abc import Mapping, Sequence

from nnjax.tflite._convert import expansion, shapes
from nnjax.tflite._convert.simplify import simplified
from nnjax.tflite._format import writer
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load import rewrites
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.shapes import corrections
from nnjax.tflite._targets import micro
from nnjax.tflite._targets.micro import Target
from nnjax.tflite._targets.substitutes import for_micro


def convert(file: File, sizes: Mapping[str, Sequence[int]], target: Target) -> File:
    """`sizes` has shapes for inputs by name. Without any, open sizes stay open where they can.

    What Micro lacks and nothing can stand in for is left, for `check` to name.
    """
    file = simplified(rewrites.with_fixed_shapes_in_loops(file))
    if sizes or target == "micro" or shapes.has_lists(file):
        file = simplified(shapes.fixed(file, sizes), shapes_hold=True)
    else:
        file = file.with_tensors(corrections(file))
    if target == "litert":
        return file

    def is_lacking(op: FileOperator, graph: FileGraph) -> bool:
        return any(micro.problems(op, graph))

    file = pruned(for_micro(file, keeps_interface=False))
    return expansion.expanded(file, is_lacking, target)


def as_model(file: File, signature: str | None, target: Target) -> Model:
    """The model that loading the rewritten file would give."""
    return Model(writer.reread(file), signature, target)


def check(file: File, target: Target) -> None:
    if problems := micro.problems_of(file) if target == "micro" else []:
        lines = (problem.partition(": nnjax convert")[0] for problem in problems)
        raise ValueError("\n  ".join(["it uses what TFLite Micro cannot run:", *lines]))
