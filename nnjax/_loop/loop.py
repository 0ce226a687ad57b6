"""The description of a loop over time: its settings, and the groups of its operands."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.interpreters import ad

from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import PLAIN_CALLS, AnyJaxpr, Shaped
from nnjax._jaxpr.step import Step

_Result = TypeVar("_Result")

# The next carry and the ys, each as a flat list.
CarryAndYs: TypeAlias = tuple[list[Array], list[Array]]
# A tangent or a cotangent as JAX passes it to a rule: an array, or a symbolic zero.
MaybeZero: TypeAlias = Array | ad.Zero


class Operands(NamedTuple):
    """A loop's operands, in the groups that `Step` defines.

    The mask is `[T, *batch]` or `[*batch, T]`, and the xs start with the same axes. The row consts
    and the carry start with the batch axes.

    The entries are usually arrays. The same grouping also holds one fact about each operand, such
    as its aval, its tangent or its `vmap` axis.
    """

    mask: Any
    consts: list[Any]
    row_consts: list[Any]
    carry: list[Any]
    xs: list[Any]

    def inputs(self) -> list[Any]:
        """Returns all operands but the mask, in the order of the step's inputs."""
        return [*self.consts, *self.row_consts, *self.carry, *self.xs]

    def flat(self) -> list[Any]:
        return [self.mask, *self.inputs()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """The static settings of a loop: everything but its step and its operands."""

    # The number of operands in each group. The remaining operands are the xs.
    consts: int = 0
    row_consts: int = 0
    carry: int = 0
    # Where the mask is False, a row holds its carry and its ys are zero. If not `masked`,
    # only the mask's shape is used.
    masked: bool
    # If set, the carry's first array is a bool for each row. Once that is True, the row's later
    # steps are excluded, and the loop ends when no row has a step left.
    stops: bool = False
    reverse: bool
    time_major: bool
    # Extra leading axes of the operands, as from a vmap over weights. Each index along them is a
    # member, which is a loop of its own. There is one tuple for each axis, which tells which of the
    # consts and row consts have that axis. All other operands always have it.
    members: tuple[tuple[bool, ...], ...] = ()
    is_chunk: bool = False  # whether it is part of a longer loop, already cut up to save memory
    role: str = "forward"  # or its part in a derivative, as `roles.py` names it
    implementation: str
    caller: str | None  # the source line to blame, if the kernel is demanded and cannot run

    def split(self, operands: Sequence[object]) -> Operands:
        """Groups a flat list that has the mask first, and then one entry for each input."""
        mask, *rest = operands
        a, b, c = itertools.accumulate([self.consts, self.row_consts, self.carry])
        return Operands(mask, rest[:a], rest[a:b], rest[b:c], rest[c:])

    def fitted_to(self, operands: Operands) -> Self:
        """Returns this loop with the group sizes of `operands`."""
        counts = {name: len(getattr(operands, name)) for name in ("consts", "row_consts", "carry")}
        return dataclasses.replace(self, **counts)  # type: ignore[arg-type]

    def read(self, body: AnyJaxpr, calls: Set[str] = PLAIN_CALLS) -> Step:
        return Step.read(
            body, consts=self.consts, row_consts=self.row_consts, carry=self.carry, calls=calls
        )

    def y_types(self, body: AnyJaxpr) -> list[ShapedArray]:
        """Returns the avals of the ys of one row at one step."""
        ys: list[Any] = body.outvars[self.carry :]
        return [y.aval for y in ys]

    def axes_of_members(self, has_axis: Sequence[bool]) -> Operands:
        """Returns `vmap`'s axes for one member axis, given which consts and row consts have it."""
        fixed = [0 if has else None for has in has_axis]
        return Operands(0, fixed[: self.consts], fixed[self.consts :], 0, 0)  # type: ignore[arg-type]

    def time_axis(self, mask: Shaped) -> int:
        return len(self.members) if self.time_major else mask.ndim - 1

    def counts(self, mask: Shaped) -> tuple[int, int]:
        """Returns the number of steps, and the number of rows in each member."""
        axis = self.time_axis(mask)
        batch = mask.shape[len(self.members) : axis] + mask.shape[axis + 1 :]
        return mask.shape[axis], math.prod(batch)


# A way to run a loop, given its body: the step as a jaxpr. It returns the last carry, then the ys.
Run = Callable[[Jaxpr, Loop, Operands], list[Array]]


def for_each_member(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """Vmaps `f(step, loop, *pytrees)` over the member axes, so that `f` sees a loop with none.

    The first argument and any keyword arguments are passed on unmapped.
    """

    @functools.wraps(f)
    def mapped(step: object, loop: Loop, *arguments: PyTree, **static: object) -> _Result:
        if not loop.members:
            return f(step, loop, *arguments, **static)
        operands = loop.axes_of_members(loop.members[0])
        axes = tuple(operands if isinstance(a, Operands) else 0 for a in arguments)
        inner = dataclasses.replace(loop, members=loop.members[1:])
        return jax.vmap(functools.partial(mapped, step, inner, **static), axes)(*arguments)

    return mapped
