"""Checks an NNAPI operation against its signature, and converts it to a graph `Operation`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnjax._graph.graph import Operation, Read
from nnjax._graph.operators import OPERATORS
from nnjax.nnapi._codes import OperandCode as Type
from nnjax.nnapi._codes import OperationCode, bad_data


class Slot(NamedTuple):
    """One operand of a signature.

    A slot without a name is passed to the operator as a tensor. One with a name is passed as the
    keyword option of that name. `convert` and `optional` are as in `Read`.
    """

    # The allowed type or types, or a function that derives them from the main input's type.
    type: Type | tuple[Type, ...] | Callable[[Type], Type | tuple[Type, ...]]
    name: str | None = None
    convert: Callable[[Any], Any] | None = None
    optional: bool = False


class Signature(NamedTuple):
    """The operands of an operation. The type of one *main* input decides those of most others."""

    types: tuple[Type, ...]  # the types that the main input may have
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    input_counts: tuple[int, ...] = ()  # the allowed counts, if trailing operands may be left off
    output_counts: tuple[int, ...] = ()
    adapter: Callable[..., Any] | None = None  # None: the graph's operator of the same name
    main: int = 0  # the position of the main input
    repeats: str | None = None  # "input" or "output": the side whose first slot may be repeated


def operation(
    name: str,
    code: OperationCode,
    signature: Signature,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
    type_of: Callable[[int], Type],
) -> Operation:
    """Checks the operands' counts and types, and returns the graph's operation."""

    def repeated(side: str, slots: Sequence[Slot], count: int) -> list[Slot]:
        extra = count - len(slots) if signature.repeats == side else 0
        return [*[slots[0]] * extra, *slots]

    input_slots = repeated("input", signature.inputs, len(inputs))
    output_slots = repeated("output", signature.outputs, len(outputs))
    sides = [
        ("input", inputs, input_slots, signature.input_counts),
        ("output", outputs, output_slots, signature.output_counts),
    ]
    for side, indices, slots, counts in sides:
        if len(indices) not in (counts := counts or (len(slots),)):
            needed = " or ".join(map(str, counts))
            raise bad_data(f"{name} has {len(indices)} {side}s, but must have {needed}.")

    def check(side: str, position: int, index: int, allowed: Sequence[Type]) -> None:
        if type_of(index) not in allowed:
            raise bad_data(
                f"{name}: {side} {position} (operand {index}) is a {type_of(index).name}, "
                f"but must be a {' or '.join(kind.name for kind in allowed)}."
            )

    check("input", signature.main, inputs[signature.main], signature.types)
    main = type_of(inputs[signature.main])
    for side, indices, slots, _ in sides:
        for position, (index, slot) in enumerate(zip(indices, slots, strict=False)):
            allowed = slot.type(main) if callable(slot.type) else slot.type
            check(side, position, index, allowed if isinstance(allowed, tuple) else [allowed])

    filled = list(zip(inputs, input_slots, strict=False))
    positions = tuple(i for i, (_, slot) in enumerate(filled) if slot.name is None)
    return Operation(
        name=name,
        operator=signature.adapter or OPERATORS[code.name],
        inputs=tuple(inputs[i] for i in positions),
        outputs=outputs,
        options=tuple(
            (slot.name, Read(i, slot.convert, slot.optional)) for i, slot in filled if slot.name
        ),
        positions=positions,
    )
