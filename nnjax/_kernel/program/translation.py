"""Translates a simplified step into a program, one equation at a time."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from nnjax._jaxpr.equations import (
    Atom,
    Body,
    Equation,
    Variable,
    inputs_of,
    type_of,
    variables,
)
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program import indexing, sums
from nnjax._kernel.program.fusion import LARGE, Builder
from nnjax._kernel.program.in_place import (
    consts_and_carries,
    handed_on,
    overwritten,
    with_writes_last,
)
from nnjax._kernel.program.memory import Buffer, Kind, View
from nnjax._kernel.program.numbers import as_number
from nnjax._kernel.program.stages import Branch, Operand, Operation, Params, Program, Repeat, While
from nnjax._kernel.program.values import Form, Sum, Value, Values, lies_in

REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}


def translate(step: Step, large: int = LARGE) -> Program:
    """Returns the program for a step that `Support.check` accepts.

    Equations that read only the consts must have been hoisted out. Work on more than `large`
    elements keeps its order, which saves scratch.
    """
    inputs = _Inputs(step)
    first, excluded, last = Builder(), Builder(), Builder()
    carry = [first.copy(inputs.view("row", v), v.aval.shape) for v in step.carry]
    known: Known = assign(step.carry, carry)
    groups: dict[Kind, list[Variable]] = {
        "shared": step.consts,
        "row": step.row_consts,
        "step": step.xs,
    }
    known |= {v: inputs.view(kind, v) for kind, group in groups.items() for v in group}

    inside = _Translation(inputs, large)
    results = inside.run(Body([], step.equations, step.results), known, carry)
    finals = [View.new("row", view.shape, view.dtype) for view in carry]
    for view, final in zip(carry, finals, strict=True):
        last.store(view, final)
    ys = [View.new("step", y.shape, y.dtype) for y in map(type_of, step.ys)]
    for result, y in zip(results[len(carry) :], ys, strict=True):
        inside.store(result, y)
        excluded.store(np.zeros((), y.dtype), y)
    inside.replace_carry(carry, results[: len(carry)])
    parts = (builder.finished() for builder in (first, inside, excluded, last))
    return Program(inputs.sources, [view.buffer for view in finals + ys], *parts)


class _Inputs:
    """The buffers of a step's inputs and of its constant arrays."""

    def __init__(self, step: Step) -> None:
        self.sources: dict[Buffer, Atom] = {}
        self._consts = set(step.consts)
        self._views: dict[int, View] = {}

    def view(self, kind: Kind, value: Atom) -> View:
        if id(value) not in self._views:
            aval = type_of(value)
            view = self._views[id(value)] = View.new(kind, aval.shape, aval.dtype)
            self.sources[view.buffer] = value
        return self._views[id(value)]

    def value(self, source: Atom, form: Form) -> Value:
        """Returns the `Value` of a variable that has this `form`, or of a constant."""
        if isinstance(source, Variable):
            return Value(form, source.aval.shape, source in self._consts)
        return Value(self.view("shared", source) if source.ndim else source, source.shape, True)


class _Translation(Values):
    """Translates the equations of the step, or of one body of a region."""

    def __init__(self, inputs: _Inputs, large: int) -> None:
        super().__init__(large)
        self._inputs = inputs
        self._forms: Known = {}
        self._unread = Counter[Variable]()  # how many more times each variable will be read
        self._read_only: set[Buffer] = set()  # input buffers that must not be overwritten

    def run(self, body: Body, known: Known, own: Sequence[View] = ()) -> list[Operand]:
        """Translates the body, and returns an operand for each of its results.

        `known` has a view for each variable that comes from outside. Of those, only the views in
        `own` may be overwritten.
        """
        groups = [body.results, *(equation.inputs for equation in body.equations)]
        readers = Counter(v for group in groups for v in variables(group))
        self._unread = Counter(v for group in groups for v in group if isinstance(v, Variable))
        self._forms = dict(known)
        self._read_only = {view.buffer for view in known.values()} - {view.buffer for view in own}
        for equation in with_writes_last(body.equations):
            taken = {i: self._writable(equation.inputs[i]) for i in overwritten(equation)}
            given = equation.inputs
            if equation.name == "select_n":
                given = [*map(as_number, given)]
            inputs = [taken.get(i) or self._read(v) for i, v in enumerate(given)]
            for v, form in zip(equation.outputs, self._translate(equation, inputs), strict=True):
                if isinstance(form, Operation) and readers[v] > 1:
                    self.mark_reused(form)
                # A sum with several readers is emitted here, so that it is computed only once.
                is_reused_sum = isinstance(form, Sum) and self._unread[v] > 1
                self._forms[v] = self.operand(form) if is_reused_sum else form
        return [self.operand(self._read(result).form) for result in body.results]

    def _read(self, source: Atom) -> Value:
        if not isinstance(source, Variable):
            return self._inputs.value(source, source)
        self._unread[source] -= 1
        return self._inputs.value(source, self._forms[source])

    def _writable(self, source: Atom) -> Value:
        """Returns the value in memory that may be overwritten: its own buffer, or else a copy.

        If its own buffer is used, any other live value that lies there is copied out first.
        """
        value = self._read(source)
        view = self.view(value)
        buffer = view.buffer
        others = {v: f for v, f in self._forms.items() if self._unread[v] and lies_in(f, buffer)}
        moved = sum(math.prod(form.shape) for form in others.values() if isinstance(form, View))
        is_free = buffer.kind == "scratch" and buffer not in self._read_only and moved < buffer.size
        if not (is_free and view.is_whole):
            return Value(self.copy(view, value.shape), value.shape, False)
        for v, form in others.items():
            is_view = isinstance(form, View)
            self._forms[v] = self.copy(form, form.shape) if is_view else self.operand(form)
        self.forget(buffer)
        return Value(view, value.shape, False)

    def _translate(self, equation: Equation, inputs: list[Value]) -> Sequence[Form]:
        name, params = equation.name, equation.original.params
        if equation.bodies:
            region = {"scan": self._repeat, "while": self._while, "cond": self._branch}[name]
            operands = inputs[: len(equation.original.invars)]
            return region(equation, operands, self._outside(equation))
        if name == "split":
            return indexing.pieces(self.view(inputs[0]), params["axis"], params["sizes"])
        return [self._single(name, params, inputs, equation.original.outvars[0].aval)]

    def _single(self, name: str, params: Params, inputs: list[Value], aval: ShapedArray) -> Form:
        """Translates a primitive that has one result, of the type `aval`."""
        first, *others = inputs
        if name in indexing.VIEWS:
            return indexing.rearranged(self, name, params, first, aval.shape)
        if name == "dynamic_slice":
            return indexing.window(self, self.view(first), others, aval.shape)
        if name == "dynamic_update_slice":
            return indexing.updated(self, self.view(first), others[0], others[1:])
        if name == "concatenate":
            return indexing.concatenated(self, inputs, params["dimension"], aval)
        if name == "pad":
            return indexing.padded(self, first, others[0], params["padding_config"], aval)
        if name in REDUCTIONS:
            if all(first.shape[axis] == 1 for axis in params["axes"]):
                return first.form
            term = self.operand(first.form)
            return self.reduce(REDUCTIONS[name], term, first.shape, params["axes"])
        if name == "dot_general":
            return sums.product(self, inputs, params["dimension_numbers"], aval)
        if name in ("add", "add_any") and (total := sums.joined(self, inputs, aval.shape)):
            return total
        if name == "gather":
            indices = self.operand(others[0].form)
            look_up = Operation(name, {}, aval.dtype, [indices], table=self.view(first))
            return self.compute(look_up, aval.shape)
        operands = [self.spread(value, aval.shape) for value in inputs]
        return self.compute(Operation(name, params, aval.dtype, operands), aval.shape)

    def _outside(self, equation: Equation) -> Known:
        """Returns a view of each outer variable that the region's bodies read."""
        read = {
            v for b in equation.bodies for v in (*inputs_of(b.equations), *variables(b.results))
        }
        given = (v for v in variables(equation.inputs) if v in read)
        return {v: self.view(self._inputs.value(v, self._forms[v])) for v in given}

    def _carry(self, equation: Equation, initial: Sequence[Value]) -> list[View]:
        """Returns the views that a loop updates in place, holding its initial carry."""
        if overwritten(equation):  # `run` has already made these writable
            return [*map(self.view, initial)]
        return [self.copy(self.operand(value.form), value.shape) for value in initial]

    def _repeat(self, equation: Equation, operands: list[Value], outside: Known) -> list[View]:
        """Translates a `scan`. A counter in the scratch indexes its xs and its ys."""
        (body,) = equation.bodies
        params = equation.original.params
        inside = _Translation(self._inputs, self._large)
        start, carried = consts_and_carries(equation.original)
        carry = self._carry(equation, operands[start : start + carried])
        first, stride = (params["length"] - 1, -1) if params["reverse"] else (0, 1)
        counter = self.copy(np.array(first, np.int32), ())

        def at_counter(whole: View) -> View:
            return whole.shifted(0, counter.buffer).transposed(range(1, len(whole.shape)))

        slices = [at_counter(self.view(x)) for x in operands[start + carried :]]
        results = inside.run(body, outside | assign(body.inputs, carry + slices), carry)
        ys = equation.original.outvars[carried:]
        stacked = [View.new("scratch", y.aval.shape, y.aval.dtype) for y in ys]
        for y, whole, v in zip(results[carried:], stacked, equation.outputs[carried:], strict=True):
            if v is not None:
                inside.store(y, at_counter(whole))
        following = inside.apply("add", (), counter.dtype, counter, np.array(stride, np.int32))
        inside.replace_carry([*carry, counter], [*results[:carried], following])
        self.append(Repeat([inside.finished()], params["length"]))
        return carry + stacked

    def _while(self, equation: Equation, operands: list[Value], outside: Known) -> list[View]:
        carry = self._carry(equation, operands[len(operands) - len(equation.outputs) :])
        test, body = equation.bodies
        in_test = _Translation(self._inputs, self._large)
        in_body = _Translation(self._inputs, self._large)
        (goes_on,) = in_test.run(test, outside | assign(test.inputs, carry))
        results = in_body.run(body, outside | assign(body.inputs, carry), own=carry)
        flag = in_test.copy(goes_on, ())
        in_body.replace_carry(carry, results)
        self.append(While([in_test.finished(), in_body.finished()], flag))
        return carry

    def _branch(self, equation: Equation, operands: list[Value], outside: Known) -> list[View]:
        """Translates a `cond`. Every branch stores its results in the same buffers."""
        targets = [
            View.new("scratch", v.aval.shape, v.aval.dtype) for v in equation.original.outvars
        ]
        own = []
        for number, i in handed_on(equation).items() if overwritten(equation) else ():
            carried = equation.inputs[i]
            assert isinstance(carried, Variable)
            targets[number] = outside[carried] = self.view(operands[i])
            own.append(targets[number])
        index = self.view(operands[0])
        bodies = []
        read = [i for i, v in enumerate(equation.outputs) if v is not None]
        for body in equation.bodies:
            inside = _Translation(self._inputs, self._large)
            results = inside.run(body, outside, own)
            inside.replace_carry([targets[i] for i in read], [results[i] for i in read])
            bodies.append(inside.finished())
        self.append(Branch(bodies, index))
        return targets
