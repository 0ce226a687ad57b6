"""The integer forms of the fused LSTM and of SVDF.

`lstm` and `svdf` take the encoding of the input x. They return the operator with its quantized
operands, and the encoding of its output y.
"""

import math

import numpy as np

from nnjax._graph import operands
from nnjax.tflite._format.graph import FileOperator, FileTensor
from nnjax.tflite._format.options import ACTIVATIONS, table
from nnjax.tflite._quantize.encoded import EncodedDraft
from nnjax.tflite._quantize.rounding import LARGEST_BIAS, Encoding, for_bias, for_weights


class _Operands:
    """A fused operator's inputs by name. Quantizing one replaces its index in `indices`."""

    def __init__(self, draft: EncodedDraft, order: tuple[str, ...], op: FileOperator) -> None:
        self.draft, self.indices = draft, operands.named(order, op.inputs, -1)

    def has(self, name: str) -> bool:
        return self.indices[name] >= 0

    def data(self, name: str) -> np.ndarray:
        """Returns a constant operand's float values, or a single zero if it is omitted."""
        if not self.has(name):
            return np.zeros(1)
        return np.asarray(self.draft.old.tensors[self.indices[name]].data)

    def round(self, name: str, encoding: Encoding) -> Encoding:
        if self.has(name):
            self.indices[name] = self.draft.read(self.indices[name], encoding)
        return encoding

    def product(
        self, weights: str, bias: str, unit: float, types: tuple[str, str] = ("int8", "int32")
    ) -> None:
        """Quantizes weights whose input has the scale `unit`, and the bias at the sums' scale.

        The weights' scale is raised if the bias would otherwise exceed `LARGEST_BIAS`.
        """
        least = abs(self.data(bias)).max() / (unit * LARGEST_BIAS)
        encoding = self.round(weights, for_weights(self.data(weights), types[0], None, least))
        self.round(bias, for_bias(unit, encoding, types[1]))


def lstm(draft: EncodedDraft, op: FileOperator, x: Encoding) -> tuple[FileOperator, Encoding]:
    plan = draft.plan
    given = _Operands(draft, operands.LSTM, op)
    output = draft.index, op.outputs[0]
    y = plan.stored((draft.index, given.indices["h"]))
    sums = []  # the encoding of each gate's sum, which the file holds in an intermediate tensor
    for gate in "ifgo":
        w, r, p = (f"{kind}_weights_{gate}" for kind in ("input", "recurrent", "peephole"))
        norm, bias = f"layer_norm_weights_{gate}", f"bias_{gate}"
        if given.has(norm):
            given.product(norm, bias, 2**-10, ("int16", "int32"))
            given.round(w, for_weights(given.data(w)))
        else:
            given.product(w, bias, x.scale, ("int8", "int32" if x.type == "int8" else "int64"))
        given.round(r, for_weights(given.data(r)))
        if gate != "g":
            given.round(p, for_weights(given.data(p), "int16"))
        reach = plan.ranges.get((output, gate), (0, 8))[1]
        sums.append(Encoding.of_range(0, 2 * reach, "int16"))

    hidden = y
    if given.has("projection_weights"):
        reach = math.tanh(2 * plan.ranges.get((output, "c"), (0, 0))[1])  # bounds o * tanh(c)
        hidden = Encoding.of_range(0, reach, "int8", symmetric=True)
        given.product("projection_weights", "projection_bias", hidden.scale)
    name = draft.tensors[op.outputs[0]].name
    intermediates = tuple(
        draft.add(encoding.applied(FileTensor(f"{name}/intermediate_{i}", "float32", (0,))))
        for i, encoding in enumerate([*sums, hidden])
    )
    return op._replace(inputs=tuple(given.indices.values()), intermediates=intermediates), y


def svdf(draft: EncodedDraft, op: FileOperator, x: Encoding) -> tuple[FileOperator, Encoding]:
    plan = draft.plan
    given = _Operands(draft, operands.SVDF, op)
    rank = op.options.rank
    state = plan.stored((draft.index, given.indices["state"]))
    time = given.data("time_weights")
    given.round("feature_weights", for_weights(given.data("feature_weights")))
    # `least` is the finest scale of the time weights at which a unit's sum stays within int32,
    # whatever the state holds.
    largest = abs(time).reshape(-1, rank * time.shape[1]).sum(1).max() * 2**15
    least = max(largest, abs(given.data("bias")).max() / state.scale) / LARGEST_BIAS
    weights = given.round("time_weights", for_weights(time, "int16", None, least))
    given.indices["bias"] = draft.bias(
        given.indices["bias"], len(time) // rank, for_bias(state.scale, weights)
    )
    # LiteRT requires an integer SVDF to declare RELU, though neither runtime applies it.
    options = table("SVDF", rank=rank, fused_activation_function=ACTIVATIONS.index("relu"))
    y = plan.for_group((draft.index, op.outputs[0]), "int8")
    return op._replace(inputs=tuple(given.indices.values()), options=options), y
