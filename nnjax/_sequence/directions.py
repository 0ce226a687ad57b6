"""Runs the two directions of a bidirectional layer, in one loop where that is faster.

An accelerator launches kernels at every step, so two loops take twice as long as one loop of twice
the width. If both directions trace to the same jaxpr, the backward one's input is flipped in time,
and `vmap` runs the two together. The CPU's kernel would gain nothing from this, and would pay for
the copies.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from nnjax._base.implementation import current_implementation
from nnjax._base.interception import interceptor
from nnjax._base.placement import runs_on_cpu
from nnjax._base.types import PyTree
from nnjax._cells.base import State
from nnjax._jaxpr.equations import nested
from nnjax._jaxpr.step import fingerprint, open_closure
from nnjax._sequence.arguments import CheckedInput, extra_input
from nnjax._sequence.driver import SequenceOptions

Result = tuple[PyTree, State]  # y and the last state


class Direction(NamedTuple):
    """One direction of a layer: the function that runs it, and its inputs."""

    cell: Callable[..., Result]  # `over_sequence`, with the cell, its states and names bound
    checked: CheckedInput
    aux: ArrayLike | None = None
    dropout: Array | None = None

    def run(self, reverse: bool) -> Result:
        return self.cell(self.checked, reverse=reverse, aux=self.aux, dropout=self.dropout)


def run_both(forward: Direction, backward: Direction) -> list[Result]:
    """Returns the result of the forward direction, and that of the backward one."""

    def apart() -> list[Result]:
        return [forward.run(False), backward.run(True)]

    chosen = current_implementation()
    # On a CPU the directions share a loop only under "scan". Outside a trace the platform is known,
    # so there is then no need to trace and compare them.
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


class _TracedDirection(NamedTuple):
    """A direction traced as if it ran forward, with all that it closes over as operands."""

    jaxpr: Jaxpr
    operands: list[Array]
    results: PyTreeDef

    def identity(self) -> tuple[object, Hashable]:
        """Returns a value that is equal for two directions only if they compute the same."""
        types = [v.aval for v in self.jaxpr.invars]
        return types, fingerprint(self.jaxpr, frozenset())


def _sharing_a_loop(forward: Direction, backward: Direction) -> Callable[[], list[Result]] | None:
    """Returns a function that runs both directions in one loop, or None if they cannot share one.

    They can if they are the same program on different data, and `vmap` does not change its meaning.
    """
    checked = forward.checked
    axis = checked.options.time_axis(checked.leading)

    def flipped(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jnp.flip(a, axis), tree)

    def traced(direction: Direction, reverse: bool) -> _TracedDirection:
        def run(
            x: PyTree, aux: Array | None, dropout: Array | None, options: SequenceOptions
        ) -> Result:
            return direction.cell(
                direction.checked._replace(x=x, options=options),
                reverse=False,
                aux=aux,
                dropout=dropout,
            )

        aux = None if direction.aux is None else extra_input("aux", direction.aux, checked)
        inputs = direction.checked.x, aux, direction.dropout
        options = checked.options.in_order_of_steps(checked.leading, reverse)
        arguments = *(flipped(inputs) if reverse else inputs), options
        closed, results = jax.make_jaxpr(run, return_shape=True)(*arguments)
        operands = [*closed.consts, *jax.tree.leaves(arguments)]
        return _TracedDirection(open_closure(closed), operands, jax.tree.structure(results))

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


def _has_unusual_keys(jaxpr: Jaxpr) -> bool:
    """Returns whether the jaxpr uses PRNG keys of any kind but threefry, JAX's default.

    Under `vmap`, generators such as rbg draw all their numbers from the first key.
    """
    dtypes = {v.aval.dtype for equation in nested(jaxpr.eqns) for v in equation.invars}
    keys = {str(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jax.dtypes.prng_key)}
    return bool(keys - {"key<fry>"})
