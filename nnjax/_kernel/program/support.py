"""What keeps a step off a back end. Hoisting and the choice of implementation both ask here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from nnjax._base.source import Source
from nnjax._jaxpr.equations import Equation, Variable, type_of, variables
from nnjax._jaxpr.indexed import is_look_up
from nnjax._jaxpr.parameters import unhandled
from nnjax._jaxpr.step import Step
from nnjax._kernel.program import indexing, rules
from nnjax._kernel.program.translation import REDUCTIONS

# The primitives that are not element-wise, with the parameters that the translation honours.
_PARAMETERS = {
    **{name: set[str]() for name in indexing.SAME},
    **{name: {"axes"} for name in REDUCTIONS},
    "broadcast_in_dim": {"broadcast_dimensions"},
    "concatenate": {"dimension"},
    "dot_general": {"dimension_numbers"},
    "dynamic_slice": {"slice_sizes"},
    "dynamic_update_slice": set[str](),
    "gather": {"dimension_numbers", "fill_value", "mode", "slice_sizes"},
    "pad": {"padding_config"},
    "reshape": {"dimensions"},
    "rev": {"dimensions"},
    "slice": {"start_indices", "strides"},
    "split": {"axis", "sizes"},
    "transpose": {"permutation"},
}


class Unsupported(Exception):
    """A back end cannot run a loop."""

    def __init__(self, cause: str, source: Source = ()) -> None:
        super().__init__(cause)
        self.cause, self.source = cause, source


class Instructions(NamedTuple):
    """The element-wise primitives that a back end has. Every back end has all the stages."""

    types: Set[np.dtype]
    # Takes a primitive's name, the types of its operands, and those of its results.
    has: Callable[[str, Sequence[np.dtype], Sequence[np.dtype]], bool]
    parameters: Mapping[str, Set[str]]  # those that it honours, by primitive


class Support:
    """What a back end can do with one simplified step."""

    def __init__(self, step: Step, instructions: Instructions) -> None:
        self._instructions = instructions
        outputs = (v for equation in step.equations for v in variables(equation.outputs))
        self._shared = {*step.consts, *outputs} - step.per_row()

    def obstacles(self, equations: Iterable[Equation]) -> Iterator[Unsupported]:
        """Those of some of the step's equations, and of the loops and branches among them."""
        for equation in equations:
            if cause := self._cause(equation):
                yield Unsupported(cause, equation.source)
            for body in equation.bodies:
                yield from self.obstacles(body.equations)

    def obstacles_of(self, rest: Step) -> Iterator[Unsupported]:
        """Those of what hoisting has left of the step."""
        yield from self.obstacles(rest.equations)
        if (dtype := self._missing_type(rest.carry + rest.results)) is not None:
            yield Unsupported(f"it has no {dtype}")

    def check(self, rest: Step) -> None:
        """Raises `Unsupported` if what hoisting has left of the step has an obstacle."""
        for obstacle in self.obstacles_of(rest):
            raise obstacle

    def _missing_type(self, values: Iterable[Any]) -> Any:
        dtypes = (type_of(value).dtype for value in values)
        return next((dtype for dtype in dtypes if dtype not in self._instructions.types), None)

    def _cause(self, equation: Equation) -> str | None:
        original, name, params = equation.original, equation.name, equation.original.params
        sides = [[v.aval for v in side] for side in (original.invars, original.outvars)]
        passed = [v for body in equation.bodies for v in (*body.inputs, *body.results)]
        dtype = self._missing_type(passed if equation.bodies else sides[0] + sides[1])
        if dtype is not None:
            return f"it has no {dtype}, which {name} uses"
        if equation.bodies:
            return None

        given, made = ([aval.dtype for aval in side] for side in sides)
        known = name in _PARAMETERS or self._instructions.has(name, given, made)
        read = _PARAMETERS.get(name) or self._instructions.parameters.get(name, set())
        if lost := unhandled(original, read) if known else rules.unhandled(equation):
            return f"it has no {name} with {lost}"
        if name == "dot_general":
            if all(isinstance(v, Variable) and v not in self._shared for v in equation.inputs):
                return "it is slower than XLA at so large a product of a row's own matrices"
            floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (*given, *made))
            known = floats or (given, made) == ([np.int8, np.int8], [np.int32])
        elif name == "gather":
            known = is_look_up(params["dimension_numbers"], params["slice_sizes"])
            if known and params["mode"].name not in ("CLIP", "PROMISE_IN_BOUNDS"):
                return f"it has no gather with mode={params['mode'].name}"
        elif name == "reshape" and params["dimensions"] is not None:
            return f"it has no reshape with dimensions={params['dimensions']}"
        if known:
            return None
        return f"it has no {name} of {' and '.join(dict.fromkeys(map(str, given)))}"
