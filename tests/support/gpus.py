"""Running the GPU's kernels: on a GPU where there is one, and otherwise on the emulator."""

import contextlib
import functools
from unittest import mock

import cuda_compiler
import emulator
import jax
import numpy as np
from jax import lax

from nnjax._kernel.gpu import device, launch
from nnjax._loop import derivative, on_cpu, on_gpu

CHIPS = {
    name: device.Device(
        (chip.capability, 0), chip.cores, chip.shared_bytes_per_core - 1024, chip.memory_bytes
    )
    for name, chip in cuda_compiler.CHIPS.items()
}
# With so little shared memory and so few multiprocessors, small cells take the rarer paths.
CHIPS["tiny"] = device.Device((9, 0), 2, 2**16, 2**30)


def is_real():
    return jax.default_backend() == "gpu"


def is_emulated():
    return on_cpu.call_kernel is on_gpu.call_kernel


@contextlib.contextmanager
def as_if_on(chip):
    """Makes nnjax generate code for `chip`. jit's cache ignores that, so jit a new function."""
    with (
        mock.patch.object(device, "current", return_value=CHIPS[chip]),
        mock.patch.object(launch, "check_launching"),
        # This rule looks at JAX's default platform. Give its answer for a GPU: record every step.
        mock.patch.object(derivative, "_steps_between_records", return_value=None),
    ):
        yield


@contextlib.contextmanager
def kernels(chip="H100"):
    """Runs loops on the GPU's kernel, and yields a list that collects the launched kernels.

    With no GPU, that kernel takes the place of the CPU's. The emulator runs it in both orders of
    threads, and the two results must be the same.
    """
    found, real = [], launch.launch
    if is_real():
        launch.check_launching(device.current())  # now, so that its trial kernel is not listed

    def launched(kernel, operands, results):
        found.append(kernel)
        if is_real():
            return real(kernel, operands, results)
        # A callback's thread may have x64 off, so 64-bit values pass as pairs of words.
        types = jax.eval_shape(_in_words, results)
        words = jax.pure_callback(
            functools.partial(_emulated, kernel, types), types, *_in_words(operands)
        )
        pairs = zip(words, results, strict=True)
        return [a if a.dtype == b.dtype else lax.bitcast_convert_type(a, b.dtype) for a, b in pairs]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launch, "launch", launched))
        if not is_real():
            stack.enter_context(as_if_on(chip))
            stack.enter_context(mock.patch.object(on_cpu, "call_kernel", on_gpu.call_kernel))
        elif chip != "H100":
            limits = map(min, CHIPS[chip], device.current())
            stack.enter_context(
                mock.patch.object(device, "current", return_value=device.Device(*limits))
            )
        yield found


def _in_words(arrays):
    return [lax.bitcast_convert_type(a, np.uint32) if a.dtype.itemsize == 8 else a for a in arrays]


def _emulated(kernel, results, *operands):
    operands = [*map(np.asarray, operands)]
    first, second = (emulator.run(kernel, operands, results, backwards=b) for b in (False, True))
    for a, b in zip(first, second, strict=True):
        assert a.tobytes() == b.tobytes(), "the result depends on the order of the threads"
    return first
