"""Keeping in registers the constants that `jnp.where` broadcasts, as in `where(x > 0, x, 0)`."""

from typing import Any

import numpy as np

from nnjax._jaxpr.equations import Equation, Variable


class Numbers:
    """The variables that hold one known number throughout."""

    def __init__(self) -> None:
        self._known: dict[Variable, np.ndarray] = {}

    def in_selects(self, equation: Equation) -> Equation:
        """Takes each equation in turn. A `select_n` gets constants in place of such variables."""
        if equation.name == "select_n":
            return equation._replace(inputs=[*map(self._spread, equation.inputs)])
        if equation.name in ("broadcast_in_dim", "convert_element_type"):
            (given,), (made,) = equation.inputs, equation.outputs
            number = self._known.get(given) if isinstance(given, Variable) else as_number(given)
            if isinstance(number, np.ndarray) and not number.ndim and number.dtype.kind != "c":
                self._note(made, number)
        return equation

    def _note(self, variable: Variable, number: np.ndarray) -> None:
        """XLA converts a number that the new type cannot hold, since NumPy's way may differ."""
        with np.errstate(all="ignore"):
            converted = number.astype(variable.aval.dtype)
        if number.dtype == converted.dtype or number.item() == converted.item():
            self._known[variable] = converted

    def _spread(self, value: Any) -> Any:
        if isinstance(value, Variable) and value in self._known:
            return np.broadcast_to(self._known[value], value.aval.shape)
        return value


def as_number(value: Any) -> Any:
    """The one number of a constant that only repeats it. Anything else stays as it is."""
    is_repeated = isinstance(value, np.ndarray) and value.size and not any(value.strides)
    return np.array(value.flat[0]) if is_repeated else value
