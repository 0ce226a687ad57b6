"""Constant folding, and the compaction of constants so that they take little flash."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnjax._jaxpr.equations import Atom, Body, Equation, Variable, constant, pruned, variables
from nnjax._jaxpr.interpreter import bind
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.stages import Map, Operand, Operation, Reduce

_WORTH_A_CLAMP = 1024  # a table is trimmed only if that saves about this many entries


def folded(step: Step) -> Step:
    """Returns the step with NumPy arrays in place of the equations that read only constants."""
    known: dict[Variable, Atom] = {}

    def read(values: Sequence[Atom]) -> list[Atom]:
        return [known.get(v, v) if isinstance(v, Variable) else v for v in values]

    def with_constants(equation: Equation) -> Equation:
        bodies = (
            Body(body.inputs, [*map(with_constants, body.equations)], read(body.results))
            for body in equation.bodies
        )
        return equation._replace(inputs=read(equation.inputs), bodies=tuple(bodies))

    staying = []
    for equation in map(with_constants, step.equations):
        if variables(equation.inputs) or equation.original.effects:
            staying.append(equation)
        else:
            known.update(zip(equation.outputs, _evaluated(equation), strict=True))
    results = read(step.results)
    return dataclasses.replace(step, equations=pruned(staying, results), results=results)


def _evaluated(equation: Equation) -> list[np.ndarray]:
    original = equation.original
    if (view := _rearranged(equation)) is not None:
        return [view]
    with jax.debug_nans(False), jax.debug_infs(False):
        results = bind(equation, *equation.inputs)
    return [constant(a, v.aval) for a, v in zip(results, original.outvars, strict=True)]


def _rearranged(equation: Equation) -> np.ndarray | None:
    """Returns the result as a NumPy view, if it is one. That needs no compiling and no memory."""
    name, params = equation.name, equation.original.params
    if not (equation.inputs and isinstance(a := equation.inputs[0], np.ndarray)):
        return None
    if name == "transpose":
        return a.transpose(params["permutation"])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return a.reshape(equation.outputs[0].aval.shape)
    if name == "broadcast_in_dim" and sorted(axes := params["broadcast_dimensions"]) == [*axes]:
        shape = equation.outputs[0].aval.shape
        new = [axis for axis in range(len(shape)) if axis not in axes]
        return np.broadcast_to(np.expand_dims(a, new), shape)
    return None


class Constants:
    """The contents of the shared buffers, as flat arrays."""

    def __init__(self, contents: dict[Buffer, np.ndarray]) -> None:
        self._given = contents
        self._flat: dict[Buffer, np.ndarray] = {}
        self._by_content: dict[Hashable, Buffer] = {}

    def __getitem__(self, buffer: Buffer) -> np.ndarray:
        if buffer not in self._flat:
            self._flat[buffer] = np.ravel(self._given[buffer])
        return self._flat[buffer]

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._given

    def add(self, array: np.ndarray) -> View:
        """Returns a view of a shared buffer that holds the array. Equal arrays share a buffer."""
        array = np.array(array, order="C")
        new = Buffer("shared", array.dtype, array.size)
        buffer = self._by_content.setdefault((array.dtype, array.tobytes()), new)
        self._given.setdefault(buffer, array)
        return View.dense(buffer, array.shape)

    def elements(self, view: View) -> np.ndarray:
        """Returns the contents of a view that has no shifts, without a copy."""
        strides = [stride * view.dtype.itemsize for stride in view.strides]
        from_first = _bits(self[view.buffer])[view.offset :]
        return as_strided(from_first, view.shape, strides, writeable=False).view(view.dtype)

    def compacted(self, stage: Map | Reduce) -> Map | Reduce:
        """Returns the stage with each constant and table cut down to the part that it needs."""
        copies: dict[Operation, Operation] = {}
        compact = {view: self._compact(view) for view in stage.loads()}

        def new(operand: Operand) -> Operand:
            if isinstance(operand, View):
                return compact[operand]
            return copies[operand] if isinstance(operand, Operation) else operand

        for old in stage.operations:
            copies[old] = dataclasses.replace(old, operands=[*map(new, old.operands)])
            if old.table and old.table.buffer in self and not old.table.shifts:
                copies[old] = self._short_look_up(copies[old], self.elements(old.table))
        operations = [*copies.values()]
        if isinstance(stage, Reduce):
            return dataclasses.replace(stage, operations=operations, term=new(stage.term))
        stores = [(target, new(value)) for target, value in stage.stores]
        return dataclasses.replace(stage, operations=operations, stores=stores)

    def _compact(self, view: View) -> Operand:
        """Drops the axes along which a constant repeats. It may become a scalar."""
        if view.buffer not in self or 0 in view.shape:
            return view
        if view.shifts:
            whole = self._compact(View.dense(view.buffer, [view.buffer.size]))
            if isinstance(whole, View):
                return dataclasses.replace(view, buffer=whole.buffer)
            return whole
        bits, axes = _bits(self.elements(view)), range(len(view.shape))
        for axis in axes:
            first = bits[(*[slice(None)] * axis, slice(1))]
            bits = first if not view.strides[axis] or (bits == first).all() else bits
        array = bits.view(view.dtype)
        return array.reshape(()) if array.size == 1 else self.add(array).broadcast(view.shape, axes)

    def _short_look_up(self, look_up: Operation, table: np.ndarray) -> Operation:
        """Trims the entries that repeat at each end of a table. Its index is clamped anyway."""
        changes = np.flatnonzero(np.diff(_bits(table)))
        first, last = (int(changes[0]), int(changes[-1]) + 1) if len(changes) else (0, 0)
        if len(table) - (last - first) < _WORTH_A_CLAMP:
            first, last = 0, len(table) - 1
        shorter = self.add(table[first : last + 1])
        return dataclasses.replace(look_up, table=shorter, params={"first_index": first})


def _bits(array: np.ndarray) -> np.ndarray:
    """Views the array as unsigned integers, so that NaN equals itself and -0.0 differs from 0.0."""
    return array.view(f"u{array.itemsize}")
