"""Jaxprs as flat lists of equations, and the passes over them that the kernel and export share."""
