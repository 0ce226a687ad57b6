"""The element-wise operators, with lookup tables in place of arithmetic where that is possible."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._graph.graph import Operand
from nnjax._graph.operators.arithmetic import COMPUTED, broadcast
from nnjax._graph.operators.codes import centred, is_coded
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._jaxpr.equations import nested
from nnjax._jaxpr.native import writing_c
from nnjax._numerics import interpolation
from nnjax._numerics.fixed_activations import look_up
from nnjax._numerics.ratios import is_traced


def looked_up(operator: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps an operator so that it reads a lookup table wherever `_takes_a_table` says so.

    The table holds the operator's result for every code, or pair of codes. A lookup is quicker than
    the arithmetic, and far quicker to compile in an unrolled model.
    """

    def wrapped(outputs: Outputs, *tensors: Tensor, **options: Hashable) -> Array:
        compute = functools.partial(operator, outputs, *tensors, **options)
        quantizations = *(t.quantization for t in tensors), outputs[0].quantization
        if not all(map(is_coded, tensors)) or is_traced(*(q.scale for q in quantizations if q)):
            return compute()
        if not _takes_a_table([t.dtype.itemsize for t in tensors], compute):
            return compute()
        kinds = tuple(Operand("an input", t.dtype, per_tensor(t)) for t in tensors)
        table = _table(operator, outputs[0], kinds, tuple(options.items()))
        codes = (t.array.astype(jnp.int32) - np.iinfo(t.dtype).min for t in broadcast(*tensors))
        return look_up(table, functools.reduce(lambda a, b: 256 * a + b, codes) - len(table) // 2)

    return wrapped


def _takes_a_table(sizes: list[int], compute: Callable[[], Array]) -> bool:
    """Returns whether to use a lookup table for inputs whose codes have `sizes` bytes each.

    Under XLA, one or two 8-bit inputs use a table. In C, a table of 65,536 entries (for two 8-bit
    inputs, or one of 16 bits) is used only if `compute` would bring floats into an integer model.
    """
    if not writing_c.value or sum(sizes) != 2:
        return sizes in ([1], [1, 1])
    results = (v for e in nested(jax.make_jaxpr(compute)().eqns) for v in e.outvars)
    return any(v.aval.dtype.kind == "f" for v in results)


@functools.lru_cache(maxsize=512)
def _table(
    operator: Callable[..., Array],
    output: Operand,
    kinds: tuple[Operand, ...],
    options: tuple[tuple[str, Hashable], ...],
) -> np.ndarray:
    """Returns the operator's results for all codes of the inputs `kinds`, in row-major order."""
    grids = np.indices([256**kind.dtype.itemsize for kind in kinds]).reshape(len(kinds), -1)
    with jax.ensure_compile_time_eval(), writing_c(False):
        tensors = (
            Tensor(name, jnp.asarray((grid + np.iinfo(dtype).min).astype(dtype)), quantization)
            for grid, (name, dtype, quantization) in zip(grids, kinds, strict=True)
        )
        return np.asarray(operator((output,), *tensors, **dict(options))).astype(output.dtype)


def _sampled(f: Callable[[np.ndarray, float], np.ndarray]) -> Callable[..., Array]:
    """Makes an int16 operator that interpolates in a table of samples of `f`.

    `f` gets the real inputs, and the largest real number that the output can hold.
    """

    def operator(outputs: Outputs, x: Tensor) -> Array:
        scale = per_tensor(outputs[0]).scale
        table = interpolation.table_of(lambda v: f(v, 32767 * scale), x.scale, x.zero_point, scale)
        return interpolation.interpolate(table, x.array.astype(jnp.int32))

    return operator


# The operators that interpolate in a table when their input has 16-bit codes.
_INTERPOLATED: dict[str, Callable[..., Array]] = {
    "LOGISTIC": lambda _, x: interpolation.sigmoid(centred(x), x.scale),
    "TANH": lambda _, x: interpolation.tanh(centred(x), x.scale),
    "EXP": _sampled(lambda x, _: np.exp(x)),
    "LOG": _sampled(lambda x, top: np.where(x > 0, np.log(x), -top * 32768 / 32767)),
    "RSQRT": _sampled(lambda x, top: np.where(x > 0, 1 / np.float32(np.sqrt(x)), top)),
}


def _in_any_type(name: str) -> Callable[..., Array]:
    """Returns the named operator, which chooses its method by its input's type."""
    usual = looked_up(COMPUTED[name])

    def operator(outputs: Outputs, x: Tensor, *others: Tensor, **options: Hashable) -> Array:
        wide = is_coded(x) and x.dtype == np.int16
        return (_INTERPOLATED[name] if wide else usual)(outputs, x, *others, **options)

    return operator if name in _INTERPOLATED else usual


ELEMENT_WISE = {name: _in_any_type(name) for name in COMPUTED}
