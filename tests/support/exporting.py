"""Exports a function to a .tflite file, and checks that the file computes the same."""

import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from firmware import wrong_in_firmware
from runtimes import in_micro
from tflite_models import chained, litert

import nnjax

_KINDS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


class Exported(NamedTuple):
    content: bytes
    model: nnjax.tflite.Model
    warnings: list[str]

    @property
    def kinds(self):
        """The names of all subgraphs' operators, except for those that check the inputs' shapes."""
        model = schema.ModelT.InitFromPackedBuf(self.content)
        kinds = [_KINDS[code.builtinCode] for code in model.operatorCodes]
        found = []
        for graph in model.subgraphs:
            read = {*graph.outputs, *(index for op in graph.operators for index in op.inputs)}
            live = (op for op in graph.operators if not len(op.outputs) or read & {*op.outputs})
            found += [kinds[op.opcodeIndex] for op in live]
        return found


def exported(fn, *inputs, **options):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path = Path(folder) / "model.tflite"
        nnjax.tflite.export(path, fn, *inputs, **options)
        messages = [str(warning.message) for warning in caught]
        return Exported(path.read_bytes(), nnjax.tflite.load(path), messages)


def check(fn, *inputs, atol=1e-5, state=None, target="litert"):
    """Exports `fn`, checks the file against it on several inputs, and returns the `Exported`.

    The file runs in LiteRT, loaded back into nnjax, and in TFLite Micro if that is the target.
    """
    file = exported(fn, *inputs, state=state, target=target)
    calls = [inputs, jax.tree.map(lambda a: np.array(np.flip(a)), inputs)]
    jitted, expected = jax.jit(fn), []
    calls += [] if state is None else calls
    for call in calls:
        outputs, state = (jitted(*call), None) if state is None else jitted(*call, state)
        expected.append(jax.tree.leaves(outputs))
    flat = [jax.tree.leaves(call) for call in calls]
    runs = {
        "default kernels": litert(file.content, *flat, kernels=OpResolverType.AUTO),
        "reference kernels": litert(file.content, *flat),
        "loaded back": chained(file.model, *flat),
    }
    if target == "micro":
        assert not wrong_in_firmware(file.content)
        runs["TFLite Micro"] = in_micro(file.content, *flat)
    for runtime, actual in runs.items():
        for call, results in enumerate(zip(actual, expected, strict=True)):
            for position, (a, e) in enumerate(zip(*results, strict=True)):
                where = f"{runtime}, invocation {call}, output {position}"
                assert (a.dtype, a.shape) == (e.dtype, e.shape), where
                np.testing.assert_allclose(a, e, 1e-5, atol, err_msg=where)
    return file
