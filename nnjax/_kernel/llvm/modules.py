"""Parses the text of LLVM IR into a module. llvmlite is imported only on first use."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llvmlite.binding import ModuleRef, TargetMachine


@contextlib.contextmanager
def parsed(text: str, target: "TargetMachine") -> Iterator["ModuleRef"]:
    """Yields the verified module for a target machine, in an LLVM context of its own."""
    from llvmlite import binding

    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        yield module
