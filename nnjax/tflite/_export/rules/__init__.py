"""The rule for each JAX primitive that can be exported, by the primitive's name.

A rule's keyword-only arguments are the parameters that it honours. An equation with any other is
refused, unless `nnjax._jaxpr.parameters` knows that a rule may ignore it.
"""

from nnjax._jaxpr import rewrites
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax.tflite._export.builtin import Rule, by_rewriting
from nnjax.tflite._export.rules import (
    arithmetic,
    control,
    fourier,
    indexing,
    operators,
    products,
    reductions,
    scatter,
    shapes,
)

# `rsqrt` uses its rewrite and not TFLite's RSQRT. At 0, XNNPACK's RSQRT returns NaN, and the
# built-in kernel returns a finite number.
_REWRITES = rewrites.ELEMENT_WISE | rewrites.ON_ARRAYS | DEFINITIONS

# Later entries win, so a rule that uses one of TFLite's own operators overrides a rewrite.
RULES: dict[str, Rule] = {
    **{name: by_rewriting(f) for name, f in _REWRITES.items()},
    **arithmetic.RULES,
    **shapes.RULES,
    **control.RULES,
    **indexing.RULES,
    **scatter.RULES,
    **reductions.RULES,
    **products.RULES,
    **fourier.RULES,
    "nnjax": operators.operator,
}
