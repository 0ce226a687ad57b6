"""A kernel for the product of a few int8 vectors and an int8 matrix, as in a streaming step.

XLA would widen the matrix to int32, and so read four times the bytes. A single use does not repay
packing, so this kernel reads the matrix as it is, and vectorizes along the contracted axis.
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
    """Returns `vectors @ matrix.T` in int32. Each vector is a block, and one thread runs all."""
    rows = math.prod(vectors.shape[:-1])
    host = machine.host()
    if not matrix.size or not 0 < rows < schedule.FEW_ROWS:
        raise Unsupported("it is for a few rows")
    name = compiler.register("integer_product", _generate(matrix.shape, host), host)
    results = [
        jax.ShapeDtypeStruct((CACHE_LINE + runtime.BOARD_LINE,), np.uint8),
        jax.ShapeDtypeStruct((*vectors.shape[:-1], len(matrix)), _INT32),
    ]
    return jax.ffi.ffi_call(name, results)(np.array([1, rows], np.int32), vectors, matrix)[1]


def _generate(shape: tuple[int, ...], host: machine.Machine) -> str:
    w = Writer()
    columns, depth = shape
    size = host.lanes
    lanes = Lanes(w, size)
    vector = w.at(runtime.operand(w, 1), ("%block", depth))
    matrix = runtime.operand(w, 2)
    target = w.at(runtime.result(w, 1), ("%block", 4 * columns))
    operand = operand_type(_INT8, host)
    zeros = lanes.constant(0, _INT32)
    whole = Lanes(w, 4 * size // operand.itemsize)

    def words(pointer: str, count: int) -> Vector:
        """Loads `count` codes into a vector of 32-bit words, and fills the rest with zeros."""
        part = Lanes(w, count)
        order = [min(i, count) for i in range(whole.count)]
        codes = part.shuffle(part.load(pointer, _INT8), order, part.constant(0, _INT8))
        codes = whole.apply("convert_element_type", operand, codes)
        return Vector(w(f"bitcast {whole.typed(codes)} to {lanes.type(_INT32)}"), _INT32)

    def add(slot: Slot, weights: Vector, factors: Vector) -> None:
        slot.set(multiply_add(lanes, operand, Vector(slot.get(), _INT32), weights, factors).name)

    # VNNI needs one unsigned operand, so the xor below adds 128 to each weight. To make up for
    # that, every sum starts at -128 * sum(vector). Without VNNI, the offset is zero.
    offset = lanes.constant(np.uint32(0x80808080 * host.sums_bytes), _INT32)
    excess = w.slot(lanes.type(_INT32), zeros.name)
    for k, count in w.chunks(depth * host.sums_bytes, whole.count):
        add(excess, offset, words(w.at(vector, (k, 1)), count))
    start = lanes.apply("neg", _INT32, Vector(excess.get(), _INT32))

    for first, height in w.chunks(columns, size):
        sums = [w.slot(lanes.type(_INT32), start.name) for _ in range(height)]
        for k, count in w.chunks(depth, whole.count):
            factors = words(w.at(vector, (k, 1)), count)
            line = w.at(matrix, (first, depth), (k, 1))
            for i, slot in enumerate(sums):
                weights = words(w.at(line, (i, depth)), count)
                add(slot, lanes.apply("xor", _INT32, weights, offset), factors)
        # Add the vectors in pairs, until lane i of the last one holds the total of `sums[i]`.
        totals = [Vector(slot.get(), _INT32) for slot in sums] + [zeros] * (size - height)
        bit = 1
        while bit < size:
            neighbours = zip(totals[::2], totals[1::2], strict=True)
            halves = (exchanged(lanes, a, b, bit) for a, b in neighbours)
            totals = [lanes.apply("add", _INT32, *pair) for pair in halves]
            bit *= 2
        Lanes(w, height).store(lanes.shuffle(totals[0], range(height)), w.at(target, (first, 4)))
    return w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()
