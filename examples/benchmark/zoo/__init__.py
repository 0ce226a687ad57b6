"""The zoo: recurrences from the literature, on which the benchmark times `nnjax.scan`.

Each is written as a practitioner would write it, and not to suit nnjax.
"""

from collections.abc import Callable

from zoo import decoders, dynamics, filters, gated, matrix_states, state_spaces
from zoo.parts import Cell, Random

Make = Callable[[Random], Cell]


def _by_name(*cells: Make) -> dict[str, Make]:
    return {make.__name__: make for make in cells}


CELLS = _by_name(
    state_spaces.mamba,
    state_spaces.mamba2,
    state_spaces.lru,
    matrix_states.mlstm,
    matrix_states.gated_delta_net,
    matrix_states.gated_delta_net_rank_one,
    matrix_states.linear_attention,
    gated.mingru,
    gated.multi_head_slstm,
    gated.convlstm,
    gated.skip_gru,
    decoders.attention_decoder,
    decoders.greedy_decoder,
    decoders.sampling_decoder,
    decoders.beam_search,
    filters.kalman,
    filters.hmm_forward,
    filters.advantages,
    filters.delay_line,
    dynamics.rssm,
    dynamics.neural_ode,
    dynamics.spiking,
    dynamics.esn_float64,
)
# Ways of writing a cell that a compiler could easily make slow. The zoo's means leave them out.
PITFALLS = _by_name(gated.product_as_sum, gated.erf_gate)
