"""Tracing a function so that each call of an nnjax operator is one equation.

That equation, the "mark", has the primitive `nnjax`. It lets export see a whole LSTM, for example,
and write it as a fused operator.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from nnjax._base.exporting import check_weights
from nnjax._base.interception import Kind, interceptor
from nnjax._base.types import PyTree
from nnjax._numerics.tangents import without_tangent

_NO_DERIVATIVE = "export cannot write the derivative of an nnjax operator."

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A call `f(*arguments, **options)` of an nnjax operator, without its arrays."""

    kind: Kind
    f: Callable[..., Any]
    arguments: Any  # the treedef, whose leaves are the operands of the mark
    options: dict[str, Any]
    results: PyTree  # of `ShapeDtypeStruct`s

    def state(self, leaves: Sequence[T]) -> list[T]:
        """Returns the operands that are the recurrent state. Other kinds of operator have none."""
        if self.kind not in ("sequence", "step"):
            return []
        _params, _reset_state, _inputs, state, *_ = self.arguments.unflatten(leaves)
        return jax.tree.leaves(state)


def opaque_primitive(name: str) -> Primitive:
    """Returns a new primitive with one parameter, `call`, whose `results` are its result types."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, call: [
            jax.core.ShapedArray(result.shape, result.dtype)
            for result in jax.tree.leaves(call.results)
        ]
    )
    return primitive


def _evaluate(*leaves: Array, call: Call) -> list[Array]:
    with interceptor(None):
        return jax.tree.leaves(call.f(*call.arguments.unflatten(leaves), **call.options))


# The mark can be evaluated, so that export can fold a call whose operands are all constants.
_mark = opaque_primitive("nnjax")
_mark.def_impl(_evaluate)
mlir.register_lowering(_mark, mlir.lower_fun(_evaluate))


def trace(f: Callable[..., Any], *arguments: PyTree) -> tuple[ClosedJaxpr, PyTree]:
    """Returns the jaxpr of f with marks in it, and f's results as `ShapeDtypeStruct`s."""
    with interceptor(_intercept):
        # A new function each time, or JAX would reuse the weights that `f` saw last time.
        jaxpr, results = jax.make_jaxpr(lambda *a: f(*a), return_shape=True)(*arguments)
    check_weights(jaxpr)
    return jaxpr, results


def _intercept(
    kind: Kind, f: Callable[..., Any], arguments: Sequence[PyTree], options: dict[str, Any]
) -> PyTree:
    """Binds a mark in place of the call `f(*arguments, **options)`."""

    @custom_vmap
    def marked(*arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        results = jax.eval_shape(functools.partial(f, **options), *arguments)
        values = _mark.bind(*leaves, call=Call(kind, f, structure, options, results))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    @marked.def_vmap
    def mapped(size: int, batched: Sequence[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        results = _map(marked, kind, size, tuple(batched), arguments)
        return results, jax.tree.map(lambda _: True, results)

    # The copy is for custom_vmap, which fails on a NumPy array that is mapped over.
    return marked(*jax.tree.map(lambda a: without_tangent(jnp.copy(a), _NO_DERIVATIVE), arguments))


def _map(
    f: Callable[..., Any],
    kind: Kind,
    size: int,
    batched: tuple[PyTree, ...],
    arguments: tuple[PyTree, ...],
) -> PyTree:
    """Applies the operator f under `vmap`. `batched` tells which leaves have the mapped axis.

    The mapped axis becomes one more batch axis of a single call. If weights are mapped too, there
    is a separate call for each index.
    """
    # The first `count` arguments have no batch axes: all rows share them.
    count = {"top_k": 0, "hybrid product": 1}.get(kind, 2)
    if any(jax.tree.leaves(batched[:count])):
        members = (
            jax.tree.map(lambda a, mapped, i=i: a[i] if mapped else a, arguments, batched)
            for i in range(size)
        )
        return jax.tree.map(lambda *parts: jnp.stack(parts), *(f(*member) for member in members))
    data = jax.tree.map(
        lambda a, mapped: a if mapped else jnp.broadcast_to(a, (size, *a.shape)),
        arguments[count:],
        batched[count:],
    )
    if kind != "sequence" or not data[-1].time_major:
        return f(*arguments[:count], *data)
    # The time axis must stay first, so the mapped axis goes after it.
    inputs, state, options = data
    inputs, mask, reset = jax.tree.map(
        lambda a: a.swapaxes(0, 1), (inputs, options.mask, options.reset)
    )
    y, state = f(
        *arguments[:count], inputs, state, dataclasses.replace(options, mask=mask, reset=reset)
    )
    return y.swapaxes(0, 1), state
