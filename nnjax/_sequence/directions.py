"""The two directions of a layer, in one loop where that is faster.

An accelerator launches kernels at every step, so two loops take twice as long as one of twice
the width. A CPU's kernel would gain nothing, and pay for the copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from nnjax._base.implementation import current_implementation
from nnjax._base.interception import interceptor
from nnjax._cells.base import State
from nnjax._kernel.step import Step, open_closure
from nnjax._sequence.arguments import Frame, beside

Result = tuple[Any, State]


class Direction(NamedTuple):
    """A cell, with all that it reads at each step."""

    cell: Callable[..., Result]  # `over_sequence`, from the frame on
    frame: Frame
    aux: Any = None
    dropout: Array | None = None

    def run(self, reverse: bool) -> Result:
        return self.cell(self.frame, reverse=reverse, aux=self.aux, dropout=self.dropout)


def run_both(forward: Direction, backward: Direction) -> list[Result]:
    def apart() -> list[Result]:
        return [forward.run(False), backward.run(True)]

    chosen = current_implementation()
    # Outside a trace the platform is known, and a CPU need not look for twins.
    known_cpu = lax.platform_dependent(cpu=lambda: True, default=lambda: False) is True
    if interceptor.value or chosen == "kernel" or (chosen == "auto" and known_cpu):
        return apart()
    if (together := _sharing_a_loop(forward, backward)) is None:
        return apart()
    try:
        if chosen == "scan":
            return together()
        return lax.platform_dependent(cpu=apart, default=together)
    except NotImplementedError:  # what a cell does to its weights has no rule for vmap
        return apart()


class _Program(NamedTuple):
    """A direction traced as if it ran forward, with all that it closes over as operands."""

    jaxpr: Any
    operands: list[Any]
    results: Any

    def identity(self) -> Any:
        types = [v.aval for v in self.jaxpr.invars]
        return types, Step.read(self.jaxpr, 0, 0, frozenset()).fingerprint()


def _sharing_a_loop(forward: Direction, backward: Direction) -> Callable[[], list[Result]] | None:
    """If the two are one program on different data, returns a function that maps it over both."""
    frame = forward.frame
    axis = frame.timing.time_axis(frame.leading)

    def flipped(tree: Any) -> Any:
        return jax.tree.map(lambda a: jnp.flip(a, axis), tree)

    def traced(direction: Direction, reverse: bool) -> _Program:
        def run(x: Any, aux: Any, dropout: Any, timing: Any) -> Result:
            return direction.cell(
                direction.frame._replace(x=x, timing=timing),
                reverse=False,
                aux=aux,
                dropout=dropout,
            )

        aux = None if direction.aux is None else beside("aux", direction.aux, frame)
        inputs = direction.frame.x, aux, direction.dropout
        timing = frame.timing.in_order_of_steps(frame.leading, reverse)
        arguments = *(flipped(inputs) if reverse else inputs), timing
        closed, results = jax.make_jaxpr(run, return_shape=True)(*arguments)
        operands = [*closed.consts, *jax.tree.leaves(arguments)]
        return _Program(open_closure(closed), operands, jax.tree.structure(results))

    first, second = traced(forward, False), traced(backward, True)
    if first.jaxpr.effects or first.identity() != second.identity():
        return None
    if _has_unusual_keys(first.jaxpr):
        return None

    def together() -> list[Result]:
        stacked = (jnp.stack(pair) for pair in zip(first.operands, second.operands, strict=True))
        leaves = jax.vmap(lambda *a: jax.core.eval_jaxpr(first.jaxpr, (), *a))(*stacked)
        y, state = jax.tree.unflatten(second.results, [a[1] for a in leaves])
        return [jax.tree.unflatten(first.results, [a[0] for a in leaves]), (flipped(y), state)]

    return together


def _has_unusual_keys(jaxpr: Any) -> bool:
    """Under `vmap`, generators such as rbg draw from the first key alone."""
    dtypes = {v.aval.dtype for equation in jaxpr.eqns for v in equation.invars}
    keys = {str(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jax.dtypes.prng_key)}
    inner = (called for e in jaxpr.eqns for called in jaxprs_in_params(e.params))
    return bool(keys - {"key<fry>"}) or any(map(_has_unusual_keys, inner))
