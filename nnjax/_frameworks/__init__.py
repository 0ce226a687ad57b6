"""Importers of other frameworks' recurrent layers.

None of them imports its framework: an object can only come from one that is loaded already.
"""
