"""Random steps for `nnjax.scan`, with their arguments and options.

A step is Python source that a few recipes write, so a failure can print it. A recipe takes the
`Writer` of `step_writer.py` and returns one expression. To cover another primitive, add a recipe.
Its result must be of order 1, and must not hang on a tie or on a threshold over many elements.

Adding a recipe changes the step that each seed gives.
"""

import dataclasses
import functools
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cells import reversed_gradient, sign_feedback
from jax import lax
from step_writer import Value, Writer

SIZES = 1, 3, 4, 7, 8, 9, 16, 17, 33  # on both sides of each vector width
LARGE_SIZES = 64, 129, 256
DEALT = 4  # how many recipes a seed gets from the shuffled table
BAD_ID = -100


@jax.custom_jvp
def steep_tanh(a):
    """Its slope is clipped from below."""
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
    """The bound is low enough that most steps reach it."""
    return a


clipped_gradient.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.03, 0.03),))

NAMESPACE = {"jax": jax, "jnp": jnp, "lax": lax, "np": np} | {
    f.__name__: f
    for f in (clipped_gradient, reversed_gradient, sign_feedback, steep_tanh, halved_tangent)
}


class Recipe(NamedTuple):
    write: object
    lacks: str | None  # the mode of derivative that JAX does not have for it
    depth: int  # how many loops and branches may enclose it


RECIPES = {}


def recipe(write=None, *, lacks=None, depth=2):
    if write is None:
        return functools.partial(recipe, lacks=lacks, depth=depth)
    RECIPES[write.__name__] = Recipe(write, lacks, depth)
    return write


# States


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
    return f"{s.take()} * jnp.cos({count}.astype('float32'))"


@recipe(depth=0)
def unchanged_table(s):
    table = s.state(s.size(), *(query := s.vector()).shape)
    s.next_state[table.name] = table
    return f"jax.nn.softmax({table} @ {query} / {_root(*query.shape)}) @ {table}"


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


# Maps


@recipe
def smooth_function(s):
    names = "jnp.tanh", "jnp.sin", "jax.nn.sigmoid", "jax.nn.gelu", "jax.nn.softplus", "lax.erf"
    return f"{s.choice(*names)}({s.take()})"


@recipe
def kinked_function(s):
    form = s.choice("jax.nn.relu({})", "jnp.abs({})", "jnp.clip({}, -0.3, 0.6)", "jax.nn.elu({})")
    return form.format(s.untied(s.take(0, 1)))


@recipe
def arithmetic(s):
    form = s.choice("{} - {}", "{} * jnp.tanh({})", "{} / (1 + {} ** 2)", "{} * jnp.exp(-{} ** 2)")
    return form.format(a := s.take(), s.other(*a.shape))


@recipe
def selection(s):
    a = s.take(0, 1)
    flags = s.flag() if s.chance(0.3) else f"{s.untied(s.other(*a.shape))} > 0"
    return f"jnp.where({flags}, {a}, {s.weight(*a.shape)})"


@recipe
def more_input(s):
    return f"{(a := s.take())} + jnp.tanh({s.argument('x', a.shape)})"


@recipe(depth=0)
def noise(s):
    key = s.argument("x", (2,), "uint32", 2**32)
    return f"{(a := s.take())} + 0.3 * jax.random.normal({key}, {a.shape})"


@recipe(depth=0)
def key_in_the_state(s):
    key, a = s.argument("state", (2,), "uint32", 2**32), s.take()
    keys = s.let(f"jax.random.split(jax.random.fold_in({key}, {s.ids(9)}))")
    s.next_state[key.name] = s.let(f"{keys}[0]")
    draw = s.choice("normal", "uniform", "gumbel", "bernoulli")
    return f"{a} * jax.random.{draw}({keys}[1], shape={a.shape}).astype('float32')"


@recipe
def complex_function(s):
    z = s.let(f"lax.complex(jnp.tanh({(a := s.take())}), jnp.tanh({s.other(*a.shape)}))")
    form = s.choice(
        "jnp.exp({0})", "jnp.log(2 + {0})", "{0} / (2j + {0})", "jnp.sqrt(2 - {0}) * {0}.conj()"
    )
    return f"{s.choice('jnp.real', 'jnp.imag')}({form.format(z)})"


@recipe
def complex_product(s):
    z = s.let(f"lax.complex({(a := s.vector())}, {s.other(*a.shape)})")
    shape = s.size(), *a.shape
    parts = (s.weight(*shape, terms=2 * a.shape[0]) for _ in range(2))
    return f"jnp.abs(3 + lax.complex({', '.join(map(str, parts))}) @ {z}) - 3"


@recipe
def integer_arithmetic(s):
    a = s.take(0, 1, 2)
    form = s.choice(
        "({0} * 7 + {1}) % 5",
        "({0} - 9) // ({1} + 1)",
        "({0} << 2 ^ {1}) >> 1 & 7",
        "jnp.maximum({0} - 9, -{1}) * jnp.sign({0} - 4)",
        "({0} * 37 + {1}).astype('int8') // 16",
    )
    integers = s.let(form.format(s.ids(20, *a.shape), s.computed_index(4)))
    if not s.depth:
        s.outputs.append(integers)
    return f"{a} * jnp.cos({integers}.astype('float32'))"


# Views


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


# Reductions


def _root(*sizes):
    """The usual size of a sum with so many terms."""
    return round(math.prod(sizes) ** 0.5, 1)


@recipe
def sum_over_axes(s):
    axes = s.axes(a := s.take(1, 2, 3))
    total = f"{a}.sum({axes}, keepdims={s.chance(0.3)})"
    return f"jnp.tanh({total} / {_root(*(a.shape[axis] for axis in axes))})"


@recipe
def extreme_over_axes(s):
    return f"{(a := s.untied(s.take(1, 2)))}.{s.choice('max', 'min')}({s.axes(a)})"


@recipe
def mean_of_a_map(s):
    a = s.take(1, 2, 3)
    return f"jnp.mean(jnp.sin({a}) * {s.other(*a.shape)}, {s.axes(a)})"


@recipe
def sum_of_a_broadcast_product(s):
    a = s.take(2, 3)
    shape = [s.choice(1, size) for size in a.shape]
    b = s.other(*shape) if s.chance(0.5) else s.weight(*shape)
    return f"jnp.tanh(({a} * {b}).sum({(axis := s.axis(a))}) / {_root(a.shape[axis])})"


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
    return f"jnp.tanh(lax.cumsum({a}, {axis}, reverse={s.chance(0.5)}) / {_root(a.shape[axis])})"


@recipe
def argmax(s):
    axis = s.axis(a := s.untied(s.take(1, 2)))
    best = s.let(f"jnp.{s.choice('argmax', 'argmin')}({a}, {axis})")
    if not s.depth:
        s.outputs.append(best)
    return f"0.5 * {a} + jax.nn.one_hot({best}, {a.shape[axis]}, axis={axis})"


# Products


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
        return f"jnp.tanh({a} @ {s.other(columns)} / {_root(columns)})"
    return f"jnp.tanh({s.other(rows)} @ {a} / {_root(rows)})"


@recipe
def own_small_matrices(s):
    a = s.fit(s.take(), (s.between(2, 4), n := s.size()))
    return f"jnp.tanh({a} @ {s.other(s.between(1, 4), n)}.T / {_root(n)})"


@recipe
def outer_product(s):
    return f"jnp.outer({s.vector()}, jnp.tanh({s.other(s.size())}))"


@recipe
def inner_product(s):
    return f"jnp.tanh({(a := s.vector())} @ {s.other(*a.shape)} / {_root(*a.shape)})"


# Indexing


@recipe
def constant_permutation(s):
    a = s.vector()
    source = a if s.chance(0.5) else s.argument("x", a.shape)
    return f"0.5 * {a} + {source}[np.array({s.permutation(*a.shape)})]"


@recipe
def embedding(s, form=None):
    table = s.weight(rows := s.size(), *(a := s.take(0, 1)).shape)
    # `take` gives NaN for a bad id, where indexing clamps it.
    form = form or s.choice("{}[{}]", "jnp.take({}, {}, 0)")
    s.needs_padding = True
    return f"{a} + {form.format(table, s.ids(rows))}"


@recipe
def several_ids(s):
    return f"{(a := s.take(1, 2))}[{s.ids(a.shape[0], s.between(2, 5))}]"


@recipe
def table_at_a_computed_index(s):
    table = s.weight(rows := s.size(), *(a := s.vector()).shape)
    return f"{a} + {table}[{s.computed_index(rows)}{s.choice('', f' - {rows}')}]"


@recipe
def own_value_at_an_index(s):
    axis = s.axis(a := s.take(1, 2, 3))
    return f"{a}[{':, ' * axis}{s.index(a.shape[axis])}]"


@recipe
def chosen_matrix(s):
    w = s.weight(count := s.between(2, 5), s.size(), *(a := s.vector()).shape, terms=a.shape[0])
    return f"jnp.tanh({w}[{s.index(count)}] @ {a})"


@recipe
def dynamic_slice(s):
    """A window that would pass the end is moved back."""
    a = s.take(1, 2)
    starts = ", ".join(str(s.index(size)) for size in a.shape)
    return f"lax.dynamic_slice({a}, [{starts}], {[s.between(1, size) for size in a.shape]})"


# Branches and loops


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


def _fori_loop(s, count, inner=None):
    a = s.take()
    with s.function(i := s.variable("i", (), "int32"), carry := s.variable("a", a.shape)) as name:
        s.line(f"return {_body(s, carry, inner)} + 0.1 * jnp.cos({i}.astype('float32'))")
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
    return _fori_loop(s, s.between(2, 4))


@recipe(depth=1)
def long_loop(s):
    return _fori_loop(s, s.between(9, 12))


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
    return _fori_loop(s, s.between(2, 10), s.choice(short_loop, long_loop, inner_scan))


@recipe(depth=0)
def loop_and_branch(s):
    if s.chance(0.5):
        return _fori_loop(s, s.between(2, 12), cond)
    return cond(s, s.choice(long_loop, inner_scan))


@recipe(depth=1, lacks="reverse")
def while_loop(s):
    """Each row takes a number of steps of its own, which may be none."""
    a, count = s.take(), s.index(s.between(3, 12))
    with s.function(i := s.variable("i", (), "int32"), carry := s.variable("a", a.shape)) as name:
        s.line(f"return {i} + 1, {_body(s, carry)}")
    loop = f"lax.while_loop(lambda c: c[0] < {count}, lambda c: {name}(*c), (jnp.int32(0), {a}))"
    return s.let(f"{loop}[1]", like=a)


@recipe(depth=1)
def call(s):
    a = s.take()
    return s.let(f"{s.choice('jax.jit', 'jax.checkpoint')}({_branches(s, a, 1)})({a})", like=a)


# Custom derivatives. A rule on a weight stays out of branches, where `vmap` would give each row
# a copy of the weight, and so change what the rule sees.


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


@recipe(lacks="forward", depth=0)
def clipping_custom_vjp_on_a_weight(s):
    return _product_with(s, "clipped_gradient")


@recipe(lacks="forward", depth=0)
def product_in_custom_vjp(s):
    w = s.weight(size := s.size(), *(a := s.vector()).shape, terms=a.shape[0])
    # The rule multiplies by the weights' signs, which are larger than the weights.
    return f"jnp.tanh(sign_feedback({w}, {a} / {_root(size)}))"


# Functions that are singular at zero, which only an excluded step can reach


@recipe
def singular_in_x(s):
    """None of it needs the state, so it can be computed ahead of the loop."""
    a, x = s.vector(), s.argument("x", (size := s.size(at_least=7),))
    w, gain = s.weight(*a.shape, size, terms=size), s.weight(size)
    s.needs_padding = True
    return f"jnp.tanh({w} @ ({gain} * {x} / jnp.linalg.norm({x})) + {a})"


@recipe
def singular_in_x_and_the_state(s):
    a, x = s.take(), s.argument("x", (s.size(at_least=7),))
    s.needs_padding = True
    return f"{a} * jnp.sin(jnp.log({x} @ {x} * (2 + jnp.tanh({a}))))"


@recipe(depth=0)
def bad_padding_in_a_branch_or_loop(s):
    def inner(s):
        return embedding(s, "jnp.take({}, {}, 0)") if s.chance(0.5) else singular_in_x(s)

    return cond(s, inner) if s.chance(0.5) else _fori_loop(s, s.between(2, 12), inner)


@recipe(depth=0)
def singular_in_the_state(s):
    leaf = s.state(*(a := s.vector(at_least=7)).shape)
    s.nonzero_state.append(leaf.name)
    s.needs_padding = True
    s.next_state[leaf.name] = s.let(f"1.5 + jnp.tanh({a})")
    return f"{a} + {leaf} / jnp.linalg.norm({leaf})"


@dataclasses.dataclass
class Step:
    """A cell and one call of it. Its arguments are a dict of groups, each a dict of arrays."""

    seed: int
    source: str
    recipes: set
    leaves: dict  # each group's `Value`s, with the shapes that the cell sees
    nonzero_state: list
    batch: tuple
    time: int
    options: set  # which of lengths, mask, reset and reset_state the call has
    reverse: bool
    time_major: bool
    checkpoint: int | None
    mapped: str | None  # the group that an outer `vmap` runs over

    def __str__(self):
        names = "seed", "batch", "time", "reverse", "time_major", "checkpoint", "mapped"
        settings = [f"{name}={getattr(self, name)}" for name in names] + sorted(self.options)
        return f"# {', '.join(settings)}\n{self.source}"

    @property
    def leading(self):
        return (self.time, *self.batch) if self.time_major else (*self.batch, self.time)

    def run(self, scan, arguments):
        """Calls `nnjax.scan`, or a function like it."""
        scope = dict(NAMESPACE)
        exec(compile(self.source, f"<step {self.seed}>", "exec"), scope)

        def call(arguments):
            y, state = scan(
                functools.partial(scope["cell"], arguments["weights"], arguments["context"]),
                arguments["x"],
                arguments["state"],
                batch_ndim=len(self.batch),
                reverse=self.reverse,
                time_major=self.time_major,
                reset_state=arguments["reset_state"] or None,
                **arguments["options"],
            )
            for name in self.nonzero_state:  # `spoiled` changes it in the rows that take no step
                taken = self._rows_with_steps(arguments["options"])
                state = state | {name: jnp.where(taken[..., None], state[name], 0)}
            return {"y": y, "state": state}

        if self.mapped is None:
            return call(arguments)
        return jax.vmap(lambda group: call(arguments | {self.mapped: group}))(
            arguments[self.mapped]
        )

    def shapes(self):
        return self._each_argument(lambda _, shape, a: jax.ShapeDtypeStruct(shape, a.dtype))

    def arguments(self, salt=0):
        """NumPy arrays, with ordinary numbers at the excluded steps."""
        rng = np.random.default_rng([self.seed, salt])

        def draw(group, shape, a):
            if a.dtype == "bool":
                return np.asarray(rng.random(shape) < a.scale)
            if a.dtype == "float32":
                return np.asarray(a.scale * rng.normal(size=shape), a.dtype)
            integers = np.asarray(rng.integers(0, a.scale, shape), a.dtype)
            if group == "options" and integers.size > 1:
                integers.flat[rng.choice(integers.size, 2, replace=False)] = 0, self.time
            return integers if group != "options" or shape else np.maximum(integers, 1)

        return self._each_argument(draw)

    def spoiled(self, arguments, options):
        """Puts NaN and bad ids at the excluded steps, and a singular state in empty rows."""
        included, taken = self._included(options, np), self._rows_with_steps(options, np)

        def spoil(a):
            bad = np.array(np.nan if a.dtype == np.float32 else BAD_ID).astype(a.dtype)
            return np.where(np.expand_dims(included, tuple(range(included.ndim, a.ndim))), a, bad)

        state = {
            name: a * taken[..., None] if name in self.nonzero_state else a
            for name, a in arguments["state"].items()
        }
        return arguments | {"x": jax.tree.map(spoil, arguments["x"]), "state": state}

    def _included(self, options, xp):
        included = options.get("mask", xp.ones(self.leading, bool))
        if "lengths" in options:
            times = xp.arange(self.time).reshape(*[1] * len(self.batch), -1)
            within = times < options["lengths"][..., None]
            included = included & (xp.moveaxis(within, -1, 0) if self.time_major else within)
        return included

    def _rows_with_steps(self, options, xp=jnp):
        return self._included(options, xp).any(0 if self.time_major else -1)

    def _each_argument(self, make):
        def group(name, values, leading=()):
            leading = (3,) if name == self.mapped else leading
            return {a.name: make(name, (*leading, *a.shape), a) for a in values}

        options = [
            Value("lengths", self.batch, "int32", self.time + 2),
            Value("mask", self.leading, "bool", 0.75),
            Value("reset", self.leading, "bool", 0.25),
        ]
        fresh = self.leaves["state"] if "reset_state" in self.options else []
        return {
            "weights": group("weights", self.leaves["weights"]),
            "context": group("context", self.leaves["context"]),
            "x": group("x", self.leaves["x"], self.leading),
            "state": group("state", self.leaves["state"], self.batch),
            "reset_state": group("reset_state", fresh),
            "options": group("options", [a for a in options if a.name in self.options]),
        }


def recipes_for(mode):
    """Those that have a mode of derivative: "forward", "reverse", or "values" for all."""
    return {name: recipe for name, recipe in RECIPES.items() if recipe.lacks != mode}


def seeds_for_every_recipe(mode):
    """Seeds from 0 to below this number draw every recipe, as does each later run of as many."""
    return math.ceil(len(recipes_for(mode)) / DEALT)


def random_step(seed, mode="values", sizes=SIZES):
    recipes, salt = recipes_for(mode), zlib.crc32(mode.encode())
    shuffle, hand = divmod(seed, hands := seeds_for_every_recipe(mode))
    deck = np.random.default_rng([salt, shuffle]).permutation(list(recipes)).tolist()
    s = Writer(np.random.default_rng([salt, shuffle, hand + 1]), recipes, sizes, NAMESPACE)

    mapped = s.choice(None, None, None, None, "context", "weights")
    x, state = s.argument("x", s.shape(0, 1, 1, 1, 2)), s.state(*s.shape(0, 1, 1, 1, 1, 2, 2, 2))
    terms = [state, s.fit(x, state.shape)]
    if mapped == "context":
        terms.append(s.argument("context", state.shape, scale=0.5))
    s.visible += [x, state]
    s.offer(s.let(f"jnp.tanh({' + '.join(map(str, terms))} + {s.weight(*state.shape)})"))
    for name in deck[hand::hands]:
        s.apply(name)
        if s.chance(0.3):
            s.outputs.append(s.visible[-1])
    source = s.finish()

    options = {name for name in ("lengths", "mask", "reset") if s.chance(0.45)}
    batches = [(2,), (5,), (5,), (9,), (17,), (3, 2), (2, 5)]
    if s.needs_padding:
        options.add("lengths")
    else:
        batches += [(), (), (1,)]
    if "reset" in options and (s.nonzero_state or s.chance(0.5)):
        options.add("reset_state")
    return Step(
        seed,
        source,
        s.used,
        s.arguments,
        s.nonzero_state,
        batch=s.choice(*batches),
        time=1 if s.chance(0.06) else s.choice(2, 4, 5, 5, 7, 7),
        options=options,
        reverse=s.chance(0.4),
        time_major=s.chance(0.4),
        checkpoint=s.choice(None, None, None, None, 2, 3),
        mapped=mapped,
    )
