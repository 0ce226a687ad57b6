"""The C functions that multiply vectors by one tile's columns of weights."""

import functools

import numpy as np

from nnjax._kernel.c.helpers import ARM_DSP, STAGE, VECTORS, helper, multiply_add
from nnjax._kernel.c.scalars import Helper
from nnjax._kernel.c.schedule import TILE_ROWS, padded_depth
from nnjax._kernel.c.types import INT8, NAMES, suffix

_UNROLL = helper(
    "UNROLL",
    """
    #if defined(__GNUC__) && (__GNUC__ >= 8 || __clang_major__ >= 12) && defined(__OPTIMIZE__)
    #define UNROLL_1 _Pragma("GCC unroll 1")
    #define UNROLL_4 _Pragma("GCC unroll 4")
    #define UNROLL_16 _Pragma("GCC unroll 16")
    #else
    #define UNROLL_1
    #define UNROLL_4
    #define UNROLL_16
    #endif
    """,
)

_BLOCKS = helper(
    "BLOCKS",
    r"""
    /* Takes as many blocks of sums as fit, from the column `c` on. A block has ROWS by COUNT
     * registers of TYPE, which is a number or a vector of them. */
    #define BLOCKS(TYPE, FMA, ROWS, COUNT) \
        for (int n = COUNT * sizeof(TYPE) / sizeof *w; c < columns - columns % n; c += n) { \
            const TYPE zero = {0}; \
            TYPE block[ROWS * COUNT]; \
            UNROLL_16 for (int i = 0; i < ROWS * COUNT; ++i) \
                block[i] = adds ? ((TYPE *)(sums + i / COUNT * pitch + c))[i % COUNT] : zero; \
            for (int k = 0; k < depth; ++k) { \
                const TYPE *weights = (const TYPE *)(w + k * columns + c); \
                UNROLL_16 for (int i = 0; i < ROWS * COUNT; ++i) \
                    block[i] = FMA(x[i / COUNT * x_pitch + k], weights[i % COUNT], block[i]); \
            } \
            UNROLL_16 for (int i = 0; i < ROWS * COUNT; ++i) \
                ((TYPE *)(sums + i / COUNT * pitch + c))[i % COUNT] = block[i]; \
        }
    #define OF_VECTORS(a, b, c) ((a) * (b) + (c))
    """,
    VECTORS,
    _UNROLL,
)


@functools.cache
def of_floats(dtype: np.dtype, several_rows: bool) -> Helper:
    """Returns the function for a float product, of one vector or of a tile's `several_rows`."""
    t, name = NAMES[dtype], f"multiply_{suffix(dtype)}"
    fma = multiply_add(dtype)
    wide, short = f"wide_{suffix(dtype)}", f"short_{suffix(dtype)}"

    def blocks(kind: str, rows: int, *counts: int) -> str:
        step = fma.name if kind == t else "OF_VECTORS"
        return " ".join(f"BLOCKS({kind}, {step}, {rows}, {count})" for count in counts)

    if several_rows:
        text = f"""
        STAGE {name}_rows({t} *sums, int pitch, const {t} *x, int x_pitch, int rows,
                const {t} *w, int depth, int columns, bool adds) {{
        #if VECTOR_BYTES
            if (rows == {TILE_ROWS}) {{
                int c = 0;
                {blocks(wide, TILE_ROWS, 2, 1)}
                {blocks(short, TILE_ROWS, 1)} {blocks(t, TILE_ROWS, 1)}
                return;
            }}
        #endif
            for (int r = 0; r < rows; ++r)
                {name}(sums + r * pitch, x + r * x_pitch, w, depth, columns, adds);
        }}
        """
        return helper(f"{name}_rows", text, of_floats(dtype, False))
    attributes = f"aligned({dtype.itemsize}), may_alias"
    text = f"""
    #if VECTOR_BYTES
    typedef {t} {wide} __attribute__((vector_size(VECTOR_BYTES), {attributes}));
    typedef {t} {short} __attribute__((vector_size(16), {attributes}));
    #endif

    /* The product of x[depth] and w[depth][columns]. It goes into `sums`, or it `adds` to them. */
    STAGE {name}({t} *sums, const {t} *x, const {t} *w, int depth, int columns, bool adds) {{
        const int pitch = 0, x_pitch = 0;
        int c = 0;
    #if VECTOR_BYTES
        {blocks(wide, 1, 8, 4)}
        {blocks(wide, 1, 2, 1)}
        {blocks(short, 1, 1)} {blocks(t, 1, 1)}
    #else
        {blocks(t, 1, 16, 4)}
        {blocks(t, 1, 1)}
    #endif
    }}
    """
    return helper(name, text, STAGE, _BLOCKS, fma)


_ADD_FOUR = helper(
    "add_four",
    """
    #if ARM_DSP
    /* Adds four products. `even` holds the first and third of x as int16, and `odd` the others. */
    static inline __attribute__((always_inline))
    int32_t add_four(int32_t sum, const int8_t *w, int32_t even, int32_t odd) {
        int32_t four, two;
        memcpy(&four, w, sizeof four);
        __asm__("sxtb16 %1, %2; smlad %0, %1, %3, %0; sxtb16 %1, %2, ror #8; smlad %0, %1, %4, %0"
                : "+&r"(sum), "=&r"(two) : "r"(four), "r"(even), "r"(odd));
        return sum;
    }
    #endif
    """,
    ARM_DSP,
)


@functools.cache
def of_integers(
    x_type: np.dtype, w_type: np.dtype, depth: int, *, adds: bool, has_tail: bool, wraps: bool
) -> Helper:
    """Returns the function that multiplies an integer vector by columns of weights.

    Four columns share each load of x. The depth is a constant, which saves a register for each of
    them. With `adds`, the function adds to the existing sums. With `has_tail`, the number of
    columns is not a multiple of four. With `wraps`, a sum may overflow, so it is unsigned.
    """
    name = f"multiply_{suffix(x_type)}_{suffix(w_type)}_{depth}"
    name += "_adding" * adds + "_any" * has_tail + "_wrapping" * wraps
    is_short = np.can_cast(x_type, np.int16) and not wraps
    has_dsp = is_short and w_type == INT8 and depth >= 4
    whole, padded = depth // 4 * 4, padded_depth(depth)
    columns = functools.partial(_columns, depth=depth, adds=adds, wraps=wraps)
    vectorized = [
        "#if VECTOR_BYTES",
        "typedef int16_t __attribute__((may_alias)) alias;",
        "alias *const wide = (alias *)spare;",
        f"for (int k = 0; is_new && k < {depth}; ++k) wide[k] = x[k];",
        *[f"for (int k = {depth}; is_new && k < {padded}; ++k) wide[k] = 0;"] * (padded > depth),
        *columns(4, "wide", padded),
        *columns(1, "wide", padded) * has_tail,
        "#else",
    ]
    pairs = [
        "#if ARM_DSP",
        f"for (int k = 0; is_new && k < {whole}; k += 4) {{",
        "    spare[k >> 1] = (uint16_t)x[k] + x[k + 2] * 65536;",
        "    spare[(k >> 1) + 1] = (uint16_t)x[k + 1] + x[k + 3] * 65536;",
        "}",
        "#endif",
    ]
    body = [
        "(void)spare, (void)is_new;",
        *vectorized * is_short,
        *pairs * has_dsp,
        *columns(4, "x", depth, has_dsp=has_dsp),
        *columns(1, "x", depth) * has_tail,
        *["#endif"] * is_short,
    ]
    verb = "is added to" if adds else "goes into"
    lines = [
        f"/* The product of w[columns][{depth}] and x {verb} `sums`.",
        " * `spare` holds x in the form that the processor needs, unless x `is_new`. */",
        f"STAGE {name}(int32_t *sums, const {NAMES[x_type]} *x, const {NAMES[w_type]} *w,",
        "        int columns, int32_t *spare, bool is_new) {",
        *(line if line.startswith("#") else f"    {line}" for line in body),
        "}",
    ]
    return Helper(name, "\n".join(lines), (STAGE, VECTORS, _UNROLL, *[_ADD_FOUR] * has_dsp))


def _columns(
    count: int, x: str, end: int, *, depth: int, adds: bool, wraps: bool, has_dsp: bool = False
) -> list[str]:
    """Returns a loop that takes `count` columns at a time. It reads the vector `x` up to `end`."""
    t, cast, back = ("uint32_t", "(uint32_t)", "(int32_t)") if wraps else ("int32_t", "", "")
    weights = dict(enumerate(f"w[{i * depth} + k]" if i else "w[k]" for i in range(count)))
    # GCC would fully unroll a loop of 16 iterations before it tried to vectorize it.
    unroll = "UNROLL_4 " if x == "x" else "UNROLL_1 " * (end == 16)
    with_dsp = [
        "#if ARM_DSP",
        f"    UNROLL_{16 if depth <= 64 else 4} for (; k < {depth // 4 * 4}; k += 4) {{",
        '        __asm__ volatile("" : "+r"(spare)); /* or x would be loaded early, and spilled */',
        "        const int32_t even = spare[k >> 1], odd = spare[(k >> 1) + 1];",
        *(f"        s{i} = add_four(s{i}, &{w}, even, odd);" for i, w in weights.items()),
        "    }",
        "#endif",
    ]
    return [
        f"for (; columns >= {count}; columns -= {count}, sums += {count}, w += {count * depth}) {{",
        *(f"    {t} s{i} = {f'{cast}sums[{i}]' if adds else 0};" for i in weights),
        "    int k = 0;",
        *with_dsp * has_dsp,
        f"    {unroll}for (; k < {end}; ++k) {{",
        *(f"        s{i} += {cast}{x}[k] * {cast}{w};" for i, w in weights.items()),
        "    }",
        *(f"    sums[{i}] = {back}s{i};" for i in weights),
        "}",
    ]
