"""Estimates how much each rounding in a plan adds to the error of the model's outputs.

This module translates a plan into the arguments of a `Simulation`: a grid for each place where an
activation is rounded, and the rounded weights.
"""

import collections
import functools
import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnjax.tflite._format.graph import FileOperator, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._quantize import forms, squares
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import Encoding
from nnjax.tflite._quantize.simulation import Grid, PortSite, Simulation, Site
from nnjax.tflite._targets.operators import MOVING, PRODUCTS, STRUCTURAL, bias_of, main_input

# A cause of error: a group of activations that share one scale, or a tensor of weights.
Cause = Key


class Read(NamedTuple):
    """An operator's use of a float tensor."""

    graph: int
    op: FileOperator
    tensor: int
    is_fine: bool  # whether `powers` recomputes the tensor at finer scales


class Effects:
    """Simulates a plan, or any plan derived from it by `with_limits` and `with_types`."""

    def __init__(self, plan: Plan, rounded: Mapping[Key, np.ndarray]) -> None:
        self._plan, self.rounded = plan, rounded
        pairing = plan.calibration.feeding.ports.pairing
        self.ports: dict[PortSite, Key] = {
            (side, name): key
            for side, named in (("input", pairing.input_keys), ("output", pairing.output_keys))
            for name, key in named.items()
            if plan.file.tensor(key).type == "float32"
        }
        self.reads = dict(_reads(plan))
        # The places at which each group is rounded.
        self.sites = collections.defaultdict[Cause, list[Site]](list)
        for port, key in self.ports.items():
            self.sites[plan.groups.of[key]].append(port)
        for site, read in self.reads.items():
            self.sites[plan.groups.of[read.graph, read.tensor]].append(site)
        # The operators that multiply by each tensor of int8 weights.
        self.products = collections.defaultdict[Cause, list[tuple[int, FileOperator]]](list)
        for g, op in operators_of(plan.file):
            weights = op.inputs[1:2] if op.kind in PRODUCTS else op.inputs * (op.kind == forms.LSTM)
            for key in (key for key in keys(g, weights) if key in rounded):
                self.products[key].append((g, op))
        self.causes = [*dict.fromkeys([*self.sites, *self.products])]

    @functools.cached_property
    def _simulation(self) -> Simulation:
        measured = self._plan.calibration
        sites: list[Site] = [*self.ports, *self.reads]
        data = measured.feeding, measured.sample, self._plan.state_pairs
        return Simulation(measured.runner, *data, sites, measured.size)

    def error(
        self, plan: Plan, causes: Collection[Cause] | None = None, *, is_robust: bool = False
    ) -> float:
        """Returns `Simulation.error` with only `causes` rounded, or by default with all of them."""
        return self._simulation.error(*self._roundings(plan, causes), is_robust=is_robust)

    def error_on_all_frames(self, plan: Plan, *, is_robust: bool = False) -> float:
        roundings = self._roundings(plan, None)
        return self._simulation.error_on_all_frames(*roundings, is_robust=is_robust)

    def _roundings(
        self, plan: Plan, causes: Collection[Cause] | None
    ) -> tuple[dict[Site, Grid], dict[Key, np.ndarray]]:
        """Returns the activations' grids and the rounded weights and biases for these causes."""
        grids, weights = dict[Site, Grid](), dict[Key, np.ndarray]()
        for cause in self.causes if causes is None else causes:
            grids |= {site: self.grid(plan, site) for site in self.sites.get(cause, ())}
            for g, op in self.products.get(cause, ()):
                changed = (cause, (g, bias_of(op))) if op.kind in PRODUCTS else (cause,)
                if plan.type_of(g, op) != "float32":
                    weights |= {key: self.rounded[key] for key in changed if key in self.rounded}
        return grids, weights

    def grid(self, plan: Plan, site: Site) -> Grid:
        """Returns the grid to which the plan rounds the value at a site."""
        if site in self.ports:
            return _coarsest(plan.stored(self.ports[site]), plan.port(self.ports[site]))
        g, op, index, is_fine = self.reads[site]
        encoding = plan.read_as(g, op, index)
        step, low, high = _coarsest(plan.stored((g, index)), encoding)
        if is_fine and encoding.type == "int16":
            step /= squares.FINER**2
        # Integer LOG and RSQRT are finite at zero, so their simulated input is at least one step.
        return Grid(step, step if op.kind in ("LOG", "RSQRT") and step else low, high)

    def ranked(
        self, plan: Plan, causes: Collection[Cause] | None = None, *, is_robust: bool = False
    ) -> Iterator[tuple[float, Cause]]:
        error = functools.partial(self.error, plan, is_robust=is_robust)
        return ranked(list(self.causes if causes is None else causes), error)


def ranked(
    causes: list[Cause], error: Callable[[list[Cause]], float]
) -> Iterator[tuple[float, Cause]]:
    """Yields (squared error, cause) for each cause rounded on its own, the largest error first.

    The error of a set of causes is about the sum of their errors. So this bisects whichever set has
    the largest error, and finds the worst few among hundreds of causes in a few dozen runs.
    """
    heap = [(-error(causes), causes)] if causes else []
    while heap:
        negated, part = heapq.heappop(heap)
        if len(part) == 1 or not negated:
            yield from ((-negated, cause) for cause in part)
            continue
        for half in part[: len(part) // 2], part[len(part) // 2 :]:
            heapq.heappush(heap, (-error(half), half))


def _coarsest(*encodings: Encoding) -> Grid:
    """Returns a grid with the largest step and the narrowest bounds among the encodings."""
    lows, highs = zip(*(encoding.bounds for encoding in encodings), strict=True)
    return Grid(max(encoding.step for encoding in encodings), max(lows), min(highs))


def _reads(plan: Plan) -> Iterator[tuple[Site, Read]]:
    """Yields each place at which an operator reads an activation that may be rounded.

    An operator that only moves codes rounds nothing, so it is skipped unless it may have to
    requantize them first.
    """
    joins = {(g, op.outputs) for g, op, *_ in plan.groups.joins}
    for g, op in operators_of(plan.file):
        graph = plan.file.graphs[g]
        if op.kind in STRUCTURAL or not (floats := forms.floats(op, graph)):
            continue
        moves_codes = op.kind in MOVING and len(forms.types(op, graph, plan.target)) == 2
        if moves_codes and (g, op.outputs) not in joins:
            continue
        has_weights = op.kind in (*PRODUCTS, forms.LSTM, "SVDF")
        is_fine = (g, op.outputs[0]) in plan.groups.fine_readers
        for position, index in enumerate(op.inputs):
            if index in floats and (position == main_input(op) or not has_weights):
                yield ((g, op.outputs[0]), position), Read(g, op, index, is_fine)
