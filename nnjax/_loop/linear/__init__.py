"""Linearizing and transposing the equations of one step. Nothing here knows the loop."""
