"""Export honours each parameter of a primitive, or refuses its equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import check, exported
from helpers import layer, normal, sweep
from jax import lax
from made_up import IN_BOTH, with_a_new_parameter

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")
X, W = 5 * normal(0, 4), normal(1, 4, 4)
INNER = ((0,), (0,)), ((), ())


def convolved(x, **options):
    return lax.conv_general_dilated(x[None, None], W[:1, None], [1], "SAME", **options)


def picked(x, mode):
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(x, np.int32([[1], [9]]), numbers, [1], mode=mode)


HONOURED = {
    "out_dtype": lambda x: (
        [lax.mul(x, x[::-1], out_dtype=t) for t in (np.int32, bool, np.float32)],
        [lax.mul(a := (6 * x).astype(np.int8), a, out_dtype=t) for t in (np.int32, np.float32)],
        (lax.mul(x, a, out_dtype=np.float32), lax.mul(x, np.float32(1), out_dtype=np.int32)),
    ),
    "out_dtype of complex numbers": lambda x: (
        lax.mul(z := lax.complex(x, x[::-1]), z, out_dtype=np.float32),
        lax.mul(z, x, out_dtype=np.complex64).imag,
        lax.mul(x, x, out_dtype=np.complex64).real,
    ),
    "adding to complex numbers at indices": lambda x: (
        x.astype(np.complex64).at[np.array([1, 1])].add(1j).at[2].subtract(2j).imag + x
    ),
    "what float32 satisfies": lambda x: (
        [jnp.dot(x, W, precision=p) for p in ("highest", "F32_F32_F32", "BF16_BF16_F32_X6")],
        convolved(x, precision="highest", preferred_element_type=np.float32),
        lax.tanh(x, accuracy=lax.AccuracyMode.HIGHEST),
    ),
    "a function at indices": lambda x: (
        x.at[np.array([1, 3, 1, 9])].apply(jnp.sin),
        jnp.outer(x, x).at[x.argmax(), 1:].apply(lambda a: 2 * a + 1),
        jnp.tile(x, 3).at[np.arange(14) % 9].apply(jnp.cos),
    ),
    "hints": lambda x: (
        x.at[np.array([0, 2])].add(1, indices_are_sorted=True, unique_indices=True),
        lax.sort(x, is_stable=False),
        lax.scan(lambda c, a: (c + a, c), 0.0, x, unroll=2),
        lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin),
        lax.composite(jnp.sin, "test.sin")(jax.device_put(x)),
        jax.checkpoint(jnp.sin, prevent_cse=False)(x),
    ),
}


@pytest.mark.parametrize(
    "name", sweep(HONOURED, "out_dtype", "what float32 satisfies", "a function at indices")
)
def test_equals_the_function(name):
    check(HONOURED[name], X)


@pytest.mark.thorough
def test_the_default_precision_is_not_for_the_products_inside_a_rule():
    with jax.default_matmul_precision("BF16_BF16_F32"):
        check(lambda x: abs(jnp.fft.rfft(x)), X)


REFUSED = {
    "dot_general with precision=BF16_BF16_F32": lambda x: jnp.dot(x, W, precision="BF16_BF16_F32"),
    "dot_general with precision=F64_F64_F64": lambda x: jnp.dot(x, x, precision="F64_F64_F64"),
    r"dot_general with precision=DotAlgorithm\(\.\.\.\)": lambda x: jnp.dot(
        x, W, precision=lax.DotAlgorithm(np.float16, np.float16, np.float32)
    ),
    "dot_general with preferred_element_type=float32": lambda x: lax.dot_general(
        z := lax.complex(x, x), z, INNER, preferred_element_type=np.float32
    ),
    "conv_general_dilated with precision=F16_F16_F16": lambda x: convolved(
        x, precision="F16_F16_F16"
    ),
    "mul with out_dtype=bfloat16": lambda x: lax.mul(x, x, out_dtype=jnp.bfloat16).astype(x.dtype),
    r"exp with accuracy=Tolerance\(\.\.\.\)": lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)),
    "gather with mode=ONE_HOT": lambda x: picked(x, "one_hot"),
    "scatter with an update_jaxpr on complex numbers": lambda x: (
        lax.complex(x, x).at[0].apply(jnp.exp).real
    ),
    "neg with made_up=None": lambda x: lax.neg_p.bind(x, made_up=None),
}


def assert_refused(f, cause):
    with pytest.raises(ValueError, match=rf"{cause} \(.*\.py:\d+\)"):
        exported(f, X)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_parameter(cause):
    assert_refused(REFUSED[cause], cause)


CASES = IN_BOTH | {
    "while": lambda x: lax.while_loop(lambda x: x[0] < 0, lambda x: x + 1, x),
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    "sort": lax.sort,
    "scatter-add": lambda x: x.at[np.array([1, 2])].add(1),
    "conv_general_dilated": convolved,
    "complex": lambda x: lax.complex(x, x).real,
    "fft": lambda x: (
        lax.fft_p.bind(lax.complex(x, x), fft_type=lax.FftType.FFT, fft_lengths=(4,)).real
    ),
    "exp": lambda x: lax.exp(lax.complex(x, x)).real,
    "rev": lambda x: lax.rev(lax.complex(x, x), [0]).real,
}


@pytest.mark.parametrize("name", sweep(CASES, "tanh", "jit", "while", "rev"))
def test_a_parameter_of_a_newer_jax_is_refused(name):
    assert_refused(with_a_new_parameter(name, CASES[name]), f"{name} with made_up=1")


def test_a_fused_cell_under_a_preset_that_float32_does_not_satisfy():
    lstm, x = layer("lstm"), normal(0, 1, 2, 3)

    def f(x):
        with jax.default_matmul_precision("BF16_BF16_F32"):
            return nnjax.lstm(lstm, x)[0]

    with pytest.raises(ValueError, match="an nnjax operator with precision=BF16_BF16_F32"):
        exported(f, x)
