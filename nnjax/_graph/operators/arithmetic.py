"""Element-wise operators of two tensors."""

import jax.numpy as jnp
from jax import Array

from nnjax._graph.operators.codes import centred, finish, is_coded
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.fixed_point import Multiplier


def broadcast(*tensors: Tensor) -> list[Tensor]:
    try:
        shape = jnp.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors)
        raise ValueError(f"the shapes of {shapes} do not broadcast.") from None
    return [
        t if t.shape == shape else t._replace(value=jnp.broadcast_to(t.array, shape))
        for t in tensors
    ]


def add(outputs: Outputs, a: Tensor, b: Tensor, *, activation: Activation = "identity") -> Array:
    a, b = broadcast(a, b)
    if not is_coded(a):
        return ACTIVATIONS[activation](jnp.add(a.array, b.array))
    # Both are brought to a common scale, with 20 more bits.
    common = 2 * max(a.scale, b.scale)
    first, second = (Multiplier.of(t.scale / common)(centred(t) << 20) for t in (a, b))
    to_output = Multiplier.of(common / (2**20 * per_tensor(outputs[0]).scale))
    return finish(to_output(first + second), outputs[0], activation)
