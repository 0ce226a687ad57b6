"""nnjax's own operators."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.interception import Kind
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import cell_of
from nnjax._numerics.integer_matrix import HybridMatrix
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import is_quantized
from nnjax._sequence.driver import Timing
from nnjax.tflite._export.builtin import Site, Unsupported, is_constant
from nnjax.tflite._export.marks import Call
from nnjax.tflite._export.rules import fused, products, reductions


def operator(site: Site, *leaves: Any, call: Call) -> list[Any]:
    policy = call.options.get("policy", Policy())
    if reduced := {policy.storage, policy.operands} - {None, "float32"}:
        raise Unsupported(f"under a policy that computes in {reduced.pop()}")
    rule, arguments = _RULES[call.kind], call.arguments.unflatten(leaves)
    return jax.tree.leaves(rule(site, call.f, *arguments, **call.options))


def _checked(policy: Policy, params: Any, *data: Any) -> Any:
    """Refuses what no form of a recurrent operator can take. Returns the arguments, cast."""
    if cell_of(params).blocks is None:
        raise Unsupported(f"with {type(params).__name__}, an integer LSTM")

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


def _step(_: Site, run: Callable[..., Any], *arguments: Any, policy: Policy) -> Any:
    return run(*_checked(policy, *arguments), policy=policy)


def _sequence(
    site: Site, run: Callable[..., Any], *arguments: Any, reverse: bool, policy: Policy
) -> Any:
    params, reset_state, inputs, state, timing = _checked(policy, *arguments)
    if isinstance(params, RNNParams | LSTMParams):
        causes = [*_stateful(site, state, timing), *fused.obstacles(params)]
        if inputs.dropout is not None:
            causes.append("apply recurrent dropout")
        if not causes:
            return fused.sequence(params, inputs.x, inputs.aux, timing.time_major, reverse)
        name = type(params).__name__.removesuffix("Params")
        site.warn(
            f"An {name} is exported as a WHILE loop, because TFLite's fused operator "
            f"cannot {', or '.join(causes)}"
        )
    timing = dataclasses.replace(timing, checkpoint=None)
    return run(params, reset_state, inputs, state, timing, reverse=reverse, policy=policy)


def _stateful(site: Site, state: Any, timing: Timing) -> list[str]:
    given = {"lengths": timing.lengths, "a mask": timing.mask, "a reset": timing.reset}
    causes = [f"take {name}" for name, value in given.items() if value is not None]
    if not all(is_constant(part) and not part.any() for part in jax.tree.leaves(state)):
        causes.append("take an initial state")
    if any(site.used[1:]):
        causes.append("return its final state, whose h is also the last step of y")
    return causes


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
