"""Recipes that are singular at zero, which only an excluded step can reach."""

from step_recipes.indexing import embedding
from step_recipes.regions import cond, fori_loop
from step_recipes.table import recipe


@recipe
def singular_in_x(s):
    """Divides by x's norm. That needs no state, so it can be computed ahead of the loop."""
    a, x = s.vector(), s.argument("x", (size := s.size(at_least=7),))
    w, gain = s.weight(*a.shape, size, terms=size), s.weight(size)
    s.needs_padding = True
    return f"jnp.tanh({w} @ ({gain} * {x} / jnp.linalg.norm({x})) + {a})"


@recipe
def singular_in_x_and_the_state(s):
    a, x = s.take(), s.argument("x", (s.size(at_least=7),))
    s.needs_padding = True
    return f"{a} * jnp.sin(jnp.log({x} @ {x} * (2 + jnp.tanh({a}))))"


@recipe(depth=0, by_index=True)
def bad_padding_in_a_branch_or_loop(s):
    def inner(s):
        return embedding(s, "jnp.take({}, {}, 0)") if s.chance(0.5) else singular_in_x(s)

    return cond(s, inner) if s.chance(0.5) else fori_loop(s, s.between(2, 12), inner)


@recipe(depth=0)
def singular_in_the_state(s):
    leaf = s.state(*(a := s.vector(at_least=7)).shape)
    s.nonzero_state.append(leaf.name)
    s.needs_padding = True
    s.next_state[leaf.name] = s.let(f"1.5 + jnp.tanh({a})")
    return f"{a} + {leaf} / jnp.linalg.norm({leaf})"
