"""Converts nnjax's layers to one of PyTorch's recurrent modules."""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._cells.base import Parameters
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._frameworks import torch_weights
from nnjax._frameworks.common import Module
from nnjax._numerics.quantized import QuantizedWeights, shape_of

_KINDS = {cls: kind for kind, cls in torch_weights.CLASSES.items()}
# The fields that PyTorch has too, each with its key in a state dict.
_KEYS = {
    "input_weights": "weight_ih",
    "recurrent_weights": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
    "projection_weights": "weight_hr",
}


class _Form(NamedTuple):
    """The settings that all the cells of one PyTorch module must share."""

    kind: str
    units: int
    projection: int | None
    activation: str


def to_torch(layers: Parameters | Sequence[Parameters | Sequence[Parameters]]) -> Module:
    """Copies layers into a PyTorch module that computes what `stack` does.

    The module is on the CPU, in the weights' dtype, and has `batch_first=True`. A cell's `bias`
    becomes `bias_ih`. `bias_hh` is zero, except for the part that holds a GRU's `recurrent_bias`.

    Args:
        layers: One cell's parameters, or layers as `stack` takes them: a list or tuple,
            whose entries are all cells or all pairs `(fw, bw)`.

    Returns:
        An `nn.RNN`, `nn.GRU` or `nn.LSTM`.

    Raises:
        TypeError: If a cell is of a kind that PyTorch lacks.
        ValueError: If a cell has an option that PyTorch lacks, or if the cells differ in
            kind, width or activation, which the cells of one module must share.
    """
    named = _named_cells(layers)
    cells = {name: cell for layer in named for name, cell in layer.items()}
    forms = [(name, _form(name, cell)) for name, cell in cells.items()]
    (first_name, first), *others = forms
    for name, form in others:
        for option, value, needed in zip(_Form._fields, form, first, strict=True):
            if value != needed:
                raise ValueError(
                    f"{name} has {option}={value!r} and {first_name} has {option}={needed!r}, "
                    "but the cells of a PyTorch module are all alike. Convert them separately."
                )

    torch = importlib.import_module("torch")
    arrays = [(field, a) for cell in cells.values() for field, a in _arrays(cell).items()]
    dtypes = {getattr(torch, array.dtype.name) for _, array in arrays}
    bidirectional = len(named[0]) == 2
    module = getattr(torch.nn, first.kind)(
        cells[first_name].input_size,
        first.units,
        num_layers=len(named),
        bias=any("bias" in field for field, _ in arrays),
        batch_first=True,
        bidirectional=bidirectional,
        dtype=functools.reduce(torch.promote_types, dtypes),
        device="meta",  # so that it draws nothing from PyTorch's random stream
        **({"nonlinearity": first.activation} if first.kind == "RNN" else {}),
        **({"proj_size": first.projection} if first.projection else {}),
    ).to_empty(device="cpu")

    values = {key: np.zeros(tensor.shape) for key, tensor in module.state_dict().items()}
    suffixes = [
        s for layer in torch_weights.layer_suffixes(len(named), bidirectional) for s in layer
    ]
    for (name, cell), suffix in zip(cells.items(), suffixes, strict=True):
        for field, array in _arrays(cell).items():
            key = _KEYS[field] + suffix
            # A GRU's recurrent_bias is the candidate's part alone.
            place = values[key][-first.units :] if field == "recurrent_bias" else values[key]
            checks.shape(f"{name}.{field}", array, place.shape, f"it goes in {key} of {module}")
            place[...] = np.asarray(array, np.float64)
    module.load_state_dict({key: torch.from_numpy(value) for key, value in values.items()})
    return module


def _named_cells(layers: Any) -> list[dict[str, Parameters]]:
    """Returns the one or two cells of each layer, by the names that errors use for them."""
    if not isinstance(layers, list | tuple):
        return [{"layers": layers}]
    if not layers:
        raise ValueError("layers is empty, but must hold at least one layer.")
    named = []
    for i, layer in enumerate(layers):
        if not isinstance(layer, list | tuple):
            named.append({f"layers[{i}]": layer})
        elif len(layer) == 2:
            named.append({f"layers[{i}][{j}]": cell for j, cell in enumerate(layer)})
        else:
            raise ValueError(
                f"layers[{i}] must be a cell's parameters or a pair (fw, bw), "
                f"got {checks.describe(layer)}."
            )
        if len(named[i]) != len(named[0]):
            raise ValueError(
                f"Only one of layers[0] and layers[{i}] is bidirectional, but the layers of a "
                "PyTorch module are all alike. Convert them separately."
            )
    return named


def _arrays(cell: Parameters) -> dict[str, Array]:
    """Returns the cell's arrays that have a counterpart in PyTorch, by field."""
    return {field: a for field in _KEYS if (a := getattr(cell, field, None)) is not None}


def _form(name: str, cell: Parameters) -> _Form:
    """Returns a cell's kind, sizes and activation. Refuses any option that PyTorch lacks."""
    kind = _KINDS.get(type(cell))
    if kind is None or not isinstance(cell, RNNParams | GRUParams | LSTMParams):
        raise TypeError(
            f"{name} must be RNNParams, GRUParams or LSTMParams, the cells that PyTorch has; "
            f"got {checks.describe(cell)}."
        )
    for field, array in _arrays(cell).items():
        if isinstance(array, QuantizedWeights):
            raise ValueError(
                f"{name}.{field} is quantized, but PyTorch's nn.{kind} holds floats. "
                "Use nnjax.dequantize first."
            )
        checks.dtype(f"{name}.{field}", checks.array(f"{name}.{field}", array), None)
        if "weights" in field and array.ndim != 2:
            raise ValueError(f"{name}.{field} has shape {array.shape}, but must be [out, in].")

    rows = shape_of(cell.recurrent_weights)[0]
    units, outputs = cell.units, cell.output_size
    projection = getattr(cell, "projection_weights", None)
    lacking = _other_options(cell)
    if cell.activation not in (torch_weights.ACTIVATIONS if kind == "RNN" else ("tanh",)):
        lacking.append(f"activation={cell.activation!r}")
    if kind == "LSTM" and rows == 3 * units:
        lacking.append("coupled input and forget gates (cifg)")
    if projection is not None and outputs >= units:
        lacking.append(f"a projection to {outputs} outputs, no fewer than its {units} units")
    if lacking:
        raise ValueError(f"{name} has {' and '.join(lacking)}, which PyTorch's nn.{kind} lacks.")
    return _Form(kind, units, None if projection is None else outputs, cell.activation)


def _other_options(cell: RNNParams | GRUParams | LSTMParams) -> list[str]:
    """Lists the cell's fields that PyTorch lacks and that change what the cell computes."""
    options = []
    for field in dataclasses.fields(cell):
        value = getattr(cell, field.name)
        if field.name in (*_KEYS, "activation") or value is None:
            continue
        if field.name == "projection_bias":  # init_lstm gives every projection one, of zeros
            if np.any(value):
                options.append("a projection_bias other than zeros")
        elif field.default is None:
            options.append(field.name)
        elif value != field.default:
            options.append(f"{field.name}={value!r}")
    return options
