"""The forms that a step's values take during translation, and conversions between them.

A value is an `Operation` in registers, a `View` of memory, a scalar constant, or a `Sum` that has
not been emitted yet. It goes to memory only when a reader needs it there.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.program.fusion import LARGE, Builder
from nnjax._kernel.program.memory import Buffer, Shape, View, squeezed
from nnjax._kernel.program.stages import Operand, Operation, Product, Term


@dataclasses.dataclass
class Sum:
    """A `Product` that has not been emitted yet, so that terms can still be added to it."""

    terms: list[Term]
    addend: View | None
    shape: Shape  # [groups, vectors, columns]
    dtype: np.dtype


Form = Operand | Sum


class Value(NamedTuple):
    """An input of an equation. Its form's shape may differ from `shape` in axes of size one."""

    form: Form
    shape: Shape
    is_shared: bool  # whether it is one of the step's consts, or a constant


def lies_in(form: Form, buffer: Buffer) -> bool:
    """Whether using `form` later would read `buffer`."""
    views = [*(t.vector for t in form.terms), form.addend] if isinstance(form, Sum) else [form]
    return any(isinstance(view, View) and view.buffer is buffer for view in views)


class Values(Builder):
    """A builder that also brings a value into the form that its reader needs."""

    def __init__(self, large: int = LARGE) -> None:
        super().__init__(large)
        self._clamped: dict[tuple[Operation | View, int], Buffer] = {}

    def operand(self, form: Form) -> Operand:
        """Returns the form as an operand. A `Sum` is emitted as a `Product` stage first."""
        if not isinstance(form, Sum):
            return form
        target = View.new("scratch", form.shape, form.dtype)
        self.append(Product(form.terms, form.addend, target))
        return target

    def view(self, value: Value) -> View:
        """Returns the value as a view of exactly its own shape, storing it first if necessary."""
        operand = self.operand(value.form)
        if isinstance(operand, Operation):
            operand = self.in_memory(operand)
        elif not isinstance(operand, View):
            operand = self.copy(operand, value.shape)
        return self.reshaped(operand, value.shape)

    def spread(self, value: Value, shape: Shape) -> Operand:
        """Returns an operand of an element-wise primitive, broadcast to the result's `shape`."""
        if squeezed(value.shape) == squeezed(shape) or isinstance(value.form, np.ndarray):
            return self.operand(value.form)
        return self.view(value).broadcast(shape, range(len(value.shape)))

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        """Returns the view in another shape, through a copy if strides cannot express it."""
        return view.reshaped(shape) or View.dense(self.copy(view, view.shape).buffer, shape)

    def apply(self, name: str, shape: Shape, dtype: np.dtype, *operands: Operand) -> Operation:
        """Adds an element-wise primitive that has no parameters, and returns its operation."""
        return self.compute(Operation(name, {}, dtype, list(operands)), shape)

    def converted(self, operand: Operand, shape: Shape, dtype: np.dtype) -> Operand:
        if operand.dtype == dtype:
            return operand
        return self.apply("convert_element_type", shape, dtype, operand)

    def clamped(self, index: Operation | View, last: int) -> Buffer:
        """Returns an int32 buffer that holds `index` clamped to `[0, last]`, for a view's shift."""
        if (key := (index, last)) not in self._clamped:
            dtype = index.dtype
            index = self.apply("max", (), dtype, index, np.array(0, dtype))
            highest = np.array(min(last, np.iinfo(dtype).max), dtype)
            index = self.apply("min", (), dtype, index, highest)
            self._clamped[key] = self.copy(self.converted(index, (), np.dtype(np.int32)), ()).buffer
        return self._clamped[key]

    def forget(self, buffer: Buffer) -> None:
        super().forget(buffer)
        self._clamped = {k: v for k, v in self._clamped.items() if not lies_in(k[0], buffer)}

    def replace_carry(self, carry: Sequence[View], results: Sequence[Operand]) -> None:
        """Stores the results into the carry's buffers, in order, after all reads of the old carry.

        A result that is itself a view of the carry, as when two parts swap, is copied aside first.
        """
        buffers = {view.buffer for view in carry}
        changes = []
        for view, result in zip(carry, results, strict=True):
            if isinstance(result, View) and result.buffer in buffers:
                if result.squeezed() == view.squeezed():
                    continue
                result = self.copy(result, view.shape)
            changes.append((result, view))
        for result, view in changes:
            self.store(result, view, overwrite=True)
