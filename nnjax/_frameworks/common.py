"""What the importers share: recognizing layers, copying arrays and building parameters."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import getattr_static
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._cells.gru import GRUParams
from nnjax._cells.table import Params
from nnjax._numerics.activations import Activation

Layer = Params | tuple[Params, Params]


@dataclass(frozen=True)
class Framework:
    """Where a framework keeps its layers' classes, and which of their methods compute."""

    packages: tuple[str, ...]
    methods: tuple[str, ...]

    def kind(self, name: str, value: Any, kinds: Sequence[str], hint: str = "") -> str:
        """Which of the classes named in `kinds` computes as `value` does."""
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
        for cls in type(value).__mro__:
            if (owner := cls.__module__.partition(".")[0]) in ("torch", "keras", "flax"):
                return "" if self.packages[0].startswith(owner) else f"Use nnjax.from_{owner}."
        return ""


def describe(value: object) -> str:
    """Names a class in full, since each framework has several that are called LSTM."""
    cls = type(value)
    if cls.__module__ == "builtins" or isinstance(value, Array | np.ndarray | type):
        return checks.describe(value)
    return f"a {cls.__module__}.{cls.__qualname__}"


class Imported(NamedTuple):
    layers: list[Layer]
    time_major: bool | None = None  # None for cells, which have no layout


def chain(
    name: str, modules: Iterable[Any], convert: Callable[[str, Any], Imported], option: str
) -> Imported:
    """The layers of each module in turn. `option` is what the framework calls their layout."""
    parts = [convert(f"{name}[{i}]", each) for i, each in enumerate(modules)]
    if not parts:
        raise ValueError(f"{name} is empty, but must hold at least one layer.")
    if len(layouts := {part.time_major for part in parts} - {None}) > 1:
        raise ValueError(
            f"The modules in {name} differ in {option}, but a stack has one layout. "
            "Import them separately."
        )
    return Imported([layer for part in parts for layer in part.layers], next(iter(layouts), None))


def activation(name: str, function: Any, known: Mapping[Any, Activation]) -> Activation:
    """Our name for one of a framework's own functions."""
    for candidate, ours in known.items():
        if function is candidate:
            return ours
    names = ", ".join(sorted({candidate.__name__ for candidate in known}))
    raise ValueError(
        f"{name} is {getattr(function, '__name__', function)}, but must be one of the "
        f"framework's own functions that nnjax computes there: {names}."
    )


def copied(name: str, value: Any) -> Array:
    """A JAX array that outlives writes to `value`, and the donation of its buffer."""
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
    **fields: Any,
) -> Params:
    """Parameters from arrays in our layout, where either product may have a bias of its own."""
    if cls is GRUParams and recurrent_bias is not None:
        # The reset gate scales the candidate's part, which therefore stays apart.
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
