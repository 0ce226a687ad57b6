"""Recipes that only move elements."""

import math

from step_recipes.table import recipe


@recipe
def strided_slice(s):
    def part(size):
        start = s.between(0, size // 3)
        stop, step = s.between(max(start + 1, size - 3), size), s.choice(1, 1, 2, 3)
        return f"{start}:{stop}:{step}" if s.chance(0.8) else f"{stop - 1}::-{step}"

    return f"{(a := s.take(1, 2, 3))}[{', '.join(map(part, a.shape))}]"


@recipe
def constant_index(s):
    axis = s.axis(a := s.take(1, 2, 3))
    return f"{a}[{':, ' * axis}{s.between(-a.shape[axis], a.shape[axis] - 1)}]"


@recipe
def flip(s):
    return f"jnp.flip({(a := s.take(1, 2, 3))}, {s.axes(a)})"


@recipe
def transpose(s):
    a = s.take(2, 3)
    return f"{a}.T" if a.ndim == 2 else f"{a}.transpose{s.permutation(3)}"


@recipe
def reshape(s):
    size = math.prod((a := s.take(1, 2, 3)).shape)
    rows = s.choice(*(n for n in range(1, size + 1) if size % n == 0))
    return f"{a}{s.choice('', '.T')}.reshape({s.choice(-1, (rows, -1), (rows, 1, -1))})"


@recipe
def broadcast(s):
    axis = s.between(0, (a := s.take(0, 1, 2)).ndim)
    shape = (*a.shape[:axis], s.size() if a.ndim < 2 else 3, *a.shape[axis:])
    return f"jnp.broadcast_to(jnp.expand_dims({a}, {axis}), {shape})"


@recipe
def concatenate(s):
    axis = s.axis(a := s.take(1, 2))
    shape = (*a.shape[:axis], s.size(), *a.shape[axis + 1 :])
    parts = s.choice("{0}, {1}", "{1}, {0}", "{0}, {1}, {0}")
    other = s.other(*shape) if s.chance(0.7) else s.weight(*shape)
    return f"jnp.concatenate([{parts.format(a, other)}], {axis})"


@recipe
def split(s):
    a, size = s.vector(), s.size()
    gates = s.let(f"{s.weight(3 * size, *a.shape, terms=a.shape[0])} @ {a}")
    i, f, g = (s.variable("v", (size,)) for _ in range(3))
    s.line(f"{i}, {f}, {g} = jnp.split({gates}, 3)")
    return f"jax.nn.sigmoid({i}) * jnp.tanh({g})" + s.choice("", f" + 0.5 * {f}")


@recipe
def pad(s):
    a = s.take(1, 2)
    widths = [(s.between(-(n > 1), 3), s.between(0, 3), s.choice(0, 0, 1)) for n in a.shape]
    return f"lax.pad({a}, {s.choice('0.0', '0.5', s.other())}, {widths})"


@recipe
def stack(s):
    a = s.take(0, 1, 2)
    return f"jnp.stack([{a}, {s.other(*a.shape)}, -{a}], {s.between(0, a.ndim)})"


@recipe
def tile(s):
    return f"jnp.tile({(a := s.take(1, 2))}, {[s.between(1, 3) for _ in a.shape]})"


@recipe
def roll(s):
    return f"jnp.roll({(a := s.take(1, 2, 3))}, {s.choice(-2, 1, 5)}, {s.axis(a)}) - 0.5 * {a}"


@recipe
def diagonal(s):
    a = s.take(1, 2)
    return f"jnp.diag({a}, {s.between(-1, 1) if min(a.shape) > 1 else 0})"
