"""JAX's integer arithmetic in C, where a signed overflow would be undefined.

Every integer has bounds. Where they show that an operation cannot overflow, it is written plainly,
in the narrowest type that will do. Anywhere else it wraps around in an unsigned type, as in JAX.
The bounds also show which clamps and tests can be left out.
"""

import operator
from collections.abc import Callable

import numpy as np

from nnjax._kernel.c import helpers
from nnjax._kernel.c.scalars import Graph, Scalar
from nnjax._kernel.c.types import BOOL, INT32, NAMES, UINT32, UINT64, Bounds

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
}
_NEUTRAL = {"+": 0, "*": 1}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
_COMPARISONS = {
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt},
    **{"<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


class Integers(Graph):
    """Builds integer scalars. A `dtype` argument is the JAX dtype of the operands and result.

    A `sign` argument is the operator's symbol in C, such as "+" or "<=".
    """

    def wrapped(self, a: Scalar, dtype: np.dtype) -> Scalar:
        """Converts to `dtype` with wraparound, keeping the low bits."""
        limits = Bounds.of(dtype)
        if a.number is not None:
            span = limits.high - limits.low + 1
            return self.integer((a.number - limits.low) % span + limits.low)
        return a if _bounds(a).fit(dtype) else self.given(f"({NAMES[dtype]}){{0}}", [a], dtype)

    def arithmetic(self, sign: str, dtype: np.dtype, a: Scalar, b: Scalar) -> Scalar:
        if not _corners(_ARITHMETIC[sign], a, b).fit(dtype):
            words = (self._cast(self.wrapped(x, _word(dtype)), _word(dtype)) for x in (a, b))
            template = f"{{0}} {sign} {{1}}"
            whole = self.make(template, [*words], _word(dtype), bounds=Bounds.of(_word(dtype)))
            return self.wrapped(whole, dtype)
        return self._exact(sign, a, b)

    def negated(self, dtype: np.dtype, a: Scalar) -> Scalar:
        if _corners(operator.sub, self.integer(0), a).fit(dtype):
            return self._written("-{0}", Bounds(-a.high, -a.low), a)
        return self.arithmetic("-", dtype, self.integer(0), a)

    def absolute(self, dtype: np.dtype, a: Scalar) -> Scalar:
        if a.low >= 0:
            return a
        larger = self.extreme("max", dtype, a, self.negated(dtype, a))
        if a.low == Bounds.of(dtype).low:  # the lowest integer is its own negative
            return larger
        return self._narrowed(larger, Bounds(max(larger.low, 0), larger.high))

    def extreme(self, name: str, dtype: np.dtype, a: Scalar, b: Scalar) -> Scalar:
        """`max` or `min`."""
        for lower, upper in (a, b), (b, a):
            if lower.high <= upper.low or a is b:
                return upper if name == "max" else lower
        a, b = (b, a) if a.number is not None else (a, b)
        pick = max if name == "max" else min
        common = _common(a, b)
        bounds = Bounds(pick(a.low, b.low), pick(a.high, b.high))
        if b.number is not None and (saturated := self._saturated(name, a, bounds)):
            return saturated
        result = self.call(helpers.extreme(name, common), [a, b], common)
        result.meaning = (name, a, b.number) if b.number is not None else result.meaning
        return self._narrowed(result, bounds, result.meaning)

    def _saturated(self, name: str, a: Scalar, bounds: Bounds) -> Scalar | None:
        """Returns `a` clamped to `bounds` by one saturating instruction, or else None.

        The bounds must span a power of two. If `a` is the other half of the clamp, as in
        `min(max(x, -128), 127)`, the instruction replaces both halves.
        """
        other = "min" if name == "max" else "max"
        size = bounds.high - bounds.low + 1
        source = a.meaning[1] if a.meaning[0] == other else a
        centre = bounds.low + size // 2
        moved = Bounds(source.low - centre, source.high - centre)
        bits = size.bit_length() - 1
        if size != 2**bits or not 4 <= bits <= 30 or not (moved.fit(INT32) and bounds.fit(INT32)):
            return None
        operands = self._exact("-", source, self.integer(centre)), self.integer(bits)
        inside = self.call(helpers.SATURATE, operands, INT32, Bounds(-size // 2, size // 2 - 1))
        return self._exact("+", inside, self.integer(centre))

    def compared(self, sign: str, a: Scalar, b: Scalar) -> Scalar:
        """Returns a comparison, which is a constant if the operands' bounds decide it."""
        gaps = Bounds(0, 0) if a is b else _corners(operator.sub, a, b)
        answers = {_COMPARISONS[sign](gap, 0) for gap in (*gaps, min(max(gaps.low, 0), gaps.high))}
        if len(answers) == 1:
            return self.integer(int(*answers))
        operands = [self._cast(x, _common(a, b)) for x in (a, b)]
        return self.given(f"{{0}} {sign} {{1}}", operands, BOOL)

    def where(self, test: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        if test.number is not None or yes is no:
            return yes if test.number else no
        if yes.bounds is None:
            return self.call(helpers.select(yes.type), [test, yes, no], yes.type)
        cases = [self._cast(case, _common(yes, no)) for case in (yes, no)]
        bounds = Bounds.around(*_bounds(yes), *_bounds(no))
        return self.given("{0} ? {1} : {2}", [test, *cases], INT32, bounds)

    def bitwise(self, sign: str, dtype: np.dtype, a: Scalar, b: Scalar) -> Scalar:
        a, b = (b, a) if a.number is not None else (a, b)
        if a.number is not None:
            return self.integer(_BITWISE[sign](a.number, b.number))
        if a is b:
            return self.integer(0) if sign == "^" else a
        top = 2 ** max(max(x.high, ~x.low).bit_length() for x in (a, b))
        is_all_ones = b.number == -1 or (b.number == top - 1 and a.low >= 0)
        if b.number == 0 or (is_all_ones and sign != "^"):
            return b if (sign == "&") == (b.number == 0) else a
        bounds = Bounds(-top * (min(a.low, b.low) < 0), top - 1)
        if sign == "&" and max(a.low, b.low) >= 0:
            bounds = Bounds(0, min(x.high for x in (a, b) if x.low >= 0))
        return self._written(f"{{0}} {sign} {{1}}", bounds, a, b)

    def inverted(self, dtype: np.dtype, a: Scalar) -> Scalar:
        return self._exact("-", self.integer(-1 if dtype.kind == "i" else Bounds.of(dtype).high), a)

    def shifted_left(self, dtype: np.dtype, a: Scalar, count: Scalar) -> Scalar:
        """As in XLA, a shift by the width or more, or by a negative count, gives zero."""
        is_near, count = self._count(dtype, count)
        if count.number is not None:
            result = self.arithmetic("*", dtype, a, self.integer(2**count.number))
        else:
            bounds = _corners(operator.lshift, a, count)
            word = UINT32 if bounds.fit(INT32) and count.high < 32 else _word(dtype)
            operands = self._cast(self.wrapped(a, word), word), count
            result = self.make("{0} << {1}", operands, word, bounds=Bounds.of(word))
            fits = bounds.fit(dtype)
            result = self._narrowed(result, bounds) if fits else self.wrapped(result, dtype)
        return self.where(is_near, result, self.integer(0))

    def shifted_right(self, kind: str, dtype: np.dtype, a: Scalar, count: Scalar) -> Scalar:
        """An arithmetic shift if `kind` is "i", and a logical one if it is "u"."""
        a = self.wrapped(a, np.dtype(f"{kind}{dtype.itemsize}"))
        is_near, count = self._count(dtype, count)
        result = self.wrapped(self._floored(a, count), dtype)
        return result if kind == "i" else self.where(is_near, result, self.integer(0))

    def divided(self, sign: str, dtype: np.dtype, a: Scalar, b: Scalar) -> Scalar:
        """`/` or `%`. As in XLA, a / 0 is -1, a % 0 is a, and INT_MIN / -1 is INT_MIN."""
        by_zero = self.compared("==", b, self.integer(0))
        is_lowest = self.compared("==", a, self.integer(Bounds.of(dtype).low))
        overflows = self.bitwise("&", BOOL, is_lowest, self.compared("==", b, self.integer(-1)))
        divisor = self.where(self.bitwise("|", BOOL, by_zero, overflows), self.integer(1), b)
        size = max(-a.low, a.high)
        if sign == "%":
            size = min(size, max(-divisor.low, divisor.high) - 1)
        elif divisor.low > 0:
            size //= divisor.low
        limits = Bounds.of(dtype)
        low = 0 if a.low >= 0 and (sign == "%" or divisor.low >= 0) else max(-size, limits.low)
        bounds = Bounds(low, min(size, limits.high))
        result = self._written(f"{{0}} {sign} {{1}}", bounds, a, divisor)
        otherwise = a if sign == "%" else self.wrapped(self.integer(-1), dtype)
        return self.where(by_zero, otherwise, result)

    def bit_count(self, name: str, dtype: np.dtype, a: Scalar) -> Scalar:
        """`clz` or `population_count`."""
        bits = self.wrapped(a, np.dtype(f"u{dtype.itemsize}"))
        width = 8 * dtype.itemsize
        helper = helpers.bit_count("bit_length" if name == "clz" else name, _word(dtype))
        count = self.call(helper, [bits], INT32, Bounds(0, width))
        return self._exact("-", self.integer(width), count) if name == "clz" else count

    def _count(self, dtype: np.dtype, count: Scalar) -> tuple[Scalar, Scalar]:
        """Returns whether a shift count is below the width, and the count capped at width - 1."""
        count = self.wrapped(count, np.dtype(f"u{dtype.itemsize}"))
        limit = self.integer(8 * dtype.itemsize - 1)
        return self.compared("<=", count, limit), self.extreme("min", dtype, count, limit)

    def _exact(self, sign: str, a: Scalar, b: Scalar) -> Scalar:
        """Returns a + b, a - b or a * b, with no wraparound. The result must fit in 64 bits.

        Constants in a chain are merged: (x + 1) + 2 becomes x + 3.
        """
        if sign != "-" and a.number is not None:
            a, b = b, a
        bounds = _corners(_ARITHMETIC[sign], a, b)
        if b.number is None:
            return self._written(f"{{0}} {sign} {{1}}", bounds, a, b, meaning=(sign, a, b))
        sign, n = ("+", -b.number) if sign == "-" else (sign, b.number)
        inner, known = _with_constant(sign, a)
        if n == _NEUTRAL[sign]:
            return a
        if inner is not a and abs(merged := _ARITHMETIC[sign](known, n)) < 2**31:
            return self._exact(sign, inner, self.integer(merged))
        # The negative of a signed type's lowest number would need a wider type.
        subtracts = sign == "+" and n < 0 and n != Bounds.of(a.type).low
        template, shown = ("{0} - {1}", -n) if subtracts else (f"{{0}} {sign} {{1}}", n)
        return self._written(template, bounds, a, self.integer(shown), meaning=(sign, a, n))

    def _floored(self, a: Scalar, count: Scalar) -> Scalar:
        """Returns a / 2**count, rounded down.

        It cancels factors of two in `(x * c + d) >> n`, and recognizes a rounded 64-bit product.
        """
        if count.number is None or a.number is not None:
            bounds = _corners(operator.rshift, a, count)
            return self._written("{0} >> {1}", bounds, a, count, wide=count.high > 31)
        n = count.number
        product, addend = _with_constant("+", a)
        value, factor = _with_constant("*", product)
        if twos := min((factor & -factor).bit_length() - 1, n):
            product = self._exact("*", value, self.integer(factor >> twos))
            a = self._exact("+", product, self.integer(addend >> twos))
            return self._floored(a, self.integer(n - twos))
        bounds = Bounds(a.low >> n, a.high >> n)
        is_rounded = 2 * addend == 2**n and a.type.itemsize == 8 and bounds.fit(INT32)
        if is_rounded and (rounded := self._rounded_product(product, n, bounds)):
            return rounded
        n = min(n, 8 * a.type.itemsize - 1)
        return self._written("{0} >> {1}", bounds, a, self.integer(n)) if n else a

    def _rounded_product(self, product: Scalar, n: int, bounds: Bounds) -> Scalar | None:
        """Returns product / 2**n with halves rounded up, using only the product's upper word.

        A 32-bit processor gets that word in one instruction, whereas a 64-bit shift takes several.
        Returns None unless both factors are int32 and can be scaled to suit.
        """
        sign, *factors = product.meaning
        if sign != "*":
            return None
        a, b = (f if isinstance(f, Scalar) else self.integer(f) for f in factors)
        if a.type != INT32 or b.type != INT32:
            return None
        if n > 32:
            upper = self._floored(product, self.integer(32))
            halved = self._exact("+", upper, self.integer(2 ** (n - 33)))
            return self._floored(halved, self.integer(n - 32))
        scale = self.integer(2 ** (32 - n))
        for small, other in (b, a), (a, b):
            if _corners(operator.mul, small, scale).fit(INT32):
                scaled = self._exact("*", small, scale)
                return self.call(helpers.MULTIPLY_HIGH, [other, scaled], INT32, bounds)
        if b.number is not None and 0 < b.number * scale.number < 2**32:
            rest = self.integer(b.number * scale.number - 2**32)
            lost = self.call(helpers.MULTIPLY_HIGH, [a, rest], INT32)
            return self.given("{0} + {1}", [a, lost], INT32, bounds)
        return None

    def _written(
        self,
        template: str,
        bounds: Bounds,
        *operands: Scalar,
        wide: bool = False,
        meaning: tuple[object, ...] = (None,),
    ) -> Scalar:
        """Returns an operation whose result has these bounds, with the casts that it needs.

        It is computed in a type that holds both the operands and the result. With `wide`, that type
        has 64 bits, as a shift by 32 or more needs.
        """
        everything = Bounds.around(*bounds, *(n for x in operands for n in _bounds(x)))
        common = Bounds(everything.low, max(everything.high, 2**32 * wide)).working_type
        first, *others = operands
        cast = [self._cast(first, common)]
        for x in others:  # C converts an int32 itself, but warns if that could change its sign
            is_safe = x.type == INT32 and (x.number is not None or common.kind == "i")
            cast.append(x if is_safe else self._cast(x, common))
        result = self.make(template, cast, common, bounds=bounds, meaning=meaning)
        return self._narrowed(result, bounds, meaning)

    def _narrowed(self, a: Scalar, bounds: Bounds, meaning: tuple[object, ...] = (None,)) -> Scalar:
        """Returns `a` with these tighter bounds, in the working type that suits them."""
        if bounds.low == bounds.high:
            return self.integer(bounds.low)
        if a.type == bounds.working_type:
            a.bounds = bounds
            return a
        name = NAMES[bounds.working_type]
        return self.given(f"({name}){{0}}", [a], INT32, bounds, meaning=meaning)

    def _cast(self, a: Scalar, dtype: np.dtype) -> Scalar:
        """Casts `a` to a C type that can hold its value."""
        if a.number is not None:
            return self.integer(a.number, dtype)
        if a.type == dtype:
            return a
        return self.make(f"({NAMES[dtype]}){{0}}", [a], dtype, bounds=a.bounds)


def _bounds(a: Scalar) -> Bounds:
    return Bounds(a.low, a.high)


def _corners(f: Callable[[int, int], int], a: Scalar, b: Scalar) -> Bounds:
    """Returns the bounds of f(a, b), for an f whose extremes lie at the bounds of its operands."""
    return Bounds.around(*(f(x, y) for x in _bounds(a) for y in _bounds(b)))


def _common(a: Scalar, b: Scalar) -> np.dtype:
    """Returns the narrowest working type that holds both operands."""
    return Bounds.around(*_bounds(a), *_bounds(b)).working_type


def _word(dtype: np.dtype) -> np.dtype:
    """Returns the unsigned type for arithmetic on this dtype that may wrap around."""
    return UINT64 if dtype.itemsize == 8 else UINT32


def _with_constant(sign: str, a: Scalar) -> tuple[Scalar, int]:
    """Returns (x, n) such that `a` is `x + n` or `x * n`, as `sign` says. n may be neutral."""
    if a.meaning[0] == sign and isinstance(a.meaning[2], int):
        return a.meaning[1], a.meaning[2]
    return a, _NEUTRAL[sign]
