"""Rules for Fourier transforms, and for the arithmetic on complex numbers around them.

An exported file has no complex tensors: `lowering` keeps the real and imaginary parts separate.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._base.types import AnyArray
from nnjax._jaxpr.equations import JaxEquation
from nnjax._jaxpr.rewrites import ELEMENT_WISE
from nnjax._jaxpr.rewrites.fourier import fft
from nnjax.tflite._export.builtin import Ints, Rule, Site, Unsupported, by_rewriting
from nnjax.tflite._export.rules import arithmetic

# The primitives that can be applied to the real and the imaginary parts separately.
_LINEAR = """add add_any sub neg broadcast_in_dim concatenate copy cumsum dynamic_slice
    dynamic_update_slice gather pad reduce_sum reshape rev scatter scatter-add scatter-sub select_n
    slice split squeeze stack stop_gradient tile transpose unstack"""
# These cannot be bound again as they are, since their `update_jaxpr` takes complex numbers.
_SCATTERS: dict[str, Rule] = {"scatter-add": lax.scatter_add, "scatter-sub": lax.scatter_sub}


def rule_for(equation: JaxEquation, params: dict[str, Any]) -> Rule:
    """Returns the rule for an equation that has a complex operand or result.

    `params` are the parameters that the primitive's usual rule takes. The result has them bound.
    """
    name = equation.primitive.name
    if params.get("update_jaxpr") is not None:  # the function need not be linear
        raise Unsupported("with an update_jaxpr on complex numbers")
    if name in _LINEAR.split():
        return functools.partial(_on_each_part, equation)
    if name in ("mul", "dot_general") and params.get("out_dtype") is None:
        return functools.partial(_product, equation)
    if name not in _RULES:
        raise Unsupported("on complex numbers")
    return functools.partial(_RULES[name], **params)


def _joined(real: ArrayLike, imaginary: ArrayLike) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


def _on_each_part(equation: JaxEquation, _: Site, *operands: AnyArray) -> Array | list[Array]:
    primitive, params = equation.primitive, equation.params

    def on(part: Callable[[Any], Any]) -> Any:
        fill = {k: part(v) for k, v in params.items() if k == "fill_value" and v is not None}
        parts = (part(a) if a.dtype.kind == "c" else a for a in operands)
        if scatter := _SCATTERS.get(primitive.name):
            return scatter(*parts, params["dimension_numbers"], mode=params["mode"])
        return primitive.bind(*parts, **params | fill)

    parts = on(lambda z: z.real), on(lambda z: z.imag)
    return [*map(_joined, *parts)] if primitive.multiple_results else _joined(*parts)


def _product(equation: JaxEquation, _: Site, a: AnyArray, b: AnyArray) -> Array:
    """Computes a complex `mul` or `dot_general` from four real ones."""
    params = {k: None if isinstance(v, np.dtype) else v for k, v in equation.params.items()}
    times = functools.partial(equation.primitive.bind, **params)
    real = times(a.real, b.real) + times(a.imag, -b.imag)
    return _joined(real, times(a.real, b.imag) + times(a.imag, b.real))


def _convert(site: Site, x: Array) -> Array:
    if site.result.dtype.kind != "c":
        return x.real.astype(site.result.dtype)
    if site.result.dtype != np.complex64:
        raise Unsupported(f"to {site.result.dtype}")
    return x if x.dtype.kind == "c" else _joined(x.astype(np.float32), np.float32(0))


def _squared_magnitude(z: AnyArray) -> AnyArray:
    return z.real * z.real + z.imag * z.imag


def _divide(_: Site, a: AnyArray, b: AnyArray) -> Array:
    product, size = a * b.conj(), _squared_magnitude(b)
    return _joined(product.real / size, product.imag / size)


def _exp(_: Site, z: AnyArray) -> Array:
    return _joined(jnp.exp(z.real) * jnp.cos(z.imag), jnp.exp(z.real) * jnp.sin(z.imag))


def _fft(_: Site, x: Array, *, fft_type: lax.FftType, fft_lengths: Ints) -> Array:
    if len(fft_lengths) != 1:
        raise Unsupported("over several axes")
    return fft(x, fft_type=fft_type, fft_lengths=fft_lengths)


# These primitives always have a complex operand or result.
RULES: dict[str, Rule] = {"conj": lambda _, z: _joined(z.real, -z.imag), "fft": _fft}

_RULES: dict[str, Rule] = {
    **RULES,
    **{name: by_rewriting(ELEMENT_WISE[name]) for name in ("integer_pow", "square")},
    "mul": arithmetic.RULES["mul"],
    "abs": lambda _, z: jnp.sqrt(_squared_magnitude(z)),
    "convert_element_type": _convert,
    "div": _divide,
    "exp": _exp,
}
