"""The lines of one C function: its loops, and its loads and stores."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnjax._kernel.c import helpers
from nnjax._kernel.c.bounds import Entry
from nnjax._kernel.c.layout import Layout, Place
from nnjax._kernel.c.scalars import Helper, Scalar, is_atom, statements
from nnjax._kernel.c.types import INT32, NAMES, as_bits
from nnjax._kernel.program.memory import Shape, View

Terms = Sequence[tuple[str, int]]  # the terms of an index, each a variable and its stride
Block = contextlib.AbstractContextManager[None]


class Writer:
    """Collects the lines of a function, and the helpers and places in memory that they use."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.lines: list[str] = []
        self._depth = 1  # of indentation
        self.helpers: list[Helper] = []
        self.places: list[Place] = []
        self._terms: dict[View, Terms] = {}  # each view's index in the loops that are open

    def write(self, *lines: str) -> None:
        self.lines += ("    " * self._depth + line for line in lines)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.write(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.write("}")

    def loop(self, name: str, end: int | str, step: int = 1, start: int = 0) -> Block:
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        return self.block(f"for (int {name} = {start}; {name} < {end}; {advance})")

    def independent(self) -> None:
        """Tells the compiler that no iteration of the next loop reads what another one writes."""
        self.helpers.append(helpers.INDEPENDENT)
        self.write(helpers.INDEPENDENT.name)

    @contextlib.contextmanager
    def along(self, name: str, strides: Mapping[View, int]) -> Iterator[None]:
        """Within this context, each of these views is also indexed by `name` times its stride."""
        before = self._terms
        self._terms = before | {v: [*before.get(v, ()), (name, n)] for v, n in strides.items()}
        yield
        self._terms = before

    @contextlib.contextmanager
    def nest(
        self,
        views: Sequence[View],
        loops: Sequence[tuple[int, Shape]],
        names: str,
        *,
        independent: bool = False,
    ) -> Iterator[None]:
        """Opens nested `loops`, each a trip count and a stride for each view.

        Each letter of `names` names one counter. `independent` applies to the innermost loop.
        """
        with contextlib.ExitStack() as stack:
            for depth, (size, strides) in enumerate(loops):
                name = names[depth] if depth < len(names) else f"{names[-1]}{depth}"
                if independent and depth == len(loops) - 1:
                    self.independent()
                stack.enter_context(self.loop(name, size))
                stack.enter_context(self.along(name, dict(zip(views, strides, strict=True))))
            yield

    def element(self, view: View, terms: Terms | None = None, role: str = "constants") -> str:
        """Returns the C expression for an element of a view, by default at the loops' index."""
        self.places.append(place := self.layout.place(view.buffer, role))
        terms = self._terms.get(view, ()) if terms is None else terms
        shifts = [(self.element(View.dense(steps, ()), ()), n) for steps, n in view.shifts if n]
        return f"{place.expression}[{_index(place.offset + view.offset, [*shifts, *terms])}]"

    def stored_type(self, view: View) -> np.dtype:
        return as_bits(self.layout.place(view.buffer).array.dtype)

    def compute(self, wanted: Sequence[Scalar], *, loads_first: bool = False) -> list[str]:
        """Writes the statements that the scalars need, and returns an expression for each."""
        found = statements(wanted, self._load, loads_first=loads_first)
        self.write(*found.lines)
        self.helpers += found.helpers
        return found.results

    def store(self, target: View, dtype: np.dtype, text: str) -> None:
        """Stores the expression `text`, of the type `dtype`, with a cast if one is needed."""
        cast = f"({NAMES[self.stored_type(target)]})"
        is_plain = text.lstrip("-").isdecimal() or (text.startswith(cast) and is_atom(text))
        if self.stored_type(target) != dtype and not is_plain:
            text = cast + (text if is_atom(text) else f"({text})")
        self.write(f"{self.element(target)} = {text};")

    def _load(self, load: Scalar) -> str:
        if isinstance(load.source, Entry):
            view, text = load.source.table, self.element(load.source.table, [("{0}", 1)], "table")
        else:
            view, text = load.source, self.element(load.source)
        stored = self.stored_type(view)
        is_promoted = stored.itemsize < 4 and load.type == INT32
        return text if stored == load.type or is_promoted else f"({NAMES[load.type]}){text}"


def _index(offset: int, terms: Terms) -> str:
    """Returns an index as C. A term with an empty name, for an axis with no loop, is left out."""
    parts = [str(offset)] * bool(offset)
    for name, stride in terms:
        if name and stride:
            term = name if abs(stride) == 1 else f"{abs(stride)} * {name}"
            parts.append(f"- {term}" if stride < 0 else f"+ {term}")
    return " ".join(parts).removeprefix("+ ") or "0"
