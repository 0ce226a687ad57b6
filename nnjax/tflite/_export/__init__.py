"""From a JAX function to a `.tflite` file.

`marks` traces the function with nnjax's operators left whole. `lowering` walks the result,
computes what depends on no input, and rewrites the rest by `rules` until only TFLite's own
operators remain. `flatten` makes a file's graphs of those, and `streams` keeps a state in them.
"""

import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax._base import checks, files
from nnjax._base.pytree import same_structure
from nnjax.tflite._export import flatten, marks, sizes, streams
from nnjax.tflite._export.lowering import Lowering
from nnjax.tflite._export.nodes import Value, shape_checks
from nnjax.tflite._format import writer
from nnjax.tflite._format.graph import File, FileSignature
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets import micro
from nnjax.tflite._targets.micro import TARGETS, Target
from nnjax.tflite._targets.substitutes import for_micro


def export(
    path: str | os.PathLike[str],
    fn: Callable[..., Any],
    *example_inputs: Any,
    state: Any = None,
    target: Target = "litert",
) -> None:
    """Writes a JAX function as a `.tflite` file that stock LiteRT or TFLite Micro runs.

    RNN and LSTM sequences become TFLite's fused operators where the target computes those
    rightly, and quantized parameters their hybrid forms. Other sequences become WHILE loops.

    Args:
        path: The file. It is written atomically.
        fn: A function of the inputs alone. The arrays that it closes over are the weights.
        *example_inputs: Pytrees of arrays or `jax.ShapeDtypeStruct`s, which fix the shapes.
            For LiteRT, a size from `jax.export.symbolic_shape` stays open.
            Inputs and outputs are in pytree order. The signature, `serving_default`, names
            them after `fn`'s parameters and the keys and fields of its result.
        state: A pytree of initial values. With it, `fn(*inputs, state)` returns
            `(outputs, state)`, and the file keeps the state between invocations.
        target: `"litert"`, or `"micro"` for TFLite Micro.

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
    checks.choice("target", target, TARGETS)
    schema()
    try:
        file, notes = to_file(fn, example_inputs, state, target)
    except Unexportable as error:
        listed = error.listed("the function", target)
        raise ValueError(f"Cannot export {os.fspath(path)}: {listed}") from None
    for message in notes:
        warnings.warn(message, stacklevel=2)
    files.write_atomically(path, writer.serialize(file))


class Unexportable(Exception):
    """Its arguments name the causes."""

    def listed(self, subject: str, target: Target) -> str:
        lack = "TFLite Micro cannot run" if target == "micro" else "has no TFLite form"
        return "\n  ".join([f"{subject} uses what {lack}:", *self.args])


class Names(NamedTuple):
    inputs: list[str]  # and then those of the state
    outputs: list[str]


def to_file(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    state: Any,
    target: Target,
    fuses: bool = True,
    *,
    given_names: Names | None = None,
) -> tuple[File, list[str]]:
    """Returns the warnings too."""
    arguments = tuple(examples) if state is None else (*examples, state)
    names = given_names.inputs if given_names else _input_names(fn, arguments)
    count = len(jax.tree.leaves(examples))
    leaves, structure = jax.tree.flatten(arguments)
    initial = [*map(_initial, names[count:], leaves[count:])]
    types = [*map(_type_of, names, [*leaves[:count], *initial])]
    if target == "micro" and sizes.is_open(*(size for t in types for size in t.shape)):
        raise Unexportable("an open size: give the example inputs static shapes")
    typed_arguments = jax.tree.unflatten(structure, types)
    jaxpr, results = marks.trace(fn, *typed_arguments)
    results = results if state is None else _outputs(results, typed_arguments[-1])
    output_names = given_names.outputs if given_names else _output_names(results)
    if not count or not output_names:
        raise ValueError(
            f"fn must take and return at least one array, but takes {count} "
            f"and returns {len(output_names)}."
        )

    inputs = [Value.like(example) for example in types[:count]]
    new_lowering = functools.partial(Lowering, target, fuses=fuses)
    lowering, main, positions = streams.lower(new_lowering, jaxpr, inputs, initial)
    if target == "litert":
        main = main._replace(checks=[check for value in inputs for check in shape_checks(value)])
    kept = {names[count + i]: initial[i] for i in positions}
    all_names = [*names[:count], *kept, *output_names, *(f"{name}/next" for name in kept)]
    outputs = main.outputs[: len(output_names)]
    for name, tensor in zip(names + output_names, [*map(Value.like, types), *outputs], strict=True):
        lowering.check_port(name, tensor)
    if lowering.problems:
        raise Unexportable(*lowering.problems.lines())

    file, sources = flatten.to_file(main, all_names)
    if target == "micro":
        file = for_micro(file)
        for g, op in operators_of(file):
            for problem in micro.problems(op, file.graphs[g]):
                lowering.problems.add(problem, sources.get(id(op), ()))
    if lowering.problems:
        raise Unexportable(*lowering.problems.lines())
    file = streams.in_resources(pruned(file) if target == "micro" else file, kept)
    signature = FileSignature(
        0,
        dict(zip(names, file.graphs[0].inputs, strict=False)),
        dict(zip(output_names, file.graphs[0].outputs, strict=True)),
    )
    return file._replace(signatures={"serving_default": signature}), [*lowering.warnings.lines()]


def _initial(name: str, value: Any) -> np.ndarray:
    array = checks.array(f"The initial {name}", value)
    if isinstance(array, jax.core.Tracer):
        raise TypeError("state is traced. Call export outside jit, vmap and grad.")
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))


def _outputs(results: Any, state: Any) -> Any:
    """Checks that the state comes back as it went in."""
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError(f"With a state, fn must return (outputs, state), got {_listed(results)}.")
    if not same_structure(results[1], state) or _listed(results[1]) != _listed(state):
        raise ValueError(
            f"fn returns the state {_listed(results[1])}, but must return it as it gets it: "
            f"{_listed(state)}."
        )
    return results[0]


def _listed(tree: Any) -> str:
    return str(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", tree)).replace("'", "")


def _type_of(name: str, example: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(example, jax.ShapeDtypeStruct):
        example = checks.array(f"The example input {name}", example)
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
