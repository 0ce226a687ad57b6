"""Checking an operation against its signature, and turning it into the graph's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnjax._graph.graph import Operation, Read
from nnjax._graph.operators import OPERATORS
from nnjax.nnapi._codes import OperandCode as Type
from nnjax.nnapi._codes import OperationCode, bad_data


class Slot(NamedTuple):
    """An operand's place. One with a name becomes the option of that name."""

    # Its type or types, or a function to those from the main input's type.
    type: Type | tuple[Type, ...] | Callable[[Type], Any]
    name: str | None = None
    convert: Callable[[Any], Any] | None = None
    optional: bool = False


class Signature(NamedTuple):
    types: tuple[Type, ...]  # of the main input
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    input_counts: tuple[int, ...] = ()  # where trailing operands may be left off
    output_counts: tuple[int, ...] = ()
    adapter: Callable[..., Any] | None = None  # where the graph's operator will not do as it is
    main: int = 0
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

    def listed(name: str, indices: Any, slots: Sequence[Slot], counts: tuple[int, ...]) -> Any:
        extra = len(indices) - len(slots) if signature.repeats == name else 0
        return name, indices, [*[slots[0]] * extra, *slots], counts

    sides = [
        listed("input", inputs, signature.inputs, signature.input_counts),
        listed("output", outputs, signature.outputs, signature.output_counts),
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

    filled = list(zip(inputs, sides[0][2], strict=False))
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
