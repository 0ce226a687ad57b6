"""What describes a loop over time: its settings, and the groups that its operands fall into."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Self

import jax

from nnjax._jaxpr.equations import PLAIN_CALLS
from nnjax._jaxpr.step import Step


class Operands(NamedTuple):
    """The mask is `[T, *batch]` or `[*batch, T]`, and the xs start so.

    The row's consts and the carry start with the batch axes.
    """

    mask: Any
    consts: list[Any]
    row_consts: list[Any]
    carry: list[Any]
    xs: list[Any]

    def inputs(self) -> list[Any]:
        """Those that the step reads, in its order."""
        return [*self.consts, *self.row_consts, *self.carry, *self.xs]

    def flat(self) -> list[Any]:
        return [self.mask, *self.inputs()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """All of a loop but its step and its operands."""

    consts: int = 0  # how many there are
    row_consts: int = 0
    carry: int = 0
    # Where the mask is False, a row holds its carry and its ys are zero. If not `masked`,
    # only the mask's shape is used.
    masked: bool
    # The first of the carry is a bool for each row. Once it is True, the row's other steps are
    # excluded, and the loop ends when no row has a step left.
    stops: bool = False
    reverse: bool
    time_major: bool
    # Axes in front of the operands, as from a vmap over weights. Each member is a loop of its own.
    # For each axis, this tells which of the consts and row consts have it. All other operands do.
    members: tuple[tuple[bool, ...], ...] = ()
    is_chunk: bool = False  # of a longer loop, so that it need not be cut again to save memory
    role: str = "forward"  # or its part in a derivative, as `roles.py` names it
    implementation: str
    caller: str | None  # the source line to blame, if the kernel is demanded and cannot run

    def split(self, operands: Sequence[Any]) -> Operands:
        mask, *rest = operands
        a, b, c = itertools.accumulate([self.consts, self.row_consts, self.carry])
        return Operands(mask, rest[:a], rest[a:b], rest[b:c], rest[c:])

    def fitted_to(self, operands: Operands) -> Self:
        counts = {name: len(getattr(operands, name)) for name in ("consts", "row_consts", "carry")}
        return dataclasses.replace(self, **counts)  # type: ignore[arg-type]

    def read(self, body: Any, calls: Set[str] = PLAIN_CALLS) -> Step:
        return Step.read(
            body, consts=self.consts, row_consts=self.row_consts, carry=self.carry, calls=calls
        )

    def axes_of_members(self, has_axis: Sequence[bool]) -> Any:
        """As `vmap` takes them for `Operands`, if these consts and row consts have the axis."""
        fixed = [0 if has else None for has in has_axis]
        return Operands(0, fixed[: self.consts], fixed[self.consts :], 0, 0)  # type: ignore[arg-type]

    def time_axis(self, mask: Any) -> int:
        return len(self.members) if self.time_major else mask.ndim - 1

    def counts(self, mask: Any) -> tuple[int, int]:
        """The number of steps, and the number of rows in each member."""
        axis = self.time_axis(mask)
        batch = mask.shape[len(self.members) : axis] + mask.shape[axis + 1 :]
        return mask.shape[axis], math.prod(batch)


# Runs a loop, given its step as a jaxpr. It returns the last carry, then the ys.
Run = Callable[[Any, Loop, Operands], list[Any]]


def for_each_member(f: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `f(step, loop, *pytrees)` ignore `loop.members`. The step may be in any form."""

    @functools.wraps(f)
    def mapped(step: Any, loop: Loop, *arguments: Any, **static: Any) -> Any:
        if not loop.members:
            return f(step, loop, *arguments, **static)
        operands = loop.axes_of_members(loop.members[0])
        axes = tuple(operands if isinstance(a, Operands) else 0 for a in arguments)
        inner = dataclasses.replace(loop, members=loop.members[1:])
        return jax.vmap(functools.partial(mapped, step, inner, **static), axes)(*arguments)

    return mapped
