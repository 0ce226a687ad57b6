"""What the importers share: recognizing layers, copying arrays and building parameters."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import getattr_static
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._cells.gru import GRUParams
from nnjax._cells.table import Params
from nnjax._numerics.activations import Activation

Layer = Params | tuple[Params, Params]  # one cell, or the two of a bidirectional layer

# A module, layer or cell of another framework. The frameworks are not imported, so the type
# checker cannot know their classes.
Module: TypeAlias = Any


@dataclass(frozen=True)
class Framework:
    """Recognizes the layers of one framework.

    `packages` are the modules that hold its classes. `methods` are those that decide what a layer
    computes, so a subclass that overrides one cannot be imported.
    """

    packages: tuple[str, ...]
    methods: tuple[str, ...]

    def kind(self, name: str, value: object, kinds: Sequence[str], hint: str = "") -> str:
        """Returns the name in `kinds` of the class that `value` is an instance of.

        It refuses any other class, with `hint` in the error, and a subclass that overrides a
        method.
        """
        known = {
            getattr(sys.modules.get(package), kind, None): kind
            for package in self.packages
            for kind in kinds
        }
        base = next((cls for cls in type(value).__mro__ if cls in known), None)
        if base is None:
            raise TypeError(
                f"{name} must be one of {', '.join(kinds)} from {' or '.join(self.packages)}; "
                f"got {describe(value)}. {self._redirection(value) or hint}".rstrip()
            )
        for method in self.methods:
            original = getattr_static(base, method, None)
            used = vars(value).get(method) or getattr_static(type(value), method, None)
            if original is not None and used is not original:
                raise TypeError(
                    f"{name} is {describe(value)} that overrides {method}, so what it computes "
                    f"is unknown. If it is the same, put its weights in a plain {known[base]}."
                )
        return known[base]

    def _redirection(self, value: object) -> str:
        """Suggests the right `from_*` function if `value` belongs to another framework."""
        for cls in type(value).__mro__:
            if (owner := cls.__module__.partition(".")[0]) in ("torch", "keras", "flax"):
                return "" if self.packages[0].startswith(owner) else f"Use nnjax.from_{owner}."
        return ""


def describe(value: object) -> str:
    """Names a value with its class's module, since each framework has several LSTM classes."""
    cls = type(value)
    if cls.__module__ == "builtins" or isinstance(value, Array | np.ndarray | type):
        return checks.describe(value)
    return f"a {cls.__module__}.{cls.__qualname__}"


class Imported(NamedTuple):
    layers: list[Layer]
    time_major: bool | None = None  # None for cells, which have no layout


def chain(
    name: str, modules: Iterable[Module], convert: Callable[[str, Module], Imported], option: str
) -> Imported:
    """Converts each module, and concatenates their layers.

    All must have the same layout. `option` is the framework's name for that, such as `batch_first`.
    """
    parts = [convert(f"{name}[{i}]", each) for i, each in enumerate(modules)]
    if not parts:
        raise ValueError(f"{name} is empty, but must hold at least one layer.")
    if len(layouts := {part.time_major for part in parts} - {None}) > 1:
        raise ValueError(
            f"The modules in {name} differ in {option}, but a stack has one layout. "
            "Import them separately."
        )
    return Imported([layer for part in parts for layer in part.layers], next(iter(layouts), None))


def activation(
    name: str, function: object, known: Mapping[Callable[..., object], Activation]
) -> Activation:
    """Returns nnjax's name for a framework's activation function, which must be in `known`."""
    for candidate, ours in known.items():
        if function is candidate:
            return ours
    names = ", ".join(sorted({candidate.__name__ for candidate in known}))
    raise ValueError(
        f"{name} is {getattr(function, '__name__', function)}, but must be one of the "
        f"framework's own functions that nnjax computes there: {names}."
    )


def copied(name: str, value: object) -> Array:
    """Copies a float array, so that later writes to it or donation of its buffer do no harm."""
    if not isinstance(value, Array | np.ndarray):
        raise TypeError(f"{name} must be an array, got {describe(value)}.")
    checks.float_dtype(name, value.dtype)
    # JAX may read a NumPy array after the call has returned.
    return jnp.array(value.copy() if isinstance(value, np.ndarray) else value)


def cell(
    cls: Callable[..., Params],
    input_weights: Array,
    recurrent_weights: Array,
    input_bias: Array | None = None,
    recurrent_bias: Array | None = None,
    **fields: object,
) -> Params:
    """Builds a cell's parameters from arrays that are already in nnjax's layout.

    Frameworks may give the input and the recurrent product a bias each, and the two are added.
    """
    if cls is GRUParams and recurrent_bias is not None:
        # The reset gate scales the candidate's recurrent bias, so that part cannot be merged.
        candidate = slice(-recurrent_weights.shape[1], None)
        fields["recurrent_bias"] = recurrent_bias[candidate]
        recurrent_bias = recurrent_bias.at[candidate].set(0)
    if input_bias is None or recurrent_bias is None:
        bias = recurrent_bias if input_bias is None else input_bias
    else:
        bias = input_bias + recurrent_bias
    return cls(
        input_weights=input_weights, recurrent_weights=recurrent_weights, bias=bias, **fields
    )
