"""Code that the recurrent operators share: reading layouts, joining weights and running cells."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._cells.base import State
from nnjax._cells.table import Params
from nnjax._graph.tensor import Tensor, all_or_none
from nnjax._numerics.quantized import QuantizedWeights, row_scales
from nnjax._sequence.layers import bidirectional, stack, step


def batch_and_width(x: Tensor, time_major: bool | None) -> tuple[int, int]:
    """Returns the batch size and width of x: a sequence, or one step if `time_major` is None."""
    if time_major is None:
        batch, width = x.sizes("batch", "inputs")
    elif time_major:
        _, batch, width = x.sizes("time", "batch", "inputs")
    else:
        batch, _, width = x.sizes("batch", "time", "inputs")
    return batch, width


def joined(tensors: Sequence[Tensor], *shape: int | str, asymmetric_inputs: bool = False) -> Any:
    """Concatenates one tensor for each gate, each of this `shape`, into a field of the parameters.

    The result is `QuantizedWeights` if all the tensors are hybrid weights, and otherwise an array.
    """
    for tensor in tensors:
        tensor.sizes(*shape)
    parts = [tensor.value for tensor in tensors if isinstance(tensor.value, QuantizedWeights)]
    if len(parts) < len(tensors):
        return jnp.concatenate([tensor.array for tensor in tensors])
    # Codes that carry a gradient are held in floats, so the parts' dtypes may differ.
    dtype = np.result_type(*(part.values.dtype for part in parts))
    values = jnp.concatenate([part.values.astype(dtype) for part in parts])
    scale = jnp.concatenate([row_scales(part) for part in parts])
    return QuantizedWeights(values, scale, asymmetric_inputs=asymmetric_inputs)


def one_way(params: Params, x: Tensor, state: State, time_major: bool | None) -> tuple[Array, ...]:
    """Runs a sequence, or with `time_major=None` a single step. Returns y, then the state."""
    if time_major is None:
        result = step([params], x.array, [state])
    else:
        result = stack([params], x.array, [state], time_major=time_major)
    return tuple(jax.tree.leaves(result))


def both_ways(
    cells: Sequence[Callable[[int, int, int | None], tuple[Params, State]]],
    x: Tensor,
    aux: Tensor,
    aux_weights: tuple[Tensor, Tensor],
    *,
    time_major: bool,
    merge_outputs: bool,
) -> tuple[Array, ...]:
    """Runs a forward and a backward cell. Returns the outputs, then the states.

    Each of `cells` takes the batch size and the widths of x and aux, and returns parameters and a
    state. `aux_weights` holds one auxiliary weight tensor of each direction. If those are present,
    both cells read x and aux. If only aux is present, the backward cell reads it in place of x.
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
