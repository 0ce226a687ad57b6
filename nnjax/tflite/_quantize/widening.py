"""Mixed precision: widens as few operators as possible to bring the error within `max_error`.

The simulation picks the operators, and the real integer model confirms the choice.
"""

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

_MOST_TRIES = 6  # candidates to measure with the real integer model, since each must be compiled


class _Widening(NamedTuple):
    """Removes one cause of error, by widening the operators that write and read it."""

    cause: Cause
    type: str
    # If set, this widens the model's inputs and outputs in the cause's group instead. It has an
    # effect only together with the widening of the operators, for the same cause and type.
    at_ports: bool


def within(
    max_error: float,
    plan: Plan,
    effects: Effects,
    types: Sequence[str],
    measure: Callable[[Plan], float],
) -> Plan | None:
    """Returns a plan whose error is at most `max_error`, or None if `types` are not enough.

    `types` are those to widen to, narrowest first. `measure` returns the relative RMS error of the
    real integer model for a plan.
    """
    if measure(plan) <= max_error:
        return plan
    if plan.limits and _clips_too_much(plan, effects, max_error):
        plan = plan.with_limits({})
    goal = max_error**2  # for the simulation, whose errors are squared
    tried = plan
    everything = _applied(plan, effects, _widenings(effects.causes, types[-1]))
    for tries in itertools.count(1):
        if (error := measure(tried)) <= max_error:
            return tried
        if tries == _MOST_TRIES:
            break
        # The simulation misses some errors, so lower its goal by the ratio that it was off by.
        goal = 0.9 * min(goal, effects.error(tried) * (max_error / error) ** 2)
        if (widenings := _fewest(goal, plan, effects, types)) is None:
            break
        tried = _applied(plan, effects, widenings)
    return everything if measure(everything) <= max_error else None


def _clips_too_much(plan: Plan, effects: Effects, max_error: float) -> bool:
    """Whether clipping alone uses up over a quarter of the allowed squared error.

    Clipping helps ordinary frames at the cost of extreme ones, which no wider type undoes.
    """
    wide = _applied(plan, effects, _widenings(effects.sites, "int16"))
    clipped, whole = map(effects.error_on_all_frames, (wide, wide.with_limits({})))
    return clipped - whole > max_error**2 / 4


def _fewest(
    goal: float, plan: Plan, effects: Effects, types: Sequence[str]
) -> list[_Widening] | None:
    """Returns a small set of widenings that meets `goal` in the simulation, or None.

    It takes the worst causes until they are enough, and then drops the widenings that turn out to
    be needless. A wider type is tried only if the narrower ones cannot meet the goal.
    """

    def is_enough(widenings: Iterable[_Widening]) -> bool:
        return effects.error(_applied(plan, effects, widenings)) <= goal

    narrower: list[_Widening] = []  # every widening to the types that were not enough
    for type in types:
        causes = list(effects.sites) if type == "int16" else effects.causes
        if not is_enough(everything := [*narrower, *_widenings(causes, type)]):
            narrower = everything
            continue
        chosen: list[_Widening] = []
        for _, cause in effects.ranked(_applied(plan, effects, narrower), causes):
            chosen += _widenings([cause], type)
            if is_enough([*narrower, *chosen]):
                break
        # `_needed` drops from the front first. The ports lead, so that they keep their types if
        # they can, and the smallest causes follow.
        widenings = sorted(
            [*reversed(chosen), *narrower], key=lambda widening: not widening.at_ports
        )
        return _needed(widenings, [], is_enough)
    return None


def _widenings(causes: Iterable[Cause], type: str) -> list[_Widening]:
    return [_Widening(cause, type, at_ports) for cause in causes for at_ports in (False, True)]


def _needed(
    widenings: list[_Widening],
    others: list[_Widening],
    is_enough: Callable[[list[_Widening]], bool],
) -> list[_Widening]:
    """Returns those of `widenings` that are still needed beside `others`, found by bisection."""
    if is_enough(others):
        return []
    if len(widenings) < 2:
        return widenings
    first, second = widenings[: len(widenings) // 2], widenings[len(widenings) // 2 :]
    first = _needed(first, others + second, is_enough)
    return first + _needed(second, others + first, is_enough)


def _applied(plan: Plan, effects: Effects, widenings: Iterable[_Widening]) -> Plan:
    """Returns the plan with exactly these widenings. Where several overlap, the widest wins."""
    groups, ports = dict[Group, str](), dict[Key, str]()
    widenings = set(widenings)
    for cause, type, at_ports in sorted(widenings, key=lambda widening: TYPES.index(widening.type)):
        sites = effects.sites.get(cause, [])
        if not at_ports:
            reads = (effects.reads[site][:2] for site in sites if site in effects.reads)
            for g, op in [*reads, *effects.products.get(cause, ())]:
                groups[plan.groups.of[g, forms.floats(op, plan.file.graphs[g])[-1]]] = type
            groups[cause] = type
        elif _Widening(cause, type, False) in widenings:
            ports |= {effects.ports[site]: type for site in sites if site in effects.ports}
    return plan.with_types(groups, ports)


def changes(plan: Plan, effects: Effects) -> list[str]:
    """Returns a line for each operator that runs in float, and each widened operator or port."""
    usual = plan.with_types({}, {})
    found = collections.defaultdict[str, list[str]](list)  # names by type
    for (side, name), key in effects.ports.items():
        if (type := plan.port(key).type) != usual.port(key).type:
            found[type].append(f"the {side} '{printable(name)}'")
    for g, op, *_ in plan.groups.computations:
        if (type := plan.type_of(g, op)) == "float32" or type != usual.type_of(g, op):
            found[type].append(
                f"{op.kind} '{printable(plan.file.tensor((g, op.outputs[0])).name)}'"
            )
    return [f"{type}: {name}" for type in reversed(TYPES) for name in found[type]]
