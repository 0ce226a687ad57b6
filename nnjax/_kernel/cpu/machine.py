"""Describes the host CPU to the generator: its vector registers, caches and cores."""

import dataclasses
import functools
import os
import platform
from pathlib import Path

import numpy as np

from nnjax._kernel.program.support import Unsupported

CACHE_LINE = 64  # bytes

# The systems and architectures on which the kernel's tests have run.
_TESTED = {("Linux", "x86_64"), ("Linux", "aarch64")}
# The keys are values of `platform.machine()`. Windows says "AMD64" on x86. Its "ARM64" is left out,
# since there is no kernel for Windows on ARM.
_ARCHITECTURES = {"x86_64": "x86", "AMD64": "x86", "aarch64": "arm", "arm64": "arm"}


@dataclasses.dataclass(frozen=True)
class Machine:
    """A CPU, by LLVM's names for it and for its features."""

    architecture: str
    cpu: str
    features: frozenset[str]
    first_cache: int  # the L1 data cache, in bytes
    second_cache: int  # the L2 cache, in bytes

    @property
    def lanes(self) -> int:
        """The number of 32-bit values in a vector register."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    def lanes_of(self, word: np.dtype) -> int:
        """Returns the lanes in a vector of this type.

        A type of under 32 bits gets no more lanes than float32, so that it can be widened.
        """
        return self.lanes * 4 // max(4, word.itemsize)

    @property
    def registers(self) -> int:
        return 32 if self.architecture == "arm" or self.lanes == 16 else 16

    @property
    def sums_bytes(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane (VNNI)."""
        return {16: "avx512vnni", 8: "avxvnni"}.get(self.lanes) in self.features


def is_tested() -> bool:
    return (platform.system(), platform.machine()) in _TESTED


@functools.cache
def host() -> Machine:
    if platform.machine() not in _ARCHITECTURES:
        raise Unsupported(f"there is no kernel for {platform.system()} on {platform.machine()}")
    from llvmlite import binding

    features = frozenset(name for name, has in binding.get_host_cpu_features().items() if has)
    caches = {"1": 2**15, "2": 2**19} | _cache_sizes()  # by default, the smallest common sizes
    architecture = _ARCHITECTURES[platform.machine()]
    cpu = binding.get_host_cpu_name()
    return Machine(architecture, cpu, features, caches["1"], caches["2"])


def _cache_sizes() -> dict[str, int]:
    """Returns the bytes in each level of data cache, as Linux lists them. Elsewhere it is empty."""
    return {
        size.with_name("level").read_text().strip(): 1024 * int(size.read_text().rstrip("K\n"))
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if size.with_name("type").read_text().strip() != "Instruction"
    }


def cores() -> int:
    """How many threads can run at once in this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
