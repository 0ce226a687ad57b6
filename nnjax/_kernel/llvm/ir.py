"""Writing functions of LLVM IR as text."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

Index = int | str  # a constant, or the name of an i64

_MOST_EXPANDED = 3000  # lines, which LLVM compiles in about a sixth of a second
_ATTRIBUTES = (
    "nounwind",
    '"min-legal-vector-width"="512"',
    '"denormal-fp-math"="preserve-sign,preserve-sign"',  # XLA's threads flush subnormals to zero
)


class Writer:
    """Collects the lines of a function. Calling it adds an instruction and returns its result."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._slots: list[str] = []
        self._declarations: dict[str, None] = {}
        self._helpers: dict[Hashable, str] = {}
        self._numbers = itertools.count()
        self._expanded = Counter[type]()  # the lines that `expand` has inlined, by type of key

    def __call__(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        """Adds an instruction that has no result."""
        self._lines.append(instruction)

    def call(self, result: str, function: str, *arguments: tuple[str, Index]) -> str:
        """Declares and calls a function.

        `result` is its type, and each argument is (type, value).
        """
        types = ", ".join(kind for kind, _ in arguments)
        self._declarations[f"declare {result} @{function}({types}) nounwind"] = None
        return self(f"call {result} @{function}({_listed(arguments)})")

    def expand(
        self,
        key: Hashable,
        result: str,
        arguments: Sequence[tuple[str, Index]],
        write: Callable[..., str | None],
    ) -> str:
        """Writes a piece of code that may recur, and returns its result, of the type `result`.

        `write(writer, *values)` writes the piece, and equal keys mean equal code. Pieces are
        inlined until those with this type of key total `_MOST_EXPANDED` lines. After that, each key
        becomes a function, which LLVM compiles only once.
        """
        if self._expanded[type(key)] < _MOST_EXPANDED:
            before = len(self._lines)
            value = write(self, *(value for _, value in arguments))
            self._expanded[type(key)] += len(self._lines) - before
            return value or ""
        if key not in self._helpers:
            name = self._helpers[key] = f"helper{len(self._helpers)}"
            own = [(kind, f"%a{i}") for i, (kind, _) in enumerate(arguments)]
            inner = Writer()
            inner._declarations = self._declarations
            value = write(inner, *(value for _, value in own))
            header = f"internal {result} @{name}({_listed(own)})"
            self._declarations[inner.function(header, f"{result} {value or ''}")] = None
        call = f"call {result} @{self._helpers[key]}({_listed(arguments)})"
        if result == "void":
            self.do(call)
            return ""
        return self(call)

    def slot(self, kind: str, value: Index | None = None) -> "Slot":
        """Returns a mutable variable. LLVM promotes it to a register, so the stack stays small."""
        slot = Slot(self, f"%s{next(self._numbers)}", kind)
        self._slots.append(f"{slot.name} = alloca {kind}")
        if value is not None:
            slot.set(value)
        return slot

    def linear(self, *terms: tuple[Index, Index]) -> Index:
        """Returns the sum of a * b over the pairs (a, b), with constants folded."""
        constant, parts = 0, []
        for a, b in terms:
            if isinstance(a, int) and isinstance(b, int):
                constant += a * b
            elif a != 0 and b != 0:
                parts.append(a if b == 1 else self(f"mul nsw i64 {a}, {b}"))
        if constant or not parts:
            parts.append(constant)
        total, *others = parts
        for part in others:
            total = self(f"add nsw i64 {total}, {part}")
        return total

    def at(self, pointer: str, *terms: tuple[Index, Index]) -> str:
        """Returns the pointer plus `linear(*terms)` bytes."""
        offset = self.linear(*terms)
        return self(f"getelementptr i8, ptr {pointer}, i64 {offset}") if offset else pointer

    def minimum(self, a: Index, b: Index) -> str:
        return self.call("i64", "llvm.smin.i64", ("i64", a), ("i64", b))

    def copy(self, target: str, source: str, count: Index, itemsize: int) -> None:
        size = self.linear((count, itemsize))
        self.call("ptr", "memcpy", ("ptr", target), ("ptr", source), ("i64", size))

    def prefetch(self, pointer: str) -> None:
        """Prefetches for reading, into the L2 cache. Any address is safe."""
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def range(self, stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Index]:
        """Writes a loop, whose body is whatever `for i in w.range(n): ...` writes for its one i.

        If the bounds are constants that give at most one iteration, no loop is written.
        """
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and stop - start <= step
        ):
            yield from range(start, stop, step)
            return
        label, counter = f"loop{next(self._numbers)}", self.slot("i64", start)
        self._branch(self(f"icmp slt i64 {start}, {stop}"), label, f"{label}.end", label)
        index = counter.get()
        yield index
        counter.set(following := self(f"add nuw nsw i64 {index}, {step}"))
        more = self(f"icmp slt i64 {following}, {stop}")
        self._branch(more, label, f"{label}.end", f"{label}.end")

    def chunks(self, total: int, size: int) -> Iterator[tuple[Index, int]]:
        """Yields (start, length): once in a loop over the full chunks, then for any remainder."""
        rest = total % size
        for start in self.range(total - rest, size):
            yield start, size
        if rest:
            yield total - rest, rest

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        label = f"if{next(self._numbers)}"
        self._branch(condition, label, f"{label}.end", label)
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[str], None]]:
        """Writes an endless loop, and yields `leave_if(condition)`, which must be called once."""
        label = f"repeat{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        yield lambda condition: self._branch(
            condition, f"{label}.end", f"{label}.on", f"{label}.on"
        )
        self.do(f"br label %{label}\n{label}.end:")

    def function(self, header: str, result: str = "void", *, inlined: bool = False) -> str:
        """Returns the lines so far as a function's definition, and starts an empty function."""
        body = [*self._slots, *self._lines, f"ret {result}"]
        self._slots, self._lines = [], []
        attributes = " ".join(["alwaysinline" if inlined else "noinline", *_ATTRIBUTES])
        return "\n".join([f"define {header} {attributes} {{", *body, "}\n"])

    def declarations(self) -> str:
        """Returns the declarations of the called functions, and the helpers that `expand` made."""
        return "\n".join(self._declarations)

    def _branch(self, condition: str, yes: str, no: str, following: str) -> None:
        self.do(f"br i1 {condition}, label %{yes}, label %{no}\n{following}:")


def _listed(arguments: Sequence[tuple[str, Index]]) -> str:
    return ", ".join(f"{kind} {value}" for kind, value in arguments)


class Slot:
    """A mutable variable of the LLVM type `kind`, as an `alloca`."""

    def __init__(self, writer: Writer, name: str, kind: str) -> None:
        self.writer, self.name, self.kind = writer, name, kind

    def get(self) -> str:
        return self.writer(f"load {self.kind}, ptr {self.name}")

    def set(self, value: Index) -> None:
        self.writer.do(f"store {self.kind} {value}, ptr {self.name}")
