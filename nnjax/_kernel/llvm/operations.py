"""The element-wise operations of a map or a reduction, as LLVM IR."""

from collections.abc import Callable, Sequence

from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import Operand, Operation


def write_operations(
    lanes: Lanes,
    operations: Sequence[Operation],
    load: Callable[[View], Vector],
    start: Callable[[View], str],
) -> Callable[[Operand], Vector]:
    """Writes the operations, and returns a function that gives the vector for any operand.

    `load` loads a view at the current index, and `start` returns the address of a look-up table.
    """
    values: dict[Operation | View, Vector] = {}

    def read(operand: Operand) -> Vector:
        if not isinstance(operand, Operation | View):
            return lanes.constant(operand, operand.dtype)
        if isinstance(operand, View) and operand not in values:
            values[operand] = load(operand)
        return values[operand]

    for operation in operations:
        name, params, operands = operation.name, operation.params, map(read, operation.operands)
        if table := operation.table:
            values[operation] = lanes.look_up(start(table), table, *operands)
        else:
            values[operation] = lanes.apply(name, operation.dtype, *operands, params=params)
    return read
