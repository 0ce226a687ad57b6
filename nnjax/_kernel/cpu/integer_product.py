"""A kernel for a few int8 vectors times a matrix, as a streaming step has them.

XLA would widen the matrix to int32, and so read four times the bytes. A single use does not
repay packing, so this reads the matrix as it is, with the lanes along the depth.
"""

import math

import jax
import numpy as np
from jax import Array

from nnjax._kernel.cpu import compiler, machine, runtime, schedule
from nnjax._kernel.cpu.machine import CACHE_LINE
from nnjax._kernel.cpu.packing import operand_type
from nnjax._kernel.cpu.panels import exchanged
from nnjax._kernel.cpu.tile import multiply_add
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Slot, Writer
from nnjax._kernel.program.support import Unsupported

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)


def call_kernel(vectors: Array, matrix: Array) -> Array:
    """`vectors @ matrix.T`, in int32. Each vector is a block, and one thread takes them all."""
    rows, host = math.prod(vectors.shape[:-1]), machine.host()
    if not matrix.size or not 0 < rows < schedule.FEW_ROWS:
        raise Unsupported("it is for a few rows")
    name = compiler.register("integer_product", _generate(matrix.shape, host), host)
    results = [
        jax.ShapeDtypeStruct((CACHE_LINE + runtime.BOARD_LINE,), np.uint8),
        jax.ShapeDtypeStruct((*vectors.shape[:-1], len(matrix)), _INT32),
    ]
    return jax.ffi.ffi_call(name, results)(np.array([1, rows], np.int32), vectors, matrix)[1]


def _generate(shape: tuple[int, ...], host: machine.Machine) -> str:
    w, (columns, depth), size = Writer(), shape, host.lanes
    lanes, vector = Lanes(w, size), w.at(runtime.operand(w, 1), ("%block", depth))
    matrix, target = runtime.operand(w, 2), w.at(runtime.result(w, 1), ("%block", 4 * columns))
    operand, zeros = operand_type(_INT8, host), lanes.constant(0, _INT32)
    whole = Lanes(w, 4 * size // operand.itemsize)

    def words(pointer: str, count: int) -> Vector:
        """So many codes, packed into the lanes, with zeros after them."""
        part, order = Lanes(w, count), [min(i, count) for i in range(whole.count)]
        codes = part.shuffle(part.load(pointer, _INT8), order, part.constant(0, _INT8))
        codes = whole.apply("convert_element_type", operand, codes)
        return Vector(w(f"bitcast {whole.typed(codes)} to {lanes.type(_INT32)}"), _INT32)

    def add(slot: Slot, weights: Vector, factors: Vector) -> None:
        slot.set(multiply_add(lanes, operand, Vector(slot.get(), _INT32), weights, factors).name)

    # VNNI takes one side unsigned. The weights move up by 128, and the sums start so much lower.
    offset = lanes.constant(np.uint32(0x80808080 * host.sums_bytes), _INT32)
    excess = w.slot(lanes.type(_INT32), zeros.name)
    for k, count in w.chunks(depth * host.sums_bytes, whole.count):
        add(excess, offset, words(w.at(vector, (k, 1)), count))
    start = lanes.apply("neg", _INT32, Vector(excess.get(), _INT32))

    for first, height in w.chunks(columns, size):
        sums = [w.slot(lanes.type(_INT32), start.name) for _ in range(height)]
        for k, count in w.chunks(depth, whole.count):
            factors, line = words(w.at(vector, (k, 1)), count), w.at(matrix, (first, depth), (k, 1))
            for i, slot in enumerate(sums):
                weights = words(w.at(line, (i, depth)), count)
                add(slot, lanes.apply("xor", _INT32, weights, offset), factors)
        # Each round adds neighbours, until lane i holds the sum of all the lanes of vector i.
        totals, bit = [Vector(slot.get(), _INT32) for slot in sums] + [zeros] * (size - height), 1
        while bit < size:
            neighbours = zip(totals[::2], totals[1::2], strict=True)
            halves = (exchanged(lanes, a, b, bit) for a, b in neighbours)
            totals, bit = [lanes.apply("add", _INT32, *pair) for pair in halves], 2 * bit
        Lanes(w, height).store(lanes.shuffle(totals[0], range(height)), w.at(target, (first, 4)))
    return w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()
