"""Writing the operators that keep a value in a resource variable."""

from collections.abc import Mapping

from nnjax.tflite._format import options
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileGraph, FileOperator, FileTensor


def handle(draft: Draft, name: str) -> int:
    resource = draft.add(FileTensor(f"{name}/handle", "resource", ()))
    return draft.emit("VAR_HANDLE", [], resource, container="", shared_name=name)


def assign(draft: Draft, resource: int, value: int) -> None:
    draft.operators.append(FileOperator("ASSIGN_VARIABLE", (resource, value), ()))


def set_up(draft: Draft, index: int, initial: Mapping[str, FileTensor]) -> FileGraph:
    """Makes the draft start by giving variables their first values, once.

    Returns the subgraph that does so, which the caller must put at `index`.
    """
    table = options.table("CALL_ONCE", init_subgraph_index=index)
    draft.operators.insert(0, FileOperator("CALL_ONCE", (), (), table))
    setup = Draft.empty(index)
    for name, tensor in initial.items():
        first = setup.add(tensor._replace(name=f"{name}/initial"))
        assign(setup, handle(setup, name), first)
    return setup.finish()
