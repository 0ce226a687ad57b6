"""Running a graph as a pure JAX function, and inferring its shapes."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._graph import failures
from nnjax._graph.fence import fenced
from nnjax._graph.graph import Graph, GraphError, Operation, Read
from nnjax._graph.tensor import Tensor, Value
from nnjax._numerics.policy import PolicyName, with_policy
from nnjax._numerics.quantized import is_quantized

# NNAPI's own limit, which also stops a small file from asking for all memory.
MAX_TENSOR_BYTES = 2**32 - 1
# XLA fuses a chain of operations of any length, and its compile time grows with the square of the
# length. So a fence cuts each chain after this many operations.
_LONGEST_CHAIN = 128

# The `Value` of each operand, by its index. A caller knows from the operator which kind to expect.
Values = Mapping[int, Any]
# Gets an operation that has just been traced, and the values so far, including its results.
Observer = Callable[[Graph, Operation, Values], None]
# Gets the position of an operation's input and its value, and returns the value to use instead.
Alteration = Callable[[Graph, Operation, int, Array], Array]

_observer = contextvars.ContextVar[Observer | None]("observer", default=None)
_alteration = contextvars.ContextVar[Alteration | None]("alteration", default=None)


@contextlib.contextmanager
def observed(observer: Observer | None) -> Iterator[None]:
    """Calls the observer after each operation is traced, including those in subgraphs.

    None turns off an enclosing observer.
    """
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextlib.contextmanager
def altered(alteration: Alteration) -> Iterator[None]:
    """Passes each operation's traced inputs through the alteration, in subgraphs too."""
    token = _alteration.set(alteration)
    try:
        yield
    finally:
        _alteration.reset(token)


def is_observed() -> bool:
    return _observer.get() is not None


def evaluate(graph: Graph, given: Values) -> dict[int, Any]:
    """Returns the value of every operand, given those of the inputs and the constants."""
    values = dict(given)
    depths: dict[int, int] = {}  # the length of the longest chain of operations behind an operand
    for operation in graph.operations:
        depth = 1 + max((depths.get(index, 0) for index in operation.sources()), default=0)
        depths |= dict.fromkeys(operation.outputs, depth)
        try:
            with failures.within(operation.name):
                results = _apply(graph, operation, values)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise GraphError(f"{operation.name}: {error}") from error
        if depth % _LONGEST_CHAIN == 0:
            traced = {i: a for i, a in results.items() if isinstance(a, jax.core.Tracer)}
            results |= fenced(traced)
        values |= results
        if observer := _observer.get():
            observer(graph, operation, values)
    return values


def infer(graph: Graph, known: Values, others: Values) -> dict[int, jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of every operand, and runs the operators' checks.

    The `known` values stay concrete, so options can be read from them. The `others` are only
    traced.
    """
    return jax.eval_shape(lambda others: evaluate(graph, {**known, **others}), others)


def _apply(graph: Graph, operation: Operation, values: Values) -> dict[int, Value]:
    """Runs one operation, and returns its results by operand, cast to the operands' dtypes."""

    def tensor(position: int, index: int | None) -> Tensor:
        if index is None:
            return Tensor(f"input {position}")
        operand, value = graph.operands[index], values[index]
        if (alteration := _alteration.get()) and isinstance(value, jax.core.Tracer):
            value = alteration(graph, operation, position, value)
        return Tensor(f"input {position} ({operand.name})", value, operand.quantization)

    positions = operation.positions or range(len(operation.inputs))
    tensors = list(map(tensor, positions, operation.inputs))
    outputs = tuple(graph.operands[index] for index in operation.outputs)
    options = {
        name: _read(name, option, graph, values) if isinstance(option, Read) else option
        for name, option in operation.options
    }
    policy: PolicyName = "relaxed" if graph.relaxed else "float32"
    if tensors and tensors[0].present and tensors[0].dtype == np.float16:
        policy = "float16"

    # Constant-fold a result that is needed while tracing, if all the inputs are known.
    fold = not graph.static.isdisjoint(operation.outputs) and all(
        isinstance(tensor.value, np.ndarray | None) for tensor in tensors
    )
    operator = functools.partial(
        with_policy(operation.operator, policy), outputs, *tensors, **options
    )
    # Only a small result is worth folding, and a large one might not be safe to allocate.
    fold = fold and all(r.size <= 2**16 for r in jax.tree.leaves(jax.eval_shape(operator)))
    with jax.ensure_compile_time_eval() if fold else contextlib.nullcontext():
        results = operator()
    written = {}
    results = results if isinstance(results, tuple) else (results,)
    for index, operand, result in zip(operation.outputs, outputs, results, strict=False):
        if is_quantized(result):  # hybrid weights that a subgraph passes through
            written[index] = result
            continue
        if math.prod(result.shape) * operand.dtype.itemsize > MAX_TENSOR_BYTES:
            raise ValueError(f"{operand.name} would have shape {result.shape}, over 4 GiB.")
        dtype = jax.dtypes.canonicalize_dtype(operand.dtype)
        written[index] = (np.asarray(result) if fold else result).astype(dtype)
    if len(written) < len(outputs):
        raise ValueError(f"it has {len(outputs)} outputs, but computes {len(written)}.")
    return written


def _read(name: str, read: Read, graph: Graph, values: Values) -> object:
    """Returns the value of an option that comes from an operand."""
    value = values[read.operand]
    label = f"{name} ({graph.operands[read.operand].name})"
    if value is None:
        if read.optional:
            return None
        raise ValueError(f"{label} is omitted, but is required.")
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{label} is traced, but must be known before the graph runs.")
    try:
        return read.convert(value.tolist()) if read.convert else value.tolist()
    except ValueError as error:
        raise ValueError(f"{label} {error}") from error
