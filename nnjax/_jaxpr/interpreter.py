"""An interpreter for flat equations, on JAX's arrays or on any abstract values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend import source_info_util

from nnjax._base.placement import varying_axes
from nnjax._base.source import traceback_of
from nnjax._jaxpr.equations import Atom, Equation, Variable

# The value of each variable: an array, or whatever else an `Apply` works on.
Known = dict[Variable, Any]
# Takes an equation and its inputs' values, and returns one value for each of its outputs.
Apply = Callable[..., Sequence[Any]]


def bind(equation: Equation, *operands: Any, **changed: Any) -> Sequence[Any]:
    """Applies an equation's primitive in JAX, and returns its results as a sequence.

    `changed` overrides some of its parameters. The new equation keeps the original's source line.
    """
    original, traceback = equation.original, traceback_of(equation.source)
    if equation.name == "pvary":  # a residual that a loop has stored may already vary over the axes
        axes = tuple(a for a in original.params["axes"] if a not in varying_axes(operands))
        if not axes:
            return operands
        changed["axes"] = axes
    params = original.primitive.get_bind_params(original.params | changed)
    with source_info_util.user_context(traceback), original.ctx.manager:
        results = original.primitive.bind(*operands[: len(original.invars)], **params)
    return results if original.primitive.multiple_results else [results]


def interpret(
    equations: Iterable[Equation],
    wanted: Sequence[Atom],
    known: Mapping[Variable, Any],
    apply: Apply = bind,
) -> list[Any]:
    """Applies the equations in order, and returns the values of `wanted`.

    A constant is its own value. An equation never overwrites a value that is `known`. With no
    equations, this simply looks up `wanted`.
    """
    values = dict(known)

    def read(value: Atom) -> Any:
        return values[value] if isinstance(value, Variable) else value

    for equation in equations:
        results = apply(equation, *map(read, equation.inputs))
        for output, result in zip(equation.outputs, results, strict=True):
            values.setdefault(output, result)
    return [*map(read, wanted)]


def assign(names: Sequence[Variable], values: Iterable[object]) -> Known:
    return dict(zip(names, values, strict=True))
