"""Makes the names from a model safe to use in C identifiers and comments."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

_LONGEST = 40  # characters
_HEADERS = "limits", "math", "stdbool", "stdint", "string"  # the headers that the files include
# Keywords of C and C++, what compilers and standard headers define in lower case, and the names
# that the generated code itself uses.
_RESERVED = re.compile(
    r"""alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|compl
    |complex|concept|const|const_cast|consteval|constexpr|constinit|continue|co_await|co_return
    |co_yield|decltype|default|delete|do|double|dynamic_cast|else|enum|errno|explicit|export|extern
    |false|far|float|for|friend|goto|i386|if|imaginary|inline|int|interface|linux|long
    |math_errhandling|mips|mutable|namespace|near|new|noexcept|noreturn|not|not_eq|nullptr|operator
    |or|or_eq|private|protected|public|register|reinterpret_cast|requires|restrict|return|short
    |signed|sizeof|small|sparc|static|static_assert|static_cast|stderr|stdin|stdout|struct|sun|switch
    |template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|typeof_unqual|union
    |unix|unsigned|using|virtual|void|volatile|while|xor|xor_eq|\w*_t|work_[a-z]+\d+|state""",
    re.VERBOSE,
)


def prefix_for(path: Path) -> str:
    """Checks the file's name, and returns the prefix of its public C names."""
    if path.suffix != ".c" or not re.fullmatch(r"[\w .+-]+", path.stem):
        raise ValueError(
            f"The file's name must end in .c, and hold only letters, digits, spaces and _ . + -, "
            f"so that it can stand in an #include. Got {path.name!r}."
        )
    if path.stem.lower() in _HEADERS:
        raise ValueError(f"{path.stem}.h would hide the standard header. Choose another name.")
    return _identifier(path.stem, "model")


def identifiers(names: Iterable[str], fallback: str) -> list[str]:
    """Returns a distinct C identifier for each name, in lower case so that it is not a macro.

    Leading punctuation is dropped. If the rest is empty or starts with a digit, `fallback` goes in
    front.
    """
    found: dict[str, None] = {}
    counts: dict[str, int] = {}
    for name in names:
        stem = name = _identifier(name, fallback).lower()[:_LONGEST].rstrip("_")
        while name in found or _RESERVED.fullmatch(name):
            counts[stem] = counts.get(stem, 0) + 1
            name = f"{stem}_{counts[stem]}"
        found[name] = None
    return [*found]


def _identifier(name: str, fallback: str) -> str:
    words = re.findall(r"[A-Za-z0-9]+", name)
    return "_".join(words if words and words[0][0].isalpha() else [fallback, *words])


def quoted(name: str) -> str:
    """Returns the name as an ASCII JSON string that is safe inside a C comment.

    It escapes *, which could end the comment, and ?, which could start a trigraph.
    """
    return re.sub(r"[*?]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(name))
