"""Cutting the weights into panels, which the threads do together before any starts its loop."""

from collections.abc import Sequence

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.layout import Pack
from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.cpu.runtime import PANELS_CLAIMED, PANELS_DONE, wait
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index


def write_packing(block: Block, packs: Sequence[Pack], machine: Machine) -> None:
    """A thread claims panels until none is left, and waits only for those that others claimed."""
    if not packs:
        return
    w, counts = block.w, [pack.target.shape[0] * pack.target.shape[1] for pack in packs]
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
    """Columns beyond the matrix's last get any values, since their sums are never read."""
    w, (source, target), word = block.w, pack, pack.target.dtype.itemsize
    (_, panels, depth, width), columns = target.shape, source.shape[2]
    if not panels * depth:
        return
    group, panel = (w(f"{opcode} i64 {number}, {panels}") for opcode in ("udiv", "urem"))
    matrix, first = block.start(source, 0), w.linear((panel, width))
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
    square = list(square)
    for bit in (1 << power for power in range(lanes.count.bit_length() - 1)):
        for i in (i for i in range(lanes.count) if not i & bit):
            square[i], square[i | bit] = exchanged(lanes, square[i], square[i | bit], bit)
    return square


def exchanged(lanes: Lanes, a: Vector, b: Vector, bit: int) -> tuple[Vector, Vector]:
    """The lanes of a whose numbers have this bit change places with those of b that lack it."""
    size = lanes.count
    low = [size + j - bit if j & bit else j for j in range(size)]
    high = [size + j if j & bit else j + bit for j in range(size)]
    return lanes.shuffle(a, low, b), lanes.shuffle(a, high, b)
