"""Writes one GPU thread's arithmetic, and the shuffles between the threads of a warp."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjax._jaxpr.step import Step
from nnjax._kernel.llvm.instructions import TYPES, Lanes, Vector
from nnjax._kernel.llvm.ir import Writer

_FLOAT32 = np.dtype(np.float32)


class Scalars(Lanes):
    """`Lanes` with a single lane, since on a GPU each thread computes one element at a time."""

    def __init__(self, w: Writer, count: int = 1) -> None:
        super().__init__(w, count)
        self._in_function = False

    def alignment(self, dtype: np.dtype) -> int:
        return dtype.itemsize

    def apply(
        self, name: str, dtype: np.dtype, *operands: Vector, params: Mapping[str, Any] | None = None
    ) -> Vector:
        if name == "div" and dtype == _FLOAT32 and self._in_function:
            # Inside a function such as `tanh`, an approximate quotient will do. An exactly rounded
            # one has a branch, and no other work can overlap with that.
            a, b = map(self.scalar, operands)
            return self.vector(self.w(f"call float @gpu.quotient(float {a}, float {b})"), dtype)
        return super().apply(name, dtype, *operands, params=params)

    def scalar(self, v: Vector) -> str:
        return self._elements(v)[0]

    def vector(self, scalar: str, dtype: np.dtype) -> Vector:
        return self._gathered([scalar], dtype)

    def as_word(self, v: Vector) -> str:
        """Returns the bits of a value of at most 32 bits, as an i32."""
        bits = _bits(v.dtype)
        word = self.w(f"bitcast {self.typed(v)} to i{bits}")
        return word if bits == 32 else self.w(f"zext i{bits} {word} to i32")

    def from_word(self, word: str, dtype: np.dtype) -> Vector:
        bits = _bits(dtype)
        word = word if bits == 32 else self.w(f"trunc i32 {word} to i{bits}")
        return Vector(self.w(f"bitcast i{bits} {word} to {self.type(dtype)}"), dtype)

    def from_lane(self, v: Vector, mask: int) -> Vector:
        """Returns `v` of the thread in lane `lane ^ mask`. The whole warp must execute this."""

        def shuffled(word: str) -> str:
            return self.w(f"call i32 @gpu.shuffle(i32 {word}, i32 {mask})")

        if v.dtype.itemsize <= 4:
            return self.from_word(shuffled(self.as_word(v)), v.dtype)
        two, word = Scalars(self.w, 2), np.dtype(np.int32)
        pair = Vector(self.w(f"bitcast {self.typed(v)} to <2 x i32>"), word)
        pair = two._gathered([*map(shuffled, two._elements(pair))], word)
        return Vector(self.w(f"bitcast {two.typed(pair)} to {self.type(v.dtype)}"), v.dtype)

    def pinned(self, word: str) -> str:
        """Returns `word` through an empty `asm`, which acts as an optimization barrier.

        LLVM cannot move work on the result to an earlier place, or hoist it out of a loop.
        """
        return self.w(f'call i32 asm sideeffect "", "=r,0"(i32 {word})')

    def _interpreted(self, step: Step, operands: Sequence[Vector]) -> Vector:
        outer, self._in_function = self._in_function, True
        result = super()._interpreted(step, operands)
        self._in_function = outer
        return result


def _bits(dtype: np.dtype) -> int:
    return 1 if TYPES[dtype] == "i1" else 8 * dtype.itemsize
