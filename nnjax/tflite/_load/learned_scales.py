"""Finds the scales of an integer model that fine-tuning may change, and gives them parameters.

A parameter is the natural logarithm of a factor on the file's scale, so it starts at zero. Tensors
that must have equal scales form a group, with one parameter. A bias has none of its own, since its
scale must be the input's scale times the weights'.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.types import AnyArray
from nnjax._numerics.ratios import on_host
from nnjax._numerics.tangents import moving_as
from nnjax.tflite._format.graph import File, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import groups, keys, links, operators_of
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._load.floats import has_scale
from nnjax.tflite._load.weights import Weight
from nnjax.tflite._targets.operators import MOVING, PRODUCTS, STRUCTURAL, bias_of, main_input

# A parameter is clipped to this magnitude, since the runtimes abort if scales are too far apart.
_MOST_CHANGE = 1.0
# These operators use their scales only in fixed-point multipliers, which can be computed at run
# time. The others build lookup tables from their scales, or require particular ones.
_RESCALING = {
    *PRODUCTS,
    "ABS",
    "ADD",
    "DEQUANTIZE",
    "MEAN",
    "MUL",
    "QUANTIZE",
    "RELU",
    "SUB",
    "SUM",
}


class LearnedScale(NamedTuple):
    """The trainable scale of a group of tensors that must all have the same scale."""

    tensors: list[Key]
    stored: np.ndarray  # the scale in the file
    parameters: tuple[str, ...]  # the name of its own, or for a bias the input's and the weights'
    is_of_bias: bool

    def value(self, params: Mapping[str, AnyArray]) -> Any:
        """Returns the scale for these parameters, without a derivative.

        NumPy computes it, in a callback if need be, so that a call and a saved file get the same
        bits.
        """
        return on_host(self._from_logarithms, *(params[name] for name in self.parameters))

    def operand(self, params: Mapping[str, Array]) -> Array:
        """Returns `value(params)`, with its derivative with respect to the parameters."""
        changes = (params[name].clip(-_MOST_CHANGE, _MOST_CHANGE) for name in self.parameters)
        return moving_as(self.value(params), self.stored * jnp.exp(sum(changes)))

    def _from_logarithms(self, *logarithms: np.ndarray) -> np.ndarray:
        changes = (np.float64(part).clip(-_MOST_CHANGE, _MOST_CHANGE) for part in logarithms)
        return np.asarray(self.stored * np.exp(sum(changes)), np.float32)


def added(
    in_floats: File, stored: File, weights: Mapping[str, Weight]
) -> tuple[File, dict[Key, LearnedScale]]:
    """Adds a constant for each learnable scale to `in_floats`, the float form of `stored`.

    Returns the extended file, and the scales by the keys of their constants.
    """
    found = _find(stored, weights)
    main, *others = in_floats.graphs
    constants = (FileTensor("scale", "float32", s.stored.shape, data=s.stored) for s in found)
    extended = dataclasses.replace(main, tensors=(*main.tensors, *constants))
    scales = {(0, index): scale for index, scale in enumerate(found, len(main.tensors))}
    return in_floats._replace(graphs=(extended, *others)), scales


def _find(file: File, weights: Mapping[str, Weight]) -> list[LearnedScale]:
    """Returns the scales that can be learned, including those of the biases that follow them."""
    # Group the tensors that must share a scale. A group is known by the key of its first member.
    operands = (key for g, op in operators_of(file) for key in keys(g, op.inputs + op.outputs))
    coded = sorted({key for key in operands if has_scale(file.tensor(key))})
    moved = (keys(g, op.inputs + op.outputs) for g, op in operators_of(file) if op.kind in MOVING)
    linked = [*links(file), *([k for k in both if has_scale(file.tensor(k))] for both in moved)]
    members = groups([*linked, *([key] for key in coded)])
    linked_too = {k for key in coded for k in members[key] if not isinstance(k, str)}
    group_of = {key: members[key][0] for key in sorted(linked_too) if has_scale(file.tensor(key))}
    tensors = collections.defaultdict[Key, list[Key]](list)
    for key, group in group_of.items():
        tensors[group].append(key)

    fixed = {group_of[key] for key in _needed_as_they_are(file) if key in group_of}
    trained = {weight.key for weight in weights.values()}
    fixed |= {group for group in tensors if not _may_change(file, tensors[group], trained)}
    # A bias's scale is the input's scale times the weights'. `factors` has those two groups for
    # each use of a bias. If the bias cannot follow them, they must not change either.
    factors = collections.defaultdict[Key, set[tuple[Key, ...]]](set)
    for g, op in operators_of(file):
        if op.kind in PRODUCTS and (bias := group_of.get((g, bias_of(op)))):
            both = keys(g, (op.inputs[main_input(op)], op.inputs[1]))
            factors[bias].add(tuple(group_of.get(key, bias) for key in both))
    for bias, products in factors.items():
        shapes = {_stored(file, tensors[key][0]).shape for key in (bias, min(products)[1])}
        if bias in fixed or len(products) > 1 or len(shapes) > 1:
            fixed.update(*products)

    named: dict[Key, str] = {}  # the name of each group's parameter
    taken = {*weights}
    for group in (group for group in tensors if group not in fixed and group not in factors):
        name = f"{file.tensor(tensors[group][0]).name}/log_scale"
        while name in taken:
            name += "#{}.{}".format(*tensors[group][0])
        named[group] = name
        taken.add(name)
    parameters = {
        group: tuple(named[key] for key in min(factors.get(group, [(group,)])) if key in named)
        for group in tensors
    }
    return [
        LearnedScale(tensors[group], _stored(file, tensors[group][0]), found, group in factors)
        for group, found in parameters.items()
        if found
    ]


def first_parameters(scales: Iterable[LearnedScale]) -> dict[str, np.ndarray]:
    return {s.parameters[0]: np.zeros_like(s.stored) for s in scales if not s.is_of_bias}


def _needed_as_they_are(file: File) -> Iterator[Key]:
    """Yields the tensors whose scales must not change.

    These are the model's inputs and outputs, whose scales are in the caller's code, and the
    operands of any operator that cannot take a learned scale.
    """
    for g in {0, *(signature.graph for signature in file.signatures.values())}:
        yield from keys(g, file.graphs[g].inputs + file.graphs[g].outputs)
    for g, op in operators_of(file):
        if not _takes_any_scales(op):
            yield from keys(g, op.inputs + op.outputs)


def _takes_any_scales(op: FileOperator) -> bool:
    """Returns whether the operator can run with scales that are not known while tracing."""
    if op.kind not in (*_RESCALING, *MOVING, *STRUCTURAL):
        return False
    activation = ACTIVATIONS[getattr(table_of(op), "fusedActivationFunction", 0)]
    return activation in ("identity", "relu") and not getattr(op.options, "potScaleInt16", False)


def _may_change(file: File, group: Collection[Key], weights: Collection[Key]) -> bool:
    """Returns whether a group of tensors can learn its scale.

    It must hold a weight or a computed tensor, have one type and one quantization throughout, not
    be uint8, and have no scale of zero.
    """
    tensors = [file.tensor(key) for key in group]
    is_trained = any(
        t.data is None or key in weights for key, t in zip(group, tensors, strict=True)
    )
    is_uniform = len({(tensor.type, tensor.quantization) for tensor in tensors}) == 1
    # A uint8 state starts at the code 0, and what that stands for would change with the scale.
    is_plain = tensors[0].type != "uint8" and bool(_stored(file, next(iter(group))).all())
    return is_trained and is_uniform and is_plain


def _stored(file: File, key: Key) -> np.ndarray:
    quantization = file.tensor(key).quantization
    assert quantization is not None
    return np.asarray(quantization.scale, np.float32)
