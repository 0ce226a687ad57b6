"""Serializing a file with the operator versions that LiteRT expects."""

import dataclasses

from nnjax.tflite._format import reader, writer
from nnjax.tflite._format.graph import File, FileGraph
from nnjax.tflite._targets import metadata
from nnjax.tflite._targets.versions import version


def serialize(file: File) -> bytes:
    """Returns the file's bytes. An operator without a version gets the lowest that it can have."""

    def with_versions(graph: FileGraph) -> FileGraph:
        operators = (
            op._replace(version=op.version or version(op, graph)) for op in graph.operators
        )
        return dataclasses.replace(graph, operators=tuple(operators))

    return writer.serialize(file._replace(graphs=tuple(map(with_versions, file.graphs))))


def reread(file: File) -> File:
    """Updates a rewritten file's metadata, and returns what saving and reading it would give."""
    return reader.parse(serialize(metadata.refreshed(file)))
