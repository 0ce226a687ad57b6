"""Names for the types that many packages share."""

from typing import Any, TypeAlias

import numpy as np
from jax import Array

# Arrays in any nesting of tuples, lists, dicts and registered classes. Python's type system
# cannot express that, so the name is for the reader and the checker accepts anything.
PyTree: TypeAlias = Any

# A JAX array, which may be a tracer, or a NumPy array.
AnyArray: TypeAlias = Array | np.ndarray
