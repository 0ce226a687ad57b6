"""The rule for each JAX primitive that can be exported, by the primitive's name."""

from nnjax.tflite._export.builtin import Rule
from nnjax.tflite._export.rules import (
    arithmetic,
    control,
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
    "nnjax": operators.operator,
}
