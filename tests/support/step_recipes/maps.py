"""Recipes that work element by element."""

from step_recipes.table import recipe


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
    return f"{a} * jax.random.{draw}({keys}[1], shape={a.shape}).astype(float)"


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
    return f"{a} * jnp.cos({integers}.astype(float))"


@recipe
def polynomial(s):
    coefficients = s.weight(n := s.between(1, 5)) if s.chance(0.5) else s.other(n := 3)
    return f"jnp.polyval({coefficients}, jnp.tanh({s.take()})) / {n}"
