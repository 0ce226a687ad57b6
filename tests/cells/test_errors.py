"""Bad input is refused at the public entry, by name."""

import collections
import dataclasses
import re

import jax
import numpy as np
import pytest
from helpers import layer, normal

import nnjax
from nnjax import bidirectional, gru, lstm, lstm_cell, rnn, stack, step, svdf, top_k

KEY, X = jax.random.key(0), normal(0, 2, 5, 3)
LSTM, GRU, RNN, SVDF = map(layer, ("lstm", "gru", "rnn", "svdf"))
AUX = layer("lstm", aux_size=2)
PAIR = normal(0, 4), normal(1, 4)
Carry = collections.namedtuple("Carry", "c h")


def changed(params, **fields):
    return dataclasses.replace(params, **fields)


# Each message must hold these fragments, in order.
VALUE_ERRORS = {
    "x has shape (2, 5, 2)...2 features...take 3": lambda: lstm(LSTM, X[..., :2]),
    "x has shape (3,)...[..., time, features]": lambda: lstm(LSTM, X[0, 0]),
    "x has shape ()": lambda: lstm_cell(LSTM, X[0, 0, 0]),
    "params.input_weights has shape (3, 16)...16 rows...transpose": lambda: lstm(
        changed(LSTM, input_weights=LSTM.input_weights.T), X
    ),
    "params.recurrent_weights has shape (4, 16)...transpose": lambda: lstm(
        changed(LSTM, recurrent_weights=LSTM.recurrent_weights.T), X
    ),
    "params.recurrent_weights has shape (4, 12)...[3 * units, units]": lambda: gru(
        changed(GRU, recurrent_weights=GRU.recurrent_weights.T), X
    ),
    "recurrent_weights has shape (1, 4, 4)...vmap": lambda: rnn(
        jax.tree.map(lambda a: a[None], RNN), X
    ),
    "params.peephole_weights has shape (8,)...(12,)...i, f and o": lambda: lstm(
        changed(LSTM, peephole_weights=normal(0, 8)), X
    ),
    "params.layer_norm_weights has shape (4,)...(16,)": lambda: lstm(
        changed(LSTM, layer_norm_weights=normal(0, 4)), X
    ),
    "params.projection_bias...needs projection_weights": lambda: lstm(
        changed(LSTM, projection_bias=normal(0, 4)), X
    ),
    "params.bias has shape (1,)...(4,)": lambda: rnn(changed(RNN, bias=normal(0, 1)), X),
    "feature_weights has shape (8, 3)...rank = 3": lambda: svdf(changed(SVDF, rank=3), X),
    "aux is given...no aux_weights": lambda: lstm(LSTM, X, aux=X),
    "has aux_weights...needs aux with 2 features": lambda: lstm(AUX, X),
    "aux has shape (2, 5, 3)...takes 2": lambda: lstm(AUX, X, aux=X),
    "aux has shape (2, 4, 2)...(2, 5, 3)": lambda: lstm(AUX, X, aux=X[:, :4, :2]),
    "params.activation must be one of...'tanh'...'gelu'": lambda: rnn(
        changed(RNN, activation="gelu"), X
    ),
    "activation must be one of...'elu'": lambda: nnjax.init_gru(KEY, 3, 4, activation="elu"),
    "policy must be one of...'relaxed'...'half'": lambda: nnjax.with_policy(lstm, "half"),
    "cell_clip must be positive...-1": lambda: nnjax.init_lstm(KEY, 3, 4, cell_clip=-1),
    "params.proj_clip must be positive...nan": lambda: lstm(changed(LSTM, proj_clip=np.nan), X),
    "units must be at least 1, got 0": lambda: nnjax.init_rnn(KEY, 3, 0),
    "state.c has shape (1, 4)...(2, 4)": lambda: lstm(
        LSTM, X, nnjax.LSTMState(normal(0, 2, 4), normal(0, 1, 4))
    ),
    "reset_state has shape (2, 4)...(4,)...one row": lambda: rnn(
        RNN, X, reset_state=normal(0, 2, 4)
    ),
    "reset_state must be a list...1 layers": lambda: stack([RNN], X, reset_state=[None, None]),
    "batch_ndim is 0, but must be 1": lambda: nnjax.scan(RNN, X, batch_ndim=0),
    "aux is given...no layer has aux_weights": lambda: stack([RNN], X, aux=X),
    "recurrent_dropout is 0.5...key is None": lambda: stack([RNN], X, recurrent_dropout=0.5),
    "recurrent_dropout needs...layers[0] is...SVDFParams": lambda: stack(
        [SVDF], X, recurrent_dropout=0.5, key=KEY
    ),
    "implementation must be one of...'fast'": lambda: nnjax.implementation("fast"),
    "lengths has shape (5,)...(2,)": lambda: lstm(LSTM, X, lengths=np.ones(5, int)),
    "mask has shape (5, 2)...(2, 5)": lambda: lstm(LSTM, X, mask=np.ones((5, 2), bool)),
    "checkpoint must be at least 1, got 0": lambda: lstm(LSTM, X, checkpoint=0),
    "backward_x has shape (2, 5, 2)...bw take 3": lambda: bidirectional(
        LSTM, GRU, X, backward_x=X[..., :2]
    ),
    "the output of layers[0]...4 features...layers[1] take 3": lambda: stack([LSTM, GRU], X),
    "layers is empty": lambda: stack([], X),
    "layers[0] must be...a pair (fw, bw)...length 3": lambda: stack([(RNN, RNN, RNN)], X),
    "state must be a list...1 layers...length 2": lambda: stack([RNN], X, [None, None]),
    "dropout is 0.5...key is None": lambda: stack([RNN], X, dropout=0.5),
    "dropout must be in [0, 1), got 1": lambda: stack([RNN], X, dropout=1, key=KEY),
    "layers[0] is bidirectional": lambda: step([(RNN, RNN)], X),
    "k is 4...at most 3": lambda: top_k(X, 4),
    "k must be at least 1, got 0": lambda: top_k(X, 0),
    "ties must be one of...'any'": lambda: top_k(X, 1, ties="any"),
}
TYPE_ERRORS = {
    "x must be float16, bfloat16, float32 or float64, got int32": lambda: lstm(
        LSTM, X.astype(np.int32)
    ),
    "x must be one array, got a tuple of length 2": lambda: rnn(RNN, (X, X)),
    "params must be LSTMParams...GRUParams": lambda: lstm(GRU, X),
    "bw must be RNNParams or...None": lambda: bidirectional(RNN, None, X),
    "params.bias must be an array...list": lambda: rnn(changed(RNN, bias=[0.0] * 4), X),
    "params.bias must be float...int8": lambda: rnn(changed(RNN, bias=np.zeros(4, np.int8)), X),
    "state must be an LSTMState...an array": lambda: lstm(LSTM, X, normal(0, 2, 4)),
    "state must be an LSTMState...a tuple...LSTMState(h=h, c=c)...Flax has (c, h)": lambda: lstm(
        LSTM, X, PAIR
    ),
    "state must be an LSTMState...a list": lambda: lstm_cell(LSTM, X[:, 0], list(PAIR)),
    "state must be an LSTMState...Carry": lambda: nnjax.scan(LSTM, X, Carry(*PAIR)),
    "reset_state must be an LSTMState": lambda: lstm(LSTM, X, reset_state=PAIR),
    "state[0] must be an LSTMState": lambda: step([LSTM], X[:, 0], [PAIR]),
    "state[1] must be an LSTMState": lambda: bidirectional(GRU, LSTM, X, (None, PAIR)),
    "reset_state[0][1] must be an LSTMState": lambda: stack(
        [(GRU, LSTM)], X, reset_state=[(None, PAIR)]
    ),
    "state must be one array...LSTMState": lambda: gru(GRU, X, nnjax.zero_state(LSTM, 2)),
    "lengths must be integers, got float32": lambda: lstm(LSTM, X, lengths=normal(0, 2)),
    "reset must be bool, got float32": lambda: lstm(LSTM, X, reset=X[..., 0]),
    "reverse must be True or False...static_argnames": lambda: jax.jit(lstm)(LSTM, X, reverse=True),
    "layers must be a list...RNNParams": lambda: stack(RNN, X),
    "key must be one PRNG key...0": lambda: nnjax.init_rnn(0, 3, 4),
    "dtype must be float...int8": lambda: nnjax.init_rnn(KEY, 3, 4, dtype=np.int8),
    "forget_bias must be a Python number": lambda: nnjax.init_lstm(KEY, 3, 4, forget_bias="1"),
    "cell must be RNNParams or...a callable...dict": lambda: nnjax.scan({}, X),
    "k must be an int...static": lambda: jax.jit(top_k)(X, 2),
    "x must hold floats or integers, got bool": lambda: top_k(X > 0, 1),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_refused(message):
    pattern = ".*".join(map(re.escape, message.split("...")))
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=pattern):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()
