"""Runs CPU kernels outside XLA, with an inaccessible guard page on each side of every buffer.

An access outside a buffer kills the process, so the tests run this file as a program.
"""

import ctypes
import functools
import mmap
import sys
import threading
from unittest import mock

import cells
import helpers
import jax
import kernels
import numpy as np
from helpers import layer, normal
from random_steps import random_step, seeds_for_every_recipe

import nnjax
from nnjax._kernel.cpu import compiler
from nnjax._kernel.cpu.runtime import OFFSETS

LIBC = ctypes.CDLL(None)
STACK = 2**17  # bytes


def guarded(shape, dtype, at_end):
    """Returns an array that touches a guard page, at its end or else at its start.

    All its bits are set, so floats are NaN.
    """
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    pages[:] = 0xFF
    for start in 0, mmap.PAGESIZE + inside:
        assert LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, pages, mmap.PAGESIZE + (inside - size if at_end else 0))


def call_handler(name, operands, results):
    """Calls a kernel's FFI handler with a call frame like XLA's, on a thread with a small stack."""

    def struct(**fields):
        words = np.zeros(32, np.uint64)
        for field, value in fields.items():
            words[OFFSETS[field] // 8] = value.ctypes.data
        alive.append((words, fields))
        return words

    def buffers(arrays):
        structs = (struct(**{"Buffer.data": a}) for a in arrays)
        return np.array([s.ctypes.data for s in structs], np.uint64)

    alive = []
    frame = struct(
        **{"CallFrame.args.args": buffers(operands), "CallFrame.rets.rets": buffers(results)}
    )
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(compiler._handlers[name])
    usual = threading.stack_size(STACK)
    thread = threading.Thread(target=handler, args=[frame.ctypes.data])
    thread.start()
    threading.stack_size(usual)
    thread.join()


def guarded_call(name, types, **_):
    """Stands in for `jax.ffi.ffi_call`."""

    def run(*given):
        for at_end in False, True:
            operands = [guarded(a.shape, a.dtype, at_end) for a in given]
            for operand, a in zip(operands, given, strict=True):
                operand[...] = a
            assert operands[0][0] == 1  # every kernel's sizes start with its threads
            results = [guarded(t.shape, t.dtype, at_end) for t in types]
            call_handler(name, operands, results)
            assert all(
                a.tobytes() == np.asarray(b).tobytes() for a, b in zip(operands, given, strict=True)
            )
        calls.append(name)
        return [np.array(result) for result in results]

    return functools.partial(jax.pure_callback, run, types)


def plain_cases():
    options = {"lengths": np.arange(7), "reverse": True}
    f = kernels.with_gradients(functools.partial(helpers.run, **options))
    yield f, layer("gru", 5, 19), normal(0, 7, 3, 5)
    yield nnjax.rnn, nnjax.quantize(layer("rnn", 7, 3)), normal(0, 2, 7)
    yield nnjax.rnn_cell, nnjax.quantize(layer("rnn", 70, 19)), normal(0, 3, 70), normal(1, 3, 19)
    # The sums of one row alone would overflow the stack.
    wide = nnjax.RNNParams(
        input_weights=normal(0, 1, STACK) / 999, recurrent_weights=normal(1, 1, 1)
    )
    yield nnjax.rnn, wide, normal(0, 5, 2, STACK)
    yield (
        functools.partial(nnjax.scan, lambda x, h: (h.sum(), h[::-1] + x)),
        normal(0, 9, 1),
        normal(1, STACK) / 99,
    )


def thorough_cases():
    for name in helpers.CELLS:
        for batch, time in (0, 2), (2, 0), (1, 1), (53, 2):
            f = functools.partial(helpers.run, mask=normal(1, time, batch) > -1, time_major=True)
            yield kernels.with_gradients(f), layer(name, 1, 17), normal(0, time, batch, 1)
    for case in cells.ON_THE_KERNEL.values():

        def f(weights, x, state, case=case):
            return nnjax.scan(functools.partial(case.cell, weights), x, state, batch_ndim=1)

        yield kernels.with_gradients(f), *case.arguments(3, 2, batch=(3,))
    for seed in range(seeds_for_every_recipe("values")):
        step = random_step(seed)
        yield functools.partial(step.run, nnjax.scan), step.arguments()
    yield nnjax.with_policy(nnjax.rnn, "float16"), layer("rnn", 3, 1), normal(0, 2, 3, 3)


if __name__ == "__main__":
    calls = []
    target, *thorough = sys.argv[1:]
    with kernels.target(target), kernels.threads(1):
        for f, *arguments in (*plain_cases(), *(thorough_cases() if thorough else ())):
            expected = kernels.under("kernel", f, *arguments)
            with mock.patch("jax.ffi.ffi_call", guarded_call):
                kernels.assert_same(kernels.under("kernel", f, *arguments), expected, 0)
    print(len(calls), "kernels ran")
