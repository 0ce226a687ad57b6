"""Makes random files of one to three operators that LiteRT runs, and checks nnjax against it."""

import copy
import re
from typing import NamedTuple

import numpy as np
from random_operators import RECIPES, Draw
from tflite_models import Builder, Tensor, given, options, result


class Step(NamedTuple):
    kind: str
    inputs: list  # `Tensor`s; one object that appears twice is one operand
    results: list  # with the values that LiteRT gave them
    table: object


class Sample(NamedTuple):
    steps: list[Step]
    builder: Builder
    outputs: list[Tensor]
    expected: list[np.ndarray]


def sample(kind, seed, runtime, alone=False):
    """Returns a random file around an operator of this kind. `alone` adds no other operator."""
    d, steps = Draw(np.random.default_rng([seed, *kind.encode()])), []
    for _ in range(500):
        x = d.tensor(d.shape(RECIPES[kind][1]))
        if step := _step(d, kind, x, [], runtime):
            steps.append(step)
            break
    assert steps, f"LiteRT runs no random {kind}"
    length = 1 if alone else d.between(1, 3)
    for _ in range(20):
        if len(steps) < length:
            steps = (_grown_in_front if d.chance(0.3) else _grown)(d, steps, runtime)
    read = {id(t) for step in steps for t in step.inputs}
    outputs = [t for step in steps for t in step.results if id(t) not in read or d.chance(0.3)]
    plain, wrapped = (_build(steps, outputs, wrap) for wrap in (None, d.pick("IF", "WHILE")))
    expected = runtime.run(plain.content(), plain.feeds)
    if (
        d.chance(0.3) and not alone
    ):  # LiteRT loses a subgraph's results if it can compute them ahead
        again = runtime.run(wrapped.content(), wrapped.feeds)
        if again and all(map(np.array_equal, again, expected)):
            return Sample(steps, wrapped, outputs, expected)
    return Sample(steps, plain, outputs, expected)


def _step(d, kind, x, before, runtime):
    """Draws an operator that reads x and follows the steps `before`, and runs it in LiteRT.

    Returns None unless LiteRT computes results that are finite, and small in size and magnitude.
    """
    try:
        inputs, results, table = RECIPES[kind][0](d, x)
    except (ValueError, IndexError, TypeError):  # the recipe cannot use this x
        return None
    step = Step(kind, inputs, [t._replace() for t in results], table)
    for _ in range(2):  # the second time with the shapes declared
        builder = _build([*before, step], step.results)
        values = runtime.run(builder.content(), builder.feeds)
        if not values or not all(
            0 < a.size < 2000 and abs(np.float64(a)).max() < 1e5 for a in values
        ):
            return None
        step = step._replace(
            results=[t._replace(value=np.asarray(a)) for t, a in zip(results, values, strict=True)]
        )
    return step


def _grown(d, steps, runtime):
    """Tries to append an operator that reads one of the steps' results or shares an operand."""
    step, kind = d.pick(*steps), d.pick(*RECIPES)
    x = d.pick(*step.inputs) if d.chance(0.3) else d.pick(*step.results)
    if x is None or x.role == "variable" or RECIPES[kind][1] not in (None, x.value.ndim):
        return steps
    # A tanh reaches 1 a little earlier in one library than in another.
    if kind in ("CAST", "CEIL", "FLOOR") and x.role == "result" and (abs(x.value) == 1).any():
        return steps
    new = _step(d, kind, x, steps, runtime)
    return [*steps, new] if new else steps


def _grown_in_front(d, steps, runtime):
    """Tries to make one of the steps' operands the result of a TRANSPOSE in front of them."""
    x = d.pick(*(t for step in steps for t in step.inputs))
    if x is None or x.role not in ("constant", "input") or not x.value.ndim * x.value.size:
        return steps
    moved, source = x._replace(role="result"), x._replace(value=x.value.T.copy())
    if np.ndim(x.scale):
        source = source._replace(axis=x.value.ndim - 1 - x.axis)
    order = Tensor(np.arange(x.value.ndim, dtype=np.int32)[::-1].copy())
    grown = [Step("TRANSPOSE", [source, order], [moved], None)]
    grown += [s._replace(inputs=[moved if t is x else t for t in s.inputs]) for s in steps]
    builder = _build(grown, [t for step in grown for t in step.results])
    return steps if runtime.run(builder.content(), builder.feeds) is None else grown


def _build(steps, outputs, wrap=None):
    """Returns a `Builder` that holds the steps.

    With `wrap`, they are the subgraph of an "IF" or a "WHILE". About half of their constants are
    then passed in as its inputs.
    """
    operands = {id(t): t for step in steps for t in step.inputs if t is not None}.values()
    passed = [
        t for i, t in enumerate(operands) if t.role == "input" or (t.role == "constant" and i % 2)
    ]
    b, indices = Builder(), {id(None): -1}

    def arguments():
        return [b.tensor(t._replace(role="input")) for t in carried]

    if wrap:
        empty = [t._replace(value=np.zeros_like(t.value), role="input") for t in outputs]
        carried = [*passed, *empty, given(np.int32(0))] if wrap == "WHILE" else passed
        inputs = [b.tensor(t) for t in carried]
        if wrap == "IF":
            table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
            b.graph.outputs = b.op(
                "IF", [b.tensor(given(np.array([True]))), *inputs], outputs, table
            )
        else:
            table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
            results = [t._replace(role="result") for t in carried]
            b.graph.outputs = b.op("WHILE", inputs, results, table)[len(passed) : -1]
            b.start_subgraph()
            b.graph.outputs = b.op("LESS", [arguments()[-1], b.tensor(1)], [result("bool")])
        b.start_subgraph()
        inside = arguments()
        indices |= zip(map(id, passed), inside, strict=False)
    for kind, inputs, results, table in steps:
        indices |= {id(t): b.tensor(t) for t in inputs if id(t) not in indices}
        written = b.op(kind, [indices[id(t)] for t in inputs], results, copy.copy(table))
        indices |= zip(map(id, results), written, strict=True)
    b.graph.outputs = [indices[id(t)] for t in outputs]
    if wrap == "WHILE":
        count = b.op("ADD", [inside[-1], b.tensor(1)], [result("int32")], options("Add"))
        b.graph.outputs = [*inside[: len(passed)], *b.graph.outputs, *count]
    return b


def check(sample, folder, target="litert"):
    """Returns nnjax's refusal, which must name an operator, or None if it agrees with LiteRT."""
    try:
        model = sample.builder.load(folder, target=target)
        actual, _ = model(model.params, *sample.builder.feeds)
    except ValueError as error:
        return _by_name(sample, str(error))
    makers = {id(t): step for step in sample.steps for t in step.results}
    for a, e, t in zip(actual, sample.expected, sample.outputs, strict=True):
        where = f"a result of {makers[id(t)].kind} in\n{describe(sample)}"
        assert (a.shape, a.dtype.kind) == (e.shape, e.dtype.kind), where
        rounding = {"float32": 1e-5, "float16": 2e-3}.get(e.dtype.name, 0)
        atol = rounding * max(1, abs(np.float64(e)).max())
        np.testing.assert_allclose(np.float64(a), np.float64(e), 0, atol, err_msg=where)
    return None


def _by_name(sample, refusal):
    assert any(step.kind in refusal for step in sample.steps), refusal
    assert not re.search(r"tracer|\b(jax|jnp|lax|ufunc)", refusal, re.IGNORECASE), refusal
    return refusal


def describe(sample):
    def tensor(t):
        if t is None:
            return "-"
        values = f" = {t.value.tolist()}" * (t.value.size < 7)
        codes = "" if t.scale is None else f" at {np.round(t.scale, 5)}, {t.zero_point}"
        return f"{t.role} {t.value.dtype}{list(t.value.shape)}{codes}{values}"

    return "\n".join(
        f"{kind}({'; '.join(map(tensor, inputs))}) -> {'; '.join(map(tensor, results))} "
        f"{vars(table) if table else ''}"
        for kind, inputs, results, table in sample.steps
    )
