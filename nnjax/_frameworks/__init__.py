"""Conversions from and to other frameworks' recurrent layers.

No importer imports its framework: an object can only come from one that is loaded already.
"""
