"""What surrounds the recurrent operators in an exported function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import check
from flax import linen
from helpers import costly, normal, randomized, sweep, thorough
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax, nn

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")

X, W, TABLE = normal(0, 2, 5, 4), normal(1, 4, 3), normal(2, 7, 4)
I = np.array([[0, 6, -1, 3, 9], [2, 2, -8, 5, 1]], np.int32)  # noqa: E741

# Each takes X and I, whose indices fall on both sides of every range.
CASES = {
    "what a microcontroller lacks": lambda x, i: (
        [f(i * 100_003, 1) for f in (jnp.sum, jnp.max, jnp.min, jnp.cumsum, jnp.any)],
        (x.prod(1), jnp.sign(x), jnp.tile(x, (2, 1, 3)), (i > 2).argmax(1), -i % 4, i // -3),
        [
            (a.T, a[:, i[0]], jnp.where(x[..., 0] > 0, a, a[::-1]))
            for a in (i > 2, i * -(2**27 + 1))
        ],
        [jax.lax.scan(lambda c, row: (row, c), a[0], a)[1] for a in (i > 2, i)],
        jnp.pad(i > 2, 1, constant_values=True),
    ),
    "spectra": lambda x, i: [
        (abs(z := jnp.fft.rfft(x.ravel(), n)), jnp.fft.irfft(z * nn.sigmoid(z.imag), n))
        for n in (1, 7, 40, 37)
    ],
    "complex numbers": lambda x, i: (
        abs(jnp.fft.ifft(z := jnp.fft.fft(x, axis=1))[:, ::-2] / (z[:, :3] + 20j)),
        (jnp.exp(1j * x) * z.conj()).sum(0).imag,
        (z.at[0].set(1j) ** 2 / 9).real,
        jnp.where(x > 0, z, 1 - 2j)[0, i[0]].real,
    ),
    "sorting": lambda x, i: (
        [
            (jnp.sort(a, axis), jnp.argsort(a, axis))
            for a in (x.round(), i, i > 1)
            for axis in (0, -1)
        ],
        jnp.argsort(x.round(), descending=True),
        jnp.sort(jnp.where(i > 2, np.iinfo(np.int32).min, i)),
    ),
    "writing at computed indices": lambda x, i: (
        jnp.asarray(TABLE).at[i].add(x),
        jnp.asarray(TABLE).at[i[0, :2]].set(x[0, :2]),
        x.at[:, i[1], i[0] % 4].max(1.0, mode="clip"),
        jax.vmap(lambda row, i: row.at[i, 1:].multiply(2.0))(x, i),
        jnp.bincount(i.ravel(), length=6),
    ),
    "writing at known indices": lambda x, i: (
        jnp.zeros(22).at[2 * np.arange(10)[:, None] + np.arange(4)[None]].add(x.reshape(10, 4)),
        x.reshape(20, 2).at[np.arange(-3, 40, 3)].set(-x.reshape(20, 2)[:15]),
        x.at[np.array([0, 1]), 2].set(1),
        i.at[:, np.arange(12)].add(1, mode="clip"),
    ),
    "padding between elements": lambda x, i: lax.pad(x, 2.0, [(1, 0, 1), (-1, 2, 0), (0, -2, 2)]),
    "activations": lambda x, i: [
        f(3 * x)
        for f in (
            *(nn.relu, nn.relu6, nn.sigmoid, nn.tanh, nn.softplus, nn.silu, nn.elu, nn.selu),
            *(nn.celu, nn.gelu, nn.leaky_relu, nn.hard_sigmoid, nn.hard_swish, nn.hard_tanh),
            *(nn.log_sigmoid, nn.mish, nn.soft_sign, nn.glu, nn.squareplus, nn.standardize),
            lambda x: nn.gelu(x, approximate=False),
        )
    ],
    "softmax": lambda x, i: (
        [f(9 * x, axis) for f in (nn.softmax, nn.log_softmax, nn.logsumexp) for axis in (1, -1)],
        nn.softmax(x, 1, where=i[..., None] > 0),
        nn.softmax(jnp.where(i > 0, x[..., 0], -jnp.inf)),
    ),
    "functions": lambda x, i: (
        [f(x) for f in (jnp.sin, jnp.cos, jnp.exp2, jnp.floor, jnp.ceil, jnp.sign, lax.erf)],
        [f(abs(x)) for f in (jnp.log, jnp.sqrt, lax.rsqrt, lambda x: x**1.5, lambda x: 2**x)],
        [1e4 * f(x / 1e4) for f in (jnp.log1p, jnp.expm1)],
        [f(i / 2) for f in (jnp.round, lax.round)],
        (x**0, x**3, x**-2, x % 0.7, lax.rem(x, -0.7), jnp.isfinite(x), lax.clamp(-0.2, x, 0.4)),
    ),
    "integers": lambda x, i: (
        (i + 1, 2 - i, i * i, i // 4, i % -3, -i, abs(i), jnp.sign(i), i**2, jnp.clip(i, 0, 3)),
        ((i > 0) & ~(i == 2) | (i <= -8), (i > 0) != (i < 3), (i > 0) ^ (i < 3), (i > 0) < (i > 2)),
        ((3 * x).astype(int), i.astype(bool), (i > 0) * 1.0, i.astype(np.int8), nn.one_hot(i, 4)),
        lax.select_n(i % 3, i, 2 * i, 3 * i),
    ),
    "narrow integers": lambda x, i: [
        (
            a != 0,
            a[:, 1:],
            a * 50,
            a // 2,
            a % 3,
            jnp.sign(a),
            a.max(1),
            jnp.take(TABLE, a, 0, fill_value=0),
            nnjax.top_k(a, 2, ties="last"),
            jnp.asarray((TABLE * 9).astype(a.dtype))[i],
            a.sum(0, int),
        )
        for a in (i.astype(np.int8), i.astype(np.uint8), i.astype(np.int16))
    ],
    "guarded extremes": lambda x, i: (
        [nn.sigmoid(jnp.where(x > 0, x, huge)) for huge in (-1e30, 1e30, -jnp.inf)],
        (lax.div(i + 7, i), lax.rem(i + 7, i), jnp.where(i != 0, x[..., 0] % i, 0)),
        jnp.minimum(lax.rsqrt(abs(i * 1.0)), 9),
        jnp.isfinite(x[..., 0] / i),
    ),
    "writing": lambda x, i: (
        (
            x.at[:, 0].set(0),
            x.at[1, 1:3].set(x[0, :2]),
            i.at[0, -1].set(3),
            (i > 0).at[1].set(True),
        ),
        [x.at[:, i[0, 1]].set(1, mode=mode) for mode in ("drop", "clip")],
        lax.fori_loop(0, 4, lambda t, x: x.at[:, t + 1].set(x[:, t] / 2), x),
    ),
    "reductions": lambda x, i: (
        [f(a, 1) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.mean) for a in (x, i)],
        [f(a, 1) for f in (jnp.argmax, jnp.argmin, jnp.cumsum) for a in (x, i, i > 0)],
        (x.mean(), x.mean((0, 2), keepdims=True), x.var(-1), x.argmax(), lax.cumsum(x, 0, True)),
        ((i > 0).any(0), (i > 0).all(1), (i > 0).max(1), x[:1].sum(0), x.sum(1) / 7),
    ),
    "top_k": lambda x, i: (
        [nnjax.top_k(a, 3, ties=ties) for a in (x, i // 4) for ties in ("first", "last")],
        (lax.top_k(x, 2), lax.top_k(x, 2, axis=1), jax.vmap(lambda a: nnjax.top_k(a, 1), 2)(x)),
    ),
    "slices": lambda x, i: [
        (a[:, -1], a[1, 1:4], a[::-1, ::2], a[:, 3:0:-2], a[:, None], jnp.split(a, [1, 1], 1)[2])
        for a in (x, i, i > 0)
    ],
    "shapes": lambda x, i: [
        (
            (a.T, a.ravel(), jnp.stack([a, a], 1), jnp.unstack(a), jnp.tile(a, (2, 1))),
            (jnp.concatenate([a, a[:, :0], jnp.ones_like(a)], 1), jnp.roll(a, 2, 1)),
            (jnp.pad(a, 1), jnp.pad(a, (0, 2), constant_values=1), jnp.pad(a, 1, "reflect")),
            (jnp.repeat(a, 2, 1), jnp.broadcast_to(a, (3, *a.shape)), a.reshape(10, -1, order="F")),
        )
        for a in (x, i, i > 0)
    ],
    "embedding": lambda x, i: (
        jnp.asarray(TABLE)[i],
        jnp.take(TABLE, i, 0, fill_value=-1),
        jnp.take(TABLE, i, 1, mode="wrap"),
    ),
    "indexing": lambda x, i: (
        (x[jnp.arange(2), i[:, 1] - 3], x[:, i[0]], x[..., [3, 0]], x[i[0], :, i[1]], x[i[0, 3]]),
        (jnp.take_along_axis(x, i[..., None], 2, fill_value=0), (i > 0)[:, i[1]], i[:, i[0, 1]]),
        jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, 2))(x, i[:, 3]),
        lax.dynamic_slice(x, (0, i[0, 1], i[0, 2]), (1, 2, 3)),
        lax.dynamic_update_slice(x, x[:1, :2], (1, i[0, 1], 0)),
    ),
    "products": lambda x, i: (
        (x @ W, W.T @ x[0].T, x[0, 0] @ W, x @ W[:, 0], x @ x.mT, x[0, 0] @ x[1, 1]),
        (jnp.einsum("bti,bi->tb", x, x[:, 0]), jnp.einsum("bti,bij->jt", x, normal(3, 2, 4, 3))),
        (jnp.outer(x[0, 0], W), x @ W + W[0], x @ W + W[0] + W[1], x @ W + normal(3, 5, 1)),
    ),
    "a transpose of six axes": lambda x, i: (
        jnp.tile(x.ravel()[:24], 2).reshape(2, 2, 1, 3, 2, 2).transpose(4, 0, 1, 2, 5, 3).ravel()
    ),
    "five axes": lambda x, i: (
        a := x.reshape(2, 1, 5, 2, 2) + x.reshape(2, 2, 5, 2, 1),
        (a > a[:1, :1], jnp.where(a > 0, a, a[..., :1]), jnp.maximum(a, a[:, :1]), a**2, a / a[:1]),
        (a.T, a[:, :, ::2], a[..., 1], a.sum(2), a.argmax(3), nn.softmax(a), jnp.pad(a, 1)),
        (a % (1 + abs(a[:1])), abs(a) ** a[:1], (a > 0) & (a[:1] < 1), a[:, ::-1], a[:, :, i[0]]),
    ),
    "pooling": lambda x, i: (
        linen.max_pool(x, (2,), (2,)),
        linen.avg_pool(x, (3,), padding="SAME"),
        linen.max_pool(x[..., None], (2, 3), (1, 2), "SAME"),
    ),
    "control flow": lambda x, i: (
        lax.scan(lambda c, a: ((c[1], c[0] + a @ W), c[0]), (W[0], W[1]), x[0], reverse=True),
        lax.fori_loop(0, i[0, 3], lambda n, c: c + n * x[0], x[1]),
        lax.cond(i[0, 0] > 0, lambda a: (a, W), lambda a: (jnp.sin(a), W * x[0, 0, 0]), x),
        lax.switch(i[0, 3] - 1, [jnp.sin, jnp.cos, jnp.exp], x),
        lax.scan(lambda c, a: ((W[0], c[0], c[2], a), c[1]), (*W[:3], x[0, 0]), x[1]),
        lax.while_loop(
            lambda c: c[0] < i[0, 0], lambda c: (c[0] + 1, jnp.ones(99)), (0, jnp.zeros(99))
        ),
        lax.cond(True, jnp.sin, jnp.sort, x),
        jax.checkpoint(jnp.sin)(x),
    ),
    "outputs that need no operator": lambda x, i: (x, x, W, jnp.ones((9, 9)), y := x + 1, y, 3),
    "constants from any primitive": lambda x, i: (
        x * jnp.sort(jax.random.normal(jax.random.key(0), (4,))),
        x + nnjax.gru(nnjax.init_gru(jax.random.key(0), 4, 4), X)[0],
    ),
}


# The slowest to compile, each with a quicker case of its kind.
SLOW = {
    "what a microcontroller lacks",
    "complex numbers",
    "sorting",
    "spectra",
    "writing at computed indices",
    "activations",
    "narrow integers",
    "shapes",
    "indexing",
    "five axes",
    "constants from any primitive",
}


@pytest.mark.parametrize("name", sweep(CASES, *(CASES.keys() - SLOW)))
def test_equals_the_function(name):
    check(CASES[name], X, I)


# What these use, TFLite Micro lacks.
NOT_FOR_MICRO = {
    **dict.fromkeys(("sorting", "top_k"), "TOPK_V2: use argmax"),
    "functions": "POW: use an integer exponent",
    "five axes": "STRIDED_SLICE on more than 4 axes",
    "narrow integers": "CAST on uint8",
    "reductions": "ARG_MAX on int32",
}


@pytest.mark.parametrize("name", thorough(*CASES))
def test_in_micro(name):
    if name in NOT_FOR_MICRO:
        with pytest.raises(ValueError, match=NOT_FOR_MICRO[name]):
            check(CASES[name], X, I, target="micro")
    else:
        check(CASES[name], X, I, target="micro")


@costly
@given(
    st.lists(
        st.tuples(*(st.integers(*r) for r in [(1, 5), (1, 3), (1, 2), (1, 2), (0, 5), (-1, 4)])),
        min_size=1,
        max_size=2,
    ),
    st.sampled_from([1, 2]),
)
@example([(4, 2, 1, 1, 3, 3)], 1)
@example([(1, 3, 2, 1, 0, -1), (3, 2, 1, 2, 5, 4)], 2)
def test_transposed_convolutions(axes, groups):
    window, gaps, strides, dilations, *widths = zip(*axes, strict=True)
    x, kernel = normal(0, 2, 4, *[11] * len(axes)), normal(1, 6, 4 // groups, *window)
    options = strides, list(zip(*widths, strict=True)), gaps, dilations, None, groups
    file = check(lambda x: lax.conv_general_dilated(x, kernel, *options), x)
    assert file.kinds.count("CONV_2D") == 1


def test_a_long_transform_needs_no_long_matrix():
    file = check(lambda x: abs(jnp.fft.rfft(x)), normal(0, 2, 1024) / 32)
    assert len(file.content) < 2**16


@given(
    st.fixed_dictionaries(
        {
            "kernel_size": st.sampled_from([(1,), (2,), (3,), (2, 3)]),
            "strides": st.integers(1, 2),
            "kernel_dilation": st.integers(1, 2),
            "padding": st.sampled_from(["SAME", "VALID", "CIRCULAR", 2]),
            "feature_group_count": st.sampled_from([1, 2, 4]),
        }
    )
)
def test_convolutions(options):
    layer, x = linen.Conv(8, **options), normal(0, 2, *(7,) * len(options["kernel_size"]), 4)
    variables = randomized(jax.eval_shape(layer.init, jax.random.key(0), x))
    assert "ADD" not in check(lambda x: layer.apply(variables, x), x).kinds


def test_convolutions_in_other_layouts():
    kernel = normal(1, 3, 5, 2)
    check(lambda x: lax.conv_general_dilated(x, kernel, (1,), [(2, -1)]), X)
    check(lambda x, kernel: jnp.convolve(x, kernel), X.ravel(), W.ravel())


def test_a_flax_model_becomes_the_operators_that_one_would_write():
    lstm = nnjax.init_lstm(jax.random.key(0), 6, 5)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Conv(6, (3,), padding="CAUSAL")(linen.Embed(10, 4)(tokens))
            y, _ = nnjax.lstm(lstm, linen.LayerNorm()(nn.relu(x)))
            return nn.softmax(linen.Dense(3)(y.mean(1)))

    variables = randomized(jax.eval_shape(Model().init, jax.random.key(0), abs(I)))
    kinds = check(lambda tokens: Model().apply(variables, tokens), abs(I)).kinds
    assert {"GATHER", "CONV_2D", "RELU"} < set(kinds)
    assert kinds[-4:] == ["UNIDIRECTIONAL_SEQUENCE_LSTM", "MEAN", "FULLY_CONNECTED", "SOFTMAX"]


def test_a_broadcast_constant_is_stored_once():
    table = normal(0, 50, 40)

    def f(x):
        return jnp.concatenate([jnp.broadcast_to(table, x.shape), x], -1), x @ jnp.broadcast_to(
            table.T, (16, 40, 50)
        )

    assert len(check(f, normal(1, 16, 50, 40) / 9).content) < 3 * table.nbytes


def test_x64_mode():
    with jax.enable_x64():
        check(
            lambda x, i: (x[:, i[0]], x.argmax(1), abs(i) % 3, jnp.sign(i), i.sum(0)),
            X,
            I.astype(int),
        )


def test_top_k_along_another_axis():
    file = check(lambda x: nnjax.top_k(x, 2, axis=0, ties="last"), normal(0, 4, 5, 3))
    assert "TOPK_V2" in file.kinds
