"""Turns a state that a model passes through its inputs and outputs into variables in the file."""

from collections.abc import Mapping

import numpy as np

from nnjax._base import checks
from nnjax.tflite._format import variables
from nnjax.tflite._format.graph import File, FileSignature, FileTensor
from nnjax.tflite._load.runner import interface
from nnjax.tflite._targets import writing


def with_kept_state(file: File, signature: str | None, pairs: Mapping[str, str]) -> File:
    """Returns the file with a variable, which starts at zero, in place of each of the `pairs`.

    `pairs` maps an input's name to the output that feeds it at the next call, as in `{"h_in":
    "h_out"}`. Both are removed from the subgraph and from its signatures.
    """
    g, (inputs, outputs) = interface(file, signature)
    for before, after in pairs.items():
        checks.choice("an input in state", before, inputs)
        checks.choice("an output in state", after, outputs)
        if _form(inputs[before]) != _form(outputs[after]):
            raise ValueError(
                f"its output {after!r} cannot feed the input {before!r}: they differ in their "
                "types, scales or sizes."
            )
    if len(pairs) == len(inputs):
        raise ValueError("state must leave it an input.")
    ports = {n: (list(inputs).index(n), list(outputs).index(o)) for n, o in pairs.items()}
    file = variables.kept(file, g, ports, {name: _zeros(inputs[name]) for name in pairs})
    graph = file.graphs[g]
    fed_back = set(pairs.values())

    def remaining(old: FileSignature) -> FileSignature:
        if old.graph != g:
            return old
        return FileSignature(
            g,
            {n: i for n, i in old.inputs.items() if i in graph.inputs and n not in pairs},
            {n: i for n, i in old.outputs.items() if i in graph.outputs and n not in fed_back},
        )

    file = file._replace(signatures={key: remaining(old) for key, old in file.signatures.items()})
    return writing.reread(file)


def _form(tensor: FileTensor) -> tuple[object, ...]:
    """Returns what an output must share with the input that it feeds. Axes of size 1 may differ."""
    return tensor.type, tensor.quantization, [size for size in tensor.shape if size != 1]


def _zeros(tensor: FileTensor) -> np.ndarray:
    zero = tensor.quantization.zero_point if tensor.quantization else 0
    return np.full(tensor.shape, zero, tensor.dtype)
