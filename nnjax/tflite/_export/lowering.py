"""Lowering a jaxpr to a graph of TFLite's operators.

`Lowering` interprets the jaxpr on `Value`s and constants. An equation on constants alone is
computed at once. For most others, it traces the primitive's rule and interprets that jaxpr in turn,
until it reaches the equations that `builtin` binds, which become nodes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from nnjax._base.source import Source, called_function, user_line
from nnjax._jaxpr.equations import ALL_CALLS, Equation, Shaped, constant, flatten
from nnjax._jaxpr.interpreter import interpret
from nnjax._jaxpr.parameters import named_by, taken_by, unhandled
from nnjax.tflite._export import fusion, marks, micro, sizes
from nnjax.tflite._export.builtin import (
    STORABLE,
    Builtin,
    FusedState,
    Site,
    Unsupported,
    builtin,
    typed,
)
from nnjax.tflite._export.nodes import Operand, Region, Value, emit, recomputed
from nnjax.tflite._export.rules import RULES, fourier
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets import Target


class Findings(dict[str, dict[str | None, None]]):
    """Messages, each with the source lines that it is about."""

    def add(self, message: str, source: Source = ()) -> None:
        self.setdefault(message, {})[user_line(source)] = None

    def lines(self) -> Iterator[str]:
        for message, places in self.items():
            listed = ", ".join(filter(None, places))
            yield f"{message} ({listed})" if listed else message


@dataclasses.dataclass(eq=False)
class _Complex(Value):
    """A complex value, which the file holds as two real tensors."""

    parts: Sequence[Operand] = ()  # real and imaginary


class Lowering:
    """Lowers a jaxpr to TFLite's operators, and collects every use that is unsupported."""

    def __init__(self, target: Target, *, fuses: bool = True) -> None:
        self.target, self._fuses = target, fuses
        self.problems, self.warnings = Findings(), Findings()
        # For each fused operator that holds a state, a map from each part of that state to the
        # operator's final value for it.
        self.kept: list[dict[Value, Operand]] = []
        self._initial: Mapping[Value, np.ndarray] = {}
        self._offered: Set[Value] = set()
        self._sizes: dict[str, Value] = {}  # each symbol's value in the current subgraph
        # Values of a type that no file can hold. Only their origin is reported, not each use.
        self._already_reported: set[Value] = set()

    def main(
        self,
        jaxpr: ClosedJaxpr,
        inputs: list[Value],
        state: Mapping[Value, np.ndarray],
        offered: Set[Value],
    ) -> list[Operand]:
        """Lowers the exported function, which takes `inputs` and then the state's parts.

        `state` maps each part to its initial value. A fused operator may hold the parts in
        `offered`. Returns the function's results.
        """
        self._initial, self._offered = state, offered
        inputs = [*inputs, *state]
        self._already_reported.update(v for v in inputs if v.dtype.name not in STORABLE)
        for name, place in sizes.solve([value.shape for value in inputs]).items():
            read = functools.partial(_read_symbol, place)
            (self._sizes[name],) = self._call(read, [inputs[place.position]])
        return self.run(jaxpr, inputs)

    def run(self, jaxpr: ClosedJaxpr, inputs: Sequence[Any], source: Source = ()) -> list[Any]:
        """Lowers a jaxpr. Its inputs and its results are `Value`s or constants."""
        equations, results = flatten(jaxpr, inputs, source)
        return interpret(equations, results, {}, self._apply)

    def _apply(self, equation: Equation, *operands: Operand) -> Sequence[Operand | None]:
        """Lowers an equation, and returns its results. An unread result may be None.

        An unsupported equation is added to `problems`. Its results are placeholders that no
        operator writes, so that lowering can go on and find the other problems.
        """
        try:
            return self._equation(equation, list(operands))
        except Unsupported as reason:
            follows = not self._already_reported.isdisjoint(_tensors(operands))
            # An earlier message may explain a type that a rule refuses, but not a missing rule.
            if not follows or not reason.args:
                self.problems.add(
                    f"{_name_in_messages(equation)} {reason}".strip(), equation.source
                )
            outputs = [v and Value.like(v.aval) for v in equation.outputs]
            self._already_reported.update(v for v in outputs if v and v.dtype.name not in STORABLE)
            return outputs

    def check_port(self, name: str, tensor: Value) -> None:
        """Records a problem if a file cannot have this tensor as an input or an output."""
        if tensor.dtype.name not in STORABLE or 0 in tensor.shape:
            self.problems.add(f"{name}, an input or output of {tensor.dtype}{list(tensor.shape)}")

    def _equation(self, equation: Equation, operands: list[Operand]) -> Sequence[Operand | None]:
        primitive, params = equation.original.primitive, equation.original.params
        types = [variable.aval for variable in equation.original.outvars]
        if equation.original.effects:
            raise Unsupported("with side effects")
        if equation.name == "tflite":
            return self._builtin(params["call"], operands, equation.source)
        if equation.name == "dim_as_value":
            _check_parameters(equation, {"dim"})
            names = sorted(sizes.names_in(params["dim"]))
            return self._call(
                lambda *known: sizes.evaluate(params["dim"], dict(zip(names, known, strict=True))),
                [self._sizes[name] for name in names],
            )
        fixed = not sizes.is_open(*(size for t in types for size in t.shape))
        if equation.name != "platform_index" and fixed and not _tensors(operands):
            with jax.ensure_compile_time_eval():
                results = primitive.bind(*operands, **primitive.get_bind_params(params))
            return [*map(constant, results if primitive.multiple_results else [results], types)]
        if fixed and all(isinstance(t.dtype, np.dtype) and not t.size for t in types):
            return [np.zeros(t.shape, t.dtype) for t in types]
        if equation.name in ("complex", "real", "imag"):
            _check_parameters(equation)
            return [_paired(equation.name, types[0], operands)]
        if equation.name == "while":
            _check_parameters(equation, named_by(Lowering._while))
            given = taken_by(Lowering._while, equation.original)
            return self._while(equation.source, operands, **given)
        if equation.name in ALL_CALLS:  # only an unknown parameter keeps one from being inlined
            _check_parameters(equation)
        return self._rewrite(equation, operands)

    def _builtin(self, call: Builtin, operands: list[Operand], source: Source) -> Sequence[Operand]:
        if self.target == "micro" and (substitute := micro.substitute(call, operands)):
            return self._call(functools.partial(substitute, call), operands, source)
        results = fusion.apply(call, operands)
        if (node := results[0].node) and not node.source:
            node.source = source
        return results

    def _rewrite(self, equation: Equation, operands: list[Operand]) -> Sequence[Operand | None]:
        """Lowers an equation by tracing and lowering its primitive's rule."""
        primitive, params = equation.original.primitive, equation.original.params
        types = [typed(v.aval.shape, v.aval.dtype) for v in equation.original.outvars]
        if primitive.name not in RULES:
            raise Unsupported
        rule = RULES[primitive.name]
        _check_parameters(equation, named_by(rule))
        given = taken_by(rule, equation.original)
        if any(getattr(value.dtype, "kind", "") == "c" for value in (*operands, *types)):
            rule = fourier.rule_for(equation.original, given)
        else:
            rule = functools.partial(rule, **given)
        state = params["call"].state(operands) if primitive.name == "nnjax" else []
        offered = 0 < len(state) == len(self._offered & {*_tensors(state)})
        site = Site(
            types,
            [variable is not None for variable in equation.outputs],
            functools.partial(self.warnings.add, source=equation.source),
            self.target if self._fuses else None,
            FusedState([self._initial[v] for v in state], lambda: self.kept.append({}))
            if offered
            else None,
            not self._initial.keys().isdisjoint(_tensors(state)),
        )

        def rewritten(*arguments: Any) -> list[Any]:
            # The equation already has its precision. The caller's default must not apply again.
            with jax.default_matmul_precision(None):
                results = rule(site, *arguments)
            results = results if primitive.multiple_results else [results]
            return list(itertools.compress(results, site.used))

        count = len(self.kept)
        results = iter(self._call(rewritten, operands, equation.source))
        outputs = [variable and next(results) for variable in equation.outputs]
        if len(self.kept) > count and offered:
            self.kept[count] |= zip(state, outputs[1:], strict=True)
        return outputs

    def _call(
        self, f: Callable[..., Any], operands: Sequence[Operand], source: Source = ()
    ) -> list[Any]:
        """Traces and lowers `f(*operands)`, which gets each `Value` as a tracer."""
        tensors = {i: value for i, value in enumerate(operands) if isinstance(value, Value)}
        try:
            jaxpr, _ = marks.trace(
                lambda traced: f(*(traced.get(i, value) for i, value in enumerate(operands))),
                {i: typed(t.shape, t.dtype) for i, t in tensors.items()},
            )
        except (jax.errors.InconclusiveDimensionOperation, TypeError):
            if not sizes.is_open(*(size for t in tensors.values() for size in t.shape)):
                raise
            raise Unsupported("along an open axis") from None
        return self.run(jaxpr, list(tensors.values()), source)

    def _subgraph(
        self,
        source: Source,
        jaxpr: ClosedJaxpr,
        given: Sequence[Operand],
        captured: list[Value],
        passed: int = 0,
    ) -> Region:
        """Lowers a jaxpr on the operands `given`, as a subgraph whose inputs are `captured`.

        The constants among `given` are stored inside the subgraph. Its last `passed` inputs are
        also outputs.
        """
        inputs, outside = {tensor: Value.like(tensor) for tensor in captured}, self._sizes
        arguments = [inputs[value] if isinstance(value, Value) else value for value in given]
        self._sizes = {name: inputs[size] for name, size in outside.items()}
        results = self.run(jaxpr, arguments, source)
        self._sizes = outside
        return Region.of(list(inputs.values()), results, passed)

    def _while(
        self,
        source: Source,
        operands: list[Operand],
        *,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> list[Value]:
        """Makes a WHILE. Subgraphs cannot read outer tensors, so the loop carries those too."""
        count = cond_nconsts + body_nconsts
        fixed = _tensors([*operands[:count], *self._sizes.values()])
        initial = operands[count:]
        for value in *fixed, *initial:
            if value.dtype.name.startswith("complex"):
                raise Unsupported("on complex numbers")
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


def _name_in_messages(equation: Equation) -> str:
    if isinstance(equation.original.params.get("call"), marks.Call):
        return "an nnjax operator"
    # Newer versions of JAX bind this one primitive for several functions, such as `jnp.frexp`.
    # If no line of the user's calls it, the class of its parameter is the best name: `Frexp`.
    if equation.name == "call_hi_primitive":
        classes = (type(value).__name__ for value in equation.original.params.values())
        return called_function(equation.source) or next(classes, equation.name)
    return equation.name


def _check_parameters(equation: Equation, read: Collection[str] = ()) -> None:
    if settings := unhandled(equation.original, read):
        raise Unsupported(f"with {settings}")


def _tensors(values: Iterable[Operand]) -> list[Value]:
    """Returns the distinct `Value`s among the operands, without the constants."""
    return list(dict.fromkeys(value for value in values if isinstance(value, Value)))


def _paired(name: str, result: Shaped, operands: list[Operand]) -> Operand:
    """Lowers `complex`, `real` or `imag`, which only pair two values or pick one of a pair."""
    if name == "complex":
        return _Complex(result.shape, result.dtype, parts=operands)
    if not isinstance(z := operands[0], _Complex):
        raise Unsupported(f"on {z.dtype}")
    part = z.parts[name == "imag"]
    if part.shape == z.shape:
        return part
    if isinstance(part, Value) or sizes.is_open(*z.shape):
        raise Unsupported("of a complex number with one scalar part")
    return np.broadcast_to(part, z.shape)


def _read_symbol(place: sizes.SizeSource, x: jax.Array) -> jax.Array:
    """Computes a symbol's value at run time, from the shape of the input x."""
    _, axis, factor, offset = place
    code = schema().TensorType.INT32
    size = builtin("SHAPE", typed([x.ndim], np.int32), x, takes=STORABLE, out_type=code)[axis]
    return size if (factor, offset) == (1, 0) else jax.lax.div(size - offset, np.int32(factor))
