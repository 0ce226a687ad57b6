"""The interpreter of flat equations. Its values may be JAX's arrays, or anything else."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend import source_info_util

from nnjax._base.placement import varying_axes
from nnjax._base.source import traceback_of
from nnjax._jaxpr.equations import Equation, Variable

Known = dict[Variable, Any]
# Takes an equation and its inputs' values, and returns one value for each of its outputs.
Apply = Callable[..., Sequence[Any]]


def bind(equation: Equation, *operands: Any, **changed: Any) -> Sequence[Any]:
    """Applies an equation in JAX, with some parameters `changed`. It keeps its source line."""
    original, traceback = equation.original, traceback_of(equation.source)
    if equation.name == "pvary":  # a value that a loop has recorded varies already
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
    wanted: Sequence[Any],
    known: Mapping[Variable, Any],
    apply: Apply = bind,
) -> list[Any]:
    """Applies the equations in order. Constants stay as they are, and so does what is known."""
    values = dict(known)

    def read(value: Any) -> Any:
        return values[value] if isinstance(value, Variable) else value

    for equation in equations:
        results = apply(equation, *map(read, equation.inputs))
        for output, result in zip(equation.outputs, results, strict=True):
            values.setdefault(output, result)
    return [*map(read, wanted)]


def assign(names: Sequence[Variable], values: Iterable[Any]) -> Known:
    return dict(zip(names, values, strict=True))
