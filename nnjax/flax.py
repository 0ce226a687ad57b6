"""Helpers that keep nnjax's layers inside Flax modules and checkpoints.

Importing this module registers the parameter classes with `flax.serialization`. A layer is stored
as a dict of its arrays. Its static options are not stored, and come from the target that it is
restored into.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax
from flax import serialization

import nnjax
from nnjax._base.types import PyTree

if TYPE_CHECKING:
    from flax import linen

    from nnjax._frameworks.nnx import Layers

__all__ = ["linen_param", "nnx_param"]

T = TypeVar("T")


def linen_param(
    module: "linen.Module", name: str, init: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Declares layers in a linen module, as `module.param` does, but stores them as dicts.

    Flax's `path_aware_map` and `flatten_dict` only look inside dicts, so this lets them reach
    each array.

        lstm = nnjax.flax.linen_param(self, "lstm", nnjax.init_lstm, 3, 8)

    Args:
        module: The module that owns the layers, in its `setup` or compact method.
        name: The layers' name in the `"params"` collection.
        init: Returns a layer, or any pytree of layers, from a PRNG key and the arguments.
        *args: Passed to `init`.
        **kwargs: Passed to `init`.

    Returns:
        Layers with the structure that `init` returns, which hold the module's current arrays.
    """

    def draw(key: jax.Array) -> T:
        return init(key, *args, **kwargs)

    stored = module.param(name, lambda key: serialization.to_state_dict(draw(key)))
    target = jax.eval_shape(lambda: draw(jax.random.key(0)))
    return serialization.from_state_dict(target, stored, name)


def nnx_param(layers: T) -> "Layers[T]":
    """Wraps layers so that an nnx module can train them. Read them with `[...]`, like a Param.

        self.lstm = nnjax.flax.nnx_param(nnjax.init_lstm(rngs.params(), 3, 8))
        y, state = nnjax.lstm(self.lstm[...], x)

    Args:
        layers: A layer, or any pytree of layers, such as the list that `stack` takes.

    Returns:
        An nnx module with an `nnx.Param` for each float array. Integers and `QuantizedWeights`
        are in plain `nnx.Variable`s, which are saved but not trained.
    """
    # Imported here, because with a Flax that is older than JAX, linen may work while nnx is broken.
    from nnjax._frameworks.nnx import Layers

    return Layers(layers)


def _weights(params: PyTree) -> dict[str, PyTree]:
    """Returns the fields of a layer or `QuantizedWeights` that are neither static nor None."""
    children = jax.tree.leaves_with_path(params, is_leaf=lambda node: node is not params)
    return {key.name: child for (key,), child in children if child is not None}


def _to_state_dict(params: PyTree) -> dict[str, PyTree]:
    return serialization.to_state_dict(_weights(params))


def _from_state_dict(params: PyTree, state: PyTree) -> PyTree:
    weights = _weights(params)
    needed, stored = _outline(_to_state_dict(params)), _outline(state)
    if stored != needed:
        raise ValueError(
            f"The state at {serialization.current_path()} holds {stored}, but the target's "
            f"{type(params).__name__} needs {needed}. Build the target with the options, and "
            "the quantization, of the layer that was saved."
        )
    return dataclasses.replace(params, **serialization.from_state_dict(weights, state))


def _outline(state: object) -> str:
    """Lists the keys of a state dict at every depth, as in `{a: {scale, values}, b}`."""
    if not isinstance(state, Mapping):
        return "an array"
    keys = (f"{k}: {_outline(v)}" if isinstance(v, Mapping) else k for k, v in state.items())
    return "{" + ", ".join(sorted(keys)) + "}"


def _register(cls: type[object]) -> None:
    serialization.register_serialization_state(cls, _to_state_dict, _from_state_dict, override=True)
    for subclass in cls.__subclasses__():
        _register(subclass)


for _name in nnjax.__all__:
    if isinstance(_value := getattr(nnjax, _name), type) and dataclasses.is_dataclass(_value):
        _register(_value)
