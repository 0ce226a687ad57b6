"""Adapters onto the float LSTM. Each returns its outputs, then its states."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from nnjax._cells.lstm import LSTMParams, LSTMState
from nnjax._graph.operators.sequences import batch_and_width, both_ways, joined, one_way
from nnjax._graph.tensor import Outputs, Tensor, all_or_none

_FOUR_OMITTED = (Tensor("a layer-norm weight"),) * 4


class Layer(NamedTuple):
    """One direction's tensors, by the field that they make. Absent fields are left out."""

    fields: dict[str, Sequence[Tensor]]
    state: Sequence[Tensor]

    @classmethod
    def of(
        cls, block: Sequence[Tensor], state: Sequence[Tensor], norms: Sequence[Tensor]
    ) -> "Layer":
        """Sorts the 17 operands of a weight block, and refuses half of any option."""
        why = "the input gate has its weights and bias, or with CIFG none of them"
        cifg = not all_or_none(block[0], block[4], block[11], why=why)
        fields = {
            "input_weights": block[cifg:4],
            "recurrent_weights": block[4 + cifg : 8],
            "bias": block[11 + cifg : 15],
        }
        # With CIFG, the devices ignore an input peephole beside the other two.
        peepholes = block[9:11] if cifg and block[9].present else block[8:11]
        if all_or_none(*peepholes, why="every gate has a peephole, or none has"):
            fields["peephole_weights"] = block[8 + cifg : 11]
        if norms := optional_gates(norms or _FOUR_OMITTED, cifg, "layer-norm weights"):
            fields["layer_norm_weights"] = norms
        if block[16].present:
            all_or_none(block[16], block[15], why="a projection's bias needs its weights")
            fields["projection_bias"] = block[16:17]
        if block[15].present:
            fields["projection_weights"] = block[15:16]
        return cls(fields, state)

    def shapes(self, batch: int, width: int) -> tuple[dict[str, tuple[int, ...]], LSTMState]:
        """Returns the shape of one gate's part of each field, and the checked state."""
        units = self.fields["input_weights"][-1].sizes("units", width)[0]
        projected = "projection_weights" in self.fields
        outputs = self.fields["recurrent_weights"][-1].sizes(
            units, "outputs" if projected else units
        )[1]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self.fields, (units,))
        shapes["input_weights"], shapes["recurrent_weights"] = (units, width), (units, outputs)
        shapes["projection_weights"], shapes["projection_bias"] = (outputs, units), (outputs,)
        h, c = self.state
        return shapes, LSTMState(h.shaped(batch, outputs), c.shaped(batch, units))


def optional_gates(tensors: Sequence[Tensor], cifg: bool, what: str) -> Sequence[Tensor]:
    """Of four tensors for i, f, g and o, those that the layer has: one for each gate, or none."""
    if cifg and tensors[0].present:
        raise ValueError(f"{tensors[0].name} is given, but with CIFG there is no input gate.")
    present = all_or_none(*tensors[cifg:], why=f"every gate has {what}, or none has")
    return tensors[cifg:] if present else ()


def _cell(
    layer: Layer,
    aux_weights: Sequence[Tensor],
    options: dict[str, Any],
    batch: int,
    width: int,
    aux_width: int | None = None,
) -> tuple[LSTMParams, LSTMState]:
    shapes, state = layer.shapes(batch, width)
    options = dict(options)
    field = functools.partial(joined, asymmetric_inputs=options.pop("asymmetric_inputs", False))
    arrays = {name: field(tensors, *shapes[name]) for name, tensors in layer.fields.items()}
    if aux_weights:
        cifg = len(layer.fields["bias"]) == 3
        aux_weights = optional_gates(aux_weights, cifg, "auxiliary weights")
    if aux_width is not None:
        arrays["aux_weights"] = field(aux_weights, state.c.shape[1], aux_width)
    return LSTMParams(**arrays, **options), state


def lstm(
    _: Outputs, x: Tensor, *tensors: Tensor, time_major: bool | None = None, **options: Any
) -> tuple[Array, ...]:
    """x, the weight block, h, c and perhaps four layer-norm weights."""
    layer = Layer.of(tensors[:17], tensors[17:19], tensors[19:])
    params, state = _cell(layer, (), options, *batch_and_width(x, time_major))
    return one_way(params, x, state, time_major)


def bidirectional_lstm(
    _: Outputs, x: Tensor, *tensors: Tensor, time_major: bool, merge_outputs: bool, **options: Any
) -> tuple[Array, ...]:
    """x, two blocks, two states, aux, two sets of weights for it, and perhaps of layer norm."""
    fw = Layer.of(tensors[:17], tensors[34:36], tensors[47:51])
    bw = Layer.of(tensors[17:34], tensors[36:38], tensors[51:55])
    aux, fw_aux, bw_aux = tensors[38], tensors[39:43], tensors[43:47]
    cells = [functools.partial(_cell, *parts, options) for parts in ((fw, fw_aux), (bw, bw_aux))]
    return both_ways(
        cells, x, aux, (fw_aux[3], bw_aux[3]), time_major=time_major, merge_outputs=merge_outputs
    )
