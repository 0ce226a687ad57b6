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
    """Calling it adds an instruction, and returns the name of its result."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._slots: list[str] = []
        self._declarations: dict[str, None] = {}
        self._helpers: dict[Hashable, str] = {}
        self._numbers = itertools.count()
        self._expanded = Counter[type]()  # lines

    def __call__(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def call(self, result: str, function: str, *arguments: tuple[str, Index]) -> str:
        """Each argument is a type and a value."""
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
        """A piece of code that may recur, which `write(writer, *values)` writes.

        It is written in place, until there is too much of pieces whose keys have this type.
        From then on it is a function for each key, which LLVM compiles only once.
        """
        if self._expanded[type(key)] < _MOST_EXPANDED:
            before = len(self._lines)
            value = write(self, *(value for _, value in arguments))
            self._expanded[type(key)] += len(self._lines) - before
            return value or ""
        if key not in self._helpers:
            name = self._helpers[key] = f"helper{len(self._helpers)}"
            inner, own = Writer(), [(kind, f"%a{i}") for i, (kind, _) in enumerate(arguments)]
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
        """A variable. LLVM keeps it in a register, so the stack does not grow with any size."""
        slot = Slot(self, f"%s{next(self._numbers)}", kind)
        self._slots.append(f"{slot.name} = alloca {kind}")
        if value is not None:
            slot.set(value)
        return slot

    def linear(self, *terms: tuple[Index, Index]) -> Index:
        """The sum of the products of pairs."""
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
        """The address so many bytes further on."""
        offset = self.linear(*terms)
        return self(f"getelementptr i8, ptr {pointer}, i64 {offset}") if offset else pointer

    def minimum(self, a: Index, b: Index) -> str:
        return self.call("i64", "llvm.smin.i64", ("i64", a), ("i64", b))

    def copy(self, target: str, source: str, count: Index, itemsize: int) -> None:
        size = self.linear((count, itemsize))
        self.call("ptr", "memcpy", ("ptr", target), ("ptr", source), ("i64", size))

    def prefetch(self, pointer: str) -> None:
        """For reading, into the second cache. Any address is safe."""
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def range(self, stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Index]:
        """What is written for the one index that this yields becomes a loop's body."""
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
        """Yields starts and lengths: a loop over the whole chunks, and then the rest."""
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
        """A loop, with a function that leaves it if a condition holds. Call that once."""
        label = f"repeat{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        yield lambda condition: self._branch(
            condition, f"{label}.end", f"{label}.on", f"{label}.on"
        )
        self.do(f"br label %{label}\n{label}.end:")

    def function(self, header: str, result: str = "void", *, inlined: bool = False) -> str:
        """Ends a function, and starts another."""
        body = [*self._slots, *self._lines, f"ret {result}"]
        self._slots, self._lines = [], []
        attributes = " ".join(["alwaysinline" if inlined else "noinline", *_ATTRIBUTES])
        return "\n".join([f"define {header} {attributes} {{", *body, "}\n"])

    def declarations(self) -> str:
        """Those of the functions that were called, with the helpers' definitions."""
        return "\n".join(self._declarations)

    def _branch(self, condition: str, yes: str, no: str, following: str) -> None:
        self.do(f"br i1 {condition}, label %{yes}, label %{no}\n{following}:")


def _listed(arguments: Sequence[tuple[str, Index]]) -> str:
    return ", ".join(f"{kind} {value}" for kind, value in arguments)


class Slot:
    def __init__(self, writer: Writer, name: str, kind: str) -> None:
        self.writer, self.name, self.kind = writer, name, kind

    def get(self) -> str:
        return self.writer(f"load {self.kind}, ptr {self.name}")

    def set(self, value: Index) -> None:
        self.writer.do(f"store {self.kind} {value}, ptr {self.name}")
