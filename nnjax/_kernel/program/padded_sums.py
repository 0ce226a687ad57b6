"""Rewrites a sum of zero-padded arrays as one concatenation.

The transpose of a slice is a pad with zeros. So the cotangent of an array that was sliced, such as
an LSTM's gates, is a sum of full-size arrays that are mostly zeros.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr.equations import Atom, Equation, Variable, flatten, type_of


class _Piece(NamedTuple):
    """A value that lies at `start:end` along an axis of an array of zeros."""

    start: int
    end: int
    axis: int
    value: Atom


def with_pads_joined(equations: Sequence[Equation]) -> list[Equation]:
    """Replaces each sum of pads that do not overlap. The pads stay, for the caller to prune."""
    known: dict[Variable, list[_Piece]] = {}
    found: list[Equation] = []
    for equation in equations:
        replacement = [equation]
        if equation.name == "pad" and (piece := _piece(equation)):
            known[equation.outputs[0]] = [piece]
        elif equation.name == "add_any" and all(
            isinstance(v, Variable) and v in known for v in equation.inputs
        ):
            terms = (known[v] for v in equation.inputs if isinstance(v, Variable))
            pieces = sorted(itertools.chain(*terms), key=lambda p: p.start)
            if all(a.axis == b.axis and a.end <= b.start for a, b in itertools.pairwise(pieces)):
                known[equation.outputs[0]] = pieces
                replacement = _joined(equation, pieces)
        found += replacement
    return found


def _piece(pad: Equation) -> _Piece | None:
    """Returns the pad as a piece, or None unless it only adds zeros at the ends of one axis."""
    value, filler = pad.inputs
    config = pad.original.params["padding_config"]
    axes = [axis for axis, widths in enumerate(config) if any(widths)]
    if len(axes) != 1 or not isinstance(filler, np.ndarray) or filler.any():
        return None
    low, high, gap = config[axis := axes[0]]
    if gap or min(low, high) < 0:
        return None
    return _Piece(low, low + type_of(value).shape[axis], axis, value)


def _joined(add: Equation, pieces: Sequence[_Piece]) -> list[Equation]:
    """Returns equations that compute the result of `add` by concatenating the pieces and zeros."""
    aval, axis = add.outputs[0].aval, pieces[0].axis

    def zeros(size: int) -> list[Array]:
        shape = *aval.shape[:axis], size, *aval.shape[axis + 1 :]
        return [jnp.zeros(shape, aval.dtype)] if size else []

    def join(*values: Array) -> Array:
        parts, end = [], 0
        for piece, value in zip(pieces, values, strict=True):
            parts += [*zeros(piece.start - end), value]
            end = piece.end
        return lax.concatenate(parts + zeros(aval.shape[axis] - end), axis)

    values = [piece.value for piece in pieces]
    with add.original.ctx.manager:
        jaxpr = jax.make_jaxpr(join)(*map(type_of, values))
    *before, last = flatten(jaxpr, values, add.source)[0]
    return [*before, last._replace(outputs=add.outputs)]
