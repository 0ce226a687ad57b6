"""Converts float parameters to hybrid ones, which have int8 weights, and back."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._cells.fields import check_quantized
from nnjax._cells.table import CELLS
from nnjax._numerics.quantized import (
    QuantizedWeights,
    Weights,
    float_codes,
    is_quantized,
    symmetric,
    to_float,
)
from nnjax._numerics.tangents import without_tangent

T = TypeVar("T")


def quantize(params: T, *, asymmetric_inputs: bool = False) -> T:
    """Returns `params` with int8 weights, on which the operators compute TFLite's hybrid form.

    In that form, inputs, outputs and states stay in float, and the matrix products are in integers.
    Each gate's matrix gets a scale of its own, as does each peephole. Biases and layer-norm
    weights stay in float. Peepholes and SVDF's time weights are dequantized when they are used.

    The weights are quantized once, with `symmetric` below. Each vector v that a matrix multiplies
    is quantized at each step, to codes q with a scale s and a zero point z. Halves are rounded away
    from zero, and a vector of zeros has s = 1.

        symmetric(v):   s = max|v| / 127,  z = 0,  q = round(v / s)
        asymmetric(v):  s = (hi - lo) / 255,  z = round(-128 - lo / s),  q = clamp(round(z + v / s))
                        where lo = min(0, min v) and hi = max(0, max v)
        W·v = float(Wq·(q - z)) * (s * sW)        the sum is exact, in int32

    Args:
        params: Any pytree. Only the instances of nnjax's parameter classes in it are changed.
        asymmetric_inputs: Quantize each v with `asymmetric`, and not with `symmetric`.

    Warns:
        UserWarning: The tree holds no parameter class, so nothing changes.
    """
    return _quantize_tree(params, asymmetric_inputs, fake=False)


def fake_quantize(params: T, *, asymmetric_inputs: bool = False) -> T:
    """Works like `quantize`, with the same forward values, but lets gradients reach `params`.

    Use it for quantization-aware training, and call it inside the loss. Derivatives pass straight
    through every rounding, of weights and of activations, and treat the scales as constants.
    """
    return _quantize_tree(params, asymmetric_inputs, fake=True)


def dequantize(params: T) -> T:
    """Replaces every `QuantizedWeights` in a pytree by the float32 array that it stands for."""

    def convert(path: KeyPath[object], node: Weights) -> Array:
        if isinstance(node, QuantizedWeights):
            check_quantized(f"params{jax.tree_util.keystr(path)}", node)
        return to_float(node)

    return jax.tree.map_with_path(convert, params, is_leaf=is_quantized)


def _quantize_tree(tree: T, asymmetric_inputs: bool, *, fake: bool) -> T:
    asymmetric_inputs = checks.flag("asymmetric_inputs", asymmetric_inputs)

    if not any(type(node) in CELLS for node in jax.tree.leaves(tree, lambda n: type(n) in CELLS)):
        warnings.warn(
            "params holds none of nnjax's parameter classes, so nothing is quantized. "
            "For a loaded .tflite model, use nnjax.tflite.quantize or model.cells().",
            stacklevel=3,
        )

    def convert(name: str, weights: Array, blocks: int) -> QuantizedWeights:
        if is_quantized(weights):
            raise ValueError(f"{name} is quantized already, but must be float. Dequantize it.")
        _check_finite(name, weights)
        if not fake:
            message = f"{name} gets no gradient through quantize. Train with nnjax.fake_quantize."
            weights = without_tangent(weights, message)
        values, scale = _round_blocks(weights, blocks, fake)
        return QuantizedWeights(values, scale, asymmetric_inputs=asymmetric_inputs)

    return jax.tree.map_with_path(
        functools.partial(_convert_cell, convert), tree, is_leaf=lambda node: type(node) in CELLS
    )


def _convert_cell(
    convert: Callable[[str, Array, int], QuantizedWeights], path: KeyPath[object], node: PyTree
) -> PyTree:
    """Applies `convert(name, weights, blocks)` to the weights of a cell. Other nodes pass."""
    if type(node) not in CELLS:
        return node
    cell, name = CELLS[type(node)], f"params{jax.tree_util.keystr(path)}"
    if cell.is_integer:
        raise ValueError(f"{name} is quantized already: it is {type(node).__name__}.")
    cell.specs(node, name)
    converted = {
        field: convert(f"{name}.{field}", weights, blocks)
        for field, blocks in cell.scale_counts(node).items()
        if (weights := getattr(node, field)) is not None
    }
    return dataclasses.replace(node, **converted)


def _check_finite(name: str, weights: Array) -> None:
    """Refuses NaN and infinity if the values are known: under grad, but not under jit or vmap."""
    with jax.ensure_compile_time_eval():
        finite = jnp.isfinite(lax.stop_gradient(weights).astype(jnp.float32))
    if not isinstance(finite, jax.core.Tracer) and not np.asarray(finite).all():
        index = np.argwhere(~np.asarray(finite))[0].tolist()
        raise ValueError(f"{name} holds NaN or infinity, first at {index}, but must be finite.")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _round_blocks(weights: Array, blocks: int, fake: bool) -> tuple[Array, Array]:
    """Quantizes `blocks` equal blocks of rows. Returns the codes, and a scale for each block."""
    rows = weights.astype(jnp.float32).reshape(blocks, weights.size // blocks)
    values, scale, _ = symmetric(lax.stop_gradient(rows))
    if fake:
        values = float_codes(values, rows, scale)
    return values.reshape(weights.shape), scale[:, 0]
