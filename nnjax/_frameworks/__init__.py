"""Conversions from and to other frameworks' recurrent layers.

The `from_*` functions never import a framework. If they are given one of its objects, it is loaded
already, so they find it in `sys.modules`.
"""
