"""Quantizes a model, and checks the result against the runtime and against the float model."""

import tempfile
from pathlib import Path

import numpy as np
from firmware import wrong_in_firmware
from helpers import assert_close
from runtimes import in_micro
from tflite_models import OpResolverType, chained, litert, schema

import nnjax


def encoded(values, infos):
    def codes(x, info):
        limits = np.iinfo(info.dtype)
        steps = np.round(np.float32(x) / np.float32(info.scale)) + info.zero_point
        return steps.clip(limits.min, limits.max).astype(info.dtype)

    return [codes(x, i) if i.scale else x for x, i in zip(values, infos.values(), strict=True)]


def decoded(codes, infos):
    return [
        (np.float32(q) - info.zero_point) * np.float32(info.scale) if info.scale else q
        for q, info in zip(codes, infos.values(), strict=True)
    ]


def saved_bytes(model, params=None):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "model.tflite", model.params if params is None else params)
        return (Path(folder) / "model.tflite").read_bytes()


def reloaded(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "model.tflite", model.params)
        return nnjax.tflite.load(Path(folder) / "model.tflite", **options)


def tensor_types(content):
    names = {number: name.lower() for name, number in vars(schema.TensorType).items()}
    graphs = schema.ModelT.InitFromPackedBuf(content).subgraphs
    return {names[tensor.type] for graph in graphs for tensor in graph.tensors}


def run(content, target, *calls):
    return (in_micro if target == "micro" else litert)(content, *calls)


def check_quantized(model, data, mode, target, atol, **options):
    """Quantizes a model, checks the result on the first item of `data`, and returns it.

    In nnjax it must equal the target's runtime bit for bit, and be within `atol` of the float
    model.
    """
    small = nnjax.tflite.quantize(model, iter(data), mode=mode, target=target, **options)
    content, stream = saved_bytes(small), data[0] if isinstance(data[0], list) else data[:1]
    assert ("float32" in tensor_types(content)) == options.get("float_io", False)
    assert target != "micro" or not wrong_in_firmware(content)
    calls = [encoded(inputs, small.inputs) for inputs in stream]
    results = run(content, target, *calls)
    assert_close(chained(small, *calls), results, 0, 0)
    runs = [results]
    if target == "litert":
        runs.append(litert(content, *calls, kernels=OpResolverType.AUTO))
    for outputs in runs:
        assert_close([decoded(y, small.outputs) for y in outputs], chained(model, *stream), atol, 0)
    return small
