"""The C types and literals for NumPy's dtypes and values, and the bounds of integers."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nnjax._kernel.program.functions.tracing import HALVES as HALVES

BOOL, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{n}") for n in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{n}") for n in (8, 16, 32, 64))
FLOATS = FLOAT32, FLOAT64

NAMES: dict[np.dtype, str] = {FLOAT32: "float", FLOAT64: "double", BOOL: "bool"}
NAMES |= dict.fromkeys(HALVES, "uint16_t")
NAMES |= {t: f"{t}_t" for t in (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)}


class Bounds(NamedTuple):
    """The lowest and the highest value that an integer can take."""

    low: int
    high: int

    @classmethod
    def of(cls, dtype: np.dtype) -> "Bounds":
        """Returns the range of an integer or bool dtype, or of the bits of a 16-bit float."""
        if dtype == BOOL:
            return cls(0, 1)
        info = np.iinfo(as_bits(dtype))
        return cls(int(info.min), int(info.max))

    @classmethod
    def around(cls, *values: int) -> "Bounds":
        """Returns the tightest bounds that contain all the values."""
        return cls(int(min(values)), int(max(values)))

    def fit(self, dtype: np.dtype) -> bool:
        limits = Bounds.of(dtype)
        return limits.low <= self.low and self.high <= limits.high

    def narrowest(self, *dtypes: np.dtype) -> np.dtype:
        """Returns the first of these dtypes whose range contains the bounds."""
        return next(dtype for dtype in dtypes if self.fit(dtype))

    @property
    def working_type(self) -> np.dtype:
        """The dtype to compute in. It has at least 32 bits, since C promotes narrower ones."""
        return self.narrowest(INT32, UINT32, INT64, UINT64)


def as_bits(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which C stores this one: uint16 for a 16-bit float, or else itself."""
    return UINT16 if dtype in HALVES else dtype


def suffix(dtype: np.dtype) -> str:
    """Returns a dtype's short name, for the names of functions and arrays such as `tanh_f32`."""
    return "bf16" if dtype == jnp.bfloat16 else f"{dtype.kind}{8 * dtype.itemsize}"


def literals(values: np.ndarray) -> list[str]:
    """Returns a C literal for each element, which a compiler reads as exactly that value."""
    values, dtype = values.ravel(), as_bits(values.dtype)
    if dtype in FLOATS:
        special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
        ending = "f" * (dtype == FLOAT32)
        with np.printoptions(legacy=False):  # the shortest digits that give the same float
            return [special.get(text) or text + ending for text in values.astype(str).tolist()]
    return [integer_literal(n, dtype) for n in values.view(dtype).tolist()]


def integer_literal(n: int, dtype: np.dtype) -> str:
    # C parses -n as a negation, and n would overflow.
    if dtype in (INT32, INT64) and n == np.iinfo(dtype).min:
        return f"INT{8 * dtype.itemsize}_MIN"
    return f"{n:d}" + "u" * (dtype in (UINT32, UINT64))
