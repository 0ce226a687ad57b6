"""LiteRT's schema classes, imported only when they are needed."""

import functools
from typing import Any


def schema() -> Any:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError as error:
        raise ImportError(
            "Reading and writing .tflite files needs LiteRT's schema: pip install 'nnjax[tflite]'"
        ) from error
    return schema_py_generated


@functools.cache
def names(enum: str) -> dict[int, str]:
    """The members of one of the schema's enums, by number."""
    members = vars(getattr(schema(), enum)).items()
    return {number: name for name, number in members if not name.startswith("_")}


def field_name(name: str) -> str:
    """What the schema's classes call a field that the schema has in snake case."""
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def pack(model: Any) -> bytes:
    """Serializes a `ModelT`, with each buffer on the 16-byte boundary that kernels expect."""
    import flatbuffers

    class Builder(flatbuffers.Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, vector: Any) -> int:
            if vector.dtype == "uint8":
                self.Prep(16, vector.size)
            return super().CreateNumpyVector(vector)

    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
