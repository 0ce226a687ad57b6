"""Describes the GPU to the generator: its compute capability, multiprocessors and memory."""

import functools
from typing import NamedTuple

import jax

from nnjax._kernel.program.support import Unsupported

WARP = 32  # threads
MOST_THREADS = 1024  # in a block
REGISTERS = 2**16  # in a multiprocessor, on every GPU of compute capability 8.0 or more
MOST_REGISTERS = 255  # for one thread

# The compute capabilities on which the kernel's tests have run.
_TESTED: set[tuple[int, int]] = set()


class Device(NamedTuple):
    capability: tuple[int, int]
    cores: int  # multiprocessors
    shared_bytes: int  # the most shared memory that a block can have
    memory: int  # bytes

    @property
    def largest_cluster(self) -> int:
        """How many blocks can write to one another's shared memory."""
        return 8 if self.capability >= (9, 0) else 1

    @property
    def allowance(self) -> int:
        """The bytes that a loop may take beyond those of a plain `lax.scan`."""
        return self.memory // 32


def is_tested() -> bool:
    try:
        return current().capability in _TESTED
    except Unsupported:
        return False


@functools.cache
def current() -> Device:
    """Returns the lowest of each limit among this process's GPUs, since any may run the kernel."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise Unsupported("it takes its limits from a GPU, and this process has none") from None
    try:
        least = Device(*map(min, zip(*map(described, gpus), strict=True)))
    except (AttributeError, RuntimeError, ValueError) as error:  # JAX's attributes may change
        raise Unsupported(f"it cannot read the GPU's limits ({error})") from None
    if least.capability < (8, 0):
        raise Unsupported("it needs a GPU of compute capability 8.0 or more")
    return least


def described(gpu: jax.Device) -> Device:
    major, minor = map(int, gpu.compute_capability.split("."))
    # An allocator that keeps no statistics reports no limit. Assume 8 GiB then.
    memory = (gpu.memory_stats() or {}).get("bytes_limit", 8 * 2**30)
    return Device((major, minor), gpu.core_count, gpu.shared_memory_per_block_optin, memory)
