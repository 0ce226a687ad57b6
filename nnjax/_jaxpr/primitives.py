"""Primitives that are defined by a JAX function.

Such a primitive stays one equation in a jaxpr, so a back end can recognize it and run its own code
for it. Everything else uses the definition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

# The function that defines each primitive, by name. An interpreter of jaxprs can call it instead.
DEFINITIONS: dict[str, Callable[..., Any]] = {}


def defined_by(name: str, f: Callable[..., Array]) -> Primitive:
    """Returns a primitive that is evaluated, lowered and batched as `f(*operands, **params)`."""
    primitive = Primitive(name)
    DEFINITIONS[name] = f

    @functools.cache
    def jitted(**params: Any) -> Callable[..., Array]:
        def call(*operands: Array) -> Array:
            # `jax_debug_nans` reruns this function on concrete values. `bind` would recurse.
            traced = isinstance(operands[0], jax.core.Tracer)
            return (primitive.bind if traced else f)(*operands, **params)

        return jax.jit(call)

    def run(*operands: Array, **params: Any) -> Array:
        with jax.disable_jit(False):
            return jitted(**params)(*operands)

    def result_type(*avals: ShapedArray, **params: Any) -> AbstractValue:
        return jax.make_jaxpr(functools.partial(f, **params))(*avals).out_avals[0]

    def batch(
        operands: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[Array, int]:
        return jax.vmap(functools.partial(f, **params), tuple(axes))(*operands), 0

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_type)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=False))
    return primitive


def element_wise(name: str, f: Callable[..., Array]) -> Primitive:
    """Like `defined_by`, for an element-wise `f`. The primitive stays one equation under `vmap`.

    All its operands must have the same rank.
    """
    primitive = defined_by(name, f)

    def batch(
        operands: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[Array, int]:
        batched = jax.vmap(lambda *same: same, tuple(axes))(*operands)
        return primitive.bind(*batched, **params), 0

    batching.primitive_batchers[primitive] = batch
    return primitive
