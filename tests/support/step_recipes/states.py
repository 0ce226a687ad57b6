"""Recipes that add a leaf to the state."""

from step_recipes.indexing import write_to
from step_recipes.regions import in_any_region
from step_recipes.table import recipe, root


@recipe(depth=0)
def scalar_state(s):
    return f"{s.take()} * jnp.cos({s.state()})"


@recipe(depth=0)
def matrix_state(s):
    key, memory = (a := s.vector()), s.state(s.size(), *a.shape)
    new = s.let(f"0.7 * {memory} + jnp.tanh(jnp.outer({s.other(memory.shape[0])}, {key}))")
    s.next_state[memory.name] = new
    return f"jnp.tanh({new} @ {s.other(*key.shape)} / {key.shape[0]})"


@recipe(depth=0)
def counter(s):
    count = s.argument("state", (), "int32", 5)
    s.next_state[count.name] = s.let(f"{count} + 1")
    return f"{s.take()} * jnp.cos({count}.astype(float))"


@recipe(depth=0)
def unchanged_table(s):
    table = s.state(s.size(), *(query := s.vector()).shape)
    s.next_state[table.name] = table
    return f"jax.nn.softmax({table} @ {query} / {root(*query.shape)}) @ {table}"


@recipe(depth=0)
def swapped_leaves(s):
    first, second = s.state(*(a := s.take(0, 1, 2)).shape), s.state(*a.shape)
    s.next_state[first.name] = second
    s.next_state[second.name] = s.let(f"jnp.tanh({first} + {a})") if s.chance(0.5) else first
    return f"{a} * {first} - {second}"


@recipe(depth=0)
def shift_register(s):
    past = s.state(s.between(2, 5), *(a := s.vector()).shape)
    s.next_state[past.name] = s.let(f"jnp.concatenate([{past}[1:], jnp.tanh({a})[None]])")
    return f"({past} * {s.weight(*past.shape)}).sum(0) + {a}"


@recipe(depth=0)
def delta_rule(s):
    """A matrix that is read both before and after it changes."""
    rows, columns = s.large_matrix()
    memory, key = s.state(rows, columns), s.let(f"jnp.tanh({s.fit(s.take(), (columns,))})")
    error = s.let(f"{s.other(rows)} - jnp.tanh({memory} @ {key} / {root(columns)})")
    decay = s.choice("0.8", f"jax.nn.sigmoid({key})[None]", f"jax.nn.sigmoid({error})[:, None]")
    s.next_state[memory.name] = new = s.let(f"{decay} * {memory} + jnp.outer({error}, {key}) / 2")
    if s.chance(0.5):
        return f"jnp.tanh({new} @ {s.other(columns)} / {root(columns)})"
    return f"jnp.tanh({s.other(rows)} @ {new} / {root(rows)})"


@recipe(depth=0)
def window_of_inputs(s):
    past = s.state(s.between(2, 5), *(a := s.vector()).shape)
    new = s.let(f"jnp.roll({past}, -1, 0).at[-1].set(jnp.tanh({a}))")
    s.next_state[past.name] = new
    return f"({new} * {s.weight(*past.shape)}).sum(0)"


@recipe(depth=0, by_index=True)
def ring_buffer(s):
    count, slots = s.argument("state", (), "int32", 5), s.between(2, 9)
    cache = s.state(slots, *(a := s.vector()).shape)
    s.next_state[count.name] = s.let(f"{count} + 1")
    s.next_state[cache.name] = new = s.let(f"{cache}.at[{count} % {slots}].set(jnp.tanh({a}))")
    old = s.choice(cache, new)
    return f"jax.nn.softmax({new} @ {a} / {root(*a.shape)}) @ {new} + {old}[{s.index(slots)}]"


def _leaf_to_write(s):
    return s.state(*(s.large_matrix() if s.chance(0.4) else s.shape(1, 2)))


@recipe(depth=0, by_index=True)
def written_state(s):
    """Writes to a leaf, and then reads any of its versions, which a write in place must keep."""
    versions = [leaf := _leaf_to_write(s)]
    for _ in range(s.between(1, 3)):
        versions.append(s.let(write_to(s, versions[-1])))
    s.next_state[leaf.name] = versions[-1]
    return f"jnp.tanh({s.choice(*versions)} - 0.5 * {s.choice(*versions)})"


def _written_inside(s, regions):
    leaf = _leaf_to_write(s)

    def inner(s, carry):
        s.visible.append(leaf)
        return s.let(write_to(s, carry))

    s.next_state[leaf.name] = new = in_any_region(s, leaf, inner, regions)
    return f"jnp.tanh({new} - 0.5 * {s.choice(leaf, new)})"


@recipe(depth=0, by_index=True)
def state_written_in_a_branch(s):
    return _written_inside(s, ["cond", "switch"])


@recipe(depth=0, by_index=True)
def state_written_in_a_loop(s):
    return _written_inside(s, ["fori_loop"])


@recipe(depth=0, by_index=True, lacks="reverse")
def state_written_in_a_while_loop(s):
    return _written_inside(s, ["while_loop"])
