"""Imports PyTorch's recurrent modules. Their weight layout and gate order are the same as ours."""

import copy
import re
import sys
from collections.abc import Mapping
from typing import Any, Literal

from jax import Array

from nnjax._base import checks
from nnjax._frameworks import common, torch_weights
from nnjax._frameworks.common import Framework, Imported, Module
from nnjax._frameworks.torch_weights import ACTIVATIONS, CLASSES, Tensor

_TORCH = Framework(("torch.nn",), ("__call__", "forward", "permute_hidden"))
_KINDS = (*CLASSES, *(f"{kind}Cell" for kind in CLASSES), "ModuleList")
_HINT = (
    "Pass a state dict, or the recurrent modules alone or in a list, as before any quantizing "
    "or torch.compile."
)


def from_torch(
    module: Module, *, prefix: str = "", activation: Literal["tanh", "relu"] | None = None
) -> list[Any]:
    """Copies the weights of a PyTorch module or state dict into layers for `stack`.

    A module's pruned, normalized and parametrized weights are copied with the values that they
    have in evaluation mode. `batch_first` and `dropout` are not copied, since in nnjax they belong
    to the call: `stack` needs `time_major=True` to match PyTorch's default layout.

    Args:
        module: An `nn.RNN`, `nn.GRU` or `nn.LSTM`, one of their cells, or a list or
            `nn.ModuleList` of these, in which each feeds the next. They may be TorchScript.
            Or a state dict, whose keys and shapes tell the kind, the layers, the directions,
            the projection and the biases. With NumPy arrays for values, it needs no PyTorch.
        prefix: Where the recurrent module is in a whole model's state dict: `"encoder.lstm."`.
        activation: The `nonlinearity` of an `nn.RNN` or `nn.RNNCell`. It is required for their
            state dicts, which do not record it.

    Returns:
        For each layer, a cell's parameters, or `(fw, bw)` if it is bidirectional.

    Raises:
        TypeError: If the module is of another class, or overrides `forward`.
        ValueError: If it has a forward hook that may change its result, or holds no values;
            if the keys and shapes under `prefix` are not those of one recurrent module; or if
            they are an `nn.RNN`'s, and `activation` is not given.
    """
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {checks.describe(prefix)}.")
    if isinstance(module, Mapping):
        return torch_weights.from_state_dict("state_dict", module, prefix, activation)
    if prefix or activation not in (None, "tanh"):
        raise TypeError(
            f"prefix and activation are for a state dict, but module is {common.describe(module)}. "
            "Pass its state_dict(), or the recurrent module without them."
        )
    return _layers("module", module).layers


def _layers(name: str, module: Module) -> Imported:
    if isinstance(module, list):
        return _chain(name, module)
    if isinstance(module, getattr(sys.modules.get("torch.jit"), "ScriptModule", ())):
        return _script_layers(name, module)
    kind = _TORCH.kind(name, module, _KINDS, _HINT)
    if kind == "ModuleList":
        return _chain(name, list(module))
    activation = _activation(name, module, kind)
    derived = _derived_weights(name, module)

    def array(key: str) -> Array | None:
        tensor = derived[key] if key in derived else getattr(module, key, None)
        return None if tensor is None else torch_weights.to_array(f"{name}.{key}", tensor)

    if kind.endswith("Cell"):
        suffixes = torch_weights.CELL_SUFFIXES
    else:
        suffixes = torch_weights.layer_suffixes(module.num_layers, module.bidirectional)
    layers = torch_weights.assemble(kind.removesuffix("Cell"), suffixes, array, activation)
    return Imported(layers, _time_major(module))


def _chain(name: str, modules: list[Module]) -> Imported:
    return common.chain(name, modules, _layers, "batch_first")


def _time_major(module: Module) -> bool | None:
    return not module.batch_first if hasattr(module, "batch_first") else None


def _script_layers(name: str, module: Module) -> Imported:
    """Imports a TorchScript module from what it keeps: its class's name and its state dict."""
    origin = re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", module._c.qualified_name)
    package, _, kind = origin.rpartition(".")
    if not package.startswith("torch.nn.modules.") or kind not in _KINDS:
        raise TypeError(
            f"{name} is TorchScript of {origin}, but must be of one of {', '.join(_KINDS)} from "
            "torch.nn. Pass its recurrent submodule, or its state_dict() with a prefix."
        )
    if kind == "ModuleList":
        return _chain(name, list(module.children()))
    if not (state_dict := module.state_dict() | _derived_weights(name, module)):
        raise ValueError(f"{name} is frozen, so it has no parameters. Import it before freezing.")
    activation = _activation(name, module, kind)
    layers = torch_weights.from_state_dict(f"{name}.state_dict()", state_dict, "", activation)
    return Imported(layers, _time_major(module))


def _activation(name: str, module: Module, kind: str) -> str:
    if not kind.startswith("RNN"):
        return "tanh"
    if not hasattr(module, "nonlinearity"):  # a traced module keeps only its operations
        if "forward" not in module._c._method_names():
            raise ValueError(
                f"{name} did not run when it was traced, so its nonlinearity is unknown. "
                "Pass its state_dict() and the activation."
            )
        return "relu" if re.search(r"aten::(rnn_)?relu", str(module.inlined_graph)) else "tanh"
    # nn.RNN reads its nonlinearity only when it is made, to set its mode.
    activation = module.mode[4:].lower() if kind == "RNN" else module.nonlinearity
    checks.choice(f"{name}.nonlinearity", activation, ACTIVATIONS)
    return activation


def _derived_weights(name: str, module: Module) -> dict[str, Tensor]:
    """Computes the pruned, normalized and parametrized weights, without changing the module.

    A hook also stores its result in an attribute, but that is stale after an optimizer's step or
    `load_state_dict`.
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
    """Returns whether `hook` is an instance of `torch.nn.utils.<utility>.<cls>`."""
    return isinstance(hook, getattr(sys.modules.get(f"torch.nn.utils.{utility}"), cls, ()))
