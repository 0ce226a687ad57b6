"""Recipes with branches, loops and calls."""

from step_recipes import products
from step_recipes.table import recipe


def _body(s, carry, inner=None):
    """Writes the lines of an inner function, and returns the carry's next value."""
    if inner:
        s.offer(s.let(inner(s)))
    else:
        s.apply_any()
    return s.updated(carry)


def _branches(s, a, count, inner=None):
    names = []
    for number in range(count):
        with s.function(operand := s.variable("a", a.shape)) as name:
            is_trivial = number and s.chance(0.4)
            s.line(f"return {operand if is_trivial else _body(s, operand, inner)}")
        names.append(name)
    return ", ".join(names[i] for i in s.permutation(count))


def fori_loop(s, count, inner=None):
    a = s.take()
    with s.function(i := s.variable("i", (), "int32"), carry := s.variable("a", a.shape)) as name:
        s.line(f"return {_body(s, carry, inner)} + 0.1 * jnp.cos({i}.astype(float))")
    start = s.choice(0, 0, 2)
    return s.let(f"lax.fori_loop({start}, {start} + {count}, {name}, {a})", like=a)


@recipe(depth=1)
def cond(s, inner=None):
    a, flag = s.take(), s.flag()
    return s.let(f"lax.cond({flag}, {_branches(s, a, 2, inner)}, {a})", like=a)


@recipe(depth=1)
def switch(s):
    """An index of 3 is clamped."""
    a, index = s.take(), s.index(4)
    return s.let(f"lax.switch({index}, [{_branches(s, a, 3)}], {a})", like=a)


@recipe(depth=1)
def short_loop(s):
    return fori_loop(s, s.between(2, 4))


@recipe(depth=1)
def long_loop(s):
    return fori_loop(s, s.between(9, 12))


@recipe(depth=1)
def inner_scan(s):
    a, count, size = s.take(0, 1, 2), s.between(2, 12), s.size()
    inputs = s.other(count, size) if s.chance(0.6) else s.weight(count, size)
    with s.function(carry := s.variable("a", a.shape), item := s.variable("a", (size,))) as name:
        s.offer(s.let(f"{s.unread.pop(0)} + {s.fit(s.unread.pop(), a.shape)}"))
        new = _body(s, carry)
        s.line(f"return {new}, {(y := s.choice(new, carry, s.visible[-1], item))}")
    last, stacked = s.variable("v", a.shape), s.variable("v", (count, *y.shape))
    s.line(f"{last}, {stacked} = lax.scan({name}, {a}, {inputs}, reverse={s.chance(0.4)})")
    s.offer(last)
    return stacked


@recipe(depth=0)
def nested_loops(s):
    return fori_loop(s, s.between(2, 10), s.choice(short_loop, long_loop, inner_scan))


@recipe(depth=0)
def loop_and_branch(s):
    if s.chance(0.5):
        return fori_loop(s, s.between(2, 12), cond)
    return cond(s, s.choice(long_loop, inner_scan))


@recipe(depth=1, lacks="reverse")
def while_loop(s):
    """Each row takes a number of steps of its own, which may be none."""
    a, count = s.take(), s.index(s.between(3, 12))
    with s.function(i := s.variable("i", (), "int32"), carry := s.variable("a", a.shape)) as name:
        s.line(f"return {i} + 1, {_body(s, carry)}")
    loop = f"lax.while_loop(lambda c: c[0] < {count}, lambda c: {name}(*c), (0, {a}))"
    return s.let(f"{loop}[1]", like=a)


@recipe(depth=1)
def call(s):
    a = s.take()
    return s.let(f"{s.choice('jax.jit', 'jax.checkpoint')}({_branches(s, a, 1)})({a})", like=a)


@recipe(depth=1, lacks="reverse")
def mapped_while_loop(s):
    """Each element takes a number of steps of its own."""
    a = s.take(1, 2)
    turn = f"lambda c: (c[0] - 1, jnp.sin(c[1] + {s.other()}))"
    loop = f"lambda *start: lax.while_loop(lambda c: c[0] > 0, {turn}, start)[1]"
    counts = s.let(f"{s.ids(4, a.shape[0])} + {s.index(2)}")
    return f"jax.vmap({loop})({counts}, {a})"


def in_any_region(s, a, inner, kinds):
    """Passes `a` through one of the `kinds` of branch or loop, where `inner(s, a)` changes it."""
    kind, i = s.choice(*kinds), s.variable("i", (), "int32")
    counters = [i] if kind.endswith("loop") else []
    names = []
    for _ in range(2 if kind == "switch" else 1):
        with s.function(*counters, carry := s.variable("a", a.shape)) as name:
            s.line(f"return {inner(s, carry)}")
        names.append(name)
    if kind == "fori_loop":
        return s.let(f"lax.fori_loop(0, {s.choice(2, 3, 9)}, {name}, {a})", like=a)
    if kind == "while_loop":
        turn = f"lambda c: (c[0] + 1, {name}(*c))"
        return s.let(f"lax.while_loop(lambda c: c[0] < {s.index(5)}, {turn}, (0, {a}))[1]", like=a)
    names.insert(s.between(0, len(names)), "lambda a: a")
    if kind == "cond":
        return s.let(f"lax.cond({s.flag()}, {', '.join(names)}, {a})", like=a)
    return s.let(f"lax.switch({s.index(3)}, [{', '.join(names)}], {a})", like=a)


def _with_weights(s, carry):
    write = s.choice(
        products.weights_times_vector,
        products.weights_times_any_axis,
        products.weights_with_heads,
        products.weights_made_in_the_step,
        products.product_written_as_a_sum,
    )
    s.offer(s.let(write(s)))
    return s.updated(carry)


@recipe(depth=1)
def weights_in_a_branch(s):
    return in_any_region(s, s.take(), _with_weights, ["cond", "switch"])


@recipe(depth=1)
def weights_in_a_loop(s):
    return in_any_region(s, s.take(), _with_weights, ["fori_loop"])


@recipe(depth=1)
def stacked_layers(s):
    (n,), count = (a := s.vector()).shape, s.between(2, 10)
    layers = f"({s.weight(count, n, n, terms=n)}, {s.weight(count, n)})"
    product = s.choice("layer[0] @ h", "h @ layer[0]")
    turn = f"lambda h, layer: (0.75 * h + 0.25 * jnp.tanh({product} + layer[1]), h)"
    return f"lax.scan({turn}, {a}, {layers}, reverse={s.chance(0.4)})[{s.choice(0, 1)}]"
