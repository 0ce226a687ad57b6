"""Equations with a parameter that no JAX has, as a newer one might add."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal, Primitive


def with_a_new_parameter(name, f, value=1):
    """Returns `f` with `made_up=value` added to each top-level equation of the primitive `name`.

    Most primitives reject a parameter that they do not know, so another of the same name stands in.
    The result can be traced, but not run.
    """

    def altered(x):
        closed = jax.make_jaxpr(f)(x)
        jaxpr = closed.jaxpr
        assert name in [equation.primitive.name for equation in jaxpr.eqns]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, x], strict=True))
        for equation in jaxpr.eqns:
            operands = [v.val if isinstance(v, Literal) else values[v] for v in equation.invars]
            primitive = equation.primitive
            if primitive.name == name:
                results = _twin(equation).bind(*operands, **equation.params, made_up=value)
            else:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [values[v] for v in jaxpr.outvars]

    return altered


def _twin(equation):
    twin, types = Primitive(equation.primitive.name), [v.aval for v in equation.outvars]
    twin.multiple_results = equation.primitive.multiple_results
    twin.def_abstract_eval(lambda *_, **__: types if twin.multiple_results else types[0])
    return twin


@jax.custom_vjp
def _same(x):
    return x


_same.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

# For each primitive, a function of float32[4] that uses it. Together they cover every way in which
# an equation reaches its rule.
IN_BOTH = {
    "tanh": lax.tanh,
    "add": lambda x: x + x,
    "mul": lambda x: lax.mul(x, x, out_dtype=np.int32),
    "integer_pow": lambda x: x**3,
    "convert_element_type": lambda x: x.astype(np.int32),
    "select_n": lambda x: lax.select(x > 0, x, -x),
    "dot_general": lambda x: x @ x,
    "reduce_sum": jnp.sum,
    "argmax": jnp.argmax,
    "cumsum": lambda x: lax.cumsum(x),
    "reshape": lambda x: x.reshape(2, 2),
    "slice": lambda x: lax.slice(x, [1], [3]),
    "pad": lambda x: lax.pad(x, np.float32(0), [(1, 1, 0)]),
    "gather": lambda x: jnp.arange(4.0).at[x.astype(np.int32)].get(mode="clip"),
    "name": lambda x: checkpoint_name(x, "x"),
    "optimization_barrier": lax.optimization_barrier,
    "scan": lambda x: lax.fori_loop(0, 2, lambda _, x: x * x, x),
    "jit": jax.jit(lax.tanh),
    "remat2": jax.checkpoint(lax.tanh),
    "composite": lax.composite(lax.tanh, "test.tanh"),
    "custom_jvp_call": jax.nn.relu,
    "custom_vjp_call": _same,
}
