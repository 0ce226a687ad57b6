"""The variants of UNIDIRECTIONAL_SEQUENCE_LSTM that each runtime lacks or gets wrong.

Export, `quantize` and the check for Micro all ask `limits`. Export and `quantize` write an LSTM
that meets a limit as a loop of simpler operators.
"""

from typing import NamedTuple

from nnjax._graph import operands
from nnjax.tflite._format.graph import FileGraph, FileOperator
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._targets import Target


class Limit(NamedTuple):
    """Something that a runtime's fused LSTM cannot do, in the words of two kinds of message."""

    feature: str  # completes "an LSTM with ..."
    action: str  # completes "the fused operator cannot ..."


class LSTMVariant(NamedTuple):
    """The features of one LSTM, whether it is an operator in a file or a layer to be exported."""

    activation: str
    is_coupled: bool
    has_peepholes: bool
    has_projection: bool
    has_layer_norm: bool
    is_diagonal: bool = False  # whether its recurrent weights are vectors

    @classmethod
    def of(cls, op: FileOperator, graph: FileGraph) -> "LSTMVariant":
        given = operands.named(operands.LSTM, op.inputs[: len(operands.LSTM)], -1)
        table, recurrent = table_of(op), given["recurrent_weights_f"]
        code = table.fusedActivationFunction
        has_vectors = recurrent >= 0 and len(graph.tensors[recurrent].shape) != 2
        return cls(
            activation=dict(enumerate(ACTIVATIONS)).get(code, "unknown"),
            is_coupled=given["input_weights_i"] < 0,
            has_peepholes=given["peephole_weights_o"] >= 0,
            has_projection=given["projection_weights"] >= 0,
            has_layer_norm=given["layer_norm_weights_o"] >= 0,
            is_diagonal=has_vectors or getattr(table, "diagonalRecurrentTensors", False),
        )


def extras(lstm: LSTMVariant) -> list[Limit]:
    """Returns how the LSTM's operands differ from a plain LSTM's. Micro has only the plain one."""
    used = {
        Limit("CIFG", "couple two gates"): lstm.is_coupled,
        Limit("peepholes", "take peepholes"): lstm.has_peepholes,
        Limit("a projection", "take a projection"): lstm.has_projection,
        Limit("layer norm", "apply layer norm"): lstm.has_layer_norm,
    }
    return [limit for limit, is_used in used.items() if is_used]


def limits(lstm: LSTMVariant, target: Target, *, in_integers: bool) -> list[Limit]:
    """Returns every reason why the target's fused operator cannot run this LSTM correctly."""
    found = extras(lstm) if target == "micro" else []
    if target == "litert" and in_integers and lstm.has_peepholes and lstm.has_projection:
        both = "both peepholes and a projection in int8"  # LiteRT's results are wrong for these
        found.append(Limit(both, f"take {both}"))

    # Only LiteRT's float kernel has other activations and diagonal weights. With the identity as
    # its activation, that kernel reads a stale buffer.
    is_general = target == "litert" and not in_integers
    activations = set(ACTIVATIONS) - {"identity"} if is_general else {"tanh"}
    if lstm.activation not in activations:
        action = f"apply the activation {lstm.activation!r}"
        found.append(Limit("an activation other than tanh", action))
    if lstm.is_diagonal and not is_general:
        found.append(Limit("diagonal weights", "take diagonal weights"))
    return found
