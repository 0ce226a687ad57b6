"""The choice of records, against a search of all subsets."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax._jaxpr.equations import inputs_of
from nnjax._jaxpr.step import Step
from nnjax._loop.linear.records import cheapest_records, cost_of, price


def random_step(seed):
    rng = np.random.default_rng(seed)

    def f(*values):
        values = [*values]
        for _ in range(6):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            match rng.integers(3):
                case 0:
                    values.append(jax.lax.tanh(a))
                case 1:
                    values.append(jax.lax.concatenate([a, b], 0))
                case _:
                    values.append(jax.lax.sort(a)[: rng.integers(1, a.size + 1)])
        return values[-3:]

    return Step.read(jax.make_jaxpr(f)(jnp.zeros(5), jnp.zeros(9)))


@pytest.mark.parametrize("seed", range(8))
def test_no_other_records_are_cheaper(seed):
    step = random_step(seed)
    values = [*step.xs, *(equation.outputs[0] for equation in step.equations)]

    def total(records):
        again = step.needed(step.results, records)
        if {*inputs_of(again), *step.results}.intersection(step.xs).difference(records):
            return math.inf
        return sum(map(price, records)) + cost_of(again)

    subsets = (s for n in range(len(values) + 1) for s in itertools.combinations(values, n))
    found = cheapest_records(step.equations, step.results, {v: price(v) for v in step.xs})
    assert total(found) == min(map(total, subsets))
