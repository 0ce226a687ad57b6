"""Writes the code that cuts the weights into panels.

The threads divide this work among themselves before the loop over time starts.
"""

from collections.abc import Sequence

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.layout import Pack
from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.cpu.runtime import PANELS_CLAIMED, PANELS_DONE, wait
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index


def write_packing(block: Block, packs: Sequence[Pack], machine: Machine) -> None:
    """Writes a loop in which each thread claims and copies panels until none is left.

    A thread then waits only for panels that others have claimed, and never for a thread to start.
    """
    if not packs:
        return
    w = block.w
    counts = [pack.target.shape[0] * pack.target.shape[1] for pack in packs]
    claimed, done = (w.at(block.board, (offset, 1)) for offset in (PANELS_CLAIMED, PANELS_DONE))
    with w.repeat() as stop_if:
        number: Index = w(f"atomicrmw add ptr {claimed}, i64 1 monotonic")
        stop_if(w(f"icmp sge i64 {number}, {sum(counts)}"))
        for pack, count in zip(packs, counts, strict=True):
            with w.only_if(w(f"icmp ult i64 {number}, {count}")):
                _write_panel(block, pack, number, machine.lanes_of(pack.target.dtype))
            number = w.linear((number, 1), (count, -1))
        w(f"atomicrmw add ptr {done}, i64 1 release")
    wait(w, done, "eq", sum(counts), machine)


def _write_panel(block: Block, pack: Pack, number: Index, size: int) -> None:
    """Copies one panel, and transposes it if the source's columns are not adjacent.

    Columns beyond the matrix's last get arbitrary values, since their sums are never read.
    """
    w = block.w
    source, target = pack
    word = target.dtype.itemsize
    _, panels, depth, width = target.shape
    columns = source.shape[2]
    if not panels * depth:
        return
    group, panel = (w(f"{opcode} i64 {number}, {panels}") for opcode in ("udiv", "urem"))
    matrix = block.start(source, 0)
    first = w.linear((panel, width))
    lines = block.moved(block.start(target, 0), target, (group, panel))
    if source.strides[2] == 1:
        left = w.minimum(width, w.linear((columns, 1), (first, -1)))
        for k in w.range(depth):
            line = block.moved(matrix, source, (group, k, first))
            w.copy(w.at(lines, (k, word * width)), line, left, word)
        return
    lanes = Lanes(w, size)
    for at in w.range(width, size):
        chosen = (
            w.minimum(w.linear((first, 1), (at, 1), (i, 1)), columns - 1) for i in range(size)
        )
        starts = [block.moved(matrix, source, (group, 0, column)) for column in chosen]
        for k, count in w.chunks(depth, size):
            part = Lanes(w, count)
            loaded = (part.load(w.at(start, (k, word)), source.dtype) for start in starts)
            square = [part.shuffle(v, [i % count for i in range(size)]) for v in loaded]
            for i, v in enumerate(_transposed(lanes, square)[:count]):
                lanes.store(v, w.at(lines, (k, word * width), (i, word * width), (at, word)))


def _transposed(lanes: Lanes, square: list[Vector]) -> list[Vector]:
    """Transposes a square matrix that is held as one vector for each row."""
    square = list(square)
    for bit in (1 << power for power in range(lanes.count.bit_length() - 1)):
        for i in (i for i in range(lanes.count) if not i & bit):
            square[i], square[i | bit] = exchanged(lanes, square[i], square[i | bit], bit)
    return square


def exchanged(lanes: Lanes, a: Vector, b: Vector, bit: int) -> tuple[Vector, Vector]:
    """Swaps lane `j + bit` of a with lane j of b, for each j in which `bit` is clear.

    With `bit` 1, `[a0 a1 a2 a3]` and `[b0 b1 b2 b3]` become `[a0 b0 a2 b2]` and `[a1 b1 a3 b3]`.
    """
    size = lanes.count
    low = [size + j - bit if j & bit else j for j in range(size)]
    high = [size + j if j & bit else j + bit for j in range(size)]
    return lanes.shuffle(a, low, b), lanes.shuffle(a, high, b)
