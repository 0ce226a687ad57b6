"""Imports Keras 3's recurrent layers, from any of its backends."""

import sys
from typing import Any

import jax.numpy as jnp
from jax import Array

from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import Params
from nnjax._frameworks import common
from nnjax._frameworks.common import Framework, Imported, Layer, Module
from nnjax._numerics.activations import Activation

_KERAS = Framework(
    ("keras.layers", "keras.models"),
    (
        "__call__",
        "call",
        "inner_loop",
        "get_initial_state",
        "_compute_carry_and_output",
        "_compute_carry_and_output_fused",
    ),
)
_CELLS = {"SimpleRNNCell": RNNParams, "GRUCell": GRUParams, "LSTMCell": LSTMParams}
_RNNS = "SimpleRNN", "GRU", "LSTM", "RNN"
_DROPOUTS = "Dropout", "SpatialDropout1D"
_KINDS = (*_RNNS, "Bidirectional", *_CELLS, "StackedRNNCells", "Sequential", *_DROPOUTS)
_ACTIVATIONS: dict[str, Activation] = {
    "tanh": "tanh",
    "sigmoid": "sigmoid",
    "relu": "relu",
    "relu6": "relu6",
    "hard_tanh": "relu1",
    "linear": "identity",
}


def from_keras(module: Module) -> list[Any]:
    """Copies the weights of built Keras 3 layers into layers for `stack`.

    `return_sequences`, `return_state`, `stateful`, dropout and a mixed dtype policy are not
    copied, since in nnjax they belong to the call. `stack` always returns every step and the last
    state, and can take a first state.

    Args:
        module: A `SimpleRNN`, `GRU`, `LSTM`, `RNN` or `Bidirectional` layer, a cell,
            `StackedRNNCells`, or a list or `Sequential` of these, in which each feeds the next.
            `Dropout` layers among them are skipped, as they are in inference.

    Returns:
        For each layer, a cell's parameters, or `(fw, bw)` if it is bidirectional.

    Raises:
        TypeError: If a layer is of another class, or overrides `call`.
        ValueError: If a layer is not built, or has an option that `stack` cannot reproduce,
            such as `go_backwards`, `merge_mode="sum"` or an activation that nnjax lacks.
    """
    if not (layers := _layers("module", module)):
        raise ValueError("module is empty of recurrent layers, but must hold at least one.")
    return layers


def _layers(name: str, layer: Module) -> list[Layer]:
    if isinstance(layer, list):
        return _chain(name, layer)
    kind = _KERAS.kind(name, layer, _KINDS, "Pass the recurrent layers alone or in a list.")
    if kind in _DROPOUTS:
        return []
    if kind == "Sequential":
        return _chain(f"{name}.layers", layer.layers)
    if kind == "Bidirectional":
        return [_pair(name, layer)]
    if kind not in _RNNS:
        return _cells(name, layer).layers
    if layer.go_backwards:
        raise ValueError(
            f"{name}.go_backwards is True, but stack runs a one-way layer forward. Import its "
            "cell, and run that with reverse=True in nnjax.lstm, gru or rnn."
        )
    return _cells(f"{name}.cell", layer.cell).layers


def _chain(name: str, layers: list[Module]) -> list[Layer]:
    parts = [_layers(f"{name}[{i}]", layer) for i, layer in enumerate(layers)]
    for i, layer in enumerate(layers):
        if any(parts[i + 1 :]) and not _returns_sequences(layer):
            raise ValueError(
                f"{name}[{i}].return_sequences is False, but stack feeds the next layer every "
                "step. Import the layers that follow it separately."
            )
    return [layer for part in parts for layer in part]


def _returns_sequences(layer: Module) -> bool:
    if isinstance(layer, list | sys.modules["keras"].Sequential):
        return all(map(_returns_sequences, getattr(layer, "layers", layer)))
    return getattr(layer, "return_sequences", True)


def _pair(name: str, layer: Module) -> tuple[Params, Params]:
    if layer.merge_mode != "concat":
        raise ValueError(
            f"{name}.merge_mode is {layer.merge_mode!r}, but stack concatenates. Import "
            "[forward_layer.cell, backward_layer.cell], run them in nnjax.bidirectional "
            "with merge_outputs=False, and merge the outputs yourself."
        )

    def direction(name: str, rnn: Module, backward: bool) -> Params:
        _KERAS.kind(name, rnn, _RNNS)
        if bool(rnn.go_backwards) != backward:
            raise ValueError(
                f"{name}.go_backwards is {rnn.go_backwards}, but must be {backward}. Import "
                "the two cells as a list, and run each with the reverse argument that it needs."
            )
        # StackedRNNCells is refused here. Its upper cells see only their own direction, but each
        # layer of `stack` sees the outputs of both.
        return _cell(f"{name}.cell", rnn.cell)

    return (
        direction(f"{name}.forward_layer", layer.forward_layer, False),
        direction(f"{name}.backward_layer", layer.backward_layer, True),
    )


def _cells(name: str, cell: Module) -> Imported:
    if _KERAS.kind(name, cell, (*_CELLS, "StackedRNNCells")) == "StackedRNNCells":
        return common.chain(f"{name}.cells", cell.cells, _cells, "layout")
    return Imported([_cell(name, cell)])


def _cell(name: str, cell: Module) -> Params:
    keras = sys.modules["keras"]
    cls = _CELLS[_KERAS.kind(name, cell, tuple(_CELLS), "Import each direction's cells apart.")]
    if not cell.built:
        raise ValueError(f"{name} is not built, so it has no weights. Call or build it first.")
    if getattr(cell, "quantization_mode", None):
        raise ValueError(
            f"{name}.dtype_policy is {cell.dtype_policy.name!r}, but must be a float policy. "
            "Import the float layer, and then use nnjax.quantize."
        )
    known = {
        f: _ACTIVATIONS[key] for key, f in vars(keras.activations).items() if key in _ACTIVATIONS
    }
    options: dict[str, Any] = {
        "activation": common.activation(f"{name}.activation", cell.activation, known)
    }
    if cls is not RNNParams:
        gate = cell.recurrent_activation
        common.activation(
            f"{name}.recurrent_activation", gate, {keras.activations.sigmoid: "sigmoid"}
        )
    if cls is GRUParams:
        options["reset_after"] = bool(cell.reset_after)

    def array(key: str) -> Array:
        value = common.copied(f"{name}.{key}", keras.ops.convert_to_numpy(getattr(cell, key)))
        if cls is not GRUParams:
            return value
        z, r, n = jnp.split(value, 3, axis=-1)  # Keras's gate order
        return jnp.concatenate([r, z, n], axis=-1)

    # A GRU that resets after the product has two rows of biases.
    biases = jnp.unstack(jnp.atleast_2d(array("bias"))) if cell.use_bias else ()
    return common.cell(cls, array("kernel").T, array("recurrent_kernel").T, *biases, **options)
