"""The arithmetic of complex numbers, on their real and imaginary parts.

A part that is known to be zero costs nothing, so a real number times a complex one takes two
products. A result's error is small relative to its magnitude, but not always relative to each part.
A function's keyword-only arguments are the primitive's parameters that it honours.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr import rewrites
from nnjax._kernel.program.pairs.parts import ArrayOrPair, Pair, constant_part, is_zero, zero_like


def _add(a: Array, b: Array) -> Array:
    return b if is_zero(a) else a if is_zero(b) else lax.add(a, b)


def _subtract(a: Array, b: Array) -> Array:
    return a if is_zero(b) else lax.sub(a, b)


def product(multiply: Callable[[Array, Array], Array], a: Pair, b: Pair) -> Pair:
    """Returns the complex product of a and b, given a bilinear `multiply` of real arrays.

    The smaller operand takes the minus sign, so that both parts are plain sums of products, which a
    kernel computes in one stage each.
    """

    def term(x: Array, y: Array, negated: bool = False) -> Array:
        if is_zero(x) or is_zero(y):
            return zero_like(x)
        if negated:
            x, y = (lax.neg(x), y) if x.size <= y.size else (x, lax.neg(y))
        return multiply(x, y)

    real = _add(term(a.first, b.first), term(a.second, b.second, negated=True))
    return Pair(real, _add(term(a.first, b.second), term(a.second, b.first)))


_times = functools.partial(product, lax.mul)


def converted(value: ArrayOrPair, dtype: np.dtype) -> ArrayOrPair:
    """Converts to or from a complex dtype."""
    if dtype.kind != "c":
        real, imaginary = value
        return (real != 0) | (imaginary != 0) if dtype.kind == "b" else real.astype(dtype)
    parts = value if isinstance(value, Pair) else (value, zero_like(value))
    return Pair(*(a.astype(np.finfo(dtype).dtype) for a in parts))


def _ratio(small: Array, large: Array) -> Array:
    """Returns small / large, with 0 / 0 taken as zero."""
    return jnp.where(small == 0, small, lax.div(small, large))


def _divide(a: Pair, b: Pair) -> Pair:
    """Divides by Smith's method, which avoids overflow by squaring neither part of the divisor."""
    if is_zero(b.second):
        return Pair(*(lax.div(part, b.first) for part in a))
    is_flat = lax.abs(b.first) >= lax.abs(b.second)
    large, small = jnp.where(is_flat, *b), jnp.where(is_flat, *b[::-1])
    ratio = _ratio(small, large)
    scaled = _times(a, Pair(jnp.where(is_flat, 1, ratio), -jnp.where(is_flat, ratio, 1)))
    return Pair(*(lax.div(part, large + small * ratio) for part in scaled))


def _size_parts(z: Pair) -> tuple[Array, Array]:
    """Returns (m, q) such that |z| = m * sqrt(1 + q). Neither overflows."""
    x, y = map(lax.abs, z)
    large, small = lax.max(x, y), lax.min(x, y)
    return large, lax.square(jnp.where(small == large, 1, small / large))


def _abs(z: Pair) -> Array:
    large, excess = _size_parts(z)
    return large * lax.sqrt(1 + excess)


def _sign(z: Pair) -> Pair:
    size = _abs(z)
    return Pair(*(_ratio(part, size) for part in z))


def _exp(z: Pair) -> Pair:
    x, y = z
    if is_zero(x):
        return Pair(lax.cos(y), lax.sin(y))
    size = lax.exp(x)
    return Pair(size * lax.cos(y), jnp.where(y == 0, y, size * lax.sin(y)))


def _expm1(z: Pair) -> Pair:
    x, y = z
    return Pair(lax.expm1(x) * lax.cos(y) - 2 * lax.square(lax.sin(y / 2)), _exp(z).second)


def _log(z: Pair) -> Pair:
    large, excess = _size_parts(z)
    return Pair(lax.log(large) + lax.log1p(excess) / 2, lax.atan2(z.second, z.first))


def _log1p(z: Pair) -> Pair:
    x, y = z
    far, angle = _log(Pair(1 + x, y))
    return Pair(jnp.where(lax.abs(far) < 0.5, lax.log1p(x * (2 + x) + y * y) / 2, far), angle)


def _root(z: Pair, is_below: Array) -> Pair:
    """Returns the square root, with a negative imaginary part where z `is_below` the real axis."""
    x, y = z
    large = lax.sqrt(lax.abs(x) / 2 + _abs(z) / 2)
    small = _ratio(lax.abs(y), 2 * large)
    height = jnp.where(x < 0, large, small)
    return Pair(jnp.where(x < 0, small, large), jnp.where(is_below, -height, height))


def _rsqrt(z: Pair) -> Pair:
    one = Pair(constant_part(1, z.first.dtype), zero_like(z.first))
    return _divide(one, _root(z, jnp.signbit(z.second)))


def _sinh(z: Pair) -> Pair:
    x, y = z
    return Pair(lax.sinh(x) * lax.cos(y), lax.cosh(x) * lax.sin(y))


def _cosh(z: Pair) -> Pair:
    x, y = z
    return Pair(lax.cosh(x) * lax.cos(y), lax.sinh(x) * lax.sin(y))


def _tanh(z: Pair) -> Pair:
    """The real part is clipped to 40, where tanh is 1 in any precision and no square overflows."""
    sinh, cosine = lax.sinh(jnp.clip(z.first, -40, 40)), lax.cos(z.second)
    divisor = sinh * sinh + cosine * cosine
    return Pair(sinh * lax.sqrt(1 + sinh * sinh) / divisor, lax.sin(z.second) * cosine / divisor)


def _swapped(z: Pair) -> Pair:
    """Returns i * conj(z). For example, sin(z) is `_swapped(sinh(_swapped(z)))`."""
    return Pair(z.second, z.first)


def _conjugate(z: Pair) -> Pair:
    return Pair(z.first, lax.neg(z.second))


RULES: dict[str, Callable[..., Array | Pair]] = {
    "abs": _abs,
    **dict.fromkeys(("add", "add_any"), lambda a, b: Pair(*map(_add, a, b))),
    "complex": Pair,
    "conj": _conjugate,
    "cos": lambda z: _conjugate(_cosh(_swapped(z))),
    "cosh": _cosh,
    "div": _divide,
    "exp": _exp,
    "expm1": _expm1,
    "imag": lambda z: z.second,
    "log": _log,
    "log1p": _log1p,
    "mul": _times,
    "neg": lambda z: Pair(*map(lax.neg, z)),
    "real": lambda z: z.first,
    "rsqrt": _rsqrt,
    "sign": _sign,
    "sin": lambda z: _swapped(_sinh(_swapped(z))),
    "sinh": _sinh,
    "sqrt": lambda z: _root(z, z.second < 0),  # as in XLA, which ignores the sign of zero here
    "sub": lambda a, b: Pair(*map(_subtract, a, b)),
    "tan": lambda z: _swapped(_tanh(_swapped(z))),
    "tanh": _tanh,
}


def _logistic(z: Array) -> Array:
    """Uses exp(z) or exp(-z), whichever cannot overflow."""
    is_left = z.real < 0
    small = lax.exp(jnp.where(is_left, z, -z))
    return jnp.where(is_left, small, 1) / (1 + small)


def _power(z: Array, exponent: Array) -> Array:
    exponent = exponent.astype(z.dtype)
    result = jnp.where((z == 0) & (exponent.real > 0), 0, lax.exp(exponent * lax.log(z)))
    return jnp.where(exponent == 0, 1, result)


def _product_along(z: Array, *, axes: Sequence[int]) -> Array:
    """Computes `reduce_prod` as a tree of element-wise multiplications."""
    kept = [size for axis, size in enumerate(z.shape) if axis not in axes]
    count = math.prod(z.shape[axis] for axis in axes)
    z = jnp.moveaxis(z, axes, range(len(axes))).reshape(count, *kept)
    while half := len(z) // 2:
        z = jnp.concatenate([z[:half] * z[half : 2 * half], z[2 * half :]])
    return z[0] if count else jnp.ones(kept, z.dtype)


# These rules take whole complex arrays, not pairs. They are traced, and then rewritten by `RULES`.
COMPOSED: dict[str, Callable[..., Array]] = {
    **{name: rewrites.ELEMENT_WISE[name] for name in ("integer_pow", "one_minus_square", "square")},
    "cumprod": rewrites.ON_ARRAYS["cumprod"],
    "exp2": lambda z: lax.exp(z * math.log(2)),
    "logistic": _logistic,
    "pow": _power,
    "reduce_prod": _product_along,
}
