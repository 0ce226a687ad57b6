"""A file again, with other weights."""

import collections
import io
import zipfile
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnjax.tflite._file import File, unpack
from nnjax.tflite._schema import pack, schema
from nnjax.tflite._weights import Weight, places


def with_weights(file: File, weights: Mapping[str, Weight], params: Mapping[str, Any]) -> bytes:
    changed = {
        name: weight
        for name, weight in weights.items()
        if not np.array_equal(params[name], weight.parameter(), equal_nan=True)
    }
    if not changed:
        return file.content
    model = unpack(file.content)
    users = collections.Counter(t.buffer for graph in model.subgraphs for t in graph.tensors or ())
    users.update(entry.buffer for entry in model.metadata or ())
    for name, weight in changed.items():
        tensor, values = model.subgraphs[weight.key[0]].tensors[weight.key[1]], params[name]
        largest = np.finfo(
            np.float32 if weight.stored.dtype.kind != "f" else weight.stored.dtype
        ).max
        if not (np.abs(values) <= largest).all():
            raise ValueError(f"params[{name!r}] holds NaN, or a value beyond ±{largest:g}.")
        if weight.hybrid:
            values, scale = jax.jit(weight.quantize)(values)
            for g, index in places(file, weight.key):
                q = model.subgraphs[g].tensors[index].quantization
                if q is not None and q.scale is not None:
                    q.scale = np.resize(np.asarray(scale), len(q.scale))
        if users[tensor.buffer] > 1:
            users[tensor.buffer] -= 1
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema().BufferT())
        stored = np.asarray(values).astype(weight.stored.dtype)
        model.buffers[tensor.buffer].data = np.frombuffer(stored.tobytes(), np.uint8)
    return _with_archive_of(file.content, pack(model))


def _with_archive_of(old: bytes, new: bytes) -> bytes:
    """Labels and vocabularies travel in a zip archive after the flatbuffer."""
    if not zipfile.is_zipfile(io.BytesIO(old)):
        return new
    result = io.BytesIO(new)
    try:
        with zipfile.ZipFile(io.BytesIO(old)) as source, zipfile.ZipFile(result, "a") as target:
            if sum(entry.file_size for entry in source.infolist()) > 2**31:
                raise ValueError("The model's zip archive unpacks to over the limit of 2 GiB.")
            target.comment = source.comment
            for entry in source.infolist():
                target.writestr(entry, source.read(entry))
    except zipfile.BadZipFile as error:
        raise ValueError(f"The model's zip archive is damaged ({error}).") from None
    return result.getvalue()
