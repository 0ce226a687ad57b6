"""Adapters onto the float LSTM. Each returns its outputs, then its states."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from nnjax._cells.lstm import LSTMParams, LSTMState
from nnjax._graph import operands
from nnjax._graph.operators.sequences import batch_and_width, both_ways, joined, one_way
from nnjax._graph.tensor import Outputs, Tensor, all_or_none

_OMITTED = Tensor("a layer-norm weight")  # only those may be left off the end


class LayerTensors(NamedTuple):
    """One direction's tensors, by the field that they make. Absent fields are left out."""

    fields: dict[str, Sequence[Tensor]]
    state: Sequence[Tensor]

    @classmethod
    def of(cls, given: Mapping[str, Tensor], direction: str = "") -> "LayerTensors":
        """Sorts the operands, and refuses half of any option."""

        def parts(field: str) -> list[Tensor]:
            return [given.get(direction + name, _OMITTED) for name in operands.by_gate(field)]

        always = {field: parts(field) for field in ("input_weights", "recurrent_weights", "bias")}
        why = "the input gate has its weights and bias, or with CIFG none of them"
        cifg = not all_or_none(*(tensors[0] for tensors in always.values()), why=why)
        fields: dict[str, Sequence[Tensor]] = {f: tensors[cifg:] for f, tensors in always.items()}
        # With CIFG, the devices ignore an input peephole beside the other two.
        peepholes = parts("peephole_weights")
        needed = peepholes[cifg and peepholes[1].present :]
        if all_or_none(*needed, why="every gate has a peephole, or none has"):
            fields["peephole_weights"] = peepholes[cifg:]
        for field, what in ("layer_norm_weights", "layer-norm"), ("aux_weights", "auxiliary"):
            if tensors := _optional_gates(parts(field), cifg, f"{what} weights"):
                fields[field] = tensors
        (weights,), (bias,) = parts("projection_weights"), parts("projection_bias")
        if bias.present:
            all_or_none(bias, weights, why="a projection's bias needs its weights")
            fields["projection_bias"] = [bias]
        if weights.present:
            fields["projection_weights"] = [weights]
        return cls(fields, parts("h") + parts("c"))

    @classmethod
    def of_one_way(cls, tensors: Sequence[Tensor]) -> "LayerTensors":
        return cls.of(operands.named(operands.LSTM, tensors, _OMITTED))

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


def _optional_gates(tensors: Sequence[Tensor], cifg: bool, what: str) -> Sequence[Tensor]:
    """Of four tensors for i, f, g and o, those that the layer has: one for each gate, or none."""
    if cifg and tensors[0].present:
        raise ValueError(f"{tensors[0].name} is given, but with CIFG there is no input gate.")
    present = all_or_none(*tensors[cifg:], why=f"every gate has {what}, or none has")
    return tensors[cifg:] if present else ()


def _cell(
    layer: LayerTensors, options: dict[str, Any], batch: int, width: int, aux_width: Any = None
) -> tuple[LSTMParams, LSTMState]:
    shapes, state = layer.shapes(batch, width)
    shapes["aux_weights"], options = (state.c.shape[1], aux_width), dict(options)
    field = functools.partial(joined, asymmetric_inputs=options.pop("asymmetric_inputs", False))
    arrays = {name: field(tensors, *shapes[name]) for name, tensors in layer.fields.items()}
    return LSTMParams(**arrays, **options), state


def parameters(
    x: Tensor, *tensors: Tensor, time_major: bool | None = None, **options: Any
) -> tuple[LSTMParams, LSTMState]:
    layer = LayerTensors.of_one_way([x, *tensors])
    return _cell(layer, options, *batch_and_width(x, time_major))


def lstm(_: Outputs, x: Tensor, *tensors: Tensor, **options: Any) -> tuple[Array, ...]:
    params, state = parameters(x, *tensors, **options)
    return one_way(params, x, state, options.get("time_major"))


def bidirectional_lstm(
    _: Outputs, x: Tensor, *tensors: Tensor, time_major: bool, merge_outputs: bool, **options: Any
) -> tuple[Array, ...]:
    given = operands.named(operands.BIDIRECTIONAL_LSTM, [x, *tensors], _OMITTED)
    cells = [
        functools.partial(_cell, LayerTensors.of(given, side), options) for side in ("fw/", "bw/")
    ]
    aux_weights = given["fw/aux_weights_o"], given["bw/aux_weights_o"]
    return both_ways(
        cells, x, given["aux"], aux_weights, time_major=time_major, merge_outputs=merge_outputs
    )
