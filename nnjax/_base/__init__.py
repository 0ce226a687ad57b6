"""Helpers that every layer uses: argument checks, files, pytrees, sharding and source lines."""
