"""A graph of scalar expressions, and the C statements that compute it."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nnjax._kernel.c import types
from nnjax._kernel.c.types import Bounds

_LONGEST_INLINED = 44  # characters. A longer expression gets a variable of its own.
_PLACEHOLDER = re.compile(r"\{(\d+)\}")


@dataclasses.dataclass(frozen=True, eq=False)
class Helper:
    """A function or macro that a file defines if its code uses it."""

    name: str
    text: str
    needs: tuple["Helper", ...] = ()


@dataclasses.dataclass(eq=False)
class Scalar:
    """One number in the body of a loop or a function.

    An integer stands for its mathematical value. Its `type` is normally the narrowest working type
    that holds its `bounds`, whatever dtype it has in JAX.
    """

    template: str  # a C expression, with {0} for the first operand
    operands: tuple["Scalar", ...]
    type: np.dtype
    bounds: Bounds | None = None  # None for a float
    helper: Helper | None = None
    number: Any = None  # the int or float that a constant is, or else None
    # For an integer operation that cannot overflow, its name and its operands before any cast, such
    # as ("+", x, 3). Later operations match on this to simplify themselves.
    meaning: tuple[Any, ...] = (None,)
    # For a load, its `View`, or the `Entry` of a table. The `locate` function of `statements` turns
    # that into the template.
    source: Any = None

    @property
    def low(self) -> int:
        assert self.bounds
        return self.bounds.low

    @property
    def high(self) -> int:
        assert self.bounds
        return self.bounds.high


class Graph:
    """Builds scalars. Equal expressions are the same object, so each is computed only once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Scalar] = {}

    def make(
        self, template: str, operands: Sequence[Scalar], dtype: np.dtype, **more: Any
    ) -> Scalar:
        key = template, *operands, dtype, more.get("source")
        return self._made.setdefault(key, Scalar(template, tuple(operands), dtype, **more))

    def integer(self, n: int, dtype: np.dtype | None = None) -> Scalar:
        bounds = Bounds(n, n)
        dtype = bounds.working_type if dtype is None else dtype
        # A small literal would only have 32 bits.
        text = types.integer_literal(n, dtype) + "LL" * (dtype.itemsize == 8 and abs(n) < 2**32)
        return self.make(text, (), dtype, bounds=bounds, number=n)

    def constant(self, value: np.ndarray) -> Scalar:
        if value.dtype in types.FLOATS:
            return self.make(types.literals(value)[0], (), value.dtype, number=value.item())
        return self.integer(int(value.view(types.as_bits(value.dtype))))

    def variable(self, name: str, dtype: np.dtype, bounds: Bounds | None = None) -> Scalar:
        """Returns a C variable that the caller declares, with the `type` of the returned scalar."""
        return self.given(name, (), dtype, bounds)

    def given(
        self,
        template: str,
        operands: Sequence[Scalar],
        dtype: np.dtype,
        bounds: Bounds | None = None,
        **more: Any,
    ) -> Scalar:
        """Returns an expression for a value of a JAX dtype, such as a load or a call.

        An integer's bounds default to those of `dtype`. If they allow one value, it is a constant.
        """
        if dtype in types.FLOATS:
            return self.make(template, operands, dtype, **more)
        bounds = bounds or Bounds.of(dtype)
        if bounds.low == bounds.high:
            return self.integer(bounds.low)
        return self.make(template, operands, bounds.working_type, bounds=bounds, **more)

    def call(
        self,
        helper: Helper,
        operands: Sequence[Scalar],
        dtype: np.dtype,
        bounds: Bounds | None = None,
    ) -> Scalar:
        """Calls a helper, which must return the working type of `bounds`, or else of `dtype`."""
        arguments = ", ".join(f"{{{i}}}" for i in range(len(operands)))
        return self.given(f"{helper.name}({arguments})", operands, dtype, bounds, helper=helper)


@dataclasses.dataclass
class Statements:
    lines: list[str]
    results: list[str]  # an expression for each scalar that was asked for
    helpers: list[Helper]


def statements(
    wanted: Sequence[Scalar],
    locate: Callable[[Scalar], str] = lambda load: load.template,
    *,
    loads_first: bool = False,
) -> Statements:
    """Returns the C statements that compute the wanted scalars, and nothing else.

    A scalar gets a variable if it is used twice or its text is long. With `loads_first`, the result
    expressions read no memory, so storing one of them cannot change another.
    """
    order = _in_order(wanted)
    templates = {s: locate(s) if s.source else s.template for s in order}
    uses = Counter([*wanted] * (1 + loads_first))
    for scalar, template in templates.items():
        for i in map(int, _PLACEHOLDER.findall(template)):
            # Both cases of a ?: are computed before it, so that it needs no branch.
            is_guarded = "?" in template and i > 0
            # Compilers warn of comparisons as operands, since those are often mistakes.
            is_odd = _is_test(scalar.operands[i]) and not (i == 0 and _chooses(template))
            uses[scalar.operands[i]] += 2 if is_guarded or is_odd else 1

    texts: dict[Scalar, str] = {}
    lines: list[str] = []
    for scalar, template in templates.items():
        text = _PLACEHOLDER.sub(functools.partial(_operand, texts, scalar), template)
        is_name = not (scalar.operands or scalar.source)
        if not is_name and (uses[scalar] > 1 or len(text) > _LONGEST_INLINED):
            lines.append(f"const {types.NAMES[scalar.type]} t{len(lines)} = {text};")
            text = f"t{len(lines) - 1}"
        texts[scalar] = text
    helpers = [scalar.helper for scalar in order if scalar.helper]
    return Statements(lines, [texts[scalar] for scalar in wanted], helpers)


def _in_order(wanted: Sequence[Scalar]) -> list[Scalar]:
    """Sorts the scalars and their operands topologically. A chain can be too long for recursion."""
    found: dict[Scalar, None] = {}
    waiting = [*reversed(wanted)]
    while waiting:
        if missing := [s for s in waiting[-1].operands if s not in found]:
            waiting += reversed(missing)
        else:
            found[waiting.pop()] = None
    return [*found]


def _is_test(scalar: Scalar) -> bool:
    return bool(re.fullmatch(r"\{0\} ([<>]=?|[=!]=) \{1\}", scalar.template))


def _chooses(template: str) -> bool:
    return template.startswith(("{0} ?", "select_"))


def _operand(texts: dict[Scalar, str], scalar: Scalar, place: re.Match[str]) -> str:
    """Returns the text for an operand's placeholder, in parentheses if it could be misread."""
    text = texts[scalar.operands[int(place[1])]]
    before, after = place.string[: place.start()], place.string[place.end() :]
    is_argument = before.endswith(("(", ", ", "[")) and after.startswith((")", ",", "]"))
    is_negated_twice = before.endswith("-") and text.startswith("-")
    return text if is_argument or (is_atom(text) and not is_negated_twice) else f"({text})"


def is_atom(text: str) -> bool:
    """Whether an expression has no operator outside brackets, other than a cast or a sign."""
    count = 1
    while count:
        text, count = re.subn(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "", text)
    return " " not in text
