"""Building blocks for derivative rules."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from nnjax._base.types import PyTree
from nnjax._jaxpr.primitives import element_wise


def is_zero(tangent: object) -> bool:
    return isinstance(tangent, SymbolicZero)


def _jvp(
    f: Callable[..., Array], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    """Works like `jax.jvp`, but treats inputs with symbolic zero tangents as constants."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(treedef.flatten_up_to(tangents)) if not is_zero(t)}

    def of_moving(values: dict[int, Array]) -> Array:
        return f(*treedef.unflatten(values.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


# A primitive, since JAX 0.10 forgets a `custom_jvp` when it differentiates a `lax.scan`. A second
# derivative would then be wrong.
_moving_as_p = element_wise("moving_as", lambda value, _: value)
ad.defjvp(_moving_as_p, None, lambda tangent, *_: tangent)


def moving_as(value: Array, like: Array) -> Array:
    """Returns `value` with the derivative of `like`, which must have the same shape and dtype."""
    result: Array = _moving_as_p.bind(value, like)
    return result


def straight_through(f: Callable[..., Array], like: Callable[..., Array]) -> Callable[..., Array]:
    """Returns a function that has the values of `f` and the derivatives of `like`."""
    result = jax.custom_jvp(f)

    def rule(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Array, Array]:
        value, tangent = _jvp(like, primals, tangents)
        return moving_as(result(*primals), value), tangent

    result.defjvp(rule, symbolic_zeros=True)
    return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_tangent(x: Array, message: str) -> Array:
    """Returns x, and raises `TypeError(message)` if it is differentiated.

    It marks a value whose gradient would otherwise be zeros, with no warning.
    """
    return x


@without_tangent.defjvp
def _refuse(message: str, primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise TypeError(message)
