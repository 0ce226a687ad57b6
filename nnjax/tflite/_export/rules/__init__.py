"""The rule for each JAX primitive that can be exported, by the primitive's name.

A rule's keyword-only arguments are the parameters that it honours. An equation with any other is
refused, unless `nnjax._base.parameters` knows that a rule may ignore it.
"""

from nnjax.tflite._export.builtin import Rule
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

RULES: dict[str, Rule] = {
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
