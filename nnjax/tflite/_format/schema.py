"""LiteRT's schema classes, imported only when they are needed."""

import functools
from typing import Any, TypeAlias

import numpy as np

# An object of LiteRT's generated schema classes, such as a `TensorT` or an operator's table of
# options. Those classes have no annotations.
SchemaObject: TypeAlias = Any


def schema() -> Any:
    """Returns the module of LiteRT's generated schema classes."""
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError as error:
        raise ImportError(
            "Reading and writing .tflite files needs LiteRT's schema: pip install 'nnjax[tflite]'"
        ) from error
    return schema_py_generated


@functools.cache
def names(enum: str) -> dict[int, str]:
    """Returns the names of the members of one of the schema's enums, by number."""
    members = vars(getattr(schema(), enum)).items()
    return {number: name for name, number in members if not name.startswith("_")}


def field_name(name: str) -> str:
    """Converts a field's name to the schema classes' spelling: `stride_h` becomes `strideH`."""
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def pack(model: SchemaObject) -> bytes:
    """Serializes a `ModelT`, with each buffer on the 16-byte boundary that kernels expect."""
    import flatbuffers

    class Builder(flatbuffers.Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, vector: np.ndarray) -> int:
            if vector.dtype == "uint8":
                self.Prep(16, vector.size)
            return super().CreateNumpyVector(vector)

    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
