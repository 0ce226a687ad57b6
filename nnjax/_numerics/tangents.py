"""Building blocks for derivative rules."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching

from nnjax._jaxpr.primitives import defined_by


def is_zero(tangent: object) -> bool:
    return isinstance(tangent, SymbolicZero)


def _jvp(f: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """`jax.jvp`, which does no work for tangents that are symbolic zeros."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(treedef.flatten_up_to(tangents)) if not is_zero(t)}

    def of_moving(values: dict[int, Array]) -> Any:
        return f(*treedef.unflatten(values.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


# The first operand, with the derivative of the second. JAX 0.10 forgets a `custom_jvp` when it
# differentiates a `lax.scan`, and a second derivative then needs this.
_moving_as_p = defined_by("moving_as", lambda value, _: value)
ad.defjvp(_moving_as_p, None, lambda tangent, *_: tangent)
batching.primitive_batchers[_moving_as_p] = lambda operands, axes: (
    _moving_as_p.bind(*jax.vmap(lambda *pair: pair, tuple(axes))(*operands)),
    0,
)


def straight_through(f: Callable[..., Array], like: Callable[..., Array]) -> Callable[..., Array]:
    """A function with the values of `f` and the derivatives of `like`."""
    result = jax.custom_jvp(f)

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        value, tangent = _jvp(like, primals, tangents)
        return _moving_as_p.bind(result(*primals), value), tangent

    result.defjvp(rule, symbolic_zeros=True)
    return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_tangent(x: Array, message: str) -> Array:
    """The identity, which raises TypeError where a derivative would otherwise be silent zeros."""
    return x


@without_tangent.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(message)
