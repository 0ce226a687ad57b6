"""From a JAX function to a `.tflite` file.

`marks` traces the function with nnjax's operators left whole. `lowering` walks the result,
computes what depends on no input, and rewrites the rest by `rules` until only TFLite's own
operators remain. `flatten` makes a file's graphs of those.
"""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from nnjax._base import checks, files
from nnjax.tflite._export import flatten, marks
from nnjax.tflite._export.lowering import Lowering
from nnjax.tflite._export.nodes import Region, Value, shape_checks
from nnjax.tflite._format import writer
from nnjax.tflite._format.schema import schema


def export(path: str | os.PathLike[str], fn: Callable[..., Any], *example_inputs: Any) -> None:
    """Writes a JAX function as a `.tflite` file that stock LiteRT runs.

    RNN and LSTM sequences become TFLite's fused operators, and quantized parameters their
    hybrid forms. Other sequences become WHILE loops. The file keeps no state between
    invocations.

    Args:
        path: The file. It is written atomically.
        fn: A function of the inputs alone. The arrays that it closes over are the weights.
        *example_inputs: Pytrees of arrays or `jax.ShapeDtypeStruct`s, which fix the shapes.
            Inputs and outputs are in pytree order. The signature, `serving_default`, names
            them after `fn`'s parameters and the keys and fields of its result.

    Raises:
        ValueError: `fn` uses what cannot be exported, all of which is listed with its
            source lines. No file is written.

    Warns:
        UserWarning: An RNN or LSTM became a loop, for the cause that is named.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path, got {checks.describe(path)}.")
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {checks.describe(fn)}.")
    schema()
    input_names = _input_names(fn, example_inputs)
    leaves, structure = jax.tree.flatten(example_inputs)
    examples = jax.tree.unflatten(structure, map(_type_of, input_names, leaves))
    jaxpr, results = marks.trace(fn, *examples)
    output_names = _output_names(results)
    if not input_names or not output_names:
        raise ValueError(
            f"fn must take and return at least one array, but takes {len(input_names)} "
            f"and returns {len(output_names)}."
        )

    lowering = Lowering()
    inputs = [Value.like(example) for example in jax.tree.leaves(examples)]
    checks_first = [check for value in inputs for check in shape_checks(value)]
    main = Region.of(inputs, lowering.run(jaxpr, inputs))._replace(checks=checks_first)
    for name, tensor in zip(input_names + output_names, main.inputs + main.outputs, strict=True):
        lowering.check_port(name, tensor)
    if lowering.problems:
        heading = f"Cannot export {os.fspath(path)}: the function uses what has no TFLite form:"
        raise ValueError("\n  ".join([heading, *lowering.problems.lines()]))
    for message in lowering.warnings.lines():
        warnings.warn(message, stacklevel=2)
    files.write_atomically(path, writer.serialize(flatten.to_file(main, input_names, output_names)))


def _type_of(name: str, example: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(example, jax.ShapeDtypeStruct):
        example = checks.array(f"The example input {name}", example)
    if not all(isinstance(size, int) for size in example.shape):
        raise ValueError(f"The example input {name} has shape {example.shape}, but must be static.")
    dtype = jax.dtypes.canonicalize_dtype(example.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(example.shape, dtype)


def _input_names(fn: Callable[..., Any], examples: Sequence[Any]) -> list[str]:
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


def _output_names(results: Any) -> list[str]:
    return _identifiers(
        path if path[:1].isalpha() else f"output_{path or 0}" for path in _paths(results)
    )


def _paths(tree: Any) -> list[str]:
    leaves = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator="_") for path, _ in leaves]


def _identifiers(names: Iterable[str]) -> list[str]:
    """Distinct names that LiteRT's signature runner can take as keywords."""
    unique: dict[str, None] = {}
    for name in names:
        name = re.sub(r"\W", "_", name)
        while name in unique or name == "self":
            name += "_"
        unique[name] = None
    return list(unique)
