"""The plan for a loop's derivative: what to record, what to hoist and what to leave in the loop.

`linear/` gives one list of equations for a step's primal results and their tangents. This module
assigns those equations to the three parts that `derivative.py` describes, and estimates the memory
that each way of running them would take.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from nnjax._base.source import Source, called_function
from nnjax._jaxpr.equations import Atom, Equation, Variable, bytes_in, holds, inputs_of, variables
from nnjax._jaxpr.linearity import has_nonlinear_rule
from nnjax._jaxpr.products import contracts
from nnjax._kernel.program.support import Obstacle
from nnjax._loop.large_products import plain_side
from nnjax._loop.linear import regions
from nnjax._loop.linear.linearization import linearize
from nnjax._loop.linear.records import cost_of, elements, is_costly, price
from nnjax._loop.linear.tangents import ON_THE_WAY, READS, is_inexact
from nnjax._loop.linear.writes import small_writes
from nnjax._loop.loop import Loop

_LARGE_MATRIX = 256  # elements; a smaller matrix never counts as `_picked`


class Linearized:
    """A linearized step, and how its equations are shared among the parts of the derivative.

    `step` has the original's inputs and results, and the tangents' equations too. `d_consts`,
    `d_row_consts`, `d_carry` and `d_xs` are the tangents of the moving inputs, and `d_results`
    those of the moving results. `stored_steps` is the number of steps whose records are sure to be
    in memory together, or zero if that is not known.
    """

    def __init__(
        self,
        body: Jaxpr,
        loop: Loop,
        moving_inputs: Sequence[bool],
        moving_results: Sequence[bool],
        stored_steps: int,
    ) -> None:
        original = loop.read(body)
        # Whether excluded steps may hold NaN. Cutting an unmasked loop into chunks can add a mask
        # too, but that one hides only real inputs.
        self.has_padding = loop.masked
        self._stored_steps = stored_steps
        self._has_checkpoint = holds(body.eqns, {"remat2"})
        moving = [*itertools.compress(original.inputs, moving_inputs)]
        self._derivative = derivative = linearize(original, moving, moving_results)
        self.step, self.gates = derivative.step, derivative.gates
        self.d_results = [*itertools.compress(derivative.d_results, moving_results)]
        self.d_consts, self.d_row_consts, self.d_carry, self.d_xs = map(
            derivative.tangents_of,
            (original.consts, original.row_consts, original.carry, original.xs),
        )
        self._per_step = derivative.per_step
        self._shared = derivative.tangents - derivative.per_row  # the weights' tangents

        # The equations in which a `custom_vjp` may act on loop-invariant values alone. Its rule
        # would get the sum of all steps' cotangents, in place of each step's.
        weights = original.dependents(moving) - original.per_step()
        self._on_weights = [
            e
            for e in original.equations
            if not weights.isdisjoint(e.outputs)
            or (e.name != "custom_vjp_call" and not weights.isdisjoint(variables(e.inputs)))
        ]

    def obstacles(self) -> Iterator[Obstacle]:
        """Yields the reasons why the weights' gradients cannot be formed outside the loop."""
        for equation in filter(has_nonlinear_rule, self._on_weights):
            cause = "a custom_vjp must see a weight's gradient at each step"
            yield Obstacle(cause, equation.source)
        yield from _hidden_products(self._in_linear_loop, self._shared)

    @functools.cached_property
    def hoisted(self) -> list[Variable]:
        """The tangents that the linear loop reads as xs: hoisted results, and the xs' tangents."""
        return self._derivative.hoistable(self._per_step, self.d_xs, self._picked)

    @functools.cached_property
    def plain_products(self) -> dict[Variable, tuple[Equation, Atom, Atom]]:
        """The hoisted tangents that `large_products` can compute, such as `dW @ h`.

        Each maps to its equation, the row's vector and the matrix's tangent.
        """
        found = {}
        for equation in self.step.needed(self.hoisted):
            if (side := plain_side(equation)) is not None and equation.outputs[0] in self.hoisted:
                vector, matrix = equation.inputs[1 - side], equation.inputs[side]
                if self._shared.intersection(variables([matrix])):
                    found[equation.outputs[0]] = equation, vector, matrix
        return found

    @functools.cached_property
    def shared_tangents(self) -> list[Variable]:
        """The weights' tangents that a `while_loop` reads. They are consts of the linear loop.

        No product can be hoisted out of a loop of unknown length. But only forward mode can
        differentiate one, so these never need a cotangent, and all rows can share them.
        """
        loops = (e for e in self._in_linear_loop if holds([e.original], {"while"}))
        return [v for v in inputs_of(loops) if v in self._shared and v in self._fixed]

    @functools.cached_property
    def fixed_tangents(self) -> list[Variable]:
        """The other loop-invariant tangents that the linear loop reads, such as a bias's.

        They are row consts, so each row has a copy. In reverse mode their cotangents accumulate for
        each row and are summed over the batch once, so a sharded batch needs no collective at each
        step.
        """
        return [v for v in self._fixed if v not in self.shared_tangents]

    @functools.cached_property
    def records(self) -> list[Variable]:
        """The values that the primal loop stores at each step. Other residuals are recomputed."""
        return self._records_given(self.replayed)

    @functools.cached_property
    def replayed(self) -> list[Variable]:
        """The parts of the primal carry that the linear loop carries too, in place of records.

        Think of a cache of attention keys. A step reads much of it but writes only a few elements,
        so it is cheaper to record the writes and replay them than to record the whole array.
        """
        found: list[Variable] = []
        for v in self.step.carry:
            if small_writes(self.step, v):
                fewer, before = map(self._records_given, ([*found, v], found))
                found += [v] * (_bytes(fewer) < _bytes(before))
        return found

    @functools.cached_property
    def inputs_outside(self) -> list[Variable]:
        """The xs, and tangents of xs, from which the hoisted tangents are computed."""
        read = inputs_of(self.step.needed(self.hoisted, self.records))
        return [v for v in read if v in {*self.step.xs, *self.d_xs}]

    @functools.cached_property
    def copied_bytes(self) -> int:
        """The bytes of each row's copy of the weights' `fixed_tangents`, beyond its carry's."""
        shared = [v for v in self.fixed_tangents if v in self._shared - {*self._picked.values()}]
        return 2 * (_bytes(shared) - _bytes(self.step.carry))  # going into a loop, and coming out

    @functools.cached_property
    def forward_bytes(self) -> int:
        """The bytes that forward mode stores for one row at one step. A `lax.scan` stores none."""
        return _bytes(
            [*self.records, *self._picked, *(v for v in self.hoisted if v not in self.d_xs)]
        )

    @functools.cached_property
    def recorded_bytes(self) -> int:
        """The bytes of the records for one row at one step."""
        return _bytes(self.records)

    @functools.cached_property
    def excess_bytes(self) -> int:
        """The bytes that reverse mode stores for a row at a step, minus twice a `lax.scan`'s."""
        # The backward loop stores a cotangent for each hoisted tangent. The terms of one sum have
        # the same cotangent, which is stored once.
        sums: dict[Variable, Variable] = {}
        readers = Counter(v for e in self.step.equations for v in variables(e.inputs))
        for e in reversed(self.step.equations):
            if e.name in ("add", "add_any"):
                total = sums.get(e.outputs[0], e.outputs[0])
                sums |= {v: total for v in variables(e.inputs) if readers[v] == 1}
        cotangents = {sums.get(v, v) for v in self.hoisted if v not in self.d_xs}
        residuals = self._derivative.residuals(self.step.needed(self.d_results))
        stacked = [v for v in residuals if v in self._per_step and v not in self.step.xs]
        # With a `jax.checkpoint` in the step, a scan may store no more than the carry.
        stored_by_scan = self.step.carry if self._has_checkpoint else stacked
        tables = 2 * _bytes(variables(self._picked.values())) // max(self._stored_steps, 1)
        return _bytes([*self.records, *cotangents]) + tables - 2 * _bytes(stored_by_scan)

    @functools.cached_property
    def is_quicker_to_repeat(self) -> bool:
        """Whether rerunning a step, and copying its xs and ys, costs less than its records."""
        step = self.step
        work = cost_of(e for e in step.needed(step.results) if self._per_step & {*e.outputs})
        return work + 4 * _bytes(step.xs + variables(step.ys)) < self.recorded_bytes

    def _records_given(self, replayed: list[Variable]) -> list[Variable]:
        """Returns the records that are needed if these parts of the carry are `replayed`."""
        step, derivative = self.step, self._derivative
        given = {v: 0 if v in replayed else price(v) for v in step.carry}
        written = [a for v in replayed for write in small_writes(step, v) for a in write.inputs[1:]]
        outside = self.hoisted + self._fixed
        found = derivative.records(self._per_step, outside, self._kept, given, written)
        return [v for v in found if v in self._kept or v not in replayed]

    @functools.cached_property
    def _kept(self) -> list[Variable]:
        """The values that must be records, because the work outside the loops reads them.

        They are the gates' flags, and the hoisted tangents' residuals, except those that are cheap
        to recompute from the xs.
        """
        step = self.step
        if self.has_padding:  # arithmetic on padding, outside the loop, could put NaN in a gradient
            inside = (e for e in step.equations if e.name not in ON_THE_WAY)
        else:
            inside = (e for e in step.equations if is_costly(e))
        remembered = step.dependents(
            [*step.carry, *self._per_step & {v for e in inside for v in e.outputs}]
        )
        operands = self._derivative.hoisted_residuals(self.hoisted)
        return [*(v for v in operands if v in remembered), *self.gates.values()]

    @functools.cached_property
    def _picked(self) -> dict[Variable, Variable]:
        """Maps the tangent of each matrix picked by index, as in `w[i] @ h`, to its table's.

        Hoisting such a tangent would store a matrix at every step. These stay in the loop, because
        a copy of the table for each row takes less memory, and its cotangent accumulates there in
        place.
        """
        found = {}
        for equation in self.step.equations:
            if equation.name in READS and equation.outputs[0] in self._derivative.tangents:
                (table, *_), (picked,) = equation.inputs, equation.outputs
                if not isinstance(table, Variable):
                    continue
                sizes = equation.original.params["slice_sizes"]
                is_matrix = sum(n != 1 for n in sizes) > 1 and elements(sizes) >= _LARGE_MATRIX
                saves = 0 < 2 * _bytes([table]) < self._stored_steps * _bytes([picked])
                if is_matrix and saves and table in self._shared and picked in self._per_step:
                    found[picked] = table
        return found

    @functools.cached_property
    def _fixed(self) -> list[Variable]:
        return self._derivative.fixed(self._per_step, self.hoisted)

    @functools.cached_property
    def _in_linear_loop(self) -> list[Equation]:
        """The tangent equations that are left for the linear loop."""
        equations = self.step.needed(self.d_results, self.hoisted + self._fixed)
        return [e for e in equations if not self._derivative.tangents.isdisjoint(e.outputs)]


def _hidden_products(
    equations: Iterable[Equation], weights: Set[Variable], around: Source = ()
) -> Iterator[Obstacle]:
    """Yields an obstacle for each call that may hide a product with the tangent of a weight.

    `weights` holds those tangents. A product inside an opaque call, such as a `custom_vjp`, cannot
    be hoisted.
    """
    for equation in equations:
        source = (*equation.source, *around)
        if regions.is_region(equation):
            for body, outer in regions.bodies(equation):
                yield from _hidden_products(
                    body.equations, {*regions.among(outer, weights)}, source
                )
            continue
        read = (v for v in variables(equation.inputs) if v in weights)
        if _is_call(equation) and any(contracts(equation, v) for v in read):
            name = "a custom_vjp" if equation.name == "custom_lin" else called_function(source)
            yield Obstacle(f"a weight's gradient is formed inside {name or equation.name}", source)


def _is_call(equation: Equation) -> bool:
    has_body = equation.name == "custom_lin" or any(jaxprs_in_params(equation.original.params))
    return has_body and equation.name != "while"


def _bytes(values: Sequence[Variable]) -> int:
    """Returns the total size of the values. One with a symbolic size counts as zero."""
    return bytes_in(v for v in values if not jax.export.is_symbolic_dim(v.aval.size))


def find_moving_results(body: Jaxpr, loop: Loop, moving_inputs: Sequence[bool]) -> list[bool]:
    """Returns, for each part of the carry and each y, whether it has a tangent at any step.

    It iterates to a fixed point, since tangents spread through the carry. Giving every other result
    a tangent of real zeros would not be safe, because 0 * inf is NaN.
    """
    step = loop.read(body)
    moving = set(itertools.compress(step.inputs, moving_inputs))
    while True:
        for equation in step.equations:
            if equation.name != "stop_gradient" and moving & {*variables(equation.inputs)}:
                moving.update(v for v in variables(equation.outputs) if is_inexact(v.aval))
        moving_results = [
            isinstance(result, Variable) and result in moving for result in step.results
        ]
        if moving.issuperset(carried := [*itertools.compress(step.carry, moving_results)]):
            return [v in moving for v in step.carry] + moving_results[loop.carry :]
        moving.update(carried)
