"""Linearizing and transposing the equations of one step. Nothing here knows the loop.

To linearize is to add equations that compute the results' tangents from the inputs' tangents. They
are linear in the tangents, and the primal values that they read are the residuals. To transpose is
to run those linear equations backwards, from the results' cotangents to the inputs'.

- `linearization.py` linearizes a step, with `branches.py` for a `cond` and `scans.py` for a `scan`.
- `tangents.py` finds the tangents that can be hoisted, and the residuals that the others need.
- `records.py` and `ties.py` choose which values to store, and which to recompute.
- `pullback.py` transposes a step.

`_loop/derivative.py` has the whole picture, and defines *moving* and *record*.
"""
