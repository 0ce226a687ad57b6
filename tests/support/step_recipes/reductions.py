"""Recipes that work along axes."""

from step_recipes.table import recipe, root


@recipe
def sum_over_axes(s):
    axes = s.axes(a := s.take(1, 2, 3))
    total = f"{a}.sum({axes}, keepdims={s.chance(0.3)})"
    return f"jnp.tanh({total} / {root(*(a.shape[axis] for axis in axes))})"


@recipe
def extreme_over_axes(s):
    return f"{(a := s.comparable(s.take(1, 2)))}.{s.choice('max', 'min')}({s.axes(a)})"


@recipe
def mean_of_a_map(s):
    a = s.take(1, 2, 3)
    return f"jnp.mean(jnp.sin({a}) * {s.other(*a.shape)}, {s.axes(a)})"


@recipe
def sum_of_a_broadcast_product(s):
    a = s.take(2, 3)
    shape = [s.choice(1, size) for size in a.shape]
    b = s.other(*shape) if s.chance(0.5) else s.weight(*shape)
    return f"jnp.tanh(({a} * {b}).sum({(axis := s.axis(a))}) / {root(a.shape[axis])})"


@recipe
def additive_attention(s):
    a, b = s.vector(), s.other(s.size())
    return f"jnp.tanh({a}[:, None] + {b}[None, :]).mean({s.choice(0, 1)})"


@recipe
def softmax(s):
    name = s.choice("softmax", "softmax", "log_softmax", "logsumexp")
    return f"jnp.sin(jax.nn.{name}({(a := s.take(1, 2, 3))}, {s.axis(a)}))"


@recipe
def norm(s):
    axes = s.axes(a := s.take(1, 2, 3))
    if s.chance(0.5):
        return f"jax.nn.standardize({a}, {axes}, epsilon=0.5)"
    return f"{a} * lax.rsqrt(jnp.mean({a} ** 2, {axes}, keepdims=True) + 0.5)"


@recipe
def cumsum(s):
    axis = s.axis(a := s.take(1, 2, 3))
    return f"jnp.tanh(lax.cumsum({a}, {axis}, reverse={s.chance(0.5)}) / {root(a.shape[axis])})"


@recipe
def argmax(s):
    axis = s.axis(a := s.untied(s.take(1, 2)))
    best = s.let(f"jnp.{s.choice('argmax', 'argmin')}({a}, {axis})")
    if not s.depth:
        s.outputs.append(best)
    return f"0.5 * {a} + jax.nn.one_hot({best}, {a.shape[axis]}, axis={axis})"
