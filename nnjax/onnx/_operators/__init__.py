"""The table of operators. Each is a short function whose signature serves as its schema.

A node's inputs are passed by position, with None for an absent one. Its attributes are passed by
keyword, under ONNX's names. An attribute that the signature does not name is unsupported, and so is
a value that its `Literal` annotation does not list.

Three keywords are not attributes. The interpreter supplies them to any function that names them:

- `xp`: `numpy` if the node is being constant-folded, and otherwise `jax.numpy`.
- `opset`: the file's opset version.
- `outputs`: the number of outputs that the node has.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Literal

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
from nnjax.onnx._operators.values import Value

_SUPPLIED = frozenset({"xp", "opset", "outputs"})


class Operator:
    """An operator's function, and the schema that is read from its signature."""

    def __init__(self, function: Callable[..., Value]) -> None:
        self.function = function

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return [*inspect.signature(self.function).parameters.values()]

    @functools.cached_property
    def supplied(self) -> frozenset[str]:
        return _SUPPLIED.intersection(p.name for p in self._parameters)

    @functools.cached_property
    def attributes(self) -> dict[str, tuple[object, ...]]:
        """Each parameter's allowed values. An empty tuple means that any value is allowed."""
        return {p.name: _choices(p.annotation) for p in self._parameters}

    @functools.cached_property
    def known(self) -> dict[int, str]:
        """The inputs that are annotated `Known` or `Bound`, as a dict from position to name."""
        return self._marked("known")

    @functools.cached_property
    def counted(self) -> dict[int, str]:
        """The inputs that are annotated `Bound`, which also accept a `Counted` value."""
        return self._marked("counted")

    def _marked(self, mark: str) -> dict[int, str]:
        inputs = (p for p in self._parameters if p.kind is not p.KEYWORD_ONLY)
        marks = ((p.name, getattr(p.annotation, "__metadata__", ())) for p in inputs)
        return {i: name for i, (name, found) in enumerate(marks) if mark in found}


def _choices(annotation: object) -> tuple[object, ...]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return arguments
    return tuple(choice for argument in arguments for choice in _choices(argument))


_TABLES = (
    *(arithmetic, control, indexing, norms, recurrent, reductions),
    *(resizing, sequences, shapes, spectra, windows),
)
OPERATORS = {kind: Operator(f) for module in _TABLES for kind, f in module.OPERATORS.items()}
