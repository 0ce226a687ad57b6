"""The table of operators. Each is a short function, whose signature is its schema.

Inputs come by position, with None for one that is absent. Attributes come by keyword, under ONNX's
names. One that the signature lacks is refused, and so is a value that its `Literal` lacks.
These keywords are not attributes, and are given to a function that names them:

- `xp`: NumPy if every input is known and small, and otherwise `jax.numpy`.
- `opset`: the file's.
- `outputs`: how many outputs the node has.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, Literal

from nnjax.onnx._operators import (
    arithmetic,
    control,
    indexing,
    norms,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    spectra,
    windows,
)

_SUPPLIED = frozenset({"xp", "opset", "outputs"})


class Operator:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return [*inspect.signature(self.function).parameters.values()]

    @functools.cached_property
    def supplied(self) -> frozenset[str]:
        return _SUPPLIED.intersection(p.name for p in self._parameters)

    @functools.cached_property
    def attributes(self) -> dict[str, tuple[Any, ...]]:
        """The values that each may have, or none if it may have any."""
        return {p.name: _choices(p.annotation) for p in self._parameters}

    @functools.cached_property
    def known(self) -> dict[int, str]:
        """The names of the inputs that must be known, by their positions."""
        return self._marked("known")

    @functools.cached_property
    def counted(self) -> dict[int, str]:
        """Those of them that may follow from a loop's counter instead."""
        return self._marked("counted")

    def _marked(self, mark: str) -> dict[int, str]:
        inputs = (p for p in self._parameters if p.kind is not p.KEYWORD_ONLY)
        marks = ((p.name, getattr(p.annotation, "__metadata__", ())) for p in inputs)
        return {i: name for i, (name, found) in enumerate(marks) if mark in found}


def _choices(annotation: Any) -> tuple[Any, ...]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return arguments
    return tuple(choice for argument in arguments for choice in _choices(argument))


_TABLES = (
    *(arithmetic, control, indexing, norms, recurrent, reductions),
    *(resizing, sequences, shapes, spectra, windows),
)
OPERATORS = {kind: Operator(f) for module in _TABLES for kind, f in module.OPERATORS.items()}
