"""A loop of complex numbers or PRNG keys as one of the types that a kernel has."""

from nnjax._loop.loop import Run


def with_plain_types(run: Run) -> Run:
    return run
