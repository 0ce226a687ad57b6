"""What the rules that linearize a `cond` and a `scan` have in common."""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

from nnjax._jaxpr.equations import Variable
from nnjax._jaxpr.interpreter import Known, assign, interpret
from nnjax._jaxpr.step import Step
from nnjax._loop.linear.regions import among
from nnjax._loop.linear.tangents import Derivative

# Takes a step, the inputs that have tangents, and which results' tangents are wanted.
Linearize = Callable[[Step, Sequence[Variable], Sequence[bool]], Derivative]


class Piece(Protocol):
    """One or more equations of a step, which are linearized together."""

    gates: list[Variable]  # see `Derivative`

    def __call__(self, values: Known, tangents: Known, gates: Known) -> tuple[Any, Any, Any]:
        """Returns the outputs that are read, their tangents or None, and what sets each gate."""


class Around(NamedTuple):
    """What is known of the values around a piece."""

    moving: Container[Variable]
    per_row: Container[Variable]
    per_step: Container[Variable]


def sorted_inputs(body: Step, per_row: Container[Variable], per_step: Container[Variable]) -> Step:
    """Sorts a body's inputs by how they differ between the rows and the steps of the outer loop."""
    return dataclasses.replace(
        body,
        consts=[v for v in body.inputs if v not in per_row],
        row_consts=[v for v in body.inputs if v in per_row and v not in per_step],
        carry=[],
        xs=[v for v in body.inputs if v in per_step],
    )


def passed_in(derivative: Derivative, outer: Known, values: Known, tangents: Known) -> Known:
    """The values of a body's inputs, and of their tangents where the `outer` operands have one."""
    known = assign([*outer], interpret([], [*outer.values()], values))
    return known | {derivative.d_inputs[v]: tangents[outer[v]] for v in among(outer, tangents)}


def chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """Puts None where a flag is not set."""
    return [value if flag else None for value, flag in zip(values, flags, strict=True)]


def spread(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """Puts the values where the flags are set, and None elsewhere."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]
