"""Keeping a file's metadata true when its tensors and operators change."""

import re

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._targets.operators import record_of
from nnjax.tflite._targets.versions import version

_RUNTIME = "min_runtime_version"
# These entries refer to tensors and operators by index, so a rewrite invalidates them.
_STALE = "OfflineMemoryAllocation", "model_control_dependencies"

_OLDEST = 1, 14, 0  # the LiteRT release to assume if an operator's record names no later one


def refreshed(file: File) -> File:
    """Drops the stale metadata, and raises `min_runtime_version` to what the operators need."""
    kept = (
        (name, _runtime(file, data) if name == _RUNTIME else data)
        for name, data in file.metadata
        if name not in _STALE
    )
    return file._replace(metadata=tuple(kept))


def left_out(old: File, new: File) -> list[str]:
    """Returns a message for each entry of the old file's metadata that the new file lacks."""
    return [
        f"The metadata '{printable(name)}' was left out, since it describes the old operators."
        for name in dict(old.metadata)
        if name not in dict(new.metadata)
    ]


def _runtime(file: File, stated: bytes) -> bytes:
    """Returns the `stated` runtime version, or the one that the operators need if that is later."""
    needed = _OLDEST
    for g, op in operators_of(file):
        used = op.version or version(op, file.graphs[g])
        for number, release in record_of(op.kind).releases.items():
            if number <= used:
                major, minor, patch, *_ = *map(int, release.split(".")), 0
                needed = max(needed, (major, minor, patch))
    if tuple(map(int, re.findall(rb"\d{1,9}", stated))) >= needed:
        return stated
    return ".".join(map(str, needed)).encode().ljust(16, b"\0")
