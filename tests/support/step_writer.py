"""Writes the source of a random cell, line by line. `step_recipes` has the recipes."""

import collections
import contextlib
import dataclasses
import math
import re

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Value:
    """A variable of the cell. It formats as its name."""

    name: str
    shape: tuple = ()
    dtype: str = "float32"
    scale: float = 1  # of an argument: its standard deviation, or the bound of its integers

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def type(self):
        return f"{self.dtype}{list(self.shape)}"


class Writer:
    """The source of one cell as it is being written, and the random choices that recipes make."""

    def __init__(self, rng, recipes, sizes, namespace):
        self.rng, self.recipes, self.sizes, self.namespace = rng, recipes, sizes, namespace
        self.arguments = {"weights": [], "context": [], "x": [], "state": []}
        self.variables = {}
        self.counts = collections.Counter()
        self.lines = []
        self.depth = 0  # of functions inside the cell
        self.used = set()  # the names of recipes
        self.visible = []  # the row's float values that a recipe may read
        self.unread = []  # values that must still reach a result, or they would be dead code
        self.loop_indices = []
        self.outputs = []
        self.next_state = {}  # by a leaf's name. `finish` updates the other leaves.
        self.nonzero_state = []  # the names of the leaves that the cell divides by
        self.needs_padding = False  # whether a recipe needs excluded steps to test anything

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        """Draws an integer from `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def size(self, at_least=1):
        return self.choice(*[size for size in self.sizes if size >= at_least] or [at_least])

    def shape(self, *ranks):
        return tuple(self.size() for _ in range(self.choice(*ranks)))

    def large_matrix(self):
        """Draws a shape from the larger sizes. From 256 elements on, a kernel uses tiles."""
        return self.size(max(self.sizes) // 2), self.size(max(self.sizes) // 2)

    def permutation(self, count):
        return tuple(self.rng.permutation(count).tolist())

    def axis(self, a):
        return self.between(0, a.ndim - 1)

    def axes(self, a):
        return tuple(sorted(self.permutation(a.ndim)[: self.between(1, a.ndim)]))

    def name(self, prefix):
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix]}"

    def variable(self, prefix, shape=(), dtype="float32", scale=1):
        value = Value(self.name(prefix), tuple(shape), dtype, scale)
        self.variables[value.name] = value
        return value

    def argument(self, group, shape, dtype="float32", scale=1):
        self.arguments[group].append(value := self.variable(group[0], shape, dtype, scale))
        return value

    def weight(self, *shape, terms=None):
        """Adds a weight, scaled for sums of `terms` terms. With `terms`, it may reuse one."""
        scale = 0.5 if terms is None else terms**-0.5
        alike = [w for w in self.arguments["weights"] if (w.shape, w.scale) == (shape, scale)]
        if terms and alike and self.chance(0.3):
            return self.choice(*alike)
        return self.argument("weights", shape, scale=scale)

    def state(self, *shape):
        return self.argument("state", shape, scale=0.5)

    def ids(self, bound, *shape):
        return self.argument("x", shape, "int32", bound)

    def line(self, text):
        self.lines.append("    " * (1 + self.depth) + text)

    def let(self, expression, like=None):
        """Names an expression. One that calls an inner function needs `like` for its type."""
        if isinstance(expression, Value):
            return expression
        if like is None:
            names = dict.fromkeys(re.findall(r"\w+", expression))
            read = [self.variables[name] for name in names if name in self.variables]
            types = {a.name: jax.ShapeDtypeStruct(a.shape, a.dtype) for a in read}
            like = jax.eval_shape(lambda values: eval(expression, self.namespace | values), types)
        value = self.variable("v", like.shape, np.dtype(like.dtype).name)
        self.line(f"{value} = {expression}  # {value.type}")
        return value

    def offer(self, value):
        """Lets later recipes take a value."""
        self.visible.append(value)
        self.unread.append(value)

    def take(self, *ranks):
        """Returns a value to work on, usually the latest, reshaped to one of any given `ranks`."""
        a = self.unread.pop() if self.unread and self.chance(0.85) else self.choice(*self.visible)
        if ranks and a.ndim not in ranks:
            rank = self.choice(*ranks)
            a = self.fit(a, (self.choice(2, 3), self.size(), self.size(), *a.shape[-1:])[-rank:])
        if max(a.shape, default=0) > 2 * max(self.sizes) or math.prod(a.shape) > self._largest:
            a = self.fit(a, (*[3] * (a.ndim - 1), self.size()))
        return a

    @property
    def _largest(self):
        return 4 * max(self.sizes) ** 2

    def vector(self, at_least=1):
        a = self.take(1)
        return a if a.shape[0] >= at_least else self.fit(a, (self.size(at_least),))

    def other(self, *shape):
        """Any of the row's values, brought to a shape."""
        alike = [a for a in self.visible if a.shape == shape]
        return self.fit(
            self.choice(*(alike if alike and self.chance(0.7) else self.visible)), shape
        )

    def fit(self, a, shape):
        """Brings a value to a shape. Each element has a weight of its own, so order matters."""
        if a.shape == shape:
            return a
        while a.ndim > min(len(shape), 1):
            w = self.weight(a.shape[0], terms=a.shape[0])
            a = self.let(f"jnp.tensordot({w}, {a}, 1)")
        if a.ndim and a.shape[0] != shape[-1]:
            a = self.let(f"{self.weight(shape[-1], *a.shape, terms=a.shape[0])} @ {a}")
        if a.shape != shape:
            a = self.let(f"jnp.broadcast_to({a}, {shape}) * {self.weight(*shape, terms=1)}")
        return a

    def untied(self, a):
        """Adds a random weight to a value, to break ties.

        Padding, tiling and resets make equal values, between which rounding errors would choose.
        """
        return self.let(f"{a} + {self.weight(*a.shape)}")

    def comparable(self, a):
        """Returns a value that is safe to take the maximum of, and to differentiate.

        The derivative of a maximum looks for the element that equals it. XLA may compute a cheap
        value twice and round it in two ways, which makes the reference NaN. A tanh is not cheap.
        """
        return self.let(f"jnp.tanh({self.untied(a)} / 4) * 4")

    def flag(self):
        return self.let(f"{self.untied(self.other())} > 0")

    def computed_index(self, bound):
        return self.let(f"jnp.argmax({self.untied(self.other(bound))})")

    def index(self, bound):
        """An integer below `bound`: from x, from the row's values, or from an enclosing loop."""
        if self.loop_indices and self.chance(0.5):
            return self.let(f"{self.choice(*self.loop_indices)} % {bound}")
        return self.ids(bound) if self.chance(0.4) else self.computed_index(bound)

    def apply(self, name):
        self.used.add(name)
        self.line(f"# {name}")
        self.offer(self.let(self.recipes[name].write(self)))

    def apply_any(self):
        allowed = [name for name, recipe in self.recipes.items() if self.depth <= recipe.depth]
        self.apply(self.choice(*allowed))

    @contextlib.contextmanager
    def function(self, *parameters):
        """Opens an inner function, which may close over every value so far. Yields its name."""
        name, outer = self.name("f"), (self.visible, self.unread, self.loop_indices)
        self.line(f"def {name}({', '.join(map(str, parameters))}):")
        self.unread = [a for a in parameters if a.dtype == "float32"]
        self.visible = self.visible + self.unread
        self.loop_indices = self.loop_indices + [a for a in parameters if a.dtype == "int32"]
        self.depth += 1
        yield name
        self.depth -= 1
        self.visible, self.unread, self.loop_indices = outer

    def updated(self, old):
        """Returns a carry's next value, from all unread values: bounded, and slow to change."""
        sources, self.unread = self.unread or [self.choice(*self.visible)], []
        total = " + ".join(str(self.fit(a, old.shape)) for a in sources)
        rate = 0.25 if self.depth else 0.4  # an inner loop multiplies its gain many more times
        return self.let(f"{1 - rate} * {old} + {rate} * jnp.tanh({total})")

    def finish(self):
        """Returns the source of `cell(weights, context, x, state)`."""
        self.line("# the results")
        self.outputs.append(self.visible[-1])
        if self.chance(0.3):
            self.outputs.append(self.choice(*self.visible))
        for leaf in self.arguments["state"]:
            if leaf.name not in self.next_state:
                self.next_state[leaf.name] = self.updated(leaf)
        state = ", ".join(f'"{name}": {value}' for name, value in self.next_state.items())
        self.line(f"return [{', '.join(map(str, self.outputs))}], {{{state}}}")
        header = [
            f'    {a} = {group}["{a}"]  # {a.type}'
            for group, values in self.arguments.items()
            for a in values
        ]
        return "\n".join([f"def cell({', '.join(self.arguments)}):", *header, *self.lines])
