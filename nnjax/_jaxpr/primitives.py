"""Primitives that stand for a JAX function, so that a CPU can have a kernel for it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

# By the primitive's name. Whatever interprets a jaxpr can put the function in its place.
DEFINITIONS: dict[str, Callable[..., Any]] = {}


def defined_by(name: str, f: Callable[..., Array]) -> Primitive:
    """A primitive that is lowered and batched as `f(*operands, **params)` is."""
    primitive, DEFINITIONS[name] = Primitive(name), f

    @functools.cache
    def jitted(**params: Any) -> Callable[..., Array]:
        def call(*operands: Array) -> Array:
            # To find a NaN, JAX calls a jitted function again with values. Binding would recurse.
            traced = isinstance(operands[0], jax.core.Tracer)
            return (primitive.bind if traced else f)(*operands, **params)

        return jax.jit(call)

    def run(*operands: Array, **params: Any) -> Array:
        with jax.disable_jit(False):
            return jitted(**params)(*operands)

    def result_type(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(functools.partial(f, **params))(*avals).out_avals[0]

    def batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
        return jax.vmap(functools.partial(f, **params), tuple(axes))(*operands), 0

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_type)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=False))
    return primitive


def element_wise(name: str, f: Callable[..., Array]) -> Primitive:
    """Likewise, but it stays one primitive under `vmap`. Its operands have the same rank."""
    primitive = defined_by(name, f)

    def batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
        batched = jax.vmap(lambda *same: same, tuple(axes))(*operands)
        return primitive.bind(*batched, **params), 0

    batching.primitive_batchers[primitive] = batch
    return primitive
