"""PyTorch's names for recurrent weights, and how to work out a module from its state dict."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jax import Array

from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import Params
from nnjax._frameworks import common
from nnjax._frameworks.common import Layer

CLASSES = {"RNN": RNNParams, "GRU": GRUParams, "LSTM": LSTMParams}
ACTIVATIONS = "tanh", "relu"  # those of nn.RNN; nn.GRU and nn.LSTM always use tanh

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
_KEY = re.compile(rf"(?P<name>{'|'.join(_NAMES)})(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?")

# A `torch.Tensor`, or an array in its place. PyTorch is not imported, so its class is unknown here.
Tensor: TypeAlias = Any

# The endings of the keys for each layer and direction, such as `[("_l0", "_l0_reverse")]`.
Suffixes = list[tuple[str, ...]]
CELL_SUFFIXES: Suffixes = [("",)]


def layer_suffixes(count: int, bidirectional: bool) -> Suffixes:
    return [(f"_l{i}", f"_l{i}_reverse") if bidirectional else (f"_l{i}",) for i in range(count)]


def assemble(
    kind: str, suffixes: Suffixes, array: Callable[[str], Array | None], activation: str
) -> list[Layer]:
    """Builds the layers. `array(key)` returns the weights under a key, or None if it is absent."""

    def cell(suffix: str) -> Params:
        arrays: list[Any] = [array(name + suffix) for name in _NAMES]
        projection = arrays.pop()
        fields = {"projection_weights": projection} if kind == "LSTM" else {}
        return common.cell(CLASSES[kind], *arrays, activation=activation, **fields)

    return [(cell(s[0]), cell(s[1])) if len(s) == 2 else cell(s[0]) for s in suffixes]


def from_state_dict(
    name: str, state_dict: Mapping[str, Tensor], prefix: str, activation: str | None
) -> list[Layer]:
    """Returns the layers of the recurrent module whose keys start with `prefix`."""
    if prefix and not prefix.endswith("."):
        prefix += "."
    tensors = _under(name, {str(key): value for key, value in state_dict.items()}, prefix)
    suffixes = _suffixes(name, list(tensors), prefix)
    arrays = {key: to_array(f"{name}[{prefix + key!r}]", value) for key, value in tensors.items()}
    kind = _kind(name, {key: array.shape for key, array in arrays.items()}, prefix, suffixes)
    if kind == "RNN" and activation is None:
        raise ValueError(
            f"{name} holds the weights of an nn.RNN or nn.RNNCell, but does not record its "
            "nonlinearity. Pass activation='tanh', which is PyTorch's default, or "
            "activation='relu'."
        )
    if kind != "RNN" and activation not in (None, "tanh"):
        raise ValueError(
            f"activation is {activation!r}, but {name} holds the weights of an nn.{kind}, "
            "which always uses tanh. Only an nn.RNN has a choice."
        )
    return assemble(kind, suffixes, arrays.get, activation or "tanh")


def _under(name: str, state_dict: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Returns the entries under `prefix`, with the prefix removed from their keys."""
    found = {
        key[: match.start()].removesuffix("parametrizations."): None
        for key in state_dict
        if (match := re.search(rf"(?<![^.]){_KEY.pattern}", key))
    }
    if not found:
        raise ValueError(
            f"{name} has no recurrent weights, such as 'weight_ih_l0', under any prefix. Its "
            f"first keys are {list(state_dict)[:5]}. Of a checkpoint, pass the entry that "
            "holds the state dict."
        )
    if prefix not in found:
        raise ValueError(
            f"prefix is {prefix!r}, but {name} has recurrent weights only under "
            f"{', '.join(map(repr, found))}. Pass one of these as prefix."
        )
    return {key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)}


def _suffixes(name: str, keys: list[str], prefix: str) -> Suffixes:
    """Finds the layers and directions, and checks that the keys are exactly one module's."""
    if unknown := [prefix + key for key in keys if not _KEY.fullmatch(key)]:
        raise ValueError(
            f"{name} has the keys {unknown}, which no plain recurrent module has, so what it "
            "computes is unknown. For pruned, normalized or parametrized weights, pass the "
            "module itself. Leave out keys that play no part in the recurrence."
        )
    matches = [match for key in keys if (match := _KEY.fullmatch(key))]
    layers = {match["layer"] for match in matches}
    if layers == {None}:
        suffixes = CELL_SUFFIXES
    elif None in layers:
        raise ValueError(
            f"{name} is ambiguous: under the prefix {prefix!r} it has both a cell's keys, as "
            "'weight_ih', and a layer's, as 'weight_ih_l0'. Pass the two apart."
        )
    else:
        suffixes = layer_suffixes(len(layers), any(match["reverse"] for match in matches))
    names = {"weight_ih", "weight_hh", *(match["name"] for match in matches)}
    if names & {"bias_ih", "bias_hh"}:
        names |= {"bias_ih", "bias_hh"}
    needed = [each + suffix for layer in suffixes for suffix in layer for each in sorted(names)]
    if missing := [prefix + key for key in needed if key not in keys]:
        raise ValueError(f"{name} lacks the keys {missing}, which its other keys call for.")
    return suffixes


def _kind(name: str, shapes: dict[str, tuple[int, ...]], prefix: str, suffixes: Suffixes) -> str:
    """Returns "RNN", "GRU" or "LSTM", by the first cell's number of gates. Checks every shape."""

    def misshapen(key: str, need: str) -> ValueError:
        return ValueError(f"{name}[{prefix + key!r}] has shape {shapes[key]}, but must {need}.")

    for key, shape in shapes.items():
        if key.startswith("weight") and len(shape) != 2:
            raise misshapen(key, "be a matrix")
    first = suffixes[0][0]
    rows, outputs = shapes[f"weight_hh{first}"]
    inputs = shapes[f"weight_ih{first}"][1]
    projection = shapes.get(f"weight_hr{first}")
    units = projection[1] if projection else outputs
    kind = next((kind for kind, gates in _GATES.items() if rows == gates * units), None)
    if kind is None or (projection and kind != "LSTM"):
        raise misshapen(
            f"weight_hh{first}",
            "have 1 (RNN), 3 (GRU) or 4 (LSTM) rows for each of its columns, or 4 for each "
            f"column of a projected LSTM's {prefix}weight_hr{first}",
        )
    for layer in suffixes:
        needed = (rows, inputs), (rows, outputs), (rows,), (rows,), (outputs, units)
        for suffix in layer:
            for each, shape in zip(_NAMES, needed, strict=True):
                if shapes.get(each + suffix, shape) != shape:
                    raise misshapen(each + suffix, f"be {shape} in an nn.{kind} of {units} units")
        inputs = len(layer) * outputs
    return kind


def to_array(name: str, tensor: Tensor) -> Array:
    """Copies a PyTorch tensor, or an array, into a JAX array."""
    if not hasattr(tensor, "is_meta"):
        return common.copied(name, tensor)
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values. Load the weights first.")
    try:
        if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type of its own
            return to_array(name, tensor.float()).astype("bfloat16")
        values = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a plain dense tensor of floats, got {common.describe(tensor)} "
            f"of {tensor.dtype} with layout {tensor.layout}."
        ) from error
    return common.copied(name, values)
