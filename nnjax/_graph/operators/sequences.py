"""What the adapters of the recurrent operators share: layouts, linking and weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._graph.tensor import Tensor, all_or_none
from nnjax._numerics.quantized import QuantizedWeights, is_quantized, row_scales
from nnjax._sequence.layers import bidirectional, stack, step


def batch_and_width(x: Tensor, time_major: bool | None) -> tuple[int, int]:
    """Measures a sequence, or with `time_major=None` a single step."""
    if time_major is None:
        batch, width = x.sizes("batch", "inputs")
    elif time_major:
        _, batch, width = x.sizes("time", "batch", "inputs")
    else:
        batch, _, width = x.sizes("batch", "time", "inputs")
    return batch, width


def joined(tensors: Sequence[Tensor], *shape: int | str, asymmetric_inputs: bool = False) -> Any:
    """Joins a tensor for each gate, each of the given shape, into one field of parameters."""
    for tensor in tensors:
        tensor.sizes(*shape)
    parts = [tensor.value for tensor in tensors]
    if not all(map(is_quantized, parts)):
        return jnp.concatenate([tensor.array for tensor in tensors])
    # Codes that can carry a gradient are floats.
    dtype = np.result_type(*(part.values.dtype for part in parts))
    values = jnp.concatenate([part.values.astype(dtype) for part in parts])
    scale = jnp.concatenate([row_scales(part) for part in parts])
    return QuantizedWeights(values, scale, asymmetric_inputs=asymmetric_inputs)


def one_way(params: Any, x: Tensor, state: Any, time_major: bool | None) -> tuple[Array, ...]:
    """Runs a sequence, or with `time_major=None` a single step. Returns y, then the state."""
    if time_major is None:
        result = step([params], x.array, [state])
    else:
        result = stack([params], x.array, [state], time_major=time_major)
    return tuple(jax.tree.leaves(result))


def both_ways(
    cells: Sequence[Callable[[int, int, int | None], tuple[Any, Any]]],
    x: Tensor,
    aux: Tensor,
    aux_weights: tuple[Tensor, Tensor],
    *,
    time_major: bool,
    merge_outputs: bool,
) -> tuple[Array, ...]:
    """Runs two cells, linked as the auxiliary operands say. Returns outputs, then states.

    Each of `cells` takes the batch size and the widths of x and aux, and returns parameters
    and a state. `aux_weights` holds one weight of each direction.
    """
    batch, width = batch_and_width(x, time_major)
    crossed = all_or_none(*aux_weights, why="both directions have auxiliary weights, or neither")
    if crossed:
        all_or_none(aux_weights[0], aux, why="auxiliary weights need an auxiliary input")
    second = aux.shaped(*x.shape[:2], "inputs") if aux.present else None
    aux_width = second.shape[2] if second is not None and crossed else None
    backward_width = width if second is None or crossed else second.shape[2]
    fw, fw_state = cells[0](batch, width, aux_width)
    bw, bw_state = cells[1](batch, backward_width, aux_width)
    result = bidirectional(
        fw,
        bw,
        x.array,
        (fw_state, bw_state),
        aux=second if crossed else None,
        backward_x=None if crossed else second,
        merge_outputs=merge_outputs,
        time_major=time_major,
    )
    return tuple(jax.tree.leaves(result))
