"""`row_scan`: its definition, derivative and batching, and the choice of what runs it."""
