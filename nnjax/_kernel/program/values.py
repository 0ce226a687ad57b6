"""The form that each of a step's values has while the step is translated."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._jaxpr.equations import Variable
from nnjax._jaxpr.step import Known, Step
from nnjax._kernel.program.memory import Buffer, Kind, Shape, View, squeezed
from nnjax._kernel.program.stages import CACHE_LINE, Operand, Operation, Product, Stages, Term


@dataclasses.dataclass
class Sum:
    """A product that has no stage yet, so that terms can still be added to it."""

    terms: list[Term]
    addend: View | None
    shape: Shape  # [groups, vectors, columns]
    dtype: np.dtype


class Values:
    """A value is a `Variable` or a constant. Its form may lack, or add, axes of size one."""

    def __init__(self, step: Step) -> None:
        self.stages = Stages(reserved=CACHE_LINE)  # for the list of the rows that a step includes
        # Each makes one of the kernel's operands from the step's inputs.
        self.operands: list[Callable[[Known], Array]] = []
        self._forms: dict[Variable, Operand | Sum] = {}
        self._shared = set(step.consts)
        read = [*step.results, *(value for e in step.equations for value in e.inputs)]
        self._uses = Counter(value for value in read if isinstance(value, Variable))

    def define(self, variable: Variable, form: Operand | Sum) -> None:
        self._forms[variable] = form if self._uses[variable] == 1 else self.finished(form)

    def is_shared(self, value: Any) -> bool:
        """Whether it is one of the step's consts, or a constant."""
        return not isinstance(value, Variable) or value in self._shared

    def given(self, kind: Kind, value: Any) -> View:
        """Passes an input of the step, or a constant, to the kernel."""
        aval = type_of(value)
        return self.operand(kind, aval.shape, aval.dtype, functools.partial(array_of, value))

    def operand(self, kind: Kind, shape: Shape, dtype: Any, make: Callable[[Known], Array]) -> View:
        buffer = Buffer(kind, np.dtype(dtype), math.prod(shape), len(self.operands))
        self.operands.append(make)
        return View.dense(buffer, shape)

    def pending(self, value: Any) -> Operand | Sum:
        if not isinstance(value, Variable):
            return self.given("shared", value) if value.ndim else value
        if value not in self._forms:
            self._forms[value] = self.given("shared" if value in self._shared else "step", value)
        return self._forms[value]

    def read(self, value: Any) -> Operand:
        operand = self.finished(self.pending(value))
        if isinstance(value, Variable):
            self._forms[value] = operand
        return operand

    def view(self, value: Any) -> View:
        """The value in memory, with exactly its own shape."""
        shape, operand = type_of(value).shape, self.read(value)
        if isinstance(operand, Operation):
            operand = self.stages.in_memory(operand)
        elif not isinstance(operand, View):
            operand = self.copy(operand, shape)
        return self.reshaped(operand, shape)

    def spread(self, value: Any, shape: Shape) -> Operand:
        """An operand of an element-wise primitive, broadcast to the result's shape."""
        operand, own = self.read(value), type_of(value).shape
        if squeezed(own) == squeezed(shape) or isinstance(operand, np.ndarray):
            return operand
        return self.view(value).broadcast(shape, range(len(own)))

    def copy(self, operand: Operand, shape: Shape) -> View:
        self.stages.store(operand, copy := self.stages.allocate(shape, operand.dtype))
        return copy

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        return view.reshaped(shape) or View.dense(self.copy(view, view.shape).buffer, shape)

    def converted(self, operand: Operand, shape: Shape, dtype: np.dtype) -> Operation:
        return self.stages.compute("convert_element_type", {}, shape, dtype, [operand])

    def finished(self, form: Operand | Sum) -> Operand:
        return self.computed(form) if isinstance(form, Sum) else form

    def computed(self, total: Sum) -> View:
        panels, width = total.terms[0].panels, total.terms[0].width
        target = self.stages.allocate((*total.shape[:2], panels * width), total.dtype)
        self.stages.append(Product(total.terms, total.addend, target))
        return target.sliced((0, 0, 0), total.shape, (1, 1, 1))


def type_of(value: Any) -> Any:
    return value.aval if isinstance(value, Variable) else value


def array_of(value: Any, known: Known) -> Array:
    return known[value] if isinstance(value, Variable) else jnp.asarray(value)
