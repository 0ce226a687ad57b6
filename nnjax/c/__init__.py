"""Exports a JAX function or a loaded model as C that needs no runtime."""

from nnjax.c._export import export

__all__ = ["export"]
