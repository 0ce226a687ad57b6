"""Rewriting the primitives that the generator lacks into ones that it has."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from nnjax._jaxpr import parameters
from nnjax._jaxpr.equations import ALL_CALLS, Equation, Variable, flatten
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._jaxpr.step import Step, multiplications, variables
from nnjax._numerics.cumulative import cumulative
from nnjax._numerics.multiply import multiply

_MOST_UNROLLED = 8
_MOST_TERMS = 2**14


def simplify(step: Step) -> Step:
    """Rewrites only what differs between rows. XLA computes the rest."""
    per_row, replaced, equations = {*step.carry, *step.xs}, dict[Any, Any](), []

    def read(value: Any) -> Any:
        return replaced.get(value, value) if isinstance(value, Variable) else value

    def add(equation: Equation) -> None:
        inputs = [*map(read, equation.inputs)]
        shared = [per_row.isdisjoint(variables([value])) for value in inputs]
        if not all(shared):
            if rewritten := _rewrite(equation, inputs, shared):
                for inner in rewritten[0]:
                    add(inner)
                replaced.update(zip(equation.outputs, map(read, rewritten[1]), strict=True))
                return
            per_row.update(variables(equation.outputs))
        equations.append(equation._replace(inputs=inputs))

    for equation in step.equations:
        add(equation)
    step = dataclasses.replace(step, equations=equations, results=[*map(read, step.results)])
    return dataclasses.replace(step, equations=step.needed(step.results))


def unhandled(equation: Equation) -> str:
    """The parameters that keep a call from being inlined, or a primitive from being rewritten."""
    if f := _RULES.get(equation.name) or DEFINITIONS.get(equation.name):
        return parameters.unhandled(equation.original, parameters.named_by(f))
    return parameters.unhandled(equation.original) if equation.name in ALL_CALLS else ""


def _rewrite(
    equation: Equation, inputs: list[Any], shared: list[bool]
) -> tuple[list[Equation], list[Any]] | None:
    original = equation.original
    f = _RULES.get(equation.name) or DEFINITIONS.get(equation.name)
    if f is None or not _applies(equation, shared) or unhandled(equation):
        return None
    f = functools.partial(f, **parameters.taken_by(f, original))
    if equation.name == "dot_general":
        f = functools.partial(f, original.outvars[0].aval.dtype)

    def rule(*operands: Array) -> Any:
        results = jax.tree.leaves(f(*operands))
        return [a.astype(v.aval.dtype) for a, v in zip(results, original.outvars, strict=True)]

    with original.ctx.manager:
        jaxpr = jax.make_jaxpr(rule)(*(v.aval for v in original.invars))
    return flatten(jaxpr, inputs, equation.source)


def _applies(equation: Equation, shared: list[bool]) -> bool:
    original, params = equation.original, equation.original.params
    if equation.name == "dot_general":  # a product with weights has a stage of its own
        sides = zip(original.invars, shared, *params["dimension_numbers"], strict=True)
        if any(is_shared and v.aval.ndim > len(a) + len(b) for v, is_shared, a, b in sides):
            return False
        # The element-wise products are stored, and two matrices would make far too many.
        sizes = [v.aval.size for v in (*original.invars, *original.outvars)]
        return multiplications(equation) <= max(*sizes, _MOST_TERMS)
    if equation.name == "scan":  # only a short `fori_loop`, which slices and stacks nothing
        outer = [v.aval.ndim for v in (*original.invars, *original.outvars)]
        inner = [aval.ndim for aval in (*params["jaxpr"].in_avals, *params["jaxpr"].out_avals)]
        return outer == inner and params["length"] <= _MOST_UNROLLED
    if equation.name == "mul":
        return params.get("out_dtype") is not None
    return True


def _unrolled(*operands: Array, jaxpr: Any, length: int, reverse: bool) -> Any:
    """With nothing sliced or stacked, both directions compute the same."""
    start = len(operands) - len(jaxpr.out_avals)
    carry = operands[start:]
    for _step in range(length):
        carry = jaxpr_as_fun(jaxpr)(*operands[:start], *carry)
    return carry


def _dot(dtype: np.dtype, a: Array, b: Array, *, dimension_numbers: Any) -> Any:
    """A product of a row's own values, as a sum of element-wise products in its result's type."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        dtype = np.dtype(np.float32)

    def arranged(x: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, int]:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        return x.astype(dtype).transpose([*batch, *free, *summed]), len(free)

    (a, a_free), (b, b_free) = map(arranged, (a, b), *dimension_numbers)
    summed, batch = (len(axes[0]) for axes in dimension_numbers)
    a = jnp.expand_dims(a, range(batch + a_free, batch + a_free + b_free))
    b = jnp.expand_dims(b, range(batch, batch + a_free))
    return (a * b).sum(range(a.ndim - summed, a.ndim), dtype)


def _position(pick: Callable[..., Array]) -> Callable[..., Array]:
    """The index of the first extreme value, where NaN counts as the most extreme."""

    def rule(x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
        (axis,) = axes
        chosen = (x == pick(x, axis, keepdims=True)) | (x != x)
        indices = lax.broadcasted_iota(index_dtype, x.shape, axis)
        return jnp.where(chosen, indices, x.shape[axis]).min(axis)

    return rule


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    spread = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return spread.reshape([*map(math.prod, pairs)])


_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "mul": multiply,
    "argmax": _position(jnp.max),
    "argmin": _position(jnp.min),
    "cumsum": functools.partial(cumulative, lax.add),
    "cumprod": functools.partial(cumulative, lax.mul),
    "cummax": functools.partial(cumulative, lax.max),
    "cummin": functools.partial(cumulative, lax.min),
    "tile": _tile,
    "scan": _unrolled,
    "stack": lambda *parts, axis: lax.concatenate([jnp.expand_dims(a, axis) for a in parts], axis),
    "unstack": lambda x, *, axis: [
        lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])
    ],
    "optimization_barrier": lambda *operands: operands,
}
