"""The C back end's entry point: runs its passes on a jaxpr, and writes a function per stage."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr

from nnjax._jaxpr.equations import ALL_CALLS
from nnjax._jaxpr.step import Step
from nnjax._kernel.c import helpers, types
from nnjax._kernel.c.bounds import BufferBounds
from nnjax._kernel.c.constants import Constants, folded
from nnjax._kernel.c.instructions import INSTRUCTIONS
from nnjax._kernel.c.layout import Array, Layout
from nnjax._kernel.c.loops import write_map, write_reduction
from nnjax._kernel.c.scalars import Helper
from nnjax._kernel.c.schedule import Tiled, scheduled, written_in_place
from nnjax._kernel.c.tiles import write_tiled
from nnjax._kernel.c.writer import Writer
from nnjax._kernel.program.simplify import simplify
from nnjax._kernel.program.stages import Branch, Map, Reduce, Repeat, Stage, While, touches, walk
from nnjax._kernel.program.support import Support, Unsupported
from nnjax._kernel.program.translation import translate

# Work on more elements than this is not started early, since its result would wait in RAM.
_LARGE = 8
_LARGEST_BUFFER = 2**31 - 1  # bytes, so that an int can be any index
_LINE = 100


class Signature(NamedTuple):
    """The C names and types of the state, the inputs and the outputs."""

    state_type: str
    state: Sequence[Array]
    inputs: Sequence[Array]
    outputs: Sequence[Array]


class Code(NamedTuple):
    """The generated C, in pieces that `nnjax.c` assembles into files."""

    definitions: str  # the file's macros, constants and static functions
    reset: list[str]  # the body of the function that sets the state to its initial value
    run: list[str]  # the body of the function for one invocation
    work: list[Array]  # the scratch arrays, which become further fields of the state's struct
    constant_bytes: int
    has_floats: bool


def generate(jaxpr: ClosedJaxpr, initial: Sequence[np.ndarray], signature: Signature) -> Code:
    """Returns the C for a jaxpr from (*state, *inputs) to (*next state, *outputs).

    `initial` has the state's initial values. Raises `Unsupported` if the jaxpr has no form in C.
    """
    step = Step.read(jaxpr, carry=len(initial), calls=ALL_CALLS)
    step = folded(simplify(step, any_size=True, platform="c"))
    Support(INSTRUCTIONS).check(dataclasses.replace(step, results=step.results + step.xs))
    program = translate(step, _LARGE)
    if any(buffer.bytes > _LARGEST_BUFFER for buffer in touches(program.step)):
        raise Unsupported("it has no arrays of 2 GiB or more")

    buffers = {id(source): buffer for buffer, source in program.inputs.items()}
    contents = {b: source for b, source in program.inputs.items() if isinstance(source, np.ndarray)}
    contents |= {buffers[id(v)]: a for v, a in zip(step.carry, initial, strict=True)}
    constants = Constants(contents)
    state = {program.carried(i).buffer: a for i, a in enumerate(signature.state) if a.size}
    ports = {buffers[id(v)]: a for v, a in zip(step.xs, signature.inputs, strict=True)}
    ports |= dict(zip(program.results[len(initial) :], signature.outputs, strict=True))

    first = scheduled(program.first, constants)
    stages, homes = written_in_place(scheduled(program.step, constants), [*state])
    ports |= {buffer: ports[output] for buffer, output in homes.items()}
    bounds = BufferBounds(stages, constants, [*state])
    layout = Layout(stages, constants, bounds, ports, state)
    functions = _Functions(signature, layout, bounds)
    reset = functions.body(first, [])
    run = functions.body(stages, [*signature.inputs, *signature.outputs])

    has_floats = any(_has_floats(stage) for stage in walk(stages))
    used = [*[helpers.EXACT_FLOATS] * has_floats, helpers.PLATFORM, *functions.helpers]
    parts = [
        *(h.text for h in _with_needs(used)),
        *itertools.starmap(array_definition, layout.stored.items()),
        *functions.texts,
    ]
    size = sum(array.bytes for array in layout.stored)
    return Code("\n\n".join(parts), reset, run, layout.work, size, has_floats)


def array_definition(array: Array, values: np.ndarray) -> str:
    """Returns the definition of a `static const` array that holds these values."""
    numbers = types.literals(values.astype(array.dtype))
    count = max((_LINE - 4) // (max(map(len, numbers)) + 2), 1)
    lines = (", ".join(numbers[i : i + count]) for i in range(0, len(numbers), count))
    head = f"static const {types.NAMES[array.dtype]} {array.name}[{array.size}] = {{"
    return head + "\n    " + ",\n    ".join(lines) + "\n};"


class _Functions:
    """Writes a C function for each stage, and the control flow that calls those functions."""

    def __init__(self, signature: Signature, layout: Layout, bounds: BufferBounds) -> None:
        self._signature, self._layout, self._bounds = signature, layout, bounds
        self.texts: list[str] = []
        self.helpers: list[Helper] = []

    def body(self, stages: Sequence[Stage], ports: Sequence[Array]) -> list[str]:
        """Returns the lines of a function that runs the stages, and takes the state and `ports`."""
        w = Writer(self._layout)
        self._calls(w, stages, itertools.count())
        used = {"state" if place.is_field else place.array.name for place in w.places}
        unused = (name for name in ("state", *(a.name for a in ports)) if name not in used)
        return [*(f"    (void){name};" for name in unused), *w.lines]

    def _calls(self, w: Writer, stages: Sequence[Stage], loops: Iterator[int]) -> None:
        for stage in stages:
            if isinstance(stage, Map | Reduce):
                self._call(w, stage)
            elif isinstance(stage, Repeat):
                with w.loop(f"turn_{next(loops)}", stage.count):
                    self._calls(w, stage.bodies[0], loops)
            elif isinstance(stage, While):
                with w.block("for (;;)"):
                    self._calls(w, stage.bodies[0], loops)
                    w.write(f"if (!{w.element(stage.flag)}) break;")
                    self._calls(w, stage.bodies[1], loops)
            else:
                assert isinstance(stage, Branch)
                with w.block(f"switch ((int){w.element(stage.index)})"):
                    for i, body in enumerate(stage.bodies):
                        with w.block(f"case {i}:" if i + 1 < len(stage.bodies) else "default:"):
                            self._calls(w, body, loops)
                            w.write("break;")

    def _call(self, caller: Writer, stage: Map | Reduce) -> None:
        w = Writer(self._layout)
        name = f"stage_{len(self.texts)}"
        if isinstance(stage, Reduce):
            write_reduction(w, stage, self._bounds)
        elif isinstance(stage, Tiled):
            write_tiled(w, stage, self._bounds)
        else:
            write_map(w, stage, self._bounds)
        parameters = self._parameters(w)
        listed = ", ".join(f"{kind} *restrict {p}" for p, kind in parameters.items())
        head = [f"/* {_summary(stage)}. */", f"STAGE {name}({listed}) {{"]
        self.texts.append("\n".join([*head, *w.lines, "}"]))
        self.helpers += [helpers.STAGE, *w.helpers]
        caller.places += w.places
        caller.write(f"{name}({', '.join(parameters)});")

    def _parameters(self, w: Writer) -> dict[str, str]:
        """Returns the pointers that the writer's lines use, as {name: the type pointed to}."""
        signature = self._signature
        used = {place.array for place in w.places}
        found = {"state": signature.state_type} if any(p.is_field for p in w.places) else {}
        for qualifier, arrays in ("const ", signature.inputs), ("", signature.outputs):
            found |= {a.name: qualifier + types.NAMES[a.dtype] for a in arrays if a in used}
        return found


def _summary(stage: Map | Reduce) -> str:
    """Returns the text of the comment above a stage's function."""
    if isinstance(stage, Tiled):
        factors = (factor for sums in stage.products for factor in sums.factors)
        shapes = " and ".join(f"{factor.vector.shape[2]} x {stage.shape[2]}" for factor in factors)
        count = stage.shape[0] * stage.shape[1]
        return f"{'A vector' if count == 1 else f'{count} vectors'} times weights of {shapes}"
    if isinstance(stage, Reduce):
        return f"A reduction by '{stage.name}', from {[*stage.shape]} to {[*stage.target.shape]}"
    subject = "Arithmetic on" if stage.operations else "A copy of"
    return f"{subject} {[*stage.shape] or 'one number'}"


def _has_floats(stage: Stage) -> bool:
    dtypes = [view.dtype for view in stage.reads() + stage.writes()]
    if isinstance(stage, Map | Reduce):
        dtypes += [operation.dtype for operation in stage.operations]
    return any(dtype in types.FLOATS + types.HALVES for dtype in dtypes)


def _with_needs(used: Iterable[Helper]) -> list[Helper]:
    """Returns the helpers and their dependencies, each once and after the helpers that it needs."""
    found: dict[str, Helper] = {}
    for helper in dict.fromkeys(used):
        for h in *_with_needs(helper.needs), helper:
            assert found.setdefault(h.name, h).text == h.text, f"two helpers are called {h.name}"
    return [*found.values()]
