"""The system's functions that a kernel calls, on Windows.

A process there may hold several C runtimes, which differ in their heaps and their arithmetic.
The linker would take each function from whichever it finds first, so these are looked up in the
runtime that XLA uses.
"""

import ctypes
import struct
from collections.abc import Iterator

_LIBRARIES = "ucrtbase", "kernel32", "ntdll"
# Windows lacks these. Threads round to nearest, so `nearbyintf` takes ties to even.
_EQUIVALENTS = {"sched_yield": "SwitchToThread", "roundevenf": "nearbyintf"}

_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<I2xH16x")
_SYMBOL_TABLE = 2  # a section's type


def imports(code: bytes) -> dict[str, int]:
    """The addresses of the functions that an ELF object needs, for those that Windows has."""
    libraries, addresses = [ctypes.CDLL(name) for name in _LIBRARIES], {}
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
    """Those of a 64-bit ELF object. They include the calls that LLVM itself adds."""
    first, count = struct.unpack_from("<Q12xH", code, 40)
    sections = [*_SECTION.iter_unpack(code[first : first + count * _SECTION.size])]
    for kind, start, size, link in sections:
        if kind == _SYMBOL_TABLE:
            _, names, _, _ = sections[link]
            for name, section in _SYMBOL.iter_unpack(code[start : start + size]):
                if name and not section:
                    yield code[names + name : code.index(0, names + name)].decode()
