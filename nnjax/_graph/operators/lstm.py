"""The graph's operators for the float and hybrid LSTM. Each returns its outputs, then states."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from nnjax._cells.lstm import LSTMParams, LSTMState
from nnjax._graph import operands
from nnjax._graph.operators.sequences import batch_and_width, both_ways, joined, one_way
from nnjax._graph.tensor import Outputs, Tensor, all_or_none

_OMITTED = Tensor("a layer-norm weight")  # the only tensors that may be left off the end


class LayerTensors(NamedTuple):
    """The tensors of one direction of an LSTM, grouped by their field of `LSTMParams`."""

    fields: dict[str, Sequence[Tensor]]  # in gate order; a field that the layer lacks is left out
    state: Sequence[Tensor]  # h and c

    @classmethod
    def of(cls, given: Mapping[str, Tensor], direction: str = "") -> "LayerTensors":
        """Groups the tensors whose names start with `direction`, such as "fw/".

        Raises ValueError if an optional feature, such as peepholes, has only some of its tensors.
        CIFG means coupled input and forget gates, so that the input gate has no tensors.
        """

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
    """Returns those of the tensors for gates i, f, g and o that the layer uses, or () if none.

    Either every gate has its tensor or none has. With CIFG, the input gate must have none.
    """
    if cifg and tensors[0].present:
        raise ValueError(f"{tensors[0].name} is given, but with CIFG there is no input gate.")
    present = all_or_none(*tensors[cifg:], why=f"every gate has {what}, or none has")
    return tensors[cifg:] if present else ()


def _cell(
    layer: LayerTensors,
    options: dict[str, Any],
    batch: int,
    width: int,
    aux_width: int | None = None,
) -> tuple[LSTMParams, LSTMState]:
    """Returns one direction's parameters and initial state, after checking their shapes."""
    shapes, state = layer.shapes(batch, width)
    if aux_width is not None:
        shapes["aux_weights"] = state.c.shape[1], aux_width
    options = dict(options)
    field = functools.partial(joined, asymmetric_inputs=options.pop("asymmetric_inputs", False))
    arrays = {name: field(tensors, *shapes[name]) for name, tensors in layer.fields.items()}
    return LSTMParams(**arrays, **options), state


def parameters(
    x: Tensor, *tensors: Tensor, time_major: bool | None = None, **options: Any
) -> tuple[LSTMParams, LSTMState]:
    """Returns the parameters and the initial state of a one-way LSTM with these inputs."""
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
