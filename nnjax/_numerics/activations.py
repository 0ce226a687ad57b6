"""The activations of NNAPI and TFLite, by name."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

Activation = Literal["identity", "relu", "relu1", "relu6", "tanh", "sigmoid", "sign_bit"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "relu1": lambda x: jnp.clip(x, -1, 1),
    "relu6": jax.nn.relu6,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "sign_bit": lambda x: (x < 0).astype(x.dtype),
}

# The lower and upper bound of each activation that is only a clamp.
BOUNDS = {
    "identity": (-math.inf, math.inf),
    "relu": (0, math.inf),
    "relu1": (-1, 1),
    "relu6": (0, 6),
}
