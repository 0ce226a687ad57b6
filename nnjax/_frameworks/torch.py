"""PyTorch's recurrent modules, whose layout and gate order are ours."""

import copy
import sys
from typing import Any

from jax import Array

from nnjax._base import checks
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import Params
from nnjax._frameworks import common
from nnjax._frameworks.common import Framework, Layer

_TORCH = Framework(("torch.nn",), ("__call__", "forward", "permute_hidden"))
_CELLS = {"RNN": RNNParams, "GRU": GRUParams, "LSTM": LSTMParams}
_KINDS = (*_CELLS, *(f"{kind}Cell" for kind in _CELLS), "ModuleList")
_HINT = "Pass the recurrent modules alone or in a list, as before any quantizing or compiling."


def from_torch(module: Any) -> list[Any]:
    """Copies the weights of a PyTorch module into layers for `stack`.

    Pruned, normalized and parametrized weights are taken as they act in evaluation mode.
    `batch_first` and `dropout` belong to the call: `stack` needs `time_major=True` to
    match PyTorch's default layout.

    Args:
        module: An `nn.RNN`, `nn.GRU` or `nn.LSTM`, one of their cells, or a list or
            `nn.ModuleList` of these, in which each feeds the next.

    Returns:
        For each layer, a cell's parameters, or `(fw, bw)` if it is bidirectional.

    Raises:
        TypeError: If the module is of another class, or overrides `forward`.
        ValueError: If it has a forward hook that may change its result, or holds no values.
    """
    return _layers("module", module)


def _layers(name: str, module: Any) -> list[Layer]:
    kind = "ModuleList" if isinstance(module, list) else _TORCH.kind(name, module, _KINDS, _HINT)
    if kind == "ModuleList":
        layers = common.chain(name, module, _layers)
        if len({each.batch_first for each in module if hasattr(each, "batch_first")}) > 1:
            raise ValueError(
                f"The modules in {name} differ in batch_first, but a stack has one layout. "
                "Import them separately."
            )
        return layers
    cls, options = _CELLS[kind.removesuffix("Cell")], {}
    if cls is RNNParams:
        # nn.RNN reads its nonlinearity only when it is made, to set its mode.
        activation = module.mode[4:].lower() if kind == "RNN" else module.nonlinearity
        checks.choice(f"{name}.nonlinearity", activation, ("tanh", "relu"))
        options["activation"] = activation
    derived = _derived_weights(name, module)

    def array(key: str) -> Array | None:
        tensor = derived[key] if key in derived else getattr(module, key, None)
        return None if tensor is None else _array(f"{name}.{key}", tensor)

    def cell(suffix: str) -> Params:
        keys = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
        arrays: list[Any] = [array(key + suffix) for key in keys]
        projection = {"projection_weights": arrays.pop()}
        return common.cell(cls, *arrays, **(projection if cls is LSTMParams else options))

    if kind.endswith("Cell"):
        return [cell("")]
    return [
        (cell(f"_l{i}"), cell(f"_l{i}_reverse")) if module.bidirectional else cell(f"_l{i}")
        for i in range(module.num_layers)
    ]


def _derived_weights(name: str, module: Any) -> dict[str, Any]:
    """Computes, without changing the module, the weights that it makes from other tensors.

    The attribute that a hook sets is stale after an optimizer's step or `load_state_dict`.
    """
    weights = {
        key: copy.deepcopy(parametrization).eval()()
        for key, parametrization in getattr(module, "parametrizations", {}).items()
    }
    for hook in *module._forward_pre_hooks.values(), *module._forward_hooks.values():
        if _is(hook, "prune", "BasePruningMethod"):
            weights[hook._tensor_name] = hook.apply_mask(module)
        elif _is(hook, "weight_norm", "WeightNorm"):
            weights[hook.name] = hook.compute_weight(module)
        elif _is(hook, "spectral_norm", "SpectralNorm"):
            weights[hook.name] = hook.compute_weight(module, do_power_iteration=False)
        else:
            raise ValueError(
                f"{name} has the forward hook {getattr(hook, '__name__', hook)}, which may "
                "change what it computes. Remove the hook first."
            )
    return weights


def _is(hook: object, utility: str, cls: str) -> bool:
    return isinstance(hook, getattr(sys.modules.get(f"torch.nn.utils.{utility}"), cls, ()))


def _array(name: str, tensor: Any) -> Array:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values. Load the weights first.")
    try:
        if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type of its own
            return _array(name, tensor.float()).astype("bfloat16")
        values = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a plain dense tensor of floats, got {common.describe(tensor)} "
            f"of {tensor.dtype} with layout {tensor.layout}."
        ) from error
    return common.copied(name, values)
