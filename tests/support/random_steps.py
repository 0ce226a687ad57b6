"""Random steps for `nnjax.scan`, with their arguments and options.

A step is Python source that a few of the `step_recipes` write, so a failure can print it.
"""

import dataclasses
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from step_recipes import NAMESPACE, RECIPES
from step_writer import Value, Writer

SIZES = 1, 3, 4, 7, 8, 9, 16, 17, 33  # on both sides of each vector width
SMALL_SIZES = 1, 2, 3, 4
LARGE_SIZES = 64, 129, 256
LONG_TIME = 70  # more than two of the chunks in which the gradient of a loop with `until` runs
DEALT = 5  # how many recipes a seed gets from the shuffled table
BAD_ID = -100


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
    countdown: str | None  # the leaf of the state that `until` reads
    x64: bool  # whether the tests run it with 64-bit floats and integers

    def __str__(self):
        names = "seed", "batch", "time", "reverse", "time_major", "checkpoint", "mapped"
        names += "countdown", "x64"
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
                until=self.countdown and (lambda state: state[self.countdown] <= 0),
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
        return self._each_argument(lambda _, shape, a: jax.ShapeDtypeStruct(shape, _dtype(a)))

    def arguments(self, salt=0):
        """NumPy arrays, with ordinary numbers at the excluded steps."""
        rng = np.random.default_rng([self.seed, salt])

        def draw(group, shape, a):
            if a.dtype == "bool":
                return np.asarray(rng.random(shape) < a.scale)
            if a.dtype == "float32":
                return np.asarray(a.scale * rng.normal(size=shape), _dtype(a))
            integers = np.asarray(rng.integers(0, a.scale, shape), _dtype(a))
            if group == "options" and integers.size > 1:
                integers.flat[rng.choice(integers.size, 2, replace=False)] = 0, self.time
            return integers if group != "options" or shape else np.maximum(integers, 1)

        return self._each_argument(draw)

    def spoiled(self, arguments, options):
        """Puts NaN and bad ids at the excluded steps, and a singular state in rows with no step."""
        included, taken = self._included(options, np), self._rows_with_steps(options, np)

        def spoil(a):
            bad = np.array(np.nan if a.dtype.kind == "f" else BAD_ID).astype(a.dtype)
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


def _dtype(a):
    """Floats and signed integers are as wide as JAX's defaults."""
    return jax.dtypes.canonicalize_dtype({"float32": float, "int32": int}.get(a.dtype, a.dtype))


def recipes_for(mode, small=False):
    """Returns the recipes that support a mode of derivative, or all of them for "values".

    The modes are "forward" and "reverse". A `small` step has many rows of a few numbers each, which
    must all read at the same places, so it gets no recipe that works by index.
    """
    return {
        name: recipe
        for name, recipe in RECIPES.items()
        if recipe.lacks != mode and not (small and recipe.by_index)
    }


def seeds_for_every_recipe(mode, small=False):
    """Returns n such that the seeds 0 to n - 1 use every recipe, as does each later run of n."""
    return math.ceil(len(recipes_for(mode, small)) / DEALT)


def random_step(seed, mode="values", sizes=SIZES):
    """Returns the `Step` for a seed. Recipes are dealt like cards, so a few seeds cover all."""
    small = sizes == SMALL_SIZES
    recipes, salt = recipes_for(mode, small), zlib.crc32(mode.encode())
    shuffle, hand = divmod(seed, hands := seeds_for_every_recipe(mode, small))
    deck = np.random.default_rng([salt, shuffle]).permutation(list(recipes)).tolist()
    s = Writer(np.random.default_rng([salt, shuffle, hand + 1]), recipes, sizes, NAMESPACE)

    mapped = s.choice(None, None, None, None, "context", "weights")
    x = s.argument("x", s.shape(0, 1, 1, 1, 2))
    state = s.state(*(s.large_matrix() if s.chance(0.2) else s.shape(0, 1, 1, 1, 1, 2, 2)))
    terms = [state, s.fit(x, state.shape)]
    if mapped == "context":
        terms.append(s.argument("context", state.shape, scale=0.5))
    s.visible += [x, state]
    s.offer(s.let(f"jnp.tanh({' + '.join(map(str, terms))} + {s.weight(*state.shape)})"))
    for name in deck[hand::hands]:
        s.apply(name)
        if s.chance(0.3):
            s.outputs.append(s.visible[-1])
    time, countdown = 1 if s.chance(0.06) else s.choice(2, 4, 5, 5, 7, 7), None
    if not small and s.chance(0.2):
        time = s.choice(time, time, LONG_TIME)
        countdown = s.argument("state", (), "int32", time + 2).name
        s.next_state[countdown] = s.let(f"{countdown} - 1 - {s.flag()}.astype(int)")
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
        batch=s.choice(*([(16,), (37,), (5, 7), (131,)] if small else batches)),
        time=time,
        options=options,
        reverse=s.chance(0.4),
        time_major=s.chance(0.4),
        checkpoint=s.choice(None, None, None, None, 2, 3),
        mapped=mapped,
        countdown=countdown,
        x64=s.chance(0.15),
    )
