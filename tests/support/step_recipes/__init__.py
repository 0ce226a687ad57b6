"""The recipes from which `random_steps.py` writes a step, in a module for each topic.

A recipe takes the `Writer` of `step_writer.py` and returns one expression. To cover another
primitive, add a recipe. Its values must have a magnitude near 1, and must not depend on a tie, or
on a threshold over many elements. It names its types as `float` and `int`, since a step may run
with 64 bits.

Adding a recipe changes the step that each seed gives.
"""

from step_recipes import (  # noqa: F401 (each adds to the table)
    algorithms,
    derivatives,
    indexing,
    maps,
    padding,
    products,
    reductions,
    regions,
    states,
    views,
)
from step_recipes.table import NAMESPACE as NAMESPACE
from step_recipes.table import RECIPES as RECIPES
