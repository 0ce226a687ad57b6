"""Recipes that sort, search, slide windows and factorize."""

from step_recipes.table import recipe, root


@recipe(by_index=True)
def top_k(s):
    a = s.untied(s.take(1, 1, 2))
    found = f"lax.top_k({a}, {s.between(1, a.shape[-1])})"
    if not s.depth:
        s.outputs.append(s.let(f"{found}[1]"))
    return f"{found}[0]"


@recipe(by_index=True)
def sort(s):
    axis = s.axis(a := s.untied(s.take(1, 1, 2)))
    if s.chance(0.5):
        return f"jnp.sort({a}, {axis}, descending={s.chance(0.5)})"
    return f"lax.sort([{s.ids(3, *a.shape)}, {a}], {axis}, num_keys={s.choice(1, 2)})[1]"


@recipe(by_index=True)
def interpolation(s):
    knots = s.between(2, 9)
    heights = s.weight(knots) if s.chance(0.5) else s.other(knots)
    return f"jnp.interp({s.untied(s.take(0, 1))}, jnp.linspace(-2, 2, {knots}), {heights})"


def _convolution(s, rank):
    groups, sizes = s.choice(1, 1, 2), [s.between(1, 3) for _ in range(rank)]
    inputs, outputs = s.between(1, 3), groups * s.choice(1, 2, 5)
    lengths = [s.between(5, 9) for _ in sizes]
    letters = "HW"[:rank]
    layout = s.choice(f"NC{letters}", f"N{letters}C")
    shape = (groups * inputs, *lengths) if layout[1] == "C" else (*lengths, groups * inputs)
    a, taps = s.fit(s.take(), shape), (outputs, inputs, *sizes)
    kernel = s.weight(*taps, terms=1) if s.chance(0.7) else s.other(*taps)
    strides, dilation, gaps = ([s.choice(1, 1, 2) for _ in sizes] for _ in range(3))
    padding = [(s.between(0, 2), s.between(0, 2)) for _ in sizes]
    geometry = f"{strides}, {padding}, {dilation}, {gaps}, {layout, f'OI{letters}', layout}"
    y = f"lax.conv_general_dilated({a}[None], {kernel}, {geometry}, {groups})[0]"
    return f"jnp.tanh({y} / {root(inputs, *sizes)})"


@recipe
def convolution(s):
    return _convolution(s, 1)


@recipe
def convolution_of_an_image(s):
    return _convolution(s, 2)


def _pooling(s, a, start, name):
    window = tuple(s.between(1, min(3, size)) for size in a.shape)
    geometry = window, tuple(s.between(1, 2) for _ in window), s.choice("SAME", "VALID")
    return f"lax.reduce_window({a}, {start}, lax.{name}, *{geometry})"


@recipe
def pooling_by_sums(s):
    return f"{_pooling(s, s.take(1, 2, 3), '0.0', 'add')} / 3"


@recipe
def pooling_by_extremes(s):
    return _pooling(s, s.untied(s.take(1, 2)), *s.choice(("-np.inf", "max"), ("np.inf", "min")))


def _near_identity(s):
    """A square matrix that is far from singular."""
    n = s.choice(*(size for size in (1, 2, 3, 4, 7, 9) if size <= max(s.sizes)))
    return s.let(f"jnp.eye({n}) + jnp.tanh({s.fit(s.take(), (n, n))}) / {2 * n}")


@recipe
def cholesky(s):
    return f"jnp.linalg.cholesky({_near_identity(s)})"


@recipe
def triangular_solve(s):
    n, _ = (a := _near_identity(s)).shape
    left, m = s.chance(0.5), s.size()
    b = s.other(n, m) if left else s.other(m, n)
    if s.chance(0.3):
        a, b = f"jnp.eye({n}) + jnp.tanh({s.weight(n, n)}) / {2 * n}", f"{b} * {a}.mean()"
    flags = (f"{name}={s.chance(0.5)}" for name in ("lower", "transpose_a", "unit_diagonal"))
    return f"lax.linalg.triangular_solve({a}, {b}, left_side={left}, {', '.join(flags)})"


@recipe(by_index=True)
def lu(s):
    """The rows are shuffled, so that it must pivot."""
    n, _ = (a := _near_identity(s)).shape
    a = s.let(f"jnp.roll({a}, {s.between(0, n)}, 0)[::{s.choice(1, -1)}]")
    form = s.choice("lax.linalg.lu({})[0]", "jnp.linalg.slogdet({})[1]", "jnp.linalg.solve({}, {})")
    return form.format(a, s.other(n))
