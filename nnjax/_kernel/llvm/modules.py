"""From the text of LLVM IR to a module. llvmlite is imported only when one is needed."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def parsed(text: str, target: Any) -> Iterator[Any]:
    """A verified module for a target machine, in a context of its own."""
    from llvmlite import binding

    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        yield module
