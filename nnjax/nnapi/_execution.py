"""Compiling and running a finished model."""

import numbers
from collections.abc import Container, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax.nnapi._codes import NNAPIError, ResultCode, bad_data, bad_state
from nnjax.nnapi._model import Model


def _check_class(value: object, needed: type) -> None:
    if not isinstance(value, needed):
        code = ResultCode.UNEXPECTED_NULL if value is None else ResultCode.BAD_DATA
        raise NNAPIError(code, f"A {needed.__name__} is needed, got {checks.describe(value)}.")


class Compilation:
    """A finished model, prepared for execution. Call `finish` before making an `Execution`.

    Code is compiled on first use. It is compiled again for new input shapes, for a new set of
    omitted inputs, and for new values of an input that decides a shape or sets an option of an
    operation, such as its activation.
    """

    def __init__(self, model: Model) -> None:
        _check_class(model, Model)
        self._runner = model._finished("A compilation")
        self._is_finished = False

    def finish(self) -> None:
        """Finishes the compilation, so that executions can be made from it."""
        if self._is_finished:
            raise bad_state("The compilation is finished already.")
        self._is_finished = True


class Execution:
    """One run of a compilation: set its inputs, and then call `compute`.

    An `index` here is a position among the model's inputs or outputs, not an operand's index.
    """

    def __init__(self, compilation: Compilation) -> None:
        _check_class(compilation, Compilation)
        if not compilation._is_finished:
            raise bad_state("An execution needs a finished compilation. Call finish() first.")
        self._runner = compilation._runner
        self._inputs: dict[int, object] = {}
        self._buffers: dict[int, np.ndarray | None] = {}
        self._reusable = self._started = False
        self._shapes: list[tuple[int, ...]] | None = None

    def set_reusable(self, reusable: bool = True) -> None:
        """Allows `compute` to be called repeatedly. Each call reads the input arrays again."""
        self._check_not_started()
        self._reusable = bool(reusable)

    def set_input(self, index: int, value: ArrayLike | Sequence[Any] | None) -> None:
        """Sets an input to a NumPy array, a JAX array or Python numbers.

        The array must have the operand's shape, or may be flat if that shape is fully specified.
        None or an empty array omits an optional input.
        """
        self._check_unset("input", index, len(self._runner.inputs), self._inputs)
        self._runner.fit(index, value)
        self._inputs[index] = value

    def set_output(self, index: int, buffer: np.ndarray | None) -> None:
        """Sets a NumPy array for `compute` to copy an output into, or omits the output if None.

        This is optional, since `compute` also returns the outputs. The array must have the output's
        shape or be flat. If the operand's shape is not fully specified, the array may be larger
        than the output, and is filled from its start.
        """
        graph = self._runner.graph
        self._check_unset("output", index, len(graph.outputs), self._buffers)
        if buffer is not None:
            operand = graph.operands[graph.outputs[index]]
            kind = self._runner.types[graph.outputs[index]]
            name = f"The buffer for output {index} ({operand.name})"
            if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
                raise bad_data(
                    f"{name} must be a writable NumPy array. For a JAX array, "
                    "set no buffer and take what compute() returns."
                )
            if buffer.dtype != operand.dtype:
                raise bad_data(f"{name} must be {operand.dtype}, got {buffer.dtype}.")
            flat = buffer.ndim == 1 and (not kind.known or buffer.size == np.prod(kind.shape or ()))
            if not (flat or kind.admits(buffer.shape)):
                raise bad_data(
                    f"{name} must fit {list(kind.shape or ())}, got {list(buffer.shape)}."
                )
        self._buffers[index] = buffer

    def compute(self) -> tuple[Array | None, ...]:
        """Runs the model and waits for it. Returns its outputs, with None for omitted ones."""
        if not self._reusable:
            self._check_not_started()
        runner = self._runner
        for position, index in enumerate(runner.inputs):
            if position not in self._inputs:
                raise bad_data(f"input {position} (operand {index}) is not set. None omits it.")
        self._started, self._shapes = True, None
        inputs = [runner.fit(i, self._inputs[i]) for i in range(len(runner.inputs))]
        results = jax.block_until_ready(runner(inputs, report=True))
        self._shapes = [result.shape for result in results]
        outputs: list[Array | None] = list(results)
        for index, buffer in self._buffers.items():
            if buffer is None:
                outputs[index] = None
            else:
                _fill(index, buffer, np.asarray(outputs[index]))
        return tuple(outputs)

    def get_output_operand_dimensions(self, index: int) -> tuple[int, ...]:
        """Returns an output's shape after `compute`, even if its buffer was too small."""
        if self._shapes is None:
            raise bad_state("An output's shape is known only after compute() has run.")
        _check_index("output", index, len(self._shapes))
        return self._shapes[index]

    def get_output_operand_rank(self, index: int) -> int:
        """Returns the length of `get_output_operand_dimensions(index)`."""
        return len(self.get_output_operand_dimensions(index))

    def _check_not_started(self) -> None:
        if self._started:
            hint = "" if self._reusable else " Make a new one, or call set_reusable() beforehand."
            raise bad_state(f"The execution has computed already.{hint}")

    def _check_unset(self, side: str, index: int, count: int, given: Container[int]) -> None:
        self._check_not_started()
        _check_index(side, index, count)
        if index in given:
            raise bad_state(f"{side} {index} is set already.")


def _check_index(side: str, index: object, count: int) -> None:
    if not isinstance(index, numbers.Integral) or not 0 <= int(index) < count:
        raise bad_data(
            f"There is no {side} {checks.describe(index)}: the model has {count}. "
            f"Give a position among its {side}s, not an operand's index."
        )


def _fill(index: int, buffer: np.ndarray, output: np.ndarray) -> None:
    if buffer.shape == output.shape:
        buffer[...] = output
    elif buffer.size >= output.size:
        buffer.flat[: output.size] = output.ravel()
    else:
        raise NNAPIError(
            ResultCode.OUTPUT_INSUFFICIENT_SIZE,
            f"output {index} has shape {list(output.shape)}, but its buffer holds {buffer.size}.",
        )
