"""Dtype policies: which types an operator takes, multiplies in and returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._numerics.quantized import is_quantized

P = ParamSpec("P")
T = TypeVar("T")

PolicyName = Literal["float32", "relaxed", "float16", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes and precision that a policy sets. None leaves one to the arguments or to JAX."""

    storage: str | None = None  # dtype of parameters, inputs and outputs
    operands: str | None = None  # dtype of a product's operands, forward only
    precision: str | None = None  # as for `lax.dot_general`

    def cast(self, tree: T) -> T:
        """Casts the floats in `tree` to the storage dtype, except for quantized weights."""
        if (dtype := self.storage) is None:
            return tree

        def cast(a: Array) -> Array:
            return a if is_quantized(a) or not checks.is_float(a) else rounded_to(a, dtype)

        return jax.tree.map(cast, tree, is_leaf=is_quantized)

    def state_dtype(self, *trees: PyTree) -> jnp.dtype:
        """Returns the dtype of the sums, gates and state in a call with these arguments.

        It is float32, unless an argument is float64 and the policy sets no storage dtype.
        """
        arguments = jax.tree.leaves(trees) if self.storage is None else []
        wide = any(a.dtype == jnp.float64 for a in arguments)
        return jax.dtypes.canonicalize_dtype(jnp.float64 if wide else jnp.float32)


def rounded_to(a: Array, dtype: DTypeLike) -> Array:
    """Returns `a.astype(dtype)`, and makes sure that a cast to 16 bits really rounds.

    On a GPU, XLA would otherwise drop a narrowing cast whose result is widened again.
    """
    a = a.astype(dtype)
    return lax.optimization_barrier(a) if a.dtype.itemsize == 2 else a


def floats_as(dtype: DTypeLike, tree: PyTree) -> PyTree:
    """Casts the float leaves of `tree` to `dtype`, and leaves the others alone."""
    return jax.tree.map(lambda a: a.astype(dtype) if checks.is_float(a) else a, tree)


_POLICIES = {
    "float32": Policy(storage="float32", precision="highest"),
    "relaxed": Policy(storage="float32", operands="float16"),
    "float16": Policy(storage="float16"),
    "bfloat16": Policy(storage="bfloat16"),
}

# Part of jit's cache key, so a function traced under one policy is not reused under another.
_active = jax.make_user_context(default_value=None)


def current_policy() -> Policy:
    """Returns the policy in force. An operator reads it once, on entry, and passes it down.

    JAX's default precision is recorded in it too, because a derivative rule may be traced after the
    caller has left its `jax.default_matmul_precision` block.
    """
    policy = _POLICIES.get(_active.value, Policy())
    default = jax.default_matmul_precision.value
    if policy.precision is None and default is not None:
        return dataclasses.replace(policy, precision=default)
    return policy


def without_policy() -> contextlib.AbstractContextManager[None]:
    return _active(None)


def with_policy(op: Callable[P, T], policy: PolicyName) -> Callable[P, T]:
    """Wraps `op` so that it runs under a dtype policy. The signature stays the same.

    | Policy | In and out | Matrix operands | Sums, gates, state |
    |---|---|---|---|
    | `"float32"` | float32 | float32, highest precision | float32 |
    | `"relaxed"` | float32 | float16, forward only | float32 |
    | `"float16"`, `"bfloat16"` | that type | that type | float32 |

    Args:
        op: An nnjax operator, or any function that calls nnjax operators. The policy applies to
            each of those calls and to nothing else. If policies are nested, the innermost wins.
        policy: The policy's name.
    """
    if not callable(op):
        raise TypeError(f"op must be a function, got {checks.describe(op)}.")
    checks.choice("policy", policy, _POLICIES)

    # `updated=()`: the attributes of a jitted `op` would bypass the policy.
    @functools.wraps(op, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with _active(policy):
            return op(*args, **kwargs)

    return wrapped
