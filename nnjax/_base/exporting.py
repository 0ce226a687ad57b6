"""What `.tflite` export and C export share: checking `fn`, and naming its inputs and outputs."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from nnjax._base import checks
from nnjax._base.pytree import same_structure
from nnjax._base.types import PyTree


def check_arguments(path: object, fn: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path, got {checks.describe(path)}.")
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {checks.describe(fn)}.")


def check_counts(inputs: int, outputs: int) -> None:
    if not inputs or not outputs:
        raise ValueError(
            f"fn must take and return at least one array, but takes {inputs} and returns {outputs}."
        )


def check_weights(jaxpr: ClosedJaxpr) -> None:
    """Refuses a function that closes over tracers, since a file needs the values of its weights."""
    if any(isinstance(value, jax.core.Tracer) for value in jaxpr.consts):
        raise TypeError("fn closes over a traced value. Call export outside jit, vmap and grad.")


def initial_value(name: str, value: object) -> np.ndarray:
    """Returns one leaf of the initial state as a NumPy array, in the dtype that JAX gives it."""
    array = checks.array(f"The initial {name}", value)
    if isinstance(array, jax.core.Tracer):
        raise TypeError("state is traced. Call export outside jit, vmap and grad.")
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))


def outputs_among(results: PyTree, state: PyTree) -> PyTree:
    """Returns the outputs from the `(outputs, state)` that a stateful function returned.

    The new state must have the structure, shapes and dtypes of `state`, the one that was passed in.
    """
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError(f"With a state, fn must return (outputs, state), got {_listed(results)}.")
    if not same_structure(results[1], state) or _listed(results[1]) != _listed(state):
        raise ValueError(
            f"fn returns the state {_listed(results[1])}, but must return it as it gets it: "
            f"{_listed(state)}."
        )
    return results[0]


def _listed(tree: PyTree) -> str:
    return str(checks.leaf_types(tree)).replace("'", "")


def example_type(name: str, example: object) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype that JAX would trace an example input with."""
    if not isinstance(example, jax.ShapeDtypeStruct):
        example = checks.array(f"The example input {name}", example)
    dtype = jax.dtypes.canonicalize_dtype(example.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(example.shape, dtype)


def input_names(fn: Callable[..., object], examples: Sequence[PyTree]) -> list[str]:
    """Names each leaf of the inputs after its parameter of `fn`, and its path in the pytree.

    For `fn(x, extra)`, the leaf `extra["gain"]` is named `extra_gain`.
    """
    try:
        arguments = inspect.signature(fn).bind(*examples).arguments
    except ValueError:  # it has no signature
        arguments = {"input": examples}
    except TypeError as error:
        raise TypeError(f"fn does not take {len(examples)} example inputs: {error}.") from None
    return _identifiers(
        f"{name}_{path}" if path else name
        for name, value in arguments.items()
        for path in _paths(value)
    )


def output_names(results: PyTree) -> list[str]:
    """Names each leaf of the results after its path in the pytree.

    A dict gives its keys. A tuple gives `output_0`, `output_1` and so on, and a lone array
    `output_0`.
    """
    return _identifiers(
        path if path[:1].isalpha() else f"output_{path or 0}" for path in _paths(results)
    )


def _paths(tree: PyTree) -> list[str]:
    leaves = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator="_") for path, _ in leaves]


def _identifiers(names: Iterable[str]) -> list[str]:
    """Makes the names distinct, and fit for LiteRT's signature runner to take as keywords."""
    unique: dict[str, None] = {}
    for name in names:
        name = re.sub(r"\W", "_", name)
        while name in unique or name == "self":
            name += "_"
        unique[name] = None
    return list(unique)
