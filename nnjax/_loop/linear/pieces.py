"""The interface and the helpers that the linearizations of `cond` and `scan` share."""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from jax import Array

from nnjax._jaxpr.equations import Variable
from nnjax._jaxpr.interpreter import Known, assign, interpret
from nnjax._jaxpr.step import Step
from nnjax._loop.linear.regions import among
from nnjax._loop.linear.tangents import Derivative

# Takes a step, the inputs that have tangents, and which results' tangents are wanted.
Linearize = Callable[[Step, Sequence[Variable], Sequence[bool]], Derivative]
# A piece's primal outputs that are read, their tangents (None for zero), and each gate's flag.
PieceResults: TypeAlias = tuple[list[Array], list[Array | None], list[Array]]

_T = TypeVar("_T")


class Piece(Protocol):
    """One or more equations of a step, which are linearized together."""

    gates: list[Variable]  # see `Derivative`

    def __call__(self, values: Known, tangents: Known, gates: Known) -> PieceResults:
        """Computes the piece in JAX, from the values of its primal inputs, tangents and gates."""


class Around(NamedTuple):
    """Which variables of the enclosing step have a tangent, differ by row, or differ by step."""

    moving: Container[Variable]
    per_row: Container[Variable]
    per_step: Container[Variable]


def sorted_inputs(body: Step, per_row: Container[Variable], per_step: Container[Variable]) -> Step:
    """Returns the body with its inputs regrouped by how they vary in the outer loop.

    Inputs that all rows share become consts, those that differ only by row become row consts, and
    those that differ by step become xs.
    """
    return dataclasses.replace(
        body,
        consts=[v for v in body.inputs if v not in per_row],
        row_consts=[v for v in body.inputs if v in per_row and v not in per_step],
        carry=[],
        xs=[v for v in body.inputs if v in per_step],
    )


def passed_in(derivative: Derivative, outer: Known, values: Known, tangents: Known) -> Known:
    """Returns the primals and the tangents of a body's inputs, from those of the step around it.

    `outer` maps each of the body's inputs to its operand. An input gets a tangent if that has one.
    """
    known = assign([*outer], interpret([], [*outer.values()], values))
    return known | {derivative.d_inputs[v]: tangents[outer[v]] for v in among(outer, tangents)}


def chosen(values: Sequence[_T], flags: Sequence[bool]) -> list[_T | None]:
    """Returns the values, with None in place of each whose flag is not set."""
    return [value if flag else None for value, flag in zip(values, flags, strict=True)]


def spread(values: Sequence[_T], flags: Sequence[bool]) -> list[_T | None]:
    """Undoes `itertools.compress`: `spread([a, b], [True, False, True])` is `[a, None, b]`."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]
