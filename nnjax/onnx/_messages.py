"""Helpers for ONNX's protobuf messages. The `onnx` package is imported only when needed."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

# A protobuf message of the `onnx` package, such as a `ModelProto`. The package is optional, so the
# type checker does not see its classes.
Message: TypeAlias = Any

# The element types that nnjax supports, keyed by their numbers in `TensorProto.DataType`.
DTYPES = {
    number: np.dtype(dtype)
    for number, dtype in {
        **{1: np.float32, 10: np.float16, 11: np.float64, 16: jnp.bfloat16, 9: np.bool_},
        **{3: np.int8, 5: np.int16, 6: np.int32, 7: np.int64},
        **{2: np.uint8, 4: np.uint16, 12: np.uint32, 13: np.uint64},
    }.items()
}


def package() -> ModuleType:
    """Imports and returns `onnx`, or raises an error that says how to install it."""
    try:
        import onnx
        import onnx.inliner
    except ImportError as error:
        raise ImportError(
            "Reading ONNX files needs the onnx package: pip install 'nnjax[onnx]'"
        ) from error
    return onnx


def type_name(number: int) -> str:
    names = {n: name.lower() for name, n in package().TensorProto.DataType.items()}
    return names.get(number, f"type {number}")


def damaged(cause: str) -> ValueError:
    return ValueError(f"it is damaged: {cause}.")


def subgraphs_of(node: Message) -> Iterator[Message]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def graphs_in(graph: Message) -> Iterator[Message]:
    """Yields `graph` and its subgraphs at every depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs_of(node):
            yield from graphs_in(inner)


def tensors_in(graph: Message) -> Iterator[Message]:
    """Yields the initializers and the tensor attributes of `graph` and its subgraphs."""
    for inner in graphs_in(graph):
        yield from inner.initializer
        yield from (a.t for node in inner.node for a in node.attribute if a.HasField("t"))
