"""nnjax's own operators."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.interception import Kind
from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMState
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import cell_of
from nnjax._numerics.integer_matrix import HybridMatrix
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import is_quantized
from nnjax._sequence.built_in import Inputs
from nnjax._sequence.driver import Timing
from nnjax.tflite._export.builtin import Site, Unsupported, is_constant
from nnjax.tflite._export.marks import Call
from nnjax.tflite._export.rules import fused, products, reductions


def operator(site: Site, *leaves: Any, call: Call) -> list[Any]:
    policy = call.options.get("policy", Policy())
    if reduced := {policy.storage, policy.operands} - {None, "float32"}:
        raise Unsupported(f"under a policy that computes in {reduced.pop()}")
    rule, arguments = _RULES[call.kind], call.arguments.unflatten(leaves)
    if site.stream and not _is_zero(arguments[0], site.stream.initial):
        site = site._replace(stream=None)
    return jax.tree.leaves(rule(site, call.f, *arguments, **call.options))


def _is_zero(params: Any, state: Any) -> bool:
    """Whether a state is constant, and the one that a fused operator starts from."""
    ports = jax.tree.leaves(cell_of(params).ports(params, "params").state)
    parts = zip(jax.tree.leaves(state), ports, strict=False)
    return all(is_constant(part) and (part == port.zero_point).all() for part, port in parts)


def _checked(policy: Policy, params: Any, *data: Any) -> Any:
    """Refuses what no form of a recurrent operator can take. Returns the arguments, cast."""
    if cell_of(params).blocks is None:
        if type(params) is not Int8LSTMParams:
            raise Unsupported(f"with {type(params).__name__}")
        _check_constant(params)

    def cast(a: Any) -> Any:
        if is_quantized(a):
            _check_constant(a)
        elif jnp.issubdtype(a.dtype, jnp.floating):
            if policy.storage is None and a.dtype != np.float32:
                raise Unsupported(f"on {a.dtype}")
            return a.astype(np.float32)
        return a

    return jax.tree.map(cast, (params, *data), is_leaf=is_quantized)


def _check_constant(weights: Any) -> None:
    if not all(map(is_constant, jax.tree.leaves(weights))):
        raise Unsupported("with quantized weights that depend on an input; close over them")


def _step(site: Site, run: Callable[..., Any], *arguments: Any, policy: Policy) -> Any:
    """A step that keeps its state is a sequence of one frame."""
    params, reset_state, inputs, state, timing = _checked(policy, *arguments)
    integer = isinstance(params, Int8LSTMParams)
    if (site.stream or integer) and fused.exists(params, site.fused_for, True):
        frame = jax.tree.map(lambda a: a[..., None, :], inputs)
        if not _obstacles(site, params, frame, state, timing):
            y, state = _fused(site, params, frame, state, timing, False)
            return y[..., 0, :], state
    return run(params, reset_state, inputs, state, timing, policy=policy)


def _sequence(
    site: Site, run: Callable[..., Any], *arguments: Any, reverse: bool, policy: Policy
) -> Any:
    params, reset_state, inputs, state, timing = _checked(policy, *arguments)
    if fused.exists(params, site.fused_for, site.stream is not None):
        if not (causes := _obstacles(site, params, inputs, state, timing)):
            return _fused(site, params, inputs, state, timing, reverse)
        name = type(params).__name__.removesuffix("Params")
        runtime = "TFLite Micro" if site.fused_for == "micro" else "TFLite"
        site.warn(
            f"An {name} is exported as a WHILE loop, because {runtime}'s fused operator "
            f"cannot {', or '.join(causes)}"
        )
    timing = dataclasses.replace(timing, checkpoint=None)
    return run(params, reset_state, inputs, state, timing, reverse=reverse, policy=policy)


def _obstacles(site: Site, params: Any, inputs: Inputs, state: Any, timing: Timing) -> list[str]:
    given = {"take a mask": timing.mask, "take a reset": timing.reset}
    given["apply recurrent dropout"] = inputs.dropout
    if site.stream:
        given["keep its state past padding"] = timing.lengths
    causes = [cause for cause, value in given.items() if value is not None]
    if site.in_stream and not site.stream:
        causes.append(
            "keep a state unless it starts at zero, the function only passes it through, "
            "and no size is open"
        )
    elif not site.stream:
        if not _is_zero(params, state):
            causes.append("take an initial state")
        if any(site.used[2:]):
            causes.append("return its final c")
    sizes = list(inputs.x.shape[:-1])
    steps = sizes.pop(timing.time_axis(inputs.x.shape[:-1]))
    causes += fused.obstacles(params, site.fused_for, math.prod(sizes), steps)
    if causes and isinstance(params, Int8LSTMParams):  # which has no other form
        raise Unsupported(
            f"with Int8LSTMParams, whose fused operator cannot {', or '.join(causes)}"
        )
    return causes


def _fused(
    site: Site, params: Any, inputs: Inputs, state: Any, timing: Timing, reverse: bool
) -> Any:
    y, h = fused.sequence(
        params,
        inputs.x,
        inputs.aux,
        timing.lengths,
        time_major=timing.time_major,
        reverse=reverse,
        keeps=site.stream is not None,
    )
    if site.stream is None:
        return y, (h, h)
    site.stream.keep()
    # What stays inside the operator has no tensor. A stand-in that is computed from the initial
    # state takes its place, so that `streams` notices if anything reads it.
    if isinstance(params, SVDFParams):
        return y, -state
    return y, (h, -state.c) if isinstance(state, LSTMState) else h


def _hybrid_product(_: Site, __: Any, matrix: HybridMatrix, v: Array) -> Array:
    _check_constant(matrix)
    scales = matrix.scale[:1] if np.ptp(matrix.scale) == 0 else matrix.scale
    return products.dense(v, matrix.codes.values, scales, matrix.asymmetric_inputs)


def _top_k(_: Site, __: Any, x: Array, *, k: int, last: bool, policy: Policy) -> Any:
    x = policy.cast(x)
    values, indices = reductions.top_k(jnp.flip(x, -1) if last else x, k)
    return values, x.shape[-1] - 1 - indices if last else indices


_RULES: dict[Kind, Callable[..., Any]] = {
    "sequence": _sequence,
    "step": _step,
    "hybrid product": _hybrid_product,
    "top_k": _top_k,
}
