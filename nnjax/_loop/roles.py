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
    return dataclasses.replace(loop, role=tangent_of(loop.role))


def as_backward(loop: Loop) -> Loop:
    """The transpose of a linear loop, which runs the other way."""
    return dataclasses.replace(loop, reverse=not loop.reverse, role=transpose_of(loop.role))
