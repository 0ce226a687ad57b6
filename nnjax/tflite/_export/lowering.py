"""From a jaxpr to a graph of TFLite's operators."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nnjax._base.equations import (
    Equation,
    Variable,
    constant,
    flatten,
)
from nnjax._base.source import Source, user_line
from nnjax.tflite._export import fusion, marks
from nnjax.tflite._export.builtin import STORABLE, Site, Unsupported, typed
from nnjax.tflite._export.nodes import Region, Value, emit, recomputed
from nnjax.tflite._export.rules import RULES


class Findings(dict[str, dict[str | None, None]]):
    """Messages, each with the source lines that it is about."""

    def add(self, message: str, source: Source = ()) -> None:
        self.setdefault(message, {})[user_line(source)] = None

    def lines(self) -> Iterator[str]:
        for message, places in self.items():
            listed = ", ".join(filter(None, places))
            yield f"{message} ({listed})" if listed else message


class Lowering:
    """It goes on past a problem, to find them all."""

    def __init__(self) -> None:
        self.problems, self.warnings = Findings(), Findings()
        self._consequences: set[Value] = set()  # of problems, in types that no file holds

    def run(self, jaxpr: Any, inputs: Sequence[Any], source: Source = ()) -> list[Any]:
        """Values are tensors and constants."""
        equations, results = flatten(jaxpr, inputs, source)
        values: dict[Variable | None, Any] = {}

        def read(value: Any) -> Any:
            return values[value] if isinstance(value, Variable) else value

        for equation in equations:
            try:
                outputs = self._equation(equation, [*map(read, equation.inputs)])
            except Unsupported as reason:
                name, call = equation.original.primitive.name, equation.original.params.get("call")
                name = "an nnjax operator" if isinstance(call, marks.Call) else name
                follows = not self._consequences.isdisjoint(_tensors([*map(read, equation.inputs)]))
                # A primitive that has no rule is a cause in any type.
                if not follows or not reason.args:
                    self.problems.add(f"{name} {reason}".strip(), equation.source)
                outputs = [v and Value.like(v.aval) for v in equation.outputs]
                self._consequences.update(v for v in outputs if v and v.dtype.name not in STORABLE)
            values.update(zip(equation.outputs, outputs, strict=True))
        return [*map(read, results)]

    def check_port(self, name: str, tensor: Value) -> None:
        if tensor.dtype.name not in STORABLE or 0 in tensor.shape:
            self.problems.add(f"{name}, an input or output of {tensor.dtype}{list(tensor.shape)}")

    def _equation(self, equation: Equation, operands: list[Any]) -> list[Any]:
        primitive, params = equation.original.primitive, equation.original.params
        types = [variable.aval for variable in equation.original.outvars]
        if equation.original.effects:
            raise Unsupported("with side effects")
        if primitive.name == "tflite":
            return fusion.apply(params["call"], operands)
        if primitive.name != "platform_index" and not _tensors(operands):
            with jax.ensure_compile_time_eval():
                results = primitive.bind(*operands, **params)
            return [*map(constant, results if primitive.multiple_results else [results], types)]
        if all(isinstance(t.dtype, np.dtype) and not t.size for t in types):
            return [np.zeros(t.shape, t.dtype) for t in types]
        if primitive.name == "while":
            return self._while(equation.source, operands, **params)
        if primitive.name not in RULES:
            raise Unsupported
        return self._rewrite(equation, operands)

    def _rewrite(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """Traces the primitive's rule, and lowers that in its place."""
        site = Site(
            [typed(v.aval.shape, v.aval.dtype) for v in equation.original.outvars],
            [variable is not None for variable in equation.outputs],
            functools.partial(self.warnings.add, source=equation.source),
        )
        tensors = {i: value for i, value in enumerate(operands) if isinstance(value, Value)}

        def rewritten(traced: dict[int, Any]) -> list[Any]:
            primitive, params = equation.original.primitive, equation.original.params
            arguments = (traced.get(i, value) for i, value in enumerate(operands))
            results = RULES[primitive.name](site, *arguments, **params)
            results = results if primitive.multiple_results else [results]
            return list(itertools.compress(results, site.used))

        jaxpr, _ = marks.trace(rewritten, {i: typed(t.shape, t.dtype) for i, t in tensors.items()})
        results = iter(self.run(jaxpr, list(tensors.values()), equation.source))
        return [variable and next(results) for variable in equation.outputs]

    def _subgraph(
        self, source: Source, jaxpr: Any, given: list[Any], captured: list[Value], passed: int = 0
    ) -> Region:
        """Its inputs stand for the `captured` tensors. The constants among `given` go inside."""
        inputs = {tensor: Value.like(tensor) for tensor in captured}
        arguments = [inputs[value] if isinstance(value, Value) else value for value in given]
        return Region.of(list(inputs.values()), self.run(jaxpr, arguments, source), passed)

    def _while(
        self,
        source: Source,
        operands: list[Any],
        *,
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> list[Any]:
        count = cond_nconsts + body_nconsts
        fixed, initial = _tensors(operands[:count]), operands[count:]
        carry = [Value.like(value) for value in initial]
        cond = self._subgraph(source, cond_jaxpr, operands[:cond_nconsts] + carry, carry + fixed)
        if cond.outputs[0].shape:
            raise Unsupported("under vmap, with a condition for each member")
        body = self._subgraph(
            source, body_jaxpr, operands[cond_nconsts:count] + carry, carry + fixed, len(fixed)
        )
        inputs = *map(recomputed, initial), *fixed
        results = emit("WHILE", inputs, *inputs, cond_subgraph_index=cond, body_subgraph_index=body)
        return results[: len(carry)]


def _tensors(values: Sequence[Any]) -> list[Value]:
    return list(dict.fromkeys(value for value in values if isinstance(value, Value)))
