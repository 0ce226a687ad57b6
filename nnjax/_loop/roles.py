"""The role of a loop in a derivative, such as "tangent of backward". Only `explain` shows it."""

import dataclasses

from nnjax._loop.loop import Loop


def tangent_of(role: str) -> str:
    return "tangent" if role == "forward" else f"tangent of {role}"


def transpose_of(role: str) -> str:
    first, space, rest = role.partition(" ")
    return ("tangent" if first == "backward" else "backward") + space + rest


def as_tangent(loop: Loop) -> Loop:
    """Returns the settings of the linear loop that carries this loop's tangents."""
    return dataclasses.replace(loop, role=tangent_of(loop.role))


def as_backward(loop: Loop) -> Loop:
    """Returns the settings of a linear loop's transpose, which runs in the other direction."""
    return dataclasses.replace(loop, reverse=not loop.reverse, role=transpose_of(loop.role))
