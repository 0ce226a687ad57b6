"""Emits JAX's element-wise primitives as C expressions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from nnjax._jaxpr.equations import Equation, type_of
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.step import Step
from nnjax._kernel.c import helpers
from nnjax._kernel.c.integers import Integers
from nnjax._kernel.c.scalars import Helper, Scalar, statements
from nnjax._kernel.c.types import BOOL, FLOAT32, FLOATS, HALVES, NAMES, Bounds, suffix
from nnjax._kernel.program.functions import exact
from nnjax._kernel.program.functions.tracing import (
    PARAMETERS,
    by_kind,
    function_for,
    instructions_of,
    through_float32,
    traced,
)
from nnjax._kernel.program.stages import Params
from nnjax._kernel.program.support import is_product_in_c

# A function of more equations than this is defined once and called. The limit is higher for
# integers, since bounds and constants at each use make most of the inlined equations vanish.
_MOST_INLINED = {"f": 7, "iu": 80}

# The functions whose subnormal operands must be flushed, and those whose results must be.
_READ_EXPONENTS = "log", "log2", "pow", "cbrt", "rem", "atan2"
_UNDERFLOWING = "exp", "exp2", "erfc", "pow"

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
# {f} is the suffix of a libm function: "f" for float32, as in sqrtf, and nothing for float64.
_OF_FLOATS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _ARITHMETIC.items()},
    **dict.fromkeys(("div", "exact_quotient"), "{0} / {1}"),
    **{name: f"{name}{{f}}({{0}})" for name in ("sqrt", "floor", "ceil")},
    "abs": "fabs{f}({0})",
    "neg": "-{0}",
}


class Arithmetic(Integers):
    """Builds scalars for JAX's primitives. No operand values can cause undefined behaviour."""

    def apply(
        self,
        name: str,
        given: Sequence[np.dtype],
        made: np.dtype,
        operands: Sequence[Scalar],
        params: Params | None = None,
    ) -> Scalar:
        """Applies a primitive. `given` has the operands' dtypes in JAX, and `made` the result's."""
        params, dtype = params or {}, given[0]
        if name == "select_n":
            return self._select_n(dtype, *operands)
        if name == "bitcast_convert_type":
            return self._bitcast(dtype, made, *operands)
        if any(t in HALVES for t in (*given, made)):
            return through_float32(
                operands,
                given,
                made,
                apply=lambda wide, given, made: self.apply(name, given, made, wide, params),
                call=self._function,
            )
        if name == "convert_element_type":
            return self._convert(dtype, made, *operands)
        if function := function_for(name, dtype):
            static = {key: params[key] for key in PARAMETERS.get(name, ())}
            function = _without_subnormals(name, function) if dtype in FLOATS else function
            return self._function(function, given, operands, **static)
        if name == "round" and params["rounding_method"]:
            return self._of_floats("rint{f}({0})", dtype, *operands)
        if name == "round":  # every quantization needs it, and the library's is a slow call
            return self._function(exact.round_away, given, operands)
        method = by_kind(_TABLE, name, dtype)
        assert method, f"{name} is neither an instruction nor an element-wise function of them"
        return method(self, dtype, *operands)

    def interpreted(self, step: Step, operands: Sequence[Scalar]) -> Scalar:
        """Inlines a traced function of scalars, and returns its result."""

        def scalar(value: Scalar | np.ndarray) -> Scalar:
            return value if isinstance(value, Scalar) else self.constant(value)

        def apply(equation: Equation, *inputs: Scalar | np.ndarray) -> list[Scalar]:
            given = [type_of(v).dtype for v in equation.inputs]
            made = equation.outputs[0].aval.dtype
            params = equation.original.params
            return [self.apply(equation.name, given, made, [*map(scalar, inputs)], params)]

        return scalar(*interpret(step.equations, step.results, assign(step.xs, operands), apply))

    def _function(
        self,
        f: Callable[..., Array],
        given: Sequence[np.dtype],
        operands: Sequence[Scalar],
        /,
        **static: Any,
    ) -> Scalar:
        """Traces f, and inlines it if it is short.

        Otherwise it becomes a helper, which is called.
        """
        step = traced(f, tuple(given), **static)
        if len(step.equations) <= _MOST_INLINED["iu" if given[0].kind in "iu" else "f"]:
            return self.interpreted(step, operands)
        options = dict(static.pop("options", ()))
        words = [static.pop("f", f), *options.values(), *static.values()]
        name = "_".join([*map(_name_part, words), *dict.fromkeys(map(suffix, given))])
        helper, bounds = _definition(name, step)
        return self.call(helper, operands, type_of(step.results[0]).dtype, bounds)

    def _of_floats(self, template: str, dtype: np.dtype, *operands: Scalar) -> Scalar:
        return self.make(template.replace("{f}", "f" * (dtype == FLOAT32)), operands, dtype)

    def _select_n(self, dtype: np.dtype, which: Scalar, result: Scalar, *cases: Scalar) -> Scalar:
        for i, case in enumerate(cases, 1):
            chosen = which if dtype == BOOL else self.compared(">=", which, self.integer(i))
            result = self.where(chosen, case, result)
        return result

    def _bitcast(self, dtype: np.dtype, made: np.dtype, a: Scalar) -> Scalar:
        if dtype in FLOATS or made in FLOATS:
            return a if dtype == made else self.call(helpers.bitcast(dtype, made), [a], made)
        return self.wrapped(a, made)

    def _convert(self, dtype: np.dtype, made: np.dtype, a: Scalar) -> Scalar:
        if dtype == made:
            return a
        if made == BOOL:
            return self.apply("ne", [dtype, dtype], BOOL, [a, self.constant(np.zeros((), dtype))])
        if made in FLOATS:
            return self.make(f"({NAMES[made]}){{0}}", [a], made)
        if dtype in FLOATS:
            return self.call(helpers.truncation(dtype, made), [a], made)
        return self.wrapped(a, made)

    def _float_extreme(self, name: str, dtype: np.dtype, a: Scalar, b: Scalar) -> Scalar:
        a, b = (b, a) if a.number is not None else (a, b)
        if b.number is None or np.isnan(b.number):
            return self.call(helpers.extreme(name, dtype), [a, b], dtype)
        is_beyond = self.given("{0} <= {1}" if name == "max" else "{0} >= {1}", [a, b], BOOL)
        return self.where(is_beyond, b, a)

    def _multiply_add(self, dtype: np.dtype, *operands: Scalar) -> Scalar:
        return self.call(helpers.multiply_add(dtype), operands, dtype)

    def _funnel_shift(self, dtype: np.dtype, high: Scalar, low: Scalar, count: Scalar) -> Scalar:
        rest = self.arithmetic("-", dtype, self.integer(8 * dtype.itemsize), count)
        parts = self.shifted_left(dtype, high, count), self.shifted_right("u", dtype, low, rest)
        return self.bitwise("|", dtype, *parts)


@functools.cache
def _without_subnormals(name: str, f: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps f to flush its subnormal operands or results, if it relies on that.

    XLA's threads flush them in hardware, but the exported C cannot assume so.
    """
    if name not in (*_READ_EXPONENTS, *_UNDERFLOWING):
        return f

    def flushed(*operands: Array) -> Array:
        result = f(*(map(exact.flushed, operands) if name in _READ_EXPONENTS else operands))
        return exact.flushed(result) if name in _UNDERFLOWING else result

    flushed.__name__ = name
    return flushed


def _with(method: Callable[..., Scalar], first: str) -> Callable[..., Scalar]:
    """Binds a method's first argument after `self`."""
    return lambda arithmetic, *others: method(arithmetic, first, *others)


def _table() -> dict[str, dict[str, Callable[..., Scalar]]]:
    """Returns `{primitive: {kinds: method}}`. Each method takes a dtype and the operands."""
    a = Arithmetic
    rows: list[tuple[str, str, Callable[..., Scalar]]] = [
        *((name, "f", _with(a._of_floats, text)) for name, text in _OF_FLOATS.items()),
        *((name, "iu", _with(a.arithmetic, sign)) for name, sign in _ARITHMETIC.items()),
        *((name, "f", _with(_compare_floats, sign)) for name, sign in _COMPARISONS.items()),
        *((name, "iub", _with(_compare_integers, sign)) for name, sign in _COMPARISONS.items()),
        *((name, "f", _with(a._float_extreme, name)) for name in ("max", "min")),
        *((name, "iub", _with(a.extreme, name)) for name in ("max", "min")),
        *((name, "iu", _with(a.bit_count, name)) for name in ("clz", "population_count")),
        ("and", "iub", _with(a.bitwise, "&")),
        ("or", "iub", _with(a.bitwise, "|")),
        ("xor", "iub", _with(a.bitwise, "^")),
        ("div", "iu", _with(a.divided, "/")),
        ("rem", "iu", _with(a.divided, "%")),
        ("shift_right_arithmetic", "iu", _with(a.shifted_right, "i")),
        ("shift_right_logical", "iu", _with(a.shifted_right, "u")),
        ("shift_left", "iu", a.shifted_left),
        ("funnel_shift", "iu", a._funnel_shift),
        ("multiply_add", "f", a._multiply_add),
        ("neg", "iu", a.negated),
        ("abs", "i", a.absolute),
        ("not", "iub", a.inverted),
    ]
    table: dict[str, dict[str, Callable[..., Scalar]]] = {}
    for name, kinds, method in rows:
        table.setdefault(name, {})[kinds] = method
    return table


def _compare_floats(arithmetic: Arithmetic, sign: str, _: np.dtype, a: Scalar, b: Scalar) -> Scalar:
    return arithmetic.given(f"{{0}} {sign} {{1}}", [a, b], BOOL)


def _compare_integers(
    arithmetic: Arithmetic, sign: str, _: np.dtype, a: Scalar, b: Scalar
) -> Scalar:
    return arithmetic.compared(sign, a, b)


_TABLE = _table()

INSTRUCTIONS = instructions_of(
    NAMES.keys(),
    lambda name, dtype: by_kind(_TABLE, name, dtype) or (name, dtype.kind) == ("round", "f"),
)._replace(has_product=is_product_in_c)


def _name_part(part: object) -> str:
    """Spells a function or one of its options as a part of a C identifier."""
    if isinstance(part, functools.partial):
        return "_".join([_name_part(part.func), *part.keywords])
    if isinstance(part, tuple):
        return "_".join(map(_name_part, part))
    name = suffix(part) if isinstance(part, np.dtype) else getattr(part, "__name__", str(part))
    return name.strip("_").replace("-", "minus_").replace("<lambda>", "function")


@functools.cache
def _definition(name: str, step: Step) -> tuple[Helper, Bounds | None]:
    """Returns the C definition of a traced function of scalars, and the bounds of its result."""
    arithmetic = Arithmetic()
    arguments = [arithmetic.variable(f"a{i}", v.aval.dtype) for i, v in enumerate(step.xs)]
    result = arithmetic.interpreted(step, arguments)
    body = statements([result])
    listed = ", ".join(f"{NAMES[a.type]} {a.template}" for a in arguments)
    lines = [*body.lines, f"return {body.results[0]};"]
    text = "\n    ".join([f"INLINE {NAMES[result.type]} {name}({listed}) {{", *lines]) + "\n}"
    return Helper(name, text, (helpers.INLINE, *body.helpers)), result.bounds
