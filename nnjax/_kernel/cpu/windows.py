"""Finds the system's functions that a kernel calls, on Windows.

A process there may hold several C runtimes, which differ in their heaps and their arithmetic. The
linker would take each function from whichever runtime it finds first, so this module looks them up
in the runtime that XLA uses.
"""

import ctypes
import struct
from collections.abc import Iterator

_LIBRARIES = "ucrtbase", "kernel32", "ntdll"
# Stand-ins for functions that Windows lacks. Threads round to nearest, so `nearbyintf` takes ties
# to even.
_EQUIVALENTS = {"sched_yield": "SwitchToThread", "roundevenf": "nearbyintf"}

_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<I2xH16x")
_SYMBOL_TABLE = 2  # a section's type


def imports(code: bytes) -> dict[str, int]:
    """Returns the address of each function that an ELF object needs and that Windows has."""
    libraries = [ctypes.CDLL(name) for name in _LIBRARIES]
    addresses = {}
    for symbol in undefined_symbols(code):
        name = _EQUIVALENTS.get(symbol, symbol)
        for library in libraries:
            try:
                addresses[symbol] = ctypes.cast(library[name], ctypes.c_void_p).value or 0
                break
            except AttributeError:
                continue
    return addresses


def undefined_symbols(code: bytes) -> Iterator[str]:
    """Yields the undefined symbols of a 64-bit ELF object, including calls that LLVM has added."""
    first, count = struct.unpack_from("<Q12xH", code, 40)
    sections = [*_SECTION.iter_unpack(code[first : first + count * _SECTION.size])]
    for kind, start, size, link in sections:
        if kind == _SYMBOL_TABLE:
            _, names, _, _ = sections[link]
            for name, section in _SYMBOL.iter_unpack(code[start : start + size]):
                if name and not section:
                    yield code[names + name : code.index(0, names + name)].decode()
