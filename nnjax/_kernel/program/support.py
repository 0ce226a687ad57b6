"""Finds the equations of a step that a back end cannot run, and says why.

Hoisting and the choice of implementation both use this module, so they always agree.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from nnjax._base.source import Source, called_function, user_line
from nnjax._jaxpr.equations import Atom, Equation, Variable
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
    "sliding_windows": {"gaps", "sizes", "strides"},
    "split": {"axis", "sizes"},
    "transpose": {"permutation"},
}
# The primitives of complex numbers and PRNG keys. If one is an obstacle, the message blames the
# dtype and not the primitive.
_PARTS_OF_TYPES = {
    *("complex", "conj", "imag", "real"),
    *(f"random_{name}" for name in ("bits", "fold_in", "seed", "split", "unwrap", "wrap")),
}


class Obstacle(NamedTuple):
    """One reason why a loop cannot run as a kernel. In the `cause`, "it" means the kernel."""

    cause: str
    source: Source = ()


class Unsupported(Exception):
    """A back end cannot run a loop. `obstacles` has the first `cause`, and then any `others`."""

    def __init__(self, cause: str, source: Source = (), others: Iterable[Obstacle] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.obstacles = (Obstacle(cause, source), *others)


def dtypes_in(equation: Equation) -> tuple[list[np.dtype], list[np.dtype]]:
    """Returns the dtypes of the equation's operands, and those of its results."""
    original = equation.original
    return [v.aval.dtype for v in original.invars], [v.aval.dtype for v in original.outvars]


def _is_product(given: Sequence[np.dtype], made: Sequence[np.dtype]) -> bool:
    """Whether a kernel has a `dot_general` from operands of the `given` dtypes to those `made`."""
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (*given, *made))
    return floats or [*map(str, (*given, *made))] == ["int8", "int8", "int32"]


def is_product_in_c(given: Sequence[np.dtype], made: Sequence[np.dtype]) -> bool:
    """Like `_is_product`, but C also multiplies any integers that fit in int32."""
    integers = all(dtype.kind in "iu" and np.can_cast(dtype, np.int32) for dtype in given)
    return _is_product(given, made) or (integers and made[0] == np.int32)


class Instructions(NamedTuple):
    """The element-wise primitives that a back end has. Every back end has all the stages."""

    types: Set[np.dtype]
    # Whether the back end has a primitive, given its name, operand dtypes and result dtypes.
    has: Callable[[str, Sequence[np.dtype], Sequence[np.dtype]], bool]
    parameters: Mapping[str, Set[str]]  # the parameters that it honours, by primitive
    # Whether the back end has a `dot_general` with these operand dtypes and result dtypes.
    has_product: Callable[[Sequence[np.dtype], Sequence[np.dtype]], bool] = _is_product


class Support:
    """Says which equations of a simplified step a back end cannot run."""

    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions

    def obstacles(self, equations: Iterable[Equation]) -> Iterator[Equation]:
        """Yields the equations that the back end cannot run, including those inside regions."""
        for equation in _with_bodies(equations):
            if self._missing_types(_operands(equation)) or self._cause(equation):
                yield equation

    def check(self, rest: Step) -> None:
        """Raises `Unsupported` with every obstacle in `rest`, the step that is left after hoisting.

        A call in the user's code is reported once, however many equations it became. So is a dtype,
        unless it only comes from a call that is already reported, as complex numbers do from an
        FFT.
        """
        calls: dict[tuple[str | None, str], Obstacle] = {}
        types: dict[np.dtype, tuple[tuple[str | None, str], Obstacle]] = {}
        for equation in self.obstacles(rest.equations):
            source = equation.source
            name = called_function(source) or equation.name
            call = user_line(source), name
            if cause := self._cause(equation):
                calls.setdefault(call, Obstacle(cause.replace("{}", name, 1), source))
            for dtype in self._missing_types(_operands(equation)):
                cause = f"it has no {dtype}, which {name} uses"
                types.setdefault(dtype, (call, Obstacle(cause, source)))
        of_state = self._missing_types(rest.carry)
        found = [
            *calls.values(),
            *(
                one
                for dtype, (call, one) in types.items()
                if call not in calls or dtype in of_state
            ),
            *(
                Obstacle(f"it has no {dtype}")
                for dtype in self._missing_types(rest.carry + rest.results)
                if dtype not in types
            ),
        ]
        if found:
            raise Unsupported(*found[0], others=found[1:])

    def _missing_types(self, values: Iterable[Atom | ShapedArray]) -> list[np.dtype]:
        dtypes = dict.fromkeys((v.aval if isinstance(v, Variable) else v).dtype for v in values)
        return [dtype for dtype in dtypes if dtype not in self._instructions.types]

    def _cause(self, equation: Equation) -> str | None:
        """Says why the equation cannot run, or returns None if only a dtype or nothing is wrong.

        In the text, `{}` stands for the name of the function that the user called.
        """
        if equation.bodies:
            return None
        original, name, params = equation.original, equation.name, equation.original.params
        if original.effects:
            return "{} has a side effect"
        given, made = dtypes_in(equation)
        if self._missing_types(_operands(equation)):
            is_known = self._has_for_some_type(name, given, made) or name in _PARTS_OF_TYPES
            return None if is_known or rules.rule_for(name) else "it has no {}"

        known = name in _PARAMETERS or self._instructions.has(name, given, made)
        read = _PARAMETERS.get(name) or self._instructions.parameters.get(name, set())
        if lost := unhandled(original, read) if known else rules.unhandled(equation):
            return f"it has no {{}} with {lost}"
        if name == "dot_general":
            known = self._instructions.has_product(given, made)
        elif name == "gather":
            known = is_look_up(params["dimension_numbers"], params["slice_sizes"])
            if known and params["mode"].name not in ("CLIP", "PROMISE_IN_BOUNDS"):
                return f"it has no {{}} with mode={params['mode'].name}"
        if known:
            return None
        if name != "dot_general" and rules.rule_for(name):
            return "it has no {} of this size or form"
        if self._has_for_some_type(name, given, made):
            return f"it has no {{}} of {' and '.join(dict.fromkeys(map(str, given)))}"
        return "it has no {}"

    def _has_for_some_type(
        self, name: str, given: Sequence[np.dtype], made: Sequence[np.dtype]
    ) -> bool:
        has, types = self._instructions.has, self._instructions.types
        return name in _PARAMETERS or any(
            has(name, [dtype] * len(given), [dtype] * len(made)) for dtype in types
        )


def _with_bodies(equations: Iterable[Equation]) -> Iterator[Equation]:
    for equation in equations:
        yield equation
        for body in equation.bodies:
            yield from _with_bodies(body.equations)


def _operands(equation: Equation) -> list[Atom | ShapedArray]:
    """Returns the equation's inputs and outputs. For a region, returns those of its bodies."""
    if equation.bodies:
        return [v for body in equation.bodies for v in (*body.inputs, *body.results)]
    return [v.aval for v in (*equation.original.invars, *equation.original.outvars)]
