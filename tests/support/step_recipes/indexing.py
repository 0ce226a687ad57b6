"""Recipes that read and write by index."""

from step_recipes.table import recipe


@recipe(by_index=True)
def constant_permutation(s):
    a = s.vector()
    source = a if s.chance(0.5) else s.argument("x", a.shape)
    return f"0.5 * {a} + {source}[np.array({s.permutation(*a.shape)})]"


@recipe(by_index=True)
def embedding(s, form=None):
    table = s.weight(rows := s.size(), *(a := s.take(0, 1)).shape)
    # `take` gives NaN for a bad id, where indexing clamps it.
    form = form or s.choice("{}[{}]", "jnp.take({}, {}, 0)")
    s.needs_padding = True
    return f"{a} + {form.format(table, s.ids(rows))}"


@recipe(by_index=True)
def several_ids(s):
    return f"{(a := s.take(1, 2))}[{s.ids(a.shape[0], s.between(2, 5))}]"


@recipe(by_index=True)
def table_at_a_computed_index(s):
    table = s.weight(rows := s.size(), *(a := s.vector()).shape)
    return f"{a} + {table}[{s.computed_index(rows)}{s.choice('', f' - {rows}')}]"


@recipe(by_index=True)
def own_value_at_an_index(s):
    axis = s.axis(a := s.take(1, 2, 3))
    return f"{a}[{':, ' * axis}{s.index(a.shape[axis])}]"


@recipe(by_index=True)
def chosen_matrix(s):
    w = s.weight(count := s.between(2, 5), s.size(), *(a := s.vector()).shape, terms=a.shape[0])
    return f"jnp.tanh({w}[{s.index(count)}] @ {a})"


@recipe(by_index=True)
def dynamic_slice(s):
    """A window that would pass the end is moved back."""
    a = s.take(1, 2)
    starts = ", ".join(str(s.index(size)) for size in a.shape)
    return f"lax.dynamic_slice({a}, [{starts}], {[s.between(1, size) for size in a.shape]})"


def _any_index(s, size):
    """Draws an index that may be negative, or out of range on either side."""
    if s.chance(0.25):
        return s.between(-size, size - 1)
    return s.let(f"{s.index(size + 4)} - {s.choice(0, 2, size + 2)}")


def _distinct_indices(s, size):
    """Draws indices of distinct elements, even if some are negative or out of range."""
    offsets = f"np.array({s.permutation(size)[: s.between(1, 4)]})"
    return offsets if s.chance(0.3) else f"{_any_index(s, size)} + {offsets}"


def _any_indices(s, size, count):
    """Draws `count` indices, of which some may be equal, negative or out of range."""
    if s.chance(0.25):
        return f"np.array({[s.between(-size, size + 1) for _ in range(count)]})"
    return f"({s.ids(2 * size + 4, count)} + {s.index(2)} - {size + 2})"


def _places(s, a, *, distinct):
    """Returns the text for `a.at[...]`, and a mode that keeps the places `distinct` if asked."""
    size, count = a.shape[axis := s.axis(a)], s.between(2, 5)
    modes = None, "drop", "clip"
    if s.chance(0.4):
        parts = [_any_index(s, size)]
    elif distinct:
        parts, modes = [_distinct_indices(s, size)], modes[:2]
    else:
        parts = [_any_indices(s, size, count)]
    for later in a.shape[axis + 1 :]:
        parts.append(s.choice(":", f"{later // 2}:", "::2", _any_index(s, later)))
    return ", ".join(map(str, [*":" * axis, *parts])), s.choice(*modes)


def _scatter(s, a, method):
    places, mode = _places(s, a, distinct=method in ("set", "multiply"))
    old = s.let(f"{a}.at[{places}].get(mode='clip')")
    update = s.other(*old.shape) if s.chance(0.7) else f"{old} + {s.other()}"
    is_unique = method == "multiply" or (method == "set" and s.chance(0.3))
    settings = f"mode={mode!r}, unique_indices={is_unique}"
    return f"{a}.at[{places}].{method}(jnp.tanh({update}), {settings})"


def _update_slice(s, a):
    starts = ", ".join(str(_any_index(s, size)) for size in a.shape)
    update = s.other(*(s.between(1, size) for size in a.shape))
    return f"lax.dynamic_update_slice({a}, jnp.tanh({update}), [{starts}])"


def write_to(s, a):
    """An expression for the array with some of its elements changed."""
    method = s.choice("set", "set", "add", "subtract", "multiply", None, None)
    return _scatter(s, a, method) if method else _update_slice(s, a)


@recipe(by_index=True)
def gather(s):
    places, mode = _places(s, a := s.take(1, 2, 3), distinct=False)
    source = a if s.chance(0.7) else s.weight(*a.shape)
    settings = "mode='fill', fill_value=0.5" if mode == "drop" else "mode='clip'"
    return f"{source}.at[{places}].get({settings}) * jnp.cos({a}.mean())"


@recipe(by_index=True)
def gather_for_each_row(s):
    axis = s.axis(a := s.take(2))
    if s.chance(0.5):
        starts, size = s.ids(a.shape[1] + 2, a.shape[0]), s.between(1, a.shape[1])
        return f"jax.vmap(lambda row, i: lax.dynamic_slice(row, [i], [{size}]))({a}, {starts})"
    shape = [s.between(1, 3) if i == axis else size for i, size in enumerate(a.shape)]
    return f"jnp.take_along_axis({a}, {s.ids(a.shape[axis] + 1, *shape)}, {axis}, mode='clip')"


@recipe(by_index=True)
def scatter(s):
    return _scatter(s, s.take(1, 2, 3), "set")


@recipe(by_index=True)
def scatter_arithmetic(s):
    a = s.take(1, 2, 3)
    for number in s.permutation(3):
        a = s.let(_scatter(s, a, ("add", "subtract", "multiply")[number]))
    return a


@recipe(by_index=True)
def scatter_extremes(s):
    """Scatters by min and by max.

    JAX's derivative is NaN at an index that is out of range, so only the scatter that is not
    differentiated has such indices.
    """
    a, (first, second) = s.comparable(s.take(1, 2)), s.choice(("min", "max"), ("max", "min"))
    ids, update = s.ids(a.shape[0], 3), s.comparable(s.other(3, *a.shape[1:]))
    anywhere = _scatter(s, s.let(f"lax.stop_gradient({a})"), second)
    return f"({a}.at[{ids}].{first}({update}) + lax.stop_gradient({anywhere})) / 2"


@recipe(by_index=True)
def scatter_a_function(s):
    """Uses `.at[].apply`, under `stop_gradient` since JAX has no derivative for it."""
    places, mode = _places(s, a := s.take(1, 2), distinct=False)
    return f"{a} - lax.stop_gradient({a}).at[{places}].apply(jnp.cos, mode={mode!r})"


@recipe(by_index=True)
def dynamic_update_slice(s):
    return _update_slice(s, s.take(1, 2, 3))
