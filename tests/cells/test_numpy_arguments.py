"""NumPy arrays that JAX would misread get the right answer or a refusal."""

import jax
import numpy as np
import pytest
from helpers import assert_close, layer, normal

import nnjax


def swapped(a):
    return a.astype(a.dtype.newbyteorder())


def test_the_other_byte_order_after_a_native_call():
    x = np.array([1, 256, 2], np.int32)
    assert [nnjax.top_k(a, 1)[0].tolist() for a in (x, swapped(x))] == [[256], [256]]
    params, start = layer("lstm"), nnjax.LSTMState(normal(1, 2, 4), normal(2, 2, 4))
    data = normal(0, 2, 5, 3), start, np.int32([5, 2])
    native, other = (
        nnjax.lstm(params, x, state, lengths=lengths)
        for x, state, lengths in (data, jax.tree.map(swapped, data))
    )
    assert_close(other, native, atol=0)
    with pytest.raises(TypeError, match=r"params\.bias must be in this machine's byte order"):
        nnjax.lstm(params.replace(bias=swapped(params.bias)), data[0])


@pytest.mark.parametrize(
    "kind",
    [np.array, list, lambda a: a.astype(np.uint64), memoryview, lambda a: [*map(np.array, a)]],
)
def test_integers_beyond_32_bits(kind):
    x = kind(np.array([1, 2**31, 2**32 + 5, 7]))
    with pytest.raises(ValueError, match=r"x holds values beyond u?int32, which need JAX's x64"):
        nnjax.top_k(x, 2)
    with jax.enable_x64():
        assert nnjax.top_k(x, 2)[1].tolist() == [2, 1]
