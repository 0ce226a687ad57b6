"""The two directions of a layer, in one loop where that is faster.

An accelerator launches kernels at every step, so two loops take twice as long as one of twice
the width. A CPU's kernel would gain nothing, and pay for the copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base.implementation import current_implementation
from nnjax._base.interception import interceptor
from nnjax._base.placement import runs_on_cpu
from nnjax._cells.base import State
from nnjax._jaxpr.equations import nested
from nnjax._jaxpr.step import fingerprint, open_closure
from nnjax._sequence.arguments import CheckedInput, beside

Result = tuple[Any, State]


class Direction(NamedTuple):
    """A cell, with all that it reads at each step."""

    cell: Callable[..., Result]  # `over_sequence`, from the checked input on
    checked: CheckedInput
    aux: Any = None
    dropout: Array | None = None

    def run(self, reverse: bool) -> Result:
        return self.cell(self.checked, reverse=reverse, aux=self.aux, dropout=self.dropout)


def run_both(forward: Direction, backward: Direction) -> list[Result]:
    def apart() -> list[Result]:
        return [forward.run(False), backward.run(True)]

    chosen = current_implementation()
    # Outside a trace the platform is known, and a CPU need not look for twins.
    if interceptor.value or chosen == "kernel" or (chosen != "scan" and runs_on_cpu()):
        return apart()
    if (together := _sharing_a_loop(forward, backward)) is None:
        return apart()
    try:
        if chosen == "scan":
            return together()
        return lax.platform_dependent(cpu=apart, default=together)
    except NotImplementedError:  # the cell applies a primitive without a vmap rule to its weights
        return apart()


class _Program(NamedTuple):
    """A direction traced as if it ran forward, with all that it closes over as operands."""

    jaxpr: Any
    operands: list[Any]
    results: Any

    def identity(self) -> Any:
        types = [v.aval for v in self.jaxpr.invars]
        return types, fingerprint(self.jaxpr, frozenset())


def _sharing_a_loop(forward: Direction, backward: Direction) -> Callable[[], list[Result]] | None:
    """If the two are one program on different data, returns a function that maps it over both."""
    checked = forward.checked
    axis = checked.options.time_axis(checked.leading)

    def flipped(tree: Any) -> Any:
        return jax.tree.map(lambda a: jnp.flip(a, axis), tree)

    def traced(direction: Direction, reverse: bool) -> _Program:
        def run(x: Any, aux: Any, dropout: Any, options: Any) -> Result:
            return direction.cell(
                direction.checked._replace(x=x, options=options),
                reverse=False,
                aux=aux,
                dropout=dropout,
            )

        aux = None if direction.aux is None else beside("aux", direction.aux, checked)
        inputs = direction.checked.x, aux, direction.dropout
        options = checked.options.in_order_of_steps(checked.leading, reverse)
        arguments = *(flipped(inputs) if reverse else inputs), options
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
    dtypes = {v.aval.dtype for equation in nested(jaxpr.eqns) for v in equation.invars}
    keys = {str(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jax.dtypes.prng_key)}
    return bool(keys - {"key<fry>"})
