"""Clipping: shortens a range where the finer steps gain more than the saturated outliers lose.

The histograms show which ranges are stretched by a few values, and suggest where to clip them. The
simulated error of the model's outputs decides. A *limit* is the absolute value at which a group is
clipped, and every error here is a relative squared error, as `Simulation.error` gives it.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping

from nnjax.tflite._quantize.calibration import calibrate, reach_of
from nnjax.tflite._quantize.effects import Effects
from nnjax.tflite._quantize.groups import Group
from nnjax.tflite._quantize.histogram import Histogram
from nnjax.tflite._quantize.plan import Plan

# A group is a candidate if its reach is over this many times the 90th percentile of its magnitudes.
_LONG_TAIL = 6
# The fractions of values that `_without_extremes` tries treating as outliers.
_SHARES = 1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1
_MOST_TUNED = 12  # how many groups get a search for a limit of their own

# Other data may be louder, or depend more on its large values, so a range is clipped only for a
# clear gain.
_RISKY_SHARE = 1e-3  # a limit that clips this fraction of the values has its error counted double
_GOOD_ENOUGH = 1e-4  # a squared error below which nothing is gained
_WORTHWHILE = 0.8  # a shorter range must leave at most this share of the squared error


def with_clipped_ranges(plan: Plan, effects: Effects) -> Plan:
    """Returns the plan with limits on those ranges whose clipping lowers the outputs' error."""
    histograms = {
        group: histogram
        for group, histogram in plan.histograms.items()
        if group in effects.sites and _reach(plan, group) > _LONG_TAIL * histogram.quantile(0.9)
    }
    if not histograms or not plan.calibration.always_ends:
        return plan
    if plan.calibration.sample.is_partial:
        histograms = {group: histograms[group] for group in _reached_in_sample(plan, histograms)}
    clipped = _clipped(plan, effects, histograms)
    if not clipped.limits:
        return plan
    # The limits were chosen on a part of the sample, which may have left out a rare event.
    before, after = (effects.error_on_all_frames(p, is_robust=True) for p in (plan, clipped))
    return clipped if after < before + _GOOD_ENOUGH / 100 else plan


def _reached_in_sample(plan: Plan, groups: Iterable[Group]) -> list[Group]:
    """Returns the groups that get to at least half of their full reach on the sample.

    The effect of clipping any other group is unknown, since its large values are not in the sample.
    """
    try:
        ranges = calibrate(plan.calibration.runner, plan.calibration.sample).ranges
    except ValueError:  # such as an input that is zero in all of the sample
        return []
    reaches = collections.defaultdict[Group, float](float)
    for key, group in plan.groups.of.items():
        reaches[group] = max(reaches[group], reach_of(ranges.get(key, (0, 0))))
    return [group for group in groups if 2 * reaches[group] >= _reach(plan, group)]


def _clipped(plan: Plan, effects: Effects, histograms: Mapping[Group, Histogram]) -> Plan:
    """Clips all the candidates together, then tunes the limits of those that cause most error.

    Each limit is tuned in isolation, so the tuned limits are dropped if together they double the
    error.
    """
    plan, error = _without_extremes(plan, effects, histograms)
    limits = dict(plan.limits)
    ranked = effects.ranked(plan, histograms, is_robust=True)
    for own, group in itertools.islice(ranked, _MOST_TUNED):
        if own < _GOOD_ENOUGH / 100:
            break
        limits[group] = _best_limit(plan, effects, group, histograms[group], error - own)
    if limits == plan.limits:
        return plan
    tuned = plan.with_limits(limits)
    return tuned if effects.error(tuned, is_robust=True) < 2 * error else plan


def _reach(plan: Plan, group: Group) -> float:
    return reach_of(plan.full_spans[group])


def _without_extremes(
    plan: Plan, effects: Effects, histograms: Mapping[Group, Histogram]
) -> tuple[Plan, float]:
    """Clips all the candidates at twice a common quantile. Returns the best plan and its error.

    One extreme input stretches many ranges at once, so clipping any one of them would gain little.
    """
    error = effects.error(plan, is_robust=True)
    best = plan, error
    last = plan.limits
    least = error + _GOOD_ENOUGH
    for share in _SHARES:
        limits = {
            group: 2 * histogram.quantile(1 - share) for group, histogram in histograms.items()
        }
        limits = {group: r for group, r in limits.items() if 4 * r < _reach(plan, group)}
        if limits != last and _WORTHWHILE * least > _GOOD_ENOUGH:
            last = limits
            tried = plan.with_limits(limits)
            error = effects.error(tried, is_robust=True)
            if (cost := _with_risk(error, share) + _GOOD_ENOUGH) < _WORTHWHILE * least:
                best, least = (tried, error), cost
    return best


def _best_limit(
    plan: Plan, effects: Effects, group: Group, histogram: Histogram, others: float
) -> float:
    """Returns the largest limit for one group whose cost is close to the lowest found.

    The search simulates only this group's rounding, and lowers the limit by half an octave at a
    time for as long as that may help. `others` is the error that the other groups cause. A group
    that grows with the model's inputs is risky to clip, so it pays for the values that it clips,
    and its gain must be notable beside `others`.
    """
    reach = _reach(plan, group)
    is_risky = group in plan.groups.growing
    floor = max(others / _MOST_TUNED, _GOOD_ENOUGH) if is_risky else _GOOD_ENOUGH / 100
    limit = min(reach, 8 * plan.limits.get(group, math.inf))
    errors = [math.inf]
    costs = dict[float, float]()  # by limit
    while errors[-1] <= 3 * min(errors) and min(errors) > (1 - _WORTHWHILE) * floor:
        tried = plan.with_limits({**plan.limits, group: limit})
        errors.append(effects.error(tried, [group], is_robust=True))
        clipped = histogram.share_below(reach) - histogram.share_below(limit)
        costs[limit] = _with_risk(errors[-1], clipped * is_risky) + floor
        if (limit := limit / math.sqrt(2)) < histogram.quantile(0.5):
            break
    return max(limit for limit, cost in costs.items() if _WORTHWHILE * cost <= min(costs.values()))


def _with_risk(error: float, clipped_share: float) -> float:
    return error * (1 + clipped_share / _RISKY_SHARE)
