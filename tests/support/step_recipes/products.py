"""Recipes that multiply vectors and matrices."""

from step_recipes.table import recipe, root


@recipe
def weights_times_vector(s):
    (n,), m = (a := s.vector()).shape, s.size()
    form, shape = s.choice(
        ("{w} @ {a}", (m, n)),
        ("{a} @ {w}", (n, m)),
        ("{w}.T @ {a}", (n, m)),
        ("{a} @ {w}.T", (m, n)),
    )
    return f"jnp.tanh({form.format(a=a, w=s.weight(*shape, terms=n))} + {s.weight(m)})"


@recipe
def weights_times_any_axis(s):
    axis, side = s.axis(a := s.take(2, 3)), s.choice(0, 1)
    n, m = a.shape[axis], s.size()
    w = s.weight(*((m, n) if side else (n, m)), terms=n)
    if s.chance(0.5):
        return f"jnp.tensordot({w}, {a}, ({side}, {axis}))"
    return f"jnp.tensordot({a}, {w}, ({axis}, {side}))"


@recipe
def weights_with_heads(s):
    sizes = {"h": s.choice(2, 3), "i": s.size(), "o": s.size()}
    a, order = s.fit(s.take(), (sizes["h"], sizes["i"])), s.choice("hoi", "hio", "oih")
    w = s.weight(*(sizes[letter] for letter in order), terms=sizes["i"])
    return f"jnp.einsum('{order},hi->{s.choice('ho', 'oh')}', {w}, {a})"


@recipe
def weights_made_in_the_step(s):
    w = s.weight(s.size(), *(a := s.vector()).shape, terms=a.shape[0])
    form = s.choice("jnp.tanh({0})", "({0} / jnp.sqrt(1 + ({0} ** 2).mean()))", "{0}[::-1]")
    return f"{form.format(w)} @ {a}"


@recipe
def own_matrix_times_vector(s):
    rows, columns = (a := s.take(2)).shape
    if s.chance(0.5):
        return f"jnp.tanh({a} @ {s.other(columns)} / {root(columns)})"
    return f"jnp.tanh({s.other(rows)} @ {a} / {root(rows)})"


@recipe
def own_small_matrices(s):
    a = s.fit(s.take(), (s.between(2, 4), n := s.size()))
    return f"jnp.tanh({a} @ {s.other(s.between(1, 4), n)}.T / {root(n)})"


@recipe
def outer_product(s):
    return f"jnp.outer({s.vector()}, jnp.tanh({s.other(s.size())}))"


@recipe
def inner_product(s):
    return f"jnp.tanh({(a := s.vector())} @ {s.other(*a.shape)} / {root(*a.shape)})"


@recipe
def own_large_matrices(s):
    (rows, n), columns = s.large_matrix(), s.size()
    a, order = s.fit(s.take(), (rows, n)), s.choice("jk", "kj")
    b = s.other(*((n, columns) if order == "jk" else (columns, n)))
    return f"jnp.tanh(jnp.einsum('ij,{order}->{s.choice('ik', 'ki')}', {a}, {b}) / {root(n)})"


@recipe
def own_matrices_with_heads(s):
    heads, rows, n = (a := s.take(3)).shape
    b = a if s.chance(0.3) else s.other(heads, s.size(), n)
    return f"jnp.tanh(jnp.einsum('hij,hkj->hik', {a}, {b}) / {root(n, rows)})"


@recipe
def product_written_as_a_sum(s):
    w = s.weight(*(shape := s.large_matrix()), terms=shape[axis := s.choice(0, 1)])
    a = f"jnp.expand_dims({s.fit(s.take(), (shape[axis],))}, {1 - axis})"
    terms = s.choice(f"{w} * {a}", f"{a} * {w}")
    return f"jnp.tanh(({terms}).sum({axis}, keepdims={s.chance(0.3)}))"
