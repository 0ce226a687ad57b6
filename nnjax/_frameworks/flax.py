"""Imports the recurrent modules of Flax's linen and nnx. Their gate order is the same as ours."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base.types import PyTree
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import Params
from nnjax._frameworks import common
from nnjax._frameworks.common import Framework, Imported, Module
from nnjax._numerics.activations import Activation

_FLAX = Framework(("flax.linen", "flax.nnx"), ("__call__", "initialize_carry"))
_CELLS = {
    "SimpleCell": RNNParams,
    "GRUCell": GRUParams,
    "LSTMCell": LSTMParams,
    "OptimizedLSTMCell": LSTMParams,
}
_KINDS = (*_CELLS, "RNN", "Bidirectional", "Sequential", "List")
_SIGMOIDS: dict[Callable[..., object], Activation] = {
    jax.nn.sigmoid: "sigmoid",
    jax.lax.logistic: "sigmoid",
}
_ACTIVATIONS: dict[Callable[..., object], Activation] = {
    jnp.tanh: "tanh",
    jax.lax.tanh: "tanh",
    **_SIGMOIDS,
    jax.nn.relu: "relu",
    jax.nn.relu6: "relu6",
    jax.nn.hard_tanh: "relu1",
    jax.nn.identity: "identity",
}

# The names of a linen cell's dense layers: on the input, on the state, and those with a bias.
_LINEN = {
    RNNParams: (["i"], ["h"], ["i"]),
    GRUParams: (["ir", "iz", "in"], ["hr", "hz", "hn"], ["ir", "iz", "in", "hn"]),
    LSTMParams: (["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"], ["hi", "hf", "hg", "ho"]),
}

Dense = tuple[Array, Array | None]  # a kernel, [in, out], and its bias


def from_flax(module: Module, variables: PyTree = None) -> list[Any]:
    """Copies the weights of a Flax module, linen or nnx, into layers for `stack`.

    It works on traced weights too, under `jit` and `grad`. `time_major`, `return_carry` and the
    computation's `dtype` are not copied, since in nnjax they belong to the call.

    An LSTM's carry is `(c, h)` in Flax. Unpack it, and pass `LSTMState(h=h, c=c)` as the state.

    Args:
        module: A `SimpleCell`, `GRUCell`, `LSTMCell` or `OptimizedLSTMCell`, an `RNN` or
            `Bidirectional` of them, or a list or `Sequential` in which each feeds the next.
        variables: For a linen module that is not bound, what its `init` returns or the
            `"params"` in that. For a list, a list with an entry for each module.

    Returns:
        For each layer, a cell's parameters, or `(fw, bw)` if it is bidirectional.

    Raises:
        TypeError: If a module is of another class or overrides `__call__`, or if
            `variables` is missing for linen or given for nnx.
        ValueError: If the variables are not the module's, or it has an option that `stack`
            cannot reproduce, such as `reverse`, `merge_fn` or an activation that nnjax lacks.
    """
    return _layers("module", _bound("variables", module, variables)).layers


def _is_linen(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("flax.linen"), "Module", ()))


def _bound(name: str, module: Module, variables: PyTree) -> Module:
    """Binds each linen module to its variables.

    Linen can then find each cell's weights itself, even those of a cell that is used twice.
    """
    if variables is None:
        return module
    if isinstance(module, list):
        if not isinstance(variables, list | tuple) or len(variables) != len(module):
            raise TypeError(
                f"{name} must be a list with an entry for each of {len(module)} modules, "
                f"got {common.describe(variables)}."
            )
        return [_bound(f"{name}[{i}]", each, variables[i]) for i, each in enumerate(module)]
    if not _is_linen(module):
        _FLAX.kind("module", module, _KINDS)
        raise TypeError(f"{name} must be None for an nnx module, which holds its own weights.")
    if not isinstance(variables, Mapping):
        raise TypeError(f"{name} must be what init returns, got {common.describe(variables)}.")
    return module.bind({"params": variables.get("params", variables)})


def _layers(name: str, module: Module) -> Imported:
    hint = "Pass the recurrent modules alone or in a list."
    kind = "List" if isinstance(module, list) else _FLAX.kind(name, module, _KINDS, hint)
    if kind == "List":
        return common.chain(name, module, _layers, "time_major")
    if kind == "Sequential":
        return common.chain(f"{name}.layers", module.layers, _layers, "time_major")
    if kind == "Bidirectional":
        return Imported([_pair(name, module)], bool(module.time_major))
    if kind in _CELLS:
        return Imported([_cell(name, module)])
    if module.reverse:
        raise ValueError(
            f"{name}.reverse is True, but stack runs a one-way layer forward. Import its "
            "cell, and run that with reverse=True in nnjax.lstm, gru or rnn."
        )
    return Imported([_cell(f"{name}.cell", module.cell)], bool(module.time_major))


def _pair(name: str, module: Module) -> tuple[Params, Params]:
    package = sys.modules["flax.linen" if _is_linen(module) else "flax.nnx"]
    if module.merge_fn is not package.Bidirectional.merge_fn:
        raise ValueError(
            f"{name}.merge_fn is not the default, but stack concatenates. Import the cells of "
            "forward_rnn and backward_rnn, run them in nnjax.bidirectional with "
            "merge_outputs=False, and merge the outputs yourself."
        )

    def direction(key: str) -> Params:
        rnn = getattr(module, key)  # Bidirectional overrides the RNN's reverse and keep_order.
        _FLAX.kind(f"{name}.{key}", rnn, ("RNN",))
        return _cell(f"{name}.{key}.cell", rnn.cell)

    return direction("forward_rnn"), direction("backward_rnn")


def _cell(name: str, cell: Module) -> Params:
    kind = _FLAX.kind(name, cell, tuple(_CELLS), "nnjax has no such cell.")
    cls = _CELLS[kind]
    activation = common.activation(f"{name}.activation_fn", cell.activation_fn, _ACTIVATIONS)
    if cls is not RNNParams:
        common.activation(f"{name}.gate_fn", cell.gate_fn, _SIGMOIDS)
    if cell.carry_init not in (None, jax.nn.initializers.zeros):
        raise ValueError(
            f"{name}.carry_init is not the default, but nnjax starts from zeros. Import the "
            "cell without it, and pass the first carry as the state."
        )

    if _is_linen(cell):
        inputs, hiddens, biased = _LINEN[cls]
        dense = {key: _linen_dense(name, cell, key, key in biased) for key in inputs + hiddens}
    else:
        inputs, hiddens = ["dense_i"], ["dense_h"]
        if kind == "LSTMCell":
            inputs, hiddens = ["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]
        dense = {key: _nnx_dense(f"{name}.{key}", getattr(cell, key)) for key in inputs + hiddens}
    w, input_bias = _joined([dense[key] for key in inputs])
    r, recurrent_bias = _joined([dense[key] for key in hiddens])
    if cls is RNNParams and cell.residual:
        r += jnp.eye(len(r), dtype=r.dtype)  # R·h + h is (R + I)·h
    return common.cell(cls, w.T, r.T, input_bias, recurrent_bias, activation=activation)


def _linen_dense(name: str, cell: Module, key: str, biased: bool) -> Dense:
    if cell.scope is None:
        raise TypeError(f"{name} is a linen module, which needs variables: pass what init returns.")
    unbox = sys.modules["flax.core.meta"].unbox
    path = "/".join((*cell.path, key))

    def find(leaf: str) -> object:
        try:
            return unbox(cell.variables["params"][key][leaf])
        except (LookupError, TypeError):
            raise ValueError(
                f"variables has no {path}/{leaf}, which {name} needs. Pass the part of "
                "the variables that belongs to this module."
            ) from None

    kernel = find("kernel")
    bias = find("bias") if biased else None
    return _dense(f"{path} of {name}", cell.features, kernel, bias)


def _nnx_dense(name: str, linear: Module) -> Dense:
    _FLAX.kind(name, linear, ("Linear",))
    defaults = {
        "dot_general": jax.lax.dot_general,
        "promote_dtype": sys.modules["flax.nnx.nn.dtypes"].promote_dtype,
    }
    for option, default in defaults.items():
        if getattr(linear, option) is not default:
            raise ValueError(
                f"{name}.{option} is not the default, so what it computes is unknown. Import "
                "the cell without it, and use nnjax.with_policy or nnjax.quantize."
            )
    variable = sys.modules["flax.nnx"].Variable
    kernel, bias = (
        v.get_value() if isinstance(v, variable) else v for v in (linear.kernel, linear.bias)
    )
    return _dense(name, linear.out_features, kernel, bias)


def _dense(name: str, features: int, kernel: object, bias: object) -> Dense:
    kernel = common.copied(f"the kernel in {name}", kernel)
    if kernel.shape[1:] != (features,):
        raise ValueError(
            f"The kernel in {name} has shape {kernel.shape}, but must be [inputs, {features}]: "
            "one cell's weights, not stacked by vmap, variable_axes or state_axes."
        )
    return kernel, None if bias is None else common.copied(f"the bias in {name}", bias)


def _joined(gates: Sequence[Dense]) -> Dense:
    """Concatenates the gates' kernels and biases, with zeros for a gate that has no bias."""
    kernel = jnp.concatenate([k for k, _ in gates], axis=1)
    if all(b is None for _, b in gates):
        return kernel, None
    biases = [jnp.zeros(k.shape[1], k.dtype) if b is None else b for k, b in gates]
    return kernel, jnp.concatenate(biases)
