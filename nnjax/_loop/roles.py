"""Which part a loop plays in a derivative. Only `explain` reads that."""

import dataclasses

from nnjax._loop.loop import Loop


def tangent_of(role: str) -> str:
    return "tangent" if role == "forward" else f"tangent of {role}"


def transpose_of(role: str) -> str:
    first, space, rest = role.partition(" ")
    return ("tangent" if first == "backward" else "backward") + space + rest


def as_tangent(loop: Loop) -> Loop:
    """The loop that carries this one's tangents."""
    if not hasattr(loop, "role"):
        return loop
    return dataclasses.replace(loop, **{"role": tangent_of(loop.role)})  # type: ignore[arg-type]


def as_backward(loop: Loop) -> Loop:
    """The transpose of a linear loop, which runs the other way."""
    changed = {"role": transpose_of(loop.role)} if hasattr(loop, "role") else {}
    return dataclasses.replace(loop, reverse=not loop.reverse, **changed)  # type: ignore[arg-type]
