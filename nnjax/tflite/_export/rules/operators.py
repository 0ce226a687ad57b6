"""The rule for a call of one of nnjax's own operators, which `marks` keeps as one equation.

A recurrent operator becomes a fused operator if it can. Otherwise the rule calls the operator's own
function, whose loop is then lowered like any other JAX code.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.interception import Kind
from nnjax._base.types import AnyArray, PyTree
from nnjax._cells.base import State
from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMState
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import Params, cell_of
from nnjax._jaxpr.parameters import FLOAT32_PRESETS
from nnjax._numerics.integer_matrix import HybridMatrix
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import is_quantized
from nnjax._sequence.built_in import Inputs
from nnjax._sequence.driver import SequenceOptions
from nnjax.tflite._export.builtin import Site, Unsupported, is_constant
from nnjax.tflite._export.marks import Call
from nnjax.tflite._export.rules import fused, products, reductions
from nnjax.tflite._targets import RUNTIMES

_FLOAT32_PRESETS = {"DEFAULT", *FLOAT32_PRESETS}


def operator(site: Site, *leaves: AnyArray, call: Call) -> list[Array]:
    policy = call.options.get("policy", Policy())
    if reduced := {policy.storage, policy.operands} - {None, "float32"}:
        raise Unsupported(f"under a policy that computes in {reduced.pop()}")
    rule, arguments = _RULES[call.kind], call.arguments.unflatten(leaves)
    if site.fused_state and not _is_zero(arguments[0], site.fused_state.initial):
        site = site._replace(fused_state=None)
    return jax.tree.leaves(rule(site, call.f, *arguments, **call.options))


def _is_zero(params: Params, state: State) -> bool:
    """Returns whether a state is constant and zero. For integers, zero is the zero point."""
    specs = jax.tree.leaves(cell_of(params).specs(params, "params").state)
    parts = zip(jax.tree.leaves(state), specs, strict=False)
    return all(is_constant(part) and (part == spec.zero_point).all() for part, spec in parts)


def _checked(policy: Policy, params: Params, *data: PyTree) -> tuple[PyTree, ...]:
    """Returns `(params, *data)` with their floats cast to float32.

    Raises `Unsupported` for arguments that neither a fused operator nor a loop can take.
    """
    if cell_of(params).is_integer:
        if type(params) is not Int8LSTMParams:
            raise Unsupported(f"with {type(params).__name__}")
        _check_constant(params)
    elif (policy.precision or "").isupper() and policy.precision not in _FLOAT32_PRESETS:
        raise Unsupported(f"with precision={policy.precision}")

    def cast(a: Any) -> Any:
        if is_quantized(a):
            _check_constant(a)
        elif jnp.issubdtype(a.dtype, jnp.floating):
            if policy.storage is None and a.dtype != np.float32:
                raise Unsupported(f"on {a.dtype}")
            return a.astype(np.float32)
        return a

    return jax.tree.map(cast, (params, *data), is_leaf=is_quantized)


def _check_constant(weights: PyTree) -> None:
    if not all(map(is_constant, jax.tree.leaves(weights))):
        raise Unsupported("with quantized weights that depend on an input; close over them")


def _step(
    site: Site, run: Callable[..., Any], *arguments: PyTree, policy: Policy
) -> tuple[Array, State]:
    """Exports a single step of a cell, which is normally plain arithmetic.

    If a fused operator can hold the state, or if the cell is an int8 LSTM, the step is a fused
    sequence of one frame.
    """
    params, reset_state, inputs, state, options = _checked(policy, *arguments)
    integer = isinstance(params, Int8LSTMParams)
    if (site.fused_state or integer) and fused.exists(params, site.fused_for, True):
        frame = jax.tree.map(lambda a: a[..., None, :], inputs)
        if not _obstacles(site, params, frame, state, options):
            y, state = _fused(site, params, frame, state, options, False)
            return y[..., 0, :], state
    return run(params, reset_state, inputs, state, options, policy=policy)


def _sequence(
    site: Site, run: Callable[..., Any], *arguments: PyTree, reverse: bool, policy: Policy
) -> tuple[Array, State]:
    """Exports a sequence as a fused operator if possible, and otherwise as a loop."""
    params, reset_state, inputs, state, options = _checked(policy, *arguments)
    if fused.exists(params, site.fused_for, site.fused_state is not None):
        if not (causes := _obstacles(site, params, inputs, state, options)):
            return _fused(site, params, inputs, state, options, reverse)
        name = type(params).__name__.removesuffix("Params")
        runtime = RUNTIMES[site.fused_for or "litert"]
        site.warn(
            f"An {name} is exported as a WHILE loop, because {runtime}'s fused operator "
            f"cannot {', or '.join(causes)}"
        )
    options = dataclasses.replace(options, checkpoint=None)
    return run(params, reset_state, inputs, state, options, reverse=reverse, policy=policy)


def _obstacles(
    site: Site, params: Params, inputs: Inputs, state: State, options: SequenceOptions
) -> list[str]:
    """Returns the reasons why this call cannot be fused, to follow "the fused operator cannot".

    An int8 LSTM cannot be exported as a loop, so for it any reason raises `Unsupported`.
    """
    given = {"take a mask": options.mask, "take a reset": options.reset}
    given["apply recurrent dropout"] = inputs.dropout
    if site.fused_state:
        given["keep its state past padding"] = options.lengths
    causes = [cause for cause, value in given.items() if value is not None]
    if site.file_keeps_state and not site.fused_state:
        causes.append(
            "keep a state unless it starts at zero, the function only passes it through, "
            "and no size is open"
        )
    elif not site.fused_state:
        if not _is_zero(params, state):
            causes.append("take an initial state")
        if any(site.used[2:]):  # the results are y, h and c
            causes.append("return its final c")
    sizes = list(inputs.x.shape[:-1])
    steps = sizes.pop(options.time_axis(inputs.x.shape[:-1]))
    causes += fused.obstacles(params, site.fused_for, math.prod(sizes), steps)
    if causes and isinstance(params, Int8LSTMParams):
        raise Unsupported(
            f"with Int8LSTMParams, whose fused operator cannot {', or '.join(causes)}"
        )
    return causes


def _fused(
    site: Site,
    params: Params,
    inputs: Inputs,
    state: State,
    options: SequenceOptions,
    reverse: bool,
) -> tuple[Array, State]:
    y, h = fused.sequence(
        params,
        inputs.x,
        inputs.aux,
        options.lengths,
        time_major=options.time_major,
        reverse=reverse,
        keeps=site.fused_state is not None,
    )
    if site.fused_state is None:
        return y, (h, h)  # nothing reads the second, which stands in for an LSTM's c
    site.fused_state.keep()
    # An LSTM's final c and an SVDF's final state stay inside the operator, and are not outputs.
    # The placeholder for them depends on the initial state, so `streams` notices if it is read.
    if isinstance(params, SVDFParams):
        return y, -state
    return y, (h, -state.c) if isinstance(state, LSTMState) else h


def _hybrid_product(_: Site, __: object, matrix: HybridMatrix, v: Array) -> Array:
    _check_constant(matrix)
    scales = matrix.scale[:1] if np.ptp(matrix.scale) == 0 else matrix.scale
    return products.dense(v, matrix.codes.values, scales, matrix.asymmetric_inputs)


def _top_k(
    _: Site, __: object, x: Array, *, k: int, last: bool, policy: Policy
) -> tuple[Array, Array]:
    x = policy.cast(x)
    values, indices = reductions.top_k(jnp.flip(x, -1) if last else x, k)
    return values, x.shape[-1] - 1 - indices if last else indices


_RULES: dict[Kind, Callable[..., Any]] = {
    "sequence": _sequence,
    "step": _step,
    "hybrid product": _hybrid_product,
    "top_k": _top_k,
}
