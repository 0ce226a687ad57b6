"""Brings a JAX function or a loaded model to one form: a function of flat, named arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from nnjax._base import checks, exporting
from nnjax._base.interface import LoadedModel, TensorInfo, fit, shape_fits
from nnjax._base.types import PyTree
from nnjax._jaxpr.native import writing_c
from nnjax._jaxpr.rewrites import calls
from nnjax._kernel.program.pairs import parts, rewriting
from nnjax._loop.plain_types import x64_for, x64_for_loop

# An example of a model's input, or None if there is none.
Example: TypeAlias = ArrayLike | jax.ShapeDtypeStruct | None


class Port(NamedTuple):
    """An input, an output or a part of the state."""

    name: str
    info: TensorInfo
    value: Any = None  # a NumPy array: the state's initial value, or an input's example if any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.info.shape if size is not None)  # every size is fixed


class Function(NamedTuple):
    """`call(*state, *inputs)` returns a list of the next state and then the outputs."""

    call: Callable[..., list[Array]]
    jaxpr: ClosedJaxpr  # `call`, traced under `writing_c`, with no complex numbers or keys inside
    state: list[Port]
    inputs: list[Port]
    outputs: list[Port]


def of_function(fn: Callable[..., PyTree], examples: Sequence[PyTree], state: PyTree) -> Function:
    """Traces `fn(*examples)`, or `fn(*examples, state)` if there is a state."""
    arguments = tuple(examples) if state is None else (*examples, state)
    names = exporting.input_names(fn, arguments)
    count = len(jax.tree.leaves(examples))
    leaves, structure = jax.tree.flatten(arguments)
    types = [*map(exporting.example_type, names, leaves)]
    output_names: list[str] = []

    def call(*plain: Array) -> list[Array]:
        ordered = *plain[len(plain) - count :], *plain[: len(plain) - count]
        given = jax.tree.unflatten(structure, map(_unpacked, types, ordered))
        results, after = fn(*given), None
        if state is not None:
            results, after = exporting.outputs_among(results, given[-1]), results[1]
        output_names[:] = exporting.output_names(results)
        return [_packed(jnp.asarray(a)) for a in jax.tree.leaves((after, results))]

    def port(i: int) -> Port:
        name, leaf = names[i], leaves[i]
        info = _info(jax.eval_shape(_packed, types[i]))
        if i < count and isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            return Port(name, info)
        value = _packed(checks.array(f"The initial {name}", leaf))
        return Port(
            name.removeprefix("state_") if i >= count else name,
            info,
            exporting.initial_value(name, value),
        )

    for name, example in zip(names, types, strict=True):
        _check_fixed(name, example.shape)
        if not (isinstance(example.dtype, np.dtype) or parts.is_paired(example.dtype)):
            raise ValueError(f"{name} is {example.dtype}, which has no form in C.")
    inputs = [*map(port, range(count))]
    kept = [*map(port, range(count, len(leaves)))]
    jaxpr = _traced(call, [*kept, *inputs])
    exporting.check_counts(count, len(output_names))
    outputs = [*map(Port, output_names, map(_info, jaxpr.out_avals[len(kept) :]))]
    return Function(call, jaxpr, kept, inputs, outputs)


def of_model(model: LoadedModel, examples: Sequence[Example]) -> Function:
    """Traces a loaded model. The examples fix its open input sizes, and are optional otherwise.

    A model that has a 64-bit input or output computes with 64 bits, whatever mode JAX is in.
    """
    if examples and len(examples) != len(model.inputs):
        raise TypeError(
            f"The model takes the inputs {[*model.inputs]}, got {len(examples)} examples."
        )
    exporting.check_counts(len(model.inputs), len(model.outputs))
    with x64_for(info.dtype for info in (*model.inputs.values(), *model.outputs.values())):
        return _of_model(model, examples or [None] * len(model.inputs))


def _of_model(model: LoadedModel, given: Sequence[Example]) -> Function:
    inputs = [*map(_model_input, model.inputs, model.inputs.values(), given)]
    first = jax.device_get(model._initial_state([*map(_type_of, inputs)]))
    initial = {name: exporting.initial_value(name, a) for name, a in first.items()}
    kept = [Port(name, _info(a), a) for name, a in initial.items()]

    def call(*plain: Array) -> list[Array]:
        state = dict(zip(first, plain, strict=False))
        outputs, after = model(model.params, *plain[len(first) :], state=state)
        if any(after[name].shape != first[name].shape for name in first):
            raise ValueError("its state changes in size, which it cannot in C.")
        return [*(after[name] for name in first), *outputs]

    jaxpr = _traced(call, [*kept, *inputs])
    outputs = [
        Port(name, dataclasses.replace(info, shape=a.shape, dtype=a.dtype))
        for (name, info), a in zip(model.outputs.items(), jaxpr.out_avals[len(kept) :], strict=True)
    ]
    return Function(call, jaxpr, kept, inputs, outputs)


def _model_input(name: str, info: TensorInfo, example: Example) -> Port:
    if example is None and None in info.shape:
        raise ValueError(
            f"The model's input {name!r} has open sizes, {info.shape}. "
            "Give an example of each input."
        )
    label, value = f"The example input {name!r}", None
    if not isinstance(example, jax.ShapeDtypeStruct | jax.core.Tracer | None):
        example = value = np.asarray(fit(label, example, info))
    shape: Any = info.shape if example is None else example.shape
    _check_fixed(label, shape)
    if not shape_fits(shape, info.shape):
        raise ValueError(f"{label} has shape {shape}, but must be {info.shape}.")
    return Port(name, dataclasses.replace(info, shape=shape), value)


def _check_fixed(name: str, shape: Sequence[object]) -> None:
    if not all(isinstance(size, int) for size in shape):
        raise ValueError(f"{name} has the shape {shape}, but C needs fixed sizes.")


def _traced(call: Callable[..., list[Array]], ports: Sequence[Port]) -> ClosedJaxpr:
    """Traces `call` for C. Complex numbers and PRNG keys become two plain arrays each."""
    types = [*map(_type_of, ports)]
    with writing_c(True):
        jaxpr = jax.make_jaxpr(call)(*types)
        exporting.check_weights(jaxpr)
        jaxpr = calls.lowered(jaxpr)
        if not rewriting.has_pairs(jaxpr.eqns):
            return jaxpr
        with x64_for_loop(jaxpr.jaxpr):
            return jax.make_jaxpr(lambda *plain: rewriting.evaluate(jaxpr, plain))(*types)


def _type_of(port: Port) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(port.shape, port.info.dtype)


def _info(a: np.ndarray | ShapedArray | jax.ShapeDtypeStruct) -> TensorInfo:
    return TensorInfo(shape=a.shape, dtype=a.dtype, scale=None, zero_point=0)


def _packed(a: Array) -> Array:
    """Stacks the two parts of complex numbers or keys on a new last axis. Other arrays stay."""
    return jnp.stack(parts.split(a), -1) if parts.is_paired(a.dtype) else a


def _unpacked(original: jax.ShapeDtypeStruct, a: Array) -> Array:
    return parts.join(parts.from_words(a)) if parts.is_paired(original.dtype) else a
