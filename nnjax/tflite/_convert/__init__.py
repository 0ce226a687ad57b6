"""The passes that rewrite a file into an equivalent one that a given runtime can run."""

from collections.abc import Mapping, Sequence

from nnjax.tflite._convert import expansion, shapes
from nnjax.tflite._convert.simplify import simplified
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load import rewrites
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.shapes import corrections
from nnjax.tflite._targets import Target, micro, writing
from nnjax.tflite._targets.substitutes import for_micro


def convert(file: File, sizes: Mapping[str, Sequence[int]], target: Target) -> File:
    """Returns the file with its constants folded, and rewritten for the target.

    `sizes` gives shapes for inputs, by name. Open sizes stay open only if `sizes` is empty, the
    target is LiteRT, and the file has none of TensorFlow's lists.

    An operator that Micro lacks and that has no substitute stays in the file, for `check` to
    report.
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
    """Returns the model that saving the file and loading it again would give."""
    return Model(writing.reread(file), signature, target)


def check(file: File, target: Target) -> None:
    """Raises a `ValueError` that lists what the target cannot run, if there is anything."""
    if problems := micro.problems_of(file) if target == "micro" else []:
        # This follows a conversion, so drop the advice to convert the file.
        lines = (problem.partition(": nnjax convert")[0] for problem in problems)
        raise ValueError("\n  ".join(["it uses what TFLite Micro cannot run:", *lines]))
