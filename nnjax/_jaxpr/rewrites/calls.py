"""Primitives that can be replaced by one of the jaxprs that they contain."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval

_AnyJaxprT = TypeVar("_AnyJaxprT", Jaxpr, ClosedJaxpr)


def linear_solve(*operands: Array, const_lengths: Sequence[int], jaxprs: Any) -> list[Array]:
    """Runs the `solve` of a `custom_linear_solve`. Its other three jaxprs are for derivatives."""
    _, start, end, total = itertools.accumulate(const_lengths)
    return jaxpr_as_fun(lowered(jaxprs.solve))(*operands[start:end], *operands[total:])


def lowered(jaxpr: _AnyJaxprT) -> _AnyJaxprT:
    """Returns the jaxpr with its high-level primitives expanded into ordinary ones.

    Newer versions of JAX keep functions such as `searchsorted` as one equation until they lower
    them.
    """
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr  # type: ignore[attr-defined]


def branch_for(
    platforms: Sequence[str], branches_platforms: Sequence[Sequence[str] | None]
) -> int | None:
    """Returns the index of the branch of a `lax.platform_dependent` to take.

    That is the branch for the first of `platforms` that has one, or else the default branch, or
    None.
    """
    branches = {name: i for i, names in enumerate(branches_platforms) for name in names or (None,)}
    return next((branches[name] for name in (*platforms, None) if name in branches), None)
