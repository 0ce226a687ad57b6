"""Making a model keep the state that it hands out."""

from collections.abc import Mapping

import numpy as np

from nnjax._base import checks
from nnjax.tflite._format import variables, writer
from nnjax.tflite._format.graph import File, FileSignature, FileTensor
from nnjax.tflite._load.program import interface


def with_kept_state(file: File, signature: str | None, pairs: Mapping[str, str]) -> File:
    """`pairs` names the output that feeds each such input. Both leave the interface."""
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

    def remaining(old: FileSignature) -> FileSignature:
        sides = (old.inputs, graph.inputs, pairs), (old.outputs, graph.outputs, pairs.values())
        found = (
            {n: i for n, i in s.items() if i in kept and n not in gone} for s, kept, gone in sides
        )
        return FileSignature(g, *found) if old.graph == g else old

    file = file._replace(signatures={key: remaining(old) for key, old in file.signatures.items()})
    return writer.reread(file)


def _form(tensor: FileTensor) -> tuple[object, ...]:
    return tensor.type, tensor.quantization, [size for size in tensor.shape if size != 1]


def _zeros(tensor: FileTensor) -> np.ndarray:
    zero = tensor.quantization.zero_point if tensor.quantization else 0
    return np.full(tensor.shape, zero, tensor.dtype)
