"""Checking that a rule accounts for every parameter of the equation that it replaces.

Export and the kernel replace primitives by rules of their own. A rule honours the parameters that
it takes as keyword-only arguments, and the tables here list those that it may safely ignore. An
equation with any other parameter is refused, even if its value is None, so a parameter that a newer
JAX adds is never silently dropped.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# A `jax.extend.core.JaxprEqn`. JAX types the avals in it as `AbstractValue`, which has no shape or
# dtype, so with the real class nearly every use would need a cast.
JaxEquation: TypeAlias = Any

# These algorithms for a product compute in float32, or imitate it with several narrower products.
FLOAT32_PRESETS = frozenset(
    {"F32_F32_F32", "TF32_TF32_F32_X3", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"}
)
# These round their operands to a type, and then compute in float32.
_ROUNDING_PRESETS = {"BF16_BF16_F32": jnp.bfloat16, "F16_F16_F32": jnp.float16}

# Hints and placements, which mean the same on any primitive.
_HINTS = {"indices_are_sorted", "out_sharding", "sharding", "unique_indices", "unroll", "weak_type"}

# For each primitive, the parameters that a rule may ignore whatever their values.
_IGNORED = {
    # These follow from the types of the operands and results.
    **dict.fromkeys(("argmax", "argmin"), "index_dtype"),
    **dict.fromkeys(("bitcast_convert_type", "convert_element_type"), "new_dtype"),
    "broadcast_in_dim": "shape",
    "conj": "input_dtype",
    "iota": "dtype",
    "reshape": "new_sizes",
    "scan": "ft_in ft_out num_carry num_consts",
    "slice": "limit_indices",
    "squeeze": "dimensions",
    # These follow from the primitive's name, or from the index that selects the branch.
    **{f"scatter-{name}": "update_jaxpr" for name in ("add", "max", "min", "mul", "sub")},
    "cond": "branches_platforms",
    # Our sorts are always stable.
    **dict.fromkeys(("sort", "top_k"), "is_stable"),
    # These label or place a value.
    "device_put": "copy_semantics devices srcs",
    "name": "name",
    "pvary": "axes",
    "reshard": "concrete_mesh dst_sharding",
    "sharding_constraint": "context_mesh layout unconstrained_dims",
    # A call has the value of its jaxpr. The rest is for the compiler and for transformations.
    **dict.fromkeys(("closed_call", "eval_jaxpr"), "call_jaxpr"),
    "composite": "attributes call_jaxpr jaxpr name version",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    "custom_vmap_call": "call in_tree out_tree rule",
    "jit": """compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr
        keep_unused name out_layouts out_shardings""",
    "remat2": "differentiated jaxpr policy prevent_cse",
}


def _float32_satisfies(precision: object, equation: JaxEquation) -> bool:
    """Whether multiplying and adding in float32 is what a product's precision asks for."""
    if not isinstance(precision, lax.DotAlgorithmPreset):
        levels = precision if isinstance(precision, tuple) else (precision,)
        return all(isinstance(level, lax.Precision | None) for level in levels)
    if precision == lax.DotAlgorithmPreset.DEFAULT:
        return True
    operands = [v.aval.dtype for v in equation.invars]
    if precision.name in _ROUNDING_PRESETS:
        return all(dtype == _ROUNDING_PRESETS[precision.name] for dtype in operands)
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in operands)
    return floats and precision.name in FLOAT32_PRESETS


def _holds_the_operands(dtype: DTypeLike | None, equation: JaxEquation) -> bool:
    """Whether a product's `preferred_element_type` is as general a kind of number as its operands.

    If so, the product can be summed in that type. An integer type cannot hold floats, for example.
    """
    kinds = jnp.number, jnp.inexact, jnp.complexfloating
    needed = (k for k in kinds for v in equation.invars if jnp.issubdtype(v.aval.dtype, k))
    return dtype is None or all(jnp.issubdtype(dtype, kind) for kind in needed)


# The parameters that a rule may ignore for some values. Each test takes the value and the equation.
_IGNORED_IF: dict[str, Callable[[Any, JaxEquation], bool]] = {
    # An `AccuracyMode` chooses among a function's implementations, and a rule has only one.
    # A `Tolerance` is refused, since no rule can promise it.
    "accuracy": lambda value, _: isinstance(value, lax.AccuracyMode | None),
    "out_dtype": lambda value, _: value is None,
    "precision": _float32_satisfies,
    "preferred_element_type": _holds_the_operands,
    "reduction_order": lambda value, _: value is None or _shown(value) == "unordered",
    "update_consts": lambda value, _: not value,
}


def unhandled(equation: JaxEquation, read: Collection[str] = ()) -> str:
    """Describes the parameters of one of JAX's equations that a rule would wrongly ignore.

    `read` names the parameters that the rule honours. The result is text for an error message, such
    as `"out_dtype=int32"`. It is empty if the rule can replace the equation.
    """
    known = {*read, *_HINTS, *_IGNORED.get(equation.primitive.name, "").split()}
    return " and ".join(
        f"{name}={_shown(value)}"
        for name, value in equation.params.items()
        if name not in known and not (name in _IGNORED_IF and _IGNORED_IF[name](value, equation))
    )


@functools.cache
def named_by(rule: Callable[..., object]) -> frozenset[str]:
    """Returns the names of a rule's keyword-only arguments: the parameters that it honours."""
    arguments = inspect.signature(rule).parameters.values()
    return frozenset(a.name for a in arguments if a.kind == a.KEYWORD_ONLY)


def taken_by(rule: Callable[..., object], equation: JaxEquation) -> dict[str, Any]:
    """Returns those of the equation's parameters that `rule` takes as keyword arguments."""
    return {name: value for name, value in equation.params.items() if name in named_by(rule)}


def _shown(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int | float | str | np.dtype | None):
        return str(value)
    return f"{type(value).__name__}(...)"
