"""The graph's operators for the RNN and SVDF. Each returns its outputs, then its new states."""

import functools

from jax import Array

from nnjax._cells.rnn import RNNParams
from nnjax._cells.svdf import SVDFParams
from nnjax._graph.operators.sequences import batch_and_width, both_ways, joined, one_way
from nnjax._graph.tensor import Outputs, Tensor
from nnjax._numerics.activations import Activation
from nnjax._sequence import operators


def _cell(
    block: tuple[Tensor, ...],
    activation: Activation,
    asymmetric_inputs: bool,
    batch: int,
    width: int,
    aux_width: int | None = None,
) -> tuple[RNNParams, Array]:
    """Returns the parameters and state in `block`: W, R, b, h and perhaps the weights for aux."""
    w, r, bias, h, *aux_weights = block
    matrix = functools.partial(joined, asymmetric_inputs=asymmetric_inputs)
    units, _ = w.sizes("units", width)
    params = RNNParams(
        input_weights=matrix([w], units, width),
        recurrent_weights=matrix([r], units, units),
        bias=bias.shaped(units),
        aux_weights=None if aux_width is None else matrix(aux_weights, units, aux_width),
        activation=activation,
    )
    return params, h.shaped(batch, units)


def rnn(
    _: Outputs,
    x: Tensor,
    *block: Tensor,
    activation: Activation,
    time_major: bool | None = None,
    asymmetric_inputs: bool = False,
) -> tuple[Array, ...]:
    """Runs an RNN whose `block` is W, R, b and h. Without `time_major`, x is a single step."""
    params, h = _cell(block, activation, asymmetric_inputs, *batch_and_width(x, time_major))
    return one_way(params, x, h, time_major)


def bidirectional_rnn(
    _: Outputs,
    x: Tensor,
    *tensors: Tensor,
    activation: Activation,
    asymmetric_inputs: bool = False,
    time_major: bool,
    merge_outputs: bool,
) -> tuple[Array, ...]:
    """Runs a bidirectional RNN.

    `tensors` are W, R, b and h of each direction, then aux, then each direction's weights for aux.
    """
    aux, fw_aux, bw_aux = tensors[8:]
    blocks = (*tensors[:4], fw_aux), (*tensors[4:8], bw_aux)
    cells = [functools.partial(_cell, block, activation, asymmetric_inputs) for block in blocks]
    return both_ways(
        cells, x, aux, (fw_aux, bw_aux), time_major=time_major, merge_outputs=merge_outputs
    )


def measure_svdf(
    x: Tensor, features: Tensor, time: Tensor, state: Tensor, rank: int
) -> tuple[int, int, int]:
    """Checks the shapes. Returns the batch size, the number of filters and the memory's length."""
    batch, width = batch_and_width(x, None)
    filters = features.sizes("filters", width)[0]
    memory = time.sizes(filters, "memory")[1]
    if rank < 1 or filters % rank:
        raise ValueError(f"rank is {rank}, but must divide the {filters} rows of {features.name}.")
    state.sizes(batch, filters * memory)
    return batch, filters, memory


def svdf(
    outputs: Outputs,
    x: Tensor,
    *block: Tensor,
    rank: int,
    activation: Activation,
    asymmetric_inputs: bool = False,
) -> tuple[Array, Array]:
    """Takes one SVDF step. `block` is Wf, Wt, an optional bias, and the state in NNAPI's layout."""
    features, time, bias, state = block
    _, filters, memory = measure_svdf(x, features, time, state, rank)
    width = x.shape[1]
    params = SVDFParams(
        feature_weights=joined([features], filters, width, asymmetric_inputs=asymmetric_inputs),
        time_weights=joined([time], filters, memory),
        bias=bias.shaped(filters // rank) if bias.present else None,
        activation=activation,
        rank=rank,
    )
    return operators.svdf_cell(params, x.array, state.array)
