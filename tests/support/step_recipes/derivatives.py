"""Recipes with custom derivatives.

A rule on a weight stays out of branches, where `vmap` would give each row a copy of the weight,
and so change what the rule sees.
"""

import jax
import jax.numpy as jnp
from cells import reversed_gradient, sign_feedback

from step_recipes.table import NAMESPACE, recipe, root


@jax.custom_jvp
def steep_tanh(a):
    """A tanh whose derivative is at least 0.8."""
    return jnp.tanh(a)


@steep_tanh.defjvp
def _(primals, tangents):
    y = jnp.tanh(*primals)
    return y, jnp.maximum(1 - y * y, 0.8) * tangents[0]


@jax.custom_jvp
def halved_tangent(a):
    return a


halved_tangent.defjvp(lambda primals, tangents: (primals[0], 0.5 * tangents[0]))


@jax.custom_vjp
def clipped_gradient(a):
    """The identity, with a cotangent that is clipped so tightly that most steps reach the bound."""
    return a


clipped_gradient.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.03, 0.03),))

NAMESPACE.update(
    (f.__name__, f)
    for f in (clipped_gradient, reversed_gradient, sign_feedback, steep_tanh, halved_tangent)
)


def _product_with(s, rule):
    w = s.weight(s.size(), *(a := s.vector()).shape, terms=a.shape[0])
    return f"jnp.tanh({rule}({w}) @ {a})"


@recipe
def custom_jvp(s):
    return f"{s.choice('steep_tanh', 'halved_tangent')}({s.take(0, 1)})"


@recipe(depth=0)
def custom_jvp_on_a_weight(s):
    return _product_with(s, s.choice("steep_tanh", "halved_tangent"))


@recipe(lacks="forward")
def linear_custom_vjp(s):
    return f"reversed_gradient({s.take()})"


@recipe(lacks="forward")
def clipping_custom_vjp(s):
    return f"clipped_gradient({s.take(0, 1)})"


@recipe(lacks="forward", depth=0)
def linear_custom_vjp_on_a_weight(s):
    return _product_with(s, "reversed_gradient")


@recipe(lacks="forward", depth=0, derives_on_kernel=False)
def clipping_custom_vjp_on_a_weight(s):
    return _product_with(s, "clipped_gradient")


@recipe(lacks="forward", depth=0, derives_on_kernel=False)
def product_in_custom_vjp(s):
    w = s.weight(size := s.size(), *(a := s.vector()).shape, terms=a.shape[0])
    # The rule multiplies by the weights' signs, which are larger than the weights.
    return f"jnp.tanh(sign_feedback({w}, {a} / {root(size)}))"
