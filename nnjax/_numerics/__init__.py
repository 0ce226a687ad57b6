"""Activations, dtype policies, and float, int8 and fixed-point arithmetic."""
