"""The order of the fused recurrent operators' input tensors, which NNAPI and TFLite share.

A weight is named after its field in the parameter class. An LSTM's has its gate as a suffix, and a
bidirectional operator's has its direction as a prefix, as in "fw/input_weights_i".
"""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

# The gates for which each field of an LSTM has a tensor.
GATES = {
    **dict.fromkeys(("input_weights", "recurrent_weights", "aux_weights"), "ifgo"),
    **{"peephole_weights": "ifo", "bias": "ifgo", "layer_norm_weights": "ifgo"},
}


def by_gate(field: str) -> list[str]:
    """Returns the names of an LSTM field's tensors, such as "bias_i" to "bias_o" for "bias"."""
    return [f"{field}_{gate}" for gate in GATES[field]] if field in GATES else [field]


def _both_ways(names: Sequence[str]) -> list[str]:
    return [f"{direction}{name}" for direction in ("fw/", "bw/") for name in names]


_FIELDS = "input_weights", "recurrent_weights", "peephole_weights", "bias"
_WEIGHTS = *(name for field in _FIELDS for name in by_gate(field)), "projection_weights"
_BLOCK = *_WEIGHTS, "projection_bias"

RNN = "x", "input_weights", "recurrent_weights", "bias", "h"
SVDF = "x", "feature_weights", "time_weights", "bias", "state"
LSTM = "x", *_BLOCK, "h", "c", *by_gate("layer_norm_weights")
BASIC_LSTM = "x", "h", "weights", "bias", "c"
BIDIRECTIONAL_RNN = "x", *_both_ways(RNN[1:]), "aux", *_both_ways(["aux_weights"])
BIDIRECTIONAL_LSTM = (
    "x",
    *_both_ways(_BLOCK),
    *_both_ways("hc"),
    "aux",
    *_both_ways(by_gate("aux_weights")),
    *_both_ways(by_gate("layer_norm_weights")),
)


def named(order: Sequence[str], operands: Sequence[T], omitted: T) -> dict[str, T]:
    """Returns the operands by their names in `order`. Missing trailing ones become `omitted`."""
    if len(operands) > len(order):
        raise ValueError(f"it has {len(operands)} tensors, but takes at most {len(order)}.")
    return dict.fromkeys(order, omitted) | dict(zip(order, operands, strict=False))


def states(order: Sequence[str]) -> tuple[int, ...]:
    """Returns the positions of the state tensors in `order`."""
    return tuple(i for i, name in enumerate(order) if name.split("/")[-1] in ("h", "c", "state"))
