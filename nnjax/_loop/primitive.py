"""`row_scan`: a scan over independent rows, as a JAX primitive.

`batching.py`, `derivative.py` and `transposition.py` add its rules for JAX's transformations.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import mlir, partial_eval

from nnjax._base.placement import retyped
from nnjax._jaxpr.equations import ALL_CALLS, JaxEquation
from nnjax._jaxpr.native import writing_c
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._jaxpr.rewrites.calls import lowered
from nnjax._jaxpr.step import fingerprint
from nnjax._kernel.cpu import integer_product
from nnjax._loop import debugging, lowering
from nnjax._loop.definition import definition
from nnjax._loop.loop import Loop, Operands
from nnjax._numerics.integer_matrix import integer_product_p

row_scan_p = Primitive("row_scan")
row_scan_p.multiple_results = True


def bind_loop(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Binds a loop as a `row_scan`, and returns the last carry, then the ys.

    A step with side effects falls back to a plain `lax.scan`.
    """
    body, loop, used = _pruned(body, loop, [True] * len(body.outvars))
    kept = [*itertools.compress(operands.flat(), used)]
    if not body.effects:
        return row_scan_p.bind(*kept, body=body, loop=loop)
    return lowering.fall_back()(body, loop, loop.split(kept))


def _pruned(body: Jaxpr, loop: Loop, outputs: list[bool]) -> tuple[Jaxpr, Loop, list[bool]]:
    """Drops the code and the inputs that the flagged `outputs` do not need, but keeps the carry.

    Returns the new body, the new loop, and a flag for each old operand that tells if it is kept.
    """
    fixed = loop.consts + loop.row_consts
    is_carry = [0 <= i - fixed < loop.carry for i in range(len(body.invars))]
    body, used = partial_eval.dce_jaxpr(body, outputs, instantiate=is_carry)
    loop = dataclasses.replace(
        loop,
        consts=sum(used[: loop.consts]),
        row_consts=sum(used[loop.consts : fixed]),
        members=tuple(tuple(itertools.compress(flags, used)) for flags in loop.members),
    )
    return body, loop, [True, *used]


def _eliminate_dead_code(
    outputs: list[bool], *others: Any
) -> tuple[list[bool], JaxEquation | None]:
    equation = others[-1]  # newer versions of JAX pass more before it
    if not any(outputs):
        return [False] * len(equation.invars), None
    loop = equation.params["loop"]
    outputs = [True] * loop.carry + list(outputs[loop.carry :])
    body, loop, used = _pruned(equation.params["body"], loop, outputs)
    return used, equation.replace(
        invars=list(itertools.compress(equation.invars, used)),
        outvars=list(itertools.compress(equation.outvars, outputs)),
        params={"body": body, "loop": loop},
    )


def _result_types(*avals: ShapedArray, body: Jaxpr, loop: Loop) -> list[ShapedArray]:
    operands = loop.split(avals)
    mask, ys = operands.mask, loop.y_types(body)
    return [*operands.carry, *(retyped(mask, mask.ndim, y.shape, y.dtype) for y in ys)]


@dataclasses.dataclass(frozen=True)
class _Body:
    """A body that compares by its fingerprint, so that repeated eager calls compile only once."""

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable


def _run_eagerly(*operands: Array, body: Jaxpr, loop: Loop) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(_Body(body, fingerprint(body, ALL_CALLS)), loop, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(body: _Body, loop: Loop, *operands: Array) -> list[Array]:
    if isinstance(operands[0], jax.core.Tracer):
        return row_scan_p.bind(*operands, body=body.jaxpr, loop=loop)
    # After it sees a NaN, `jax_debug_nans` reruns a jitted function on concrete values.
    return debugging.find_nan(body.jaxpr, loop, loop.split(operands))


def _defined(*operands: Array, body: Jaxpr, loop: Loop) -> list[Array]:
    if writing_c.value:  # a microcontroller has no memory for work that is hoisted for all steps
        return definition(body, loop, loop.split(operands), room=1)
    return definition(body, loop, loop.split(operands))


def _expanded(*operands: Array, body: Jaxpr, loop: Loop) -> list[Array]:
    """The `to_lojax` rule, which JAX calls when the body has high-level primitives to expand."""
    return row_scan_p.bind(*operands, body=lowered(body), loop=loop)


DEFINITIONS[row_scan_p.name] = _defined
row_scan_p.to_lojax = _expanded  # type: ignore[method-assign]
row_scan_p.def_impl(_run_eagerly)
row_scan_p.def_abstract_eval(_result_types)
partial_eval.dce_rules[row_scan_p] = _eliminate_dead_code
mlir.register_lowering(row_scan_p, lowering.lower_elsewhere)
mlir.register_lowering(row_scan_p, lowering.lower_on_cpu, platform="cpu")
mlir.register_lowering(row_scan_p, lowering.lower_on_gpu, platform="cuda")
lowering.offer_kernel(integer_product_p, integer_product.call_kernel)
