"""Compiling and running a finished model."""

import numbers
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax.nnapi._codes import NNAPIError, ResultCode, bad_data, bad_state
from nnjax.nnapi._model import Model


def _check_class(value: object, needed: type) -> None:
    if not isinstance(value, needed):
        code = ResultCode.UNEXPECTED_NULL if value is None else ResultCode.BAD_DATA
        raise NNAPIError(code, f"A {needed.__name__} is needed, got {checks.describe(value)}.")


class Compilation:
    """A finished model, ready for executions.

    Code is compiled on first use, for each set of input shapes, omitted inputs, and
    values of the inputs that are options or decide a shape.
    """

    def __init__(self, model: Model) -> None:
        _check_class(model, Model)
        self._program = model._finished("A compilation")
        self._is_finished = False

    def finish(self) -> None:
        """Allows executions."""
        if self._is_finished:
            raise bad_state("The compilation is finished already.")
        self._is_finished = True


class Execution:
    """One run of a compilation. An index is a position among the model's inputs or outputs."""

    def __init__(self, compilation: Compilation) -> None:
        _check_class(compilation, Compilation)
        if not compilation._is_finished:
            raise bad_state("An execution needs a finished compilation. Call finish() first.")
        self._program = compilation._program
        self._inputs: dict[int, Any] = {}
        self._buffers: dict[int, np.ndarray | None] = {}
        self._reusable = self._started = False
        self._shapes: list[tuple[int, ...]] | None = None

    def set_reusable(self, reusable: bool = True) -> None:
        """Allows more than one `compute`, each of which reads the input arrays afresh."""
        self._check_not_started()
        self._reusable = bool(reusable)

    def set_input(self, index: int, value: Any) -> None:
        """Gives an input: a NumPy or JAX array, or Python numbers. None or no data omits it.

        The array has the operand's shape, or is flat if that is fully declared.
        """
        self._check_unset("input", index, len(self._program.inputs), self._inputs)
        self._program.fit(index, value)
        self._inputs[index] = value

    def set_output(self, index: int, buffer: np.ndarray | None) -> None:
        """Gives a NumPy array for `compute` to fill as well, or None to omit the output.

        The array has the output's shape, or is flat. If the operand's shape is not fully
        declared, it may be larger, and is filled from its start.
        """
        graph = self._program.graph
        self._check_unset("output", index, len(graph.outputs), self._buffers)
        if buffer is not None:
            operand, kind = (
                graph.operands[graph.outputs[index]],
                self._program.types[graph.outputs[index]],
            )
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
        program = self._program
        for position, index in enumerate(program.inputs):
            if position not in self._inputs:
                raise bad_data(f"input {position} (operand {index}) is not set. None omits it.")
        self._started, self._shapes = True, None
        inputs = [program.fit(i, self._inputs[i]) for i in range(len(program.inputs))]
        outputs: list[Any] = list(jax.block_until_ready(program(inputs, report=True)))
        self._shapes = [output.shape for output in outputs]
        for index, buffer in self._buffers.items():
            if buffer is None:
                outputs[index] = None
            else:
                _fill(index, buffer, np.asarray(outputs[index]))
        return tuple(outputs)

    def get_output_operand_dimensions(self, index: int) -> tuple[int, ...]:
        """The shape of an output, once computed, also if its buffer was too small."""
        if self._shapes is None:
            raise bad_state("An output's shape is known only after compute() has run.")
        _check_index("output", index, len(self._shapes))
        return self._shapes[index]

    def get_output_operand_rank(self, index: int) -> int:
        """The length of `get_output_operand_dimensions(index)`."""
        return len(self.get_output_operand_dimensions(index))

    def _check_not_started(self) -> None:
        if self._started:
            hint = "" if self._reusable else " Make a new one, or call set_reusable() beforehand."
            raise bad_state(f"The execution has computed already.{hint}")

    def _check_unset(self, side: str, index: int, count: int, given: dict[int, Any]) -> None:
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
