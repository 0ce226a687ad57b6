"""Constant propagation for the scalars that `jnp.where` broadcasts, as in `where(x > 0, x, 0)`.

Passed to `select_n` as a constant, such a scalar stays in a register and is not loaded from memory.
"""

import numpy as np

from nnjax._jaxpr.equations import Atom, Equation, Variable


class Numbers:
    """Tracks the variables whose elements all equal one known scalar."""

    def __init__(self) -> None:
        self._known: dict[Variable, np.ndarray] = {}

    def in_selects(self, equation: Equation) -> Equation:
        """Returns the equation, with constants in place of such variables if it is a `select_n`.

        Call it on every equation in order, since it also learns from broadcasts and conversions.
        """
        if equation.name == "select_n":
            return equation._replace(inputs=[*map(self._constant_if_known, equation.inputs)])
        if equation.name in ("broadcast_in_dim", "convert_element_type"):
            (given,), (made,) = equation.inputs, equation.outputs
            number = self._known.get(given) if isinstance(given, Variable) else as_number(given)
            if isinstance(number, np.ndarray) and not number.ndim and number.dtype.kind != "c":
                self._note(made, number)
        return equation

    def _note(self, variable: Variable, number: np.ndarray) -> None:
        """Records that `variable` holds `number`, unless converting it changes its value.

        Such a conversion is left to XLA, since NumPy's result may differ.
        """
        with np.errstate(all="ignore"):
            converted = number.astype(variable.aval.dtype)
        if number.dtype == converted.dtype or number.item() == converted.item():
            self._known[variable] = converted

    def _constant_if_known(self, value: Atom) -> Atom:
        if isinstance(value, Variable) and value in self._known:
            return np.broadcast_to(self._known[value], value.aval.shape)
        return value


def as_number(value: Atom) -> Atom:
    """Returns the scalar that a constant is a broadcast of.

    Any other value is returned as it is.
    """
    if isinstance(value, np.ndarray) and value.size and not any(value.strides):
        return np.array(value.flat[0])
    return value
