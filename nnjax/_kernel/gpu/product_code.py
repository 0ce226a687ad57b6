"""Writes a `Product` as LLVM IR, and the loading of its weights before the loop."""

import itertools
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from nnjax._kernel.gpu.block import Block
from nnjax._kernel.gpu.device import WARP
from nnjax._kernel.gpu.products import QUAD, ProductTiling, Weights, run_length
from nnjax._kernel.gpu.tiling import Digit, Tiling, Turn
from nnjax._kernel.llvm.instructions import Vector
from nnjax._kernel.llvm.ir import Index
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import Product

Quads = Mapping[Weights, list[str]]  # for each matrix, the quads that are in a thread's registers

_QUAD = "<4 x i32>"
_CHAINS = 4  # independent sums in each thread, since an addition waits for the one before it


def load_weights(block: Block) -> Quads:
    """Loads each thread's weights into registers, and those that do not fit into shared memory.

    A thread later reads from shared memory only what it has put there itself, so this needs no
    barrier.
    """
    w, found = block.w, {}
    for weights, count in block.schedule.registers.weights.items():
        tiling, size = weights.tiling, weights.block_bytes
        start = w.at(
            block.pointers[weights],
            (block.member, weights.bytes),
            (block.part if weights.parts > 1 else 0, tiling.ranks * size),
            (block.rank if tiling.ranks > 1 else 0, size),
            (w.minimum(block.thread, tiling.threads - 1), QUAD),
        )

        def load(number: Index, start: str = start, stride: int = tiling.threads * QUAD) -> str:
            return w(f"load {_QUAD}, ptr {w.at(start, (number, stride))}, align {QUAD}")

        with block.in_first_warps(tiling.threads // WARP):
            for number in w.range(weights.quads, start=count):
                place = _in_shared_memory(block, weights, number)
                w.do(f"store {_QUAD} {load(number)}, ptr {place}, align {QUAD}")
        found[weights] = [*map(load, range(count))]
    return found


def open_inboxes(block: Block) -> None:
    """Initializes the two `mbarrier`s of each result that the blocks of a cluster exchange."""
    w = block.w
    with w.only_if(w(f"icmp eq i64 {block.thread}, 0")):
        for offset, parity in itertools.product(block.layout.inboxes.values(), (0, 1)):
            w.do(f"call void @gpu.open(ptr {w.at(block.shared, (offset, 1), (parity, 8))})")


def write_product(block: Block, stage: Product, quads: Quads) -> None:
    """Writes a product. In a cluster, each block sends its columns to all and awaits the rest."""
    w, lanes, dtype = block.w, block.lanes, stage.target.dtype
    tiling = block.schedule.matrices(stage)[0].tiling
    target = block.schedule.work(stage).writing
    inbox = count = ""
    if exchanges := block.exchanges.get(stage.target.buffer):
        exchanges.set(count := w(f"add i64 {exchanges.get()}, 1"))
        first = block.layout.inboxes[stage.target.buffer]
        inbox = w.at(block.shared, (first, 1), (w(f"and i64 {count}, 1"), 8))

    with block.in_first_warps(target.warps):
        for outer in block.turns(target, 2):
            sums = _sums(block, stage, target, outer, quads)
            for number, total in enumerate(_across_lanes(block, tiling, sums)):
                turn = *outer, number
                with block.only_if(block.has_element(target, turn)):
                    if stage.addend:
                        addend = block.load(stage.addend, target, turn)
                        total = lanes.apply("add", dtype, total, addend)
                    if not inbox:
                        block.store(total, stage.target, target, turn)
                        continue
                    place, word = block.place(stage.target, target, turn), lanes.as_word(total)
                    for rank in range(tiling.ranks):
                        w.do(
                            f"call void @gpu.send(ptr {place}, i32 {word}, ptr {inbox}, i32 {rank})"
                        )
    if inbox:
        with w.only_if(w(f"icmp eq i64 {block.thread}, 0")):
            w.do(f"call void @gpu.expect(ptr {inbox}, i32 {stage.target.buffer.bytes})")
        phase = w(f"trunc i64 {w(f'lshr i64 {count}, 1')} to i32")
        w.do(f"call void @gpu.wait(ptr {inbox}, i32 {w(f'and i32 {phase}, 1')})")


def _in_shared_memory(block: Block, weights: Weights, number: Index) -> str:
    stride = weights.tiling.threads * QUAD
    first = block.layout.weights[weights] - block.schedule.registers.weights[weights] * stride
    return block.w.at(block.w.at(block.shared, (block.thread, QUAD)), (first, 1), (number, stride))


def _sums(block: Block, stage: Product, target: Tiling, turn: Turn, quads: Quads) -> list[Vector]:
    """Returns, for each of the thread's columns, the sum over the thread's share of the depth."""
    w, lanes = block.w, block.lanes
    is_float = stage.target.dtype == np.float32
    tiling = block.schedule.matrices(stage)[0].tiling
    chains = -(-_CHAINS // tiling.width)
    sums = [["0.0" if is_float else "0"] * chains for _ in range(tiling.width)]
    add = "call float @llvm.fmuladd.f32(float {}, float {}, float {})"
    add = add if is_float else "call i32 @gpu.dot4(i32 {}, i32 {}, i32 {})"
    group = w.linear((block.total(target.axes[0].digits), 1), (turn[0], tiling.groups))
    if tiling.group_turns * tiling.groups > tiling.shape[0]:
        group = w.minimum(group, tiling.shape[0] - 1)

    for term in stage.terms:
        weights = Weights.of(term, tiling)
        vector, dtype = term.vector, term.matrix.dtype
        chunks = tiling.chunks(vector.shape[2], dtype)
        runs = 1 + (dtype.itemsize == 2)  # a quad of 16-bit weights meets two quads of float32
        if not chunks:
            continue
        strides = (stride * vector.dtype.itemsize for stride in vector.strides)
        start = w.at(block.start(vector), *zip((group, turn[1]), strides, strict=False))
        for chunk in range(chunks):
            factors = [
                word
                for run in range(chunk * runs, (chunk + 1) * runs)
                for word in _run(block, vector, start, run, tiling.lanes, run_length(dtype))
            ]
            if is_float:
                factors = [w(f"bitcast i32 {word} to float") for word in factors]
            for column, totals in enumerate(sums):
                number = (int(turn[0]) * chunks + chunk) * tiling.width + column
                if number < len(quads[weights]):
                    quad = quads[weights][number]
                else:
                    place = _in_shared_memory(block, weights, number)
                    quad = w(f"load {_QUAD}, ptr {place}, align {QUAD}")
                for i, weight in enumerate(_unpacked(block, quad, dtype)):
                    totals[i % chains] = w(add.format(factors[i], weight, totals[i % chains]))

    found = []
    for totals in sums:
        total, *others = (lanes.vector(name, stage.target.dtype) for name in totals)
        for other in others:
            total = lanes.apply("add", total.dtype, total, other)
        # LLVM would move a sum that only one thread stores into that branch, after the shuffles.
        found.append(lanes.from_word(lanes.pinned(lanes.as_word(total)), total.dtype))
    return found


def _run(block: Block, vector: View, start: str, number: int, lanes: int, run: int) -> list[str]:
    """Loads a thread's run `number` of the vector, as four words that are zero beyond its end.

    A run is `run` consecutive elements. The `lanes` threads of a team take consecutive runs.
    """
    w, depth, size = block.w, vector.shape[2], vector.dtype.itemsize
    first = w.linear((block.total([Digit(1, lanes, run)]), 1), (number * lanes, run))

    def load(kind: str, offset: int, alignment: int) -> str:
        lowest, stride = number * lanes * run + offset, vector.strides[2] * size
        if lowest >= depth:
            return "zeroinitializer"
        k = w.linear((first, 1), (offset, 1))
        if lowest + (lanes - 1) * run < depth:
            return w(f"load {kind}, ptr {w.at(start, (k, stride))}, align {alignment}")
        inside = w(f"icmp slt i64 {k}, {depth}")
        place = w.at(start, (w(f"select i1 {inside}, i64 {k}, i64 0"), stride))
        value = w(f"load {kind}, ptr {place}, align {alignment}")
        return w(f"select i1 {inside}, {kind} {value}, {kind} zeroinitializer")

    others = (stride for n, stride in zip(vector.shape[:2], vector.strides, strict=False) if n > 1)
    aligned = [depth, vector.offset, *others, *(shift.stride for shift in vector.shifts)]
    if (
        vector.buffer.kind == "scratch"
        and vector.strides[2] == 1
        and not any(n % run for n in aligned)
    ):
        quad = load(_QUAD, 0, QUAD)
    else:
        kind, quad = f"i{8 * size}", "poison"
        for i in range(run):
            quad = w(
                f"insertelement <{run} x {kind}> {quad}, {kind} {load(kind, i, size)}, i32 {i}"
            )
        quad = w(f"bitcast <{run} x {kind}> {quad} to {_QUAD}")
    return [w(f"extractelement {_QUAD} {quad}, i32 {i}") for i in range(4)]


def _unpacked(block: Block, quad: str, dtype: np.dtype) -> Iterator[str]:
    """Yields a quad's weights as float32 values or, for int8, as words of four."""
    w = block.w
    for word in (w(f"extractelement {_QUAD} {quad}, i32 {i}") for i in range(4)):
        if dtype.itemsize != 2:
            yield word if dtype == np.int8 else w(f"bitcast i32 {word} to float")
            continue
        # Unpinned, the weights would all be widened before the loop, and not fit in registers.
        word = block.lanes.pinned(word)
        if dtype == jnp.bfloat16:
            for bits in (w(f"shl i32 {word}, 16"), w(f"and i32 {word}, -65536")):
                yield w(f"bitcast i32 {bits} to float")
        else:
            pair = w(f"bitcast i32 {word} to <2 x half>")
            for half in (w(f"extractelement <2 x half> {pair}, i32 {i}") for i in (0, 1)):
                yield w(f"fpext half {half} to float")


def _across_lanes(block: Block, tiling: ProductTiling, sums: list[Vector]) -> list[Vector]:
    """Adds up a team's partial sums by shuffles. Returns the totals that this thread ends with.

    At each level, a thread gives away half of its columns, and gets another thread's sums for the
    half that it keeps. Once one column is left, the two threads just add their sums for it.
    """
    lanes, size = block.lanes, tiling.together
    rounds = [sums[i : i + size] for i in range(0, len(sums), size)]
    for mask in (1 << level for level in range(tiling.lanes.bit_length() - 1)):
        rounds = [
            [
                lanes.apply("add", kept.dtype, kept, lanes.from_lane(given, mask))
                for kept, given in zip(own[::2], own[1::2] or own, strict=True)
            ]
            for own in rounds
        ]
    return [total for (total,) in rounds]
