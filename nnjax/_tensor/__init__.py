"""Operators on tensors that have no state."""
