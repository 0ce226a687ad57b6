"""Writing the operators that keep a value in a resource variable."""

from collections.abc import Mapping

import numpy as np

from nnjax.tflite._format import options
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor

# When a fused operator is rewritten as plain ones, its state moves to a resource variable. The
# variable's name contains this word.
UNFUSED = "unfused"


def handle(draft: Draft, name: str) -> int:
    """Appends a VAR_HANDLE for the variable `name`, and returns the handle's tensor."""
    resource = draft.add(FileTensor(f"{name}/handle", "resource", ()))
    return draft.emit("VAR_HANDLE", [], resource, container="", shared_name=name)


def assign(draft: Draft, resource: int, value: int) -> None:
    draft.operators.append(FileOperator("ASSIGN_VARIABLE", (resource, value), ()))


def set_up(draft: Draft, index: int, initial: Mapping[str, FileTensor]) -> FileGraph:
    """Starts the draft with a CALL_ONCE that gives each variable its `initial` value.

    Returns the subgraph that the CALL_ONCE runs, which the caller must put at `index` in the file.
    """
    table = options.table("CALL_ONCE", init_subgraph_index=index)
    draft.operators.insert(0, FileOperator("CALL_ONCE", (), (), table))
    setup = Draft.empty(index)
    for name, tensor in initial.items():
        first = setup.add(tensor._replace(name=f"{name}/initial"))
        assign(setup, handle(setup, name), first)
    return setup.finish()


def kept(
    file: File, g: int, ports: Mapping[str, tuple[int, int]], initial: Mapping[str, np.ndarray]
) -> File:
    """Returns the file with some state of subgraph `g` moved into resource variables.

    `ports` maps each variable's name to the positions of an input and an output of the subgraph.
    The input becomes a read of the variable, and the output becomes a write.
    """
    draft = Draft(g, file.graphs[g])
    tensors = {}
    handles = {name: handle(draft, name) for name in ports}
    for name, (position, _) in ports.items():
        index = draft.emit("READ_VARIABLE", [handles[name]], draft.inputs[position])
        tensor = draft.tensors[index] = draft.tensors[index]._replace(open_axes=frozenset())
        tensors[name] = tensor._replace(data=initial[name], stored=None)
    draft.operators += draft.old.operators
    for name, (_, position) in ports.items():
        assign(draft, handles[name], draft.reshaped(draft.outputs[position], initial[name].shape))
    before, after = zip(*ports.values(), strict=True)
    draft.inputs = [index for p, index in enumerate(draft.inputs) if p not in before]
    draft.outputs = [index for p, index in enumerate(draft.outputs) if p not in after]
    setup = set_up(draft, len(file.graphs), tensors)
    return file._replace(graphs=(*file.graphs[:g], draft.finish(), *file.graphs[g + 1 :], setup))
