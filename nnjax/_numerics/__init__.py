"""Activations, dtype policies and the matrix product."""
