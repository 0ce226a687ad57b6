"""The self-test: a few invocations on stored inputs, with the outputs that JAX computes."""

import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from nnjax._base.implementation import implementation
from nnjax._kernel.c import types
from nnjax._kernel.c.codegen import Signature, array_definition
from nnjax._kernel.c.layout import Array
from nnjax._kernel.c.types import FLOATS, HALVES, NAMES
from nnjax.c._function import Function, Port
from nnjax.c._trial import MOST_ITERATIONS, Counted, trial

_INVOCATIONS = 3  # if the function has a state, and otherwise one
_TOLERANCE = 1e-5  # relative to an output's largest magnitude, or to 1 if that is smaller
_NUDGES = 1.3e-6, 1.7e-6, 2.1e-6, 2.9e-6  # relative errors, each about ten roundings


def source(name: str, function: Function, signature: Signature, has_floats: bool) -> str:
    """Returns the C for the stored inputs and expected outputs, and for `NAME_self_test`."""
    rng = np.random.default_rng(0)
    count = _INVOCATIONS if function.state else 1
    inputs = [_inputs(port, count, rng) for port in function.inputs]
    # XLA would otherwise skip some roundings to float16 and bfloat16, which the C makes.
    options = {"xla_allow_excess_precision": False}
    call = jax.jit(functools.partial(trial, function.call), compiler_options=options)
    try:
        expected, *nudged = (
            _streamed(functools.partial(call, np.float32(nudge)), function.state, inputs)
            for nudge in (0, *_NUDGES * has_floats)
        )
    except TimeoutError:
        cause = f"its loops took over {MOST_ITERATIONS:,} turns. Export it with typical examples."
        warnings.warn(f"{name} has no self-test, since {cause}", stacklevel=4)
        return f'#error "There is no self-test, since {cause}"'

    halves = {array.dtype for array in signature.outputs if array.size} & {*HALVES}
    definitions = sorted(map(_half_value, halves))
    arguments = ["&memory->state"]
    checks = []
    for i, (array, values) in enumerate(zip(signature.inputs, inputs, strict=True)):
        definitions += _stored(f"test_input_{i}", array, values)
        arguments.append(f"test_input_{i} + n * {array.size}" if array.size else "NULL")
    for i, (array, values) in enumerate(zip(signature.outputs, expected, strict=True)):
        definitions += _stored(f"test_output_{i}", array, values)
        arguments.append(f"memory->{array.name}")
        tolerance = _tolerance(values, [other[i] for other in nudged], has_floats)
        checks += _comparison(array, f"test_output_{i}", tolerance) if array.size else []
    lines = [
        f"int {name}_self_test({name}_test *memory) {{",
        "    int wrong = 0;",
        f"    {name}_reset(&memory->state);",
        f"    for (int n = 0; n < {count}; ++n) {{",
        f"        {name}_run({', '.join(arguments)});",
        *(f"        {line}" for line in checks),
        "    }",
        "    return wrong;",
        "}",
    ]
    return "\n\n".join([*definitions, "\n".join(lines)])


def _inputs(port: Port, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns one input's values for `count` invocations, stacked.

    They are the example, rolled by one more element each time. If there is none, or it is all
    zeros, they are random. Integers of 32 bits or more may be indices, so for those an example is
    always used, and random values are 0 or 1.
    """
    example, shape, dtype = port.value, (count, *port.shape), port.info.dtype
    is_index = dtype.kind in "iu" and dtype.itemsize > 2
    if example is not None and (example.any() or is_index):
        return np.stack([np.roll(example, n) for n in range(count)])
    if jnp.issubdtype(dtype, jnp.floating):
        return rng.random(shape).astype(dtype)
    low, high = (0, 1) if is_index else types.Bounds.of(dtype)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def _streamed(
    call: Callable[..., Counted], ports: Sequence[Port], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Runs the invocations in order, carrying the state. Returns each output, stacked.

    Raises `TimeoutError` if the loops of one invocation reach their limit.
    """
    state, outputs = [port.value for port in ports], []
    with (
        implementation("scan"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.default_matmul_precision("highest"),
    ):
        for given in zip(*inputs, strict=True):
            results, iterations = jax.device_get(call(*state, *given))
            if iterations >= MOST_ITERATIONS:
                raise TimeoutError
            state = results[: len(ports)]
            outputs.append(results[len(ports) :])
    return [*map(np.stack, zip(*outputs, strict=True))]


def _tolerance(values: np.ndarray, nudged: Sequence[np.ndarray], has_floats: bool) -> float:
    """Returns the absolute tolerance for one output, whose expected `values` are given.

    It grows by twice the distance that nudging moved the output, which is large near a tie. If the
    function `has_floats`, an integer may have been rounded from a float, and be off by 1.
    """
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        moves = np.array([abs(other.astype(np.float64) - wide) for other in nudged])
    moved = 2 * float(moves[np.isfinite(moves)].max(initial=0))
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return max(moved, has_floats)
    share = max(_TOLERANCE, 4 * float(jnp.finfo(values.dtype).eps))
    return moved + share * float(abs(wide[np.isfinite(wide)]).max(initial=1))


def _stored(name: str, array: Array, values: np.ndarray) -> list[str]:
    return [array_definition(Array(name, array.dtype, values.size), values)] if values.size else []


def _comparison(output: Array, expected: str, tolerance: float) -> list[str]:
    """Returns C lines that count in `wrong` the output's elements that are out of tolerance."""
    if output.dtype in HALVES:
        value = f"value_of_{types.suffix(output.dtype)}"
        differ = f"fabs({value}(a) - {value}(b)) > {tolerance:.2e}"
    elif output.dtype in FLOATS:
        limit = types.literals(np.array(f"{tolerance:.2e}", output.dtype))[0]
        differ = f"!(a == b || (a != a && b != b) || (a - b <= {limit} && b - a <= {limit}))"
    else:
        gap = "(a > b ? (uint64_t)a - (uint64_t)b : (uint64_t)b - (uint64_t)a)"
        differ = f"{gap} > {min(int(tolerance), 2**63)}u" if tolerance else "a != b"
    return [
        f"for (int i = 0; i < {output.size}; ++i) {{",
        f"    const {NAMES[output.dtype]} a = memory->{output.name}[i];",
        f"    const {NAMES[output.dtype]} b = {expected}[n * {output.size} + i];",
        f"    wrong += {differ};",
        "}",
    ]


def _half_value(dtype: np.dtype) -> str:
    """Returns a C function that converts the bits of a float16 or a bfloat16 to a double."""
    info = jnp.finfo(dtype)
    one, lowest = 2**info.nmant, info.minexp - info.nmant
    return f"""\
static double value_of_{types.suffix(dtype)}(uint16_t bits) {{
    const int size = bits & 0x7FFF, exponent = size / {one};
    if (size > {(2**info.nexp - 1) * one}) return 1e300; /* for every NaN */
    const double value = exponent ? ldexp(size % {one} + {one}, exponent - {1 - lowest})
                                  : ldexp(size, {lowest});
    return bits == size ? value : -value;
}}"""
