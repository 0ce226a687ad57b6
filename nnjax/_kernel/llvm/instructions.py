"""Emits JAX's element-wise primitives as LLVM instructions on vectors."""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._jaxpr.equations import Equation, type_of
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.step import Step
from nnjax._kernel.llvm.ir import Writer
from nnjax._kernel.program.functions.tracing import (
    HALVES,
    PARAMETERS,
    by_kind,
    function_for,
    instructions_of,
    through_float32,
    traced,
)
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import Params

_FLOAT32, _FLOAT64, _BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(bool)
_FLOATS = _FLOAT32, _FLOAT64

TYPES: dict[np.dtype, str] = {_FLOAT32: "float", _FLOAT64: "double", _BOOL: "i1"}
TYPES |= dict.fromkeys(HALVES, "i16")
TYPES |= {np.dtype(f"{u}int{n}"): f"i{n}" for u in ("", "u") for n in (8, 16, 32, 64)}

# For each primitive, by the kind of its operands: (f)loat, (i)nteger, (u)nsigned or (b)ool.
_BINARY = {
    "add": {"f": "fadd", "iu": "add"},
    "add_any": {"f": "fadd", "iu": "add"},
    "sub": {"f": "fsub", "iu": "sub"},
    "mul": {"f": "fmul", "iu": "mul"},
    "div": {"f": "fdiv"},
    "exact_quotient": {"f": "fdiv"},
    **{name: {"iub": name} for name in ("and", "or", "xor")},
}
_COMPARISONS = {
    "eq": {"f": "fcmp oeq", "iub": "icmp eq"},
    "ne": {"f": "fcmp une", "iub": "icmp ne"},
    **{
        name: {"f": f"fcmp o{name}", "i": f"icmp s{name}", "ub": f"icmp u{name}"}
        for name in ("lt", "le", "gt", "ge")
    },
}
_INTRINSICS = {
    "max": {"f": "maximum", "i": "smax", "ub": "umax"},
    "min": {"f": "minimum", "i": "smin", "ub": "umin"},
    "abs": {"f": "fabs"},
    "multiply_add": {"f": "fmuladd"},
    "funnel_shift": {"iu": "fshl"},
    "population_count": {"iu": "ctpop"},
    **{name: {"f": name} for name in ("sqrt", "floor", "ceil")},
}


class Vector(NamedTuple):
    """An LLVM vector: its SSA name or constant text, and the dtype that it has in JAX."""

    name: str
    dtype: np.dtype


class Lanes:
    """Writes loads, stores and arithmetic on vectors of `count` lanes."""

    def __init__(self, w: Writer, count: int) -> None:
        self.w, self.count = w, count

    def type(self, dtype: np.dtype) -> str:
        return f"<{self.count} x {TYPES[dtype]}>"

    def typed(self, v: Vector) -> str:
        return f"{self.type(v.dtype)} {v.name}"

    def alignment(self, dtype: np.dtype) -> int:
        """Returns the alignment that loads and stores may assume, in bytes."""
        return 1

    def constant(self, value: ArrayLike, dtype: np.dtype) -> Vector:
        value = np.asarray(value).astype(dtype)
        if dtype in _FLOATS:
            text = f"0x{struct.pack('>d', float(value)).hex()}"
        else:
            text = str(int(value if dtype == _BOOL else value.view(f"i{dtype.itemsize}")))
        return Vector(f"splat ({TYPES[dtype]} {text})", dtype)

    def load(self, pointer: str, dtype: np.dtype, stride: int = 1) -> Vector:
        """Loads a vector whose lanes are `stride` elements apart. No other memory is read."""
        if dtype == _BOOL:
            codes = self.load(pointer, np.dtype(np.uint8), stride)
            return Vector(self.w(f"trunc {self.typed(codes)} to {self.type(dtype)}"), dtype)
        if stride == 1 or self.count == 1:
            load = f"load {self.type(dtype)}, ptr {pointer}, align {self.alignment(dtype)}"
            return Vector(self.w(load), dtype)
        if stride == 0:
            one = Lanes(self.w, 1)
            return one.shuffle(one.load(pointer, dtype), [0] * self.count)
        places = [self.w.at(pointer, (i, stride * dtype.itemsize)) for i in range(self.count)]
        return self._loaded(places, dtype)

    def store(self, v: Vector, pointer: str, stride: int = 1) -> None:
        if v.dtype == _BOOL:
            v = self._convert(v, np.dtype(np.uint8))
        if stride == 1:
            self.w.do(f"store {self.typed(v)}, ptr {pointer}, align {self.alignment(v.dtype)}")
            return
        for i, element in enumerate(self._elements(v)):
            place = self.w.at(pointer, (i, stride * v.dtype.itemsize))
            self.w.do(f"store {TYPES[v.dtype]} {element}, ptr {place}")

    def look_up(self, pointer: str, table: View, indices: Vector) -> Vector:
        """Gathers entries of the 1-D `table` at `pointer`. The indices are clamped to its range."""
        dtype = indices.dtype
        last = min(table.shape[0] - 1, np.iinfo(dtype).max)
        indices = self.apply("max", dtype, indices, self.constant(0, dtype))
        indices = self.apply("min", dtype, indices, self.constant(last, dtype))
        offsets = self._elements(self._convert(indices, np.dtype(np.int64)))
        stride = table.strides[0] * table.dtype.itemsize
        return self._loaded([self.w.at(pointer, (i, stride)) for i in offsets], table.dtype)

    def shuffle(self, v: Vector, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """Returns these lanes of the concatenation of `v` and `other`."""
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        name = self.w(f"shufflevector {self.typed(v)}, {self.typed(other or v)}, {order}")
        return Vector(name, v.dtype)

    def apply(
        self, name: str, dtype: np.dtype, *operands: Vector, params: Params | None = None
    ) -> Vector:
        """Writes a primitive whose result has this `dtype`. No operand values can make it trap."""
        params, first = params or {}, operands[0]
        if name == "select_n":
            return self._select_n(*operands)
        if name == "bitcast_convert_type":
            return Vector(self.w(f"bitcast {self.typed(first)} to {self.type(dtype)}"), dtype)
        given = [v.dtype for v in operands]
        if any(t in HALVES for t in (*given, dtype)):
            return through_float32(
                operands,
                given,
                dtype,
                apply=lambda wide, _, made: self.apply(name, made, *wide, params=params),
                call=lambda f, _, vectors, **static: self._inline(f, vectors, **static),
            )
        if name == "convert_element_type":
            return self._convert(first, dtype)
        if function := function_for(name, first.dtype):
            static = {key: params[key] for key in PARAMETERS.get(name, ())}
            return self._inline(function, operands, **static)
        if opcode := by_kind(_BINARY | _COMPARISONS, name, first.dtype):
            return Vector(self.w(f"{opcode} {self.typed(first)}, {operands[1].name}"), dtype)
        if intrinsic := by_kind(_INTRINSICS, name, first.dtype):
            return self._intrinsic(intrinsic, *operands)
        method = by_kind(_METHODS, name, first.dtype)
        assert method, f"{name} is neither an instruction nor an element-wise function of them"
        return method(self, name, params, *operands)

    def _intrinsic(
        self, name: str, *operands: Vector, flags: Sequence[tuple[str, str]] = ()
    ) -> Vector:
        dtype = operands[0].dtype
        suffix = f"v{self.count}{f'f{8 * dtype.itemsize}' if dtype in _FLOATS else TYPES[dtype]}"
        arguments = [(self.type(dtype), v.name) for v in operands]
        call = self.w.call(self.type(dtype), f"llvm.{name}.{suffix}", *arguments, *flags)
        return Vector(call, dtype)

    def _inline(
        self, f: Callable[..., Array], operands: Sequence[Vector], **static: Hashable
    ) -> Vector:
        """Traces f and writes its equations, in place or as a call: see `Writer.expand`."""
        step = traced(f, tuple(v.dtype for v in operands), **static)
        if len(step.equations) < 8:  # a call would be as long
            return self._interpreted(step, operands)

        def write(w: Writer, *names: str) -> str:
            arguments = [Vector(name, v.dtype) for name, v in zip(names, operands, strict=True)]
            return type(self)(w, self.count)._interpreted(step, arguments).name

        dtype = type_of(step.results[0]).dtype
        typed = [(self.type(v.dtype), v.name) for v in operands]
        return Vector(self.w.expand((step, self.count), self.type(dtype), typed, write), dtype)

    def _interpreted(self, step: Step, operands: Sequence[Vector]) -> Vector:
        def vector(value: Vector | np.ndarray) -> Vector:
            return value if isinstance(value, Vector) else self.constant(value, value.dtype)

        def apply(equation: Equation, *inputs: Vector | np.ndarray) -> list[Vector]:
            dtype, params = equation.outputs[0].aval.dtype, equation.original.params
            return [self.apply(equation.name, dtype, *map(vector, inputs), params=params)]

        return vector(*interpret(step.equations, step.results, assign(step.xs, operands), apply))

    def _elements(self, v: Vector) -> list[str]:
        return [self.w(f"extractelement {self.typed(v)}, i32 {i}") for i in range(self.count)]

    def _loaded(self, pointers: Sequence[str], dtype: np.dtype) -> Vector:
        if dtype == _BOOL:
            return self._convert(self._loaded(pointers, np.dtype(np.uint8)), dtype)
        return self._gathered([self.w(f"load {TYPES[dtype]}, ptr {p}") for p in pointers], dtype)

    def _gathered(self, elements: Sequence[str], dtype: np.dtype) -> Vector:
        v = Vector("poison", dtype)
        for i, element in enumerate(elements):
            name = self.w(f"insertelement {self.typed(v)}, {TYPES[dtype]} {element}, i32 {i}")
            v = Vector(name, dtype)
        return v

    def _compare(self, name: str, v: Vector, value: float) -> Vector:
        return self.apply(name, _BOOL, v, self.constant(value, v.dtype))

    def _where(self, condition: Vector, yes: Vector | int, no: Vector) -> Vector:
        yes = yes if isinstance(yes, Vector) else self.constant(yes, no.dtype)
        name = self.w(f"select {self.typed(condition)}, {self.typed(yes)}, {self.typed(no)}")
        return Vector(name, no.dtype)

    def _select_n(self, which: Vector, result: Vector, *cases: Vector) -> Vector:
        for i, case in enumerate(cases, 1):
            chosen = which if which.dtype == _BOOL else self._compare("ge", which, i)
            result = self._where(chosen, case, result)
        return result

    def _convert(self, v: Vector, dtype: np.dtype) -> Vector:
        if TYPES[v.dtype] == TYPES[dtype]:
            return Vector(v.name, dtype)
        if dtype == _BOOL:
            return self._compare("ne", v, 0)
        if v.dtype in _FLOATS and dtype in _FLOATS:
            opcode = "fpext" if dtype == _FLOAT64 else "fptrunc"
        elif v.dtype in _FLOATS:
            opcode = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype in _FLOATS:
            opcode = "sitofp" if v.dtype.kind == "i" else "uitofp"
        elif dtype.itemsize < v.dtype.itemsize:
            opcode = "trunc"
        else:
            opcode = "sext" if v.dtype.kind == "i" else "zext"
        result = Vector(self.w(f"{opcode} {self.typed(v)} to {self.type(dtype)}"), dtype)
        if opcode.startswith("fpto"):  # as in XLA, it saturates, and NaN becomes zero
            limits = np.iinfo(dtype)
            result = self._where(self._compare("ge", v, float(limits.max)), limits.max, result)
            result = self._where(self._compare("le", v, float(limits.min)), limits.min, result)
            result = self._where(self.apply("ne", _BOOL, v, v), 0, result)
        return result

    def _unary(self, name: str, params: Params, v: Vector) -> Vector:
        if name == "round":
            return self._intrinsic("roundeven" if params["rounding_method"] else "round", v)
        if name in ("abs", "clz"):  # the flag keeps the result defined for every operand
            return self._intrinsic({"clz": "ctlz"}.get(name, name), v, flags=[("i1", "false")])
        if name == "not":
            return self.apply("xor", v.dtype, v, self.constant(-1, v.dtype))
        if v.dtype in _FLOATS:
            return Vector(self.w(f"fneg {self.typed(v)}"), v.dtype)
        return self.apply("sub", v.dtype, self.constant(0, v.dtype), v)

    def _shift(self, name: str, _: Params, v: Vector, count: Vector) -> Vector:
        """As in XLA, a shift by the width or more leaves only zeros, or only the sign."""
        bits = 8 * v.dtype.itemsize
        width = self.constant(bits, v.dtype)
        far = Vector(self.w(f"icmp uge {self.typed(count)}, {width.name}"), _BOOL)
        if name == "shift_right_arithmetic":
            count = self._where(far, bits - 1, count)
            return Vector(self.w(f"ashr {self.typed(v)}, {count.name}"), v.dtype)
        opcode = "shl" if name == "shift_left" else "lshr"
        shifted = Vector(self.w(f"{opcode} {self.typed(v)}, {count.name}"), v.dtype)
        return self._where(far, 0, shifted)

    def _divide(self, name: str, _: Params, a: Vector, b: Vector) -> Vector:
        """As in XLA, a / 0 is -1 and a % 0 is a. The CPU would trap on those, and on overflow."""
        signed = a.dtype.kind == "i"
        by_zero = self._compare("eq", b, 0)
        divisor = self._where(by_zero, 1, b)
        if signed:
            lowest = self._compare("eq", a, np.iinfo(a.dtype).min)
            overflows = self.apply("and", _BOOL, lowest, self._compare("eq", b, -1))
            divisor = self._where(overflows, 1, divisor)
        division = f"{'s' if signed else 'u'}{name} {self.typed(a)}, {divisor.name}"
        if name == "rem" and self.count == 1:
            result = self._remainder(a, divisor, division)
        else:
            result = self.w(division)
        return self._where(by_zero, -1 if name == "div" else a, Vector(result, a.dtype))

    def _remainder(self, a: Vector, b: Vector, division: str) -> str:
        """Writes a scalar a % b that skips the division if 0 <= a < b.

        A counter such as `(i + 1) % n` seldom wraps, so the next step seldom waits for a division.
        """
        is_small = self.apply(
            "and", _BOOL, self._compare("ge", a, 0), self.apply("lt", _BOOL, a, b)
        )
        result = self.w.slot(self.type(a.dtype), a.name)
        with self.w.only_if(*self._elements(self.apply("not", _BOOL, is_small))):
            result.set(self.w(division))
        return result.get()


_METHODS: dict[str, dict[str, Callable[..., Vector]]] = {
    "neg": {"fiu": Lanes._unary},
    "not": {"iub": Lanes._unary},
    "abs": {"i": Lanes._unary},
    "clz": {"iu": Lanes._unary},
    "round": {"f": Lanes._unary},
    "div": {"iu": Lanes._divide},
    "rem": {"iu": Lanes._divide},
    **{
        f"shift_{way}": {"iu": Lanes._shift}
        for way in ("left", "right_logical", "right_arithmetic")
    },
}


INSTRUCTIONS = instructions_of(
    TYPES.keys(),
    lambda name, dtype: any(
        by_kind(table, name, dtype) for table in (_BINARY, _COMPARISONS, _INTRINSICS, _METHODS)
    ),
)
