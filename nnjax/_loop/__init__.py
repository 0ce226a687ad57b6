"""`row_scan`: its definition, derivative and batching, and the choice of what runs it."""

from nnjax._loop import batching, derivative, transposition, until  # noqa: F401 (they register rules)
