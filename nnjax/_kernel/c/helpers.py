"""The macros and small functions that generated code calls."""

import functools
import textwrap

import numpy as np

from nnjax._kernel.c.scalars import Helper
from nnjax._kernel.c.types import FLOAT32, NAMES, Bounds, integer_literal, literals, suffix


def helper(name: str, text: str, *needs: Helper) -> Helper:
    return Helper(name, textwrap.dedent(text).strip(), needs)


PLATFORM = helper(
    "platform",
    """
    /* C99 leaves these to the compiler. The array's size is negative if one does not hold. */
    typedef char has_int32_and_twos_complement[
        INT_MAX == INT32_MAX && -3 >> 1 == -2 && (int8_t)255 == -1 ? 1 : -1];
    """,
)

EXACT_FLOATS = helper(
    "exact floats",
    """
    /* Functions such as exp need each sum rounded as it is written, even under -ffast-math. */
    #if defined(__clang__) || defined(_MSC_VER)
    #if defined(__FAST_MATH__) || defined(_M_FP_FAST) || __FINITE_MATH_ONLY__
    #pragma float_control(precise, on)
    #elif defined(__clang__) && __clang_major__ >= 13
    #pragma clang fp reassociate(off)
    #endif
    #elif defined(__ASSOCIATIVE_MATH__) || defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
    #pragma GCC optimize("no-fast-math")
    #endif
    """,
)

STAGE = helper(
    "STAGE",
    """
    /* Each stage stays a function, so that the stack holds the variables of only one at a time.
     * Without noipa, GCC 12 can take a strided loop for one with no effect, and drop its call. */
    #if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
    #define STAGE static __attribute__((noipa)) void
    #elif defined(__GNUC__)
    #define STAGE static __attribute__((noinline)) void
    #else
    #define STAGE static void
    #endif
    """,
)

VECTORS = helper(
    "VECTOR_BYTES",
    """
    /* The width of a vector register, or 0 if there is none that this compiler can use. */
    #if !defined(__GNUC__) || defined(NNJAX_PORTABLE)
    #define VECTOR_BYTES 0
    #elif defined(__AVX512F__)
    #define VECTOR_BYTES 64
    #elif defined(__AVX__)
    #define VECTOR_BYTES 32
    #elif defined(__SSE2__) || defined(__ARM_NEON)
    #define VECTOR_BYTES 16
    #else
    #define VECTOR_BYTES 0
    #endif
    """,
)

INLINE = helper(
    "INLINE",
    """
    /* A loop that calls such a function can still be vectorized. */
    #if VECTOR_BYTES
    #define INLINE static inline __attribute__((always_inline, unused))
    #elif defined(__GNUC__)
    #define INLINE static inline __attribute__((unused))
    #else
    #define INLINE static inline
    #endif
    """,
    VECTORS,
)

INDEPENDENT = helper(
    "INDEPENDENT",
    """
    /* No turn of such a loop reads what another one writes. */
    #if defined(__GNUC__) && __GNUC__ >= 5 && !defined(__clang__)
    #define INDEPENDENT _Pragma("GCC ivdep")
    #else
    #define INDEPENDENT
    #endif
    """,
)

ARM_DSP = helper(
    "ARM_DSP",
    """
    /* Arm's DSP instructions, as in a Cortex-M4, M7 or M33. Define NNJAX_PORTABLE to go without. */
    #if defined(__ARM_FEATURE_SIMD32) && defined(__GNUC__) && !defined(__ARM_NEON) \\
        && !defined(__ARM_BIG_ENDIAN) && !defined(NNJAX_PORTABLE)
    #define ARM_DSP 1
    #else
    #define ARM_DSP 0
    #endif
    """,
)

MULTIPLY_HIGH = helper(
    "multiply_high",
    """
    /* The upper half of a 64-bit product, rounded. */
    INLINE int32_t multiply_high(int32_t a, int32_t b) {
    #if ARM_DSP
        __asm__("smmulr %0, %1, %2" : "=r"(a) : "r"(a), "r"(b));
        return a;
    #else
        return (int32_t)(((int64_t)a * b + 2147483648) >> 32);
    #endif
    }
    """,
    INLINE,
    ARM_DSP,
)


@functools.cache
def select(dtype: np.dtype) -> Helper:
    """A select of floats, by bit masks where loops are vectorized.

    GCC turns a ?: into a branch, and will not vectorize float arithmetic inside one.
    """
    t, name = NAMES[dtype], f"select_{suffix(dtype)}"
    word = np.dtype(f"i{dtype.itemsize}")
    to_bits, from_bits = bitcast(dtype, word), bitcast(word, dtype)
    text = f"""
    INLINE {t} {name}(int32_t test, {t} yes, {t} no) {{
    #if VECTOR_BYTES && !defined(__clang__)
        const {NAMES[word]} mask = -test;
        return {from_bits.name}(({to_bits.name}(yes) & mask) | ({to_bits.name}(no) & ~mask));
    #else
        return test ? yes : no;
    #endif
    }}
    """
    return helper(name, text, INLINE, to_bits, from_bits)


@functools.cache
def extreme(name: str, dtype: np.dtype) -> Helper:
    """`max` or `min`. For floats, the result is NaN if either operand is."""
    sign = ">" if name == "max" else "<"
    t, name = NAMES[dtype], f"{name}_{suffix(dtype)}"
    value, needs = f"a {sign} b ? a : b", INLINE
    if dtype.kind == "f":
        value, needs = f"{select(dtype).name}((a {sign} b) | (a != a), a, b)", select(dtype)
    return helper(name, f"INLINE {t} {name}({t} a, {t} b) {{ return {value}; }}", needs)


SATURATE = helper(
    "SATURATE",
    """
    /* Clamps to the range of a signed integer of so many bits. */
    #if ARM_DSP
    #define SATURATE(a, bits) ((int32_t)__builtin_arm_ssat(a, bits))
    #else
    INLINE int32_t within(int32_t a, int32_t limit) {
        a = a < -limit ? -limit : a;
        return a > limit - 1 ? limit - 1 : a;
    }
    #define SATURATE(a, bits) within(a, 1 << (bits - 1))
    #endif
    """,
    INLINE,
    ARM_DSP,
)


@functools.cache
def multiply_add(dtype: np.dtype) -> Helper:
    t, name = NAMES[dtype], f"fma_{suffix(dtype)}"
    f = "f" * (dtype == FLOAT32)
    text = f"""
    INLINE {t} {name}({t} a, {t} b, {t} c) {{
    #if defined(__GNUC__) && defined(__FP_FAST_FMA{f.upper()})
        return __builtin_fma{f}(a, b, c);
    #else
        return a * b + c;
    #endif
    }}
    """
    return helper(name, text, INLINE)


@functools.cache
def bitcast(source: np.dtype, target: np.dtype) -> Helper:
    name = f"bits_{suffix(source)}_as_{suffix(target)}"
    text = f"""
    INLINE {NAMES[target]} {name}({NAMES[source]} a) {{
        {NAMES[target]} b;
        memcpy(&b, &a, sizeof b);
        return b;
    }}
    """
    return helper(name, text, INLINE)


@functools.cache
def truncation(source: np.dtype, target: np.dtype) -> Helper:
    """A conversion from a float to an integer. As in XLA, it saturates, and NaN becomes zero."""
    name = f"{suffix(source)}_to_{suffix(target)}"
    bounds = Bounds.of(target)
    t = NAMES[bounds.working_type]
    low, high = (integer_literal(n, bounds.working_type) for n in bounds)
    lowest, beyond = literals(np.array([bounds.low, bounds.high + 1], source))
    text = f"""
    INLINE {t} {name}({NAMES[source]} a) {{
        const {t} whole = ({t}){select(source).name}((a >= {lowest}) & (a < {beyond}), a, 0);
        return whole + ({t})(a < {lowest}) * {low} + ({t})(a >= {beyond}) * {high};
    }}
    """
    return helper(name, text, select(source))


@functools.cache
def bit_count(name: str, dtype: np.dtype) -> Helper:
    """`population_count`, or `bit_length`, of an unsigned word."""
    step = "a &= a - 1" if name == "population_count" else "a >>= 1"
    text = f"""
    INLINE int32_t {name}_{suffix(dtype)}({NAMES[dtype]} a) {{
        int32_t count = 0;
        for (; a; {step}) ++count;
        return count;
    }}
    """
    return helper(f"{name}_{suffix(dtype)}", text, INLINE)
