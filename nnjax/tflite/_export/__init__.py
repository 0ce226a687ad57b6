"""Exporting a JAX function as a `.tflite` file.

`marks` traces the function, and keeps each call of an nnjax operator as one equation. `lowering`
walks that jaxpr, folds its constants, and rewrites the other equations by `rules` until only
TFLite's built-in operators remain. `flatten` turns those into the file's subgraphs, and `streams`
makes the file keep a state between invocations.
"""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from nnjax._base import checks, exporting, files
from nnjax._base.types import PyTree
from nnjax.tflite._export import flatten, marks, sizes, streams
from nnjax.tflite._export.lowering import Lowering
from nnjax.tflite._export.nodes import Value, shape_checks
from nnjax.tflite._format.graph import File, FileSignature
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets import TARGETS, Target, micro, writing
from nnjax.tflite._targets.substitutes import for_micro


def export(
    path: str | os.PathLike[str],
    fn: Callable[..., Any],
    *example_inputs: PyTree,
    state: PyTree = None,
    target: Target = "litert",
) -> None:
    """Writes a JAX function as a `.tflite` file that stock LiteRT or TFLite Micro runs.

    RNN and LSTM sequences become TFLite's fused operators if the target computes those
    correctly. With quantized parameters they become the hybrid operators, which take int8
    weights and float inputs. Other sequences become WHILE loops.

    Args:
        path: The file to write. It is written atomically.
        fn: The function to export. The arrays that it closes over become the file's weights.
        *example_inputs: Pytrees of arrays or `jax.ShapeDtypeStruct`s, which fix the shapes.
            For LiteRT, a size from `jax.export.symbolic_shape` stays open, so the caller of
            the file can choose it. The file's inputs and outputs are the pytrees' leaves, in
            order. Its signature, `serving_default`, names the inputs after `fn`'s parameters,
            and the outputs after the keys and fields of `fn`'s result.
        state: A pytree of initial values. If it is given, `fn(*inputs, state)` must return
            `(outputs, state)`, and the file keeps the state between invocations.
        target: `"litert"`, or `"micro"` for TFLite Micro.

    Raises:
        ValueError: `fn` uses operations that cannot be exported. The message lists all of
            them, with their source lines. No file is written.

    Warns:
        UserWarning: An RNN or LSTM became a loop, not a fused operator. The message says why.
    """
    exporting.check_arguments(path, fn)
    checks.choice("target", target, TARGETS)
    schema()
    try:
        file, notes = to_file(fn, example_inputs, state, target)
    except Unexportable as error:
        listed = error.listed("the function", target)
        raise ValueError(f"Cannot export {os.fspath(path)}: {listed}") from None
    for message in notes:
        warnings.warn(message, stacklevel=2)
    files.write_atomically(path, writing.serialize(file))


class Unexportable(Exception):
    """A function cannot be exported. Each argument is a line of text that names one cause."""

    def listed(self, subject: str, target: Target) -> str:
        lack = "TFLite Micro cannot run" if target == "micro" else "has no TFLite form"
        return "\n  ".join([f"{subject} uses what {lack}:", *self.args])


class Names(NamedTuple):
    """Names for a file's inputs and outputs, one for each leaf."""

    inputs: list[str]  # the inputs' names, followed by the state's
    outputs: list[str]


def to_file(
    fn: Callable[..., Any],
    examples: Sequence[PyTree],
    state: PyTree,
    target: Target,
    fuses: bool = True,
    *,
    given_names: Names | None = None,
) -> tuple[File, list[str]]:
    """Exports `fn` in memory. Returns the file, and the warnings to show to the user.

    If `fuses` is false, no fused recurrent operator is written. `given_names` replaces the names
    that would be taken from `fn`. Raises `Unexportable` if the target cannot run `fn`.
    """
    arguments = tuple(examples) if state is None else (*examples, state)
    names = given_names.inputs if given_names else exporting.input_names(fn, arguments)
    count = len(jax.tree.leaves(examples))
    leaves, structure = jax.tree.flatten(arguments)
    initial = [*map(exporting.initial_value, names[count:], leaves[count:])]
    types = [*map(exporting.example_type, names, [*leaves[:count], *initial])]
    if target == "micro" and sizes.is_open(*(size for t in types for size in t.shape)):
        raise Unexportable("an open size: give the example inputs static shapes")
    typed_arguments = jax.tree.unflatten(structure, types)
    jaxpr, results = marks.trace(fn, *typed_arguments)
    results = results if state is None else exporting.outputs_among(results, typed_arguments[-1])
    output_names = given_names.outputs if given_names else exporting.output_names(results)
    exporting.check_counts(count, len(output_names))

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
