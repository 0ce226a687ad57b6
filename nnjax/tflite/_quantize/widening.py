"""Widening as few operators as it takes to bring a model's error within a limit."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import Key
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.effects import Cause, Effects
from nnjax.tflite._quantize.groups import Group
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import TYPES

_MOST_TRIES = 6  # of the real integer model, each of which is compiled


class _Step(NamedTuple):
    """Removes one cause of error, by widening the operators that write and read it."""

    cause: Cause
    type: str
    at_ports: bool  # this step only adds the inputs and outputs, to another with the same cause


def within(
    max_error: float,
    plan: Plan,
    effects: Effects,
    types: Sequence[str],
    measure: Callable[[Plan], float],
) -> Plan | None:
    """The simulation picks the operators, and the integer model itself confirms the choice.

    `measure` gives that model's error. Returns None if these types are not enough.
    """
    if measure(plan) <= max_error:
        return plan
    if plan.limits and _clips_too_much(plan, effects, max_error):
        plan = plan.with_limits({})
    goal, tried = max_error**2, plan
    everything = _applied(plan, effects, _steps(effects.causes, types[-1]))
    for tries in itertools.count(1):
        if (error := measure(tried)) <= max_error:
            return tried
        if tries == _MOST_TRIES:
            break
        # The simulation lacks some errors, so it must aim lower by what it missed.
        goal = 0.9 * min(goal, effects.error(tried) * (max_error / error) ** 2)
        if (steps := _fewest(goal, plan, effects, types)) is None:
            break
        tried = _applied(plan, effects, steps)
    return everything if measure(everything) <= max_error else None


def _clips_too_much(plan: Plan, effects: Effects, max_error: float) -> bool:
    """Clipping spares ordinary frames at the cost of extreme ones, which no wider type undoes."""
    wide = _applied(plan, effects, _steps(effects.sites, "int16"))
    clipped, whole = map(effects.error_on_all_frames, (wide, wide.with_limits({})))
    return clipped - whole > max_error**2 / 4


def _fewest(goal: float, plan: Plan, effects: Effects, types: Sequence[str]) -> list[_Step] | None:
    def is_enough(steps: Iterable[_Step]) -> bool:
        return effects.error(_applied(plan, effects, steps)) <= goal

    narrower: list[_Step] = []  # all that the narrower types can do
    for type in types:
        causes = list(effects.sites) if type == "int16" else effects.causes
        if not is_enough(everything := [*narrower, *_steps(causes, type)]):
            narrower = everything
            continue
        chosen: list[_Step] = []
        for _, cause in effects.ranked(_applied(plan, effects, narrower), causes):
            chosen += _steps([cause], type)
            if is_enough([*narrower, *chosen]):
                break
        # The inputs and outputs keep their types if they can. Then the smallest causes go first.
        steps = sorted([*reversed(chosen), *narrower], key=lambda step: not step.at_ports)
        return _needed(steps, [], is_enough)
    return None


def _steps(causes: Iterable[Cause], type: str) -> list[_Step]:
    return [_Step(cause, type, at_ports) for cause in causes for at_ports in (False, True)]


def _needed(
    steps: list[_Step], others: list[_Step], is_enough: Callable[[list[_Step]], bool]
) -> list[_Step]:
    """Drops the steps that the others can do without, a half at a time."""
    if is_enough(others):
        return []
    if len(steps) < 2:
        return steps
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    first = _needed(first, others + second, is_enough)
    return first + _needed(second, others + first, is_enough)


def _applied(plan: Plan, effects: Effects, steps: Iterable[_Step]) -> Plan:
    groups, ports, steps = dict[Group, str](), dict[Key, str](), set(steps)
    for cause, type, at_ports in sorted(steps, key=lambda step: TYPES.index(step.type)):
        sites = effects.sites.get(cause, [])
        if not at_ports:
            reads = (effects.reads[site][:2] for site in sites if site in effects.reads)
            for g, op in [*reads, *effects.products.get(cause, ())]:
                groups[plan.groups.of[g, forms.floats(op, plan.file.graphs[g])[-1]]] = type
            groups[cause] = type
        elif _Step(cause, type, False) in steps:
            ports |= {effects.ports[site]: type for site in sites if site in effects.ports}
    return plan.with_types(groups, ports)


def changes(plan: Plan, effects: Effects) -> list[str]:
    """Names what runs in float, and what is wider than it would be without a limit."""
    usual, found = plan.with_types({}, {}), collections.defaultdict[str, list[str]](list)
    for (side, name), key in effects.ports.items():
        if (type := plan.port(key).type) != usual.port(key).type:
            found[type].append(f"the {side} '{printable(name)}'")
    for g, op, *_ in plan.groups.computations:
        if (type := plan.type_of(g, op)) == "float32" or type != usual.type_of(g, op):
            found[type].append(
                f"{op.kind} '{printable(plan.file.tensor((g, op.outputs[0])).name)}'"
            )
    return [f"{type}: {name}" for type in reversed(TYPES) for name in found[type]]
