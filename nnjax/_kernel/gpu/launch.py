"""Launches a kernel through XLA's custom call for PTX, which needs no host code of ours."""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from nnjax._kernel.gpu.codegen import Kernel
from nnjax._kernel.gpu.device import Device
from nnjax._kernel.gpu.ptx import compile_kernel
from nnjax._kernel.program.support import Unsupported

_TARGET = "__gpu$xla.gpu.ptx"
_COPY = """define void @block(ptr %p0, ptr %p1) alwaysinline {
  %word = load i32, ptr %p0
  store i32 %word, ptr %p1
  ret void
}"""


def launch(
    kernel: Kernel, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    name, code = compile_kernel(kernel)
    settings = {
        "name": name,
        "kernel_type": "ptx",
        "kernel_data": code,
        "shared_mem_bytes": kernel.shared_bytes,
        **{"grid_x": kernel.blocks, "grid_y": 1, "grid_z": 1},
        **{"block_x": kernel.threads, "block_y": 1, "block_z": 1},
    }
    attributes = ", ".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
    call = jax.ffi.ffi_call(
        _TARGET, results, custom_call_api_version=2, legacy_backend_config=f"{{{attributes}}}"
    )
    return call(*operands)


def check_launching(gpu: Device) -> None:
    """Raises `Unsupported` unless a trial kernel runs.

    XLA does not promise to keep its call for PTX, and a driver may be too old for our PTX.
    """
    if failure := _failure(gpu):
        raise Unsupported(f"XLA cannot launch a kernel of ours here ({failure})")


@functools.cache
def _failure(gpu: Device) -> str | None:
    # A new thread has none of the caller's traces, meshes and settings.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_try_a_launch, gpu).result()


def _try_a_launch(gpu: Device) -> str | None:
    """Runs a kernel that copies one word. Returns what went wrong, or None.

    The trial asks for the largest cluster and all the shared memory, as a real kernel may.
    """
    word = jax.device_put(np.ones(1, np.int32), jax.local_devices(backend="cuda")[0])
    size = gpu.largest_cluster
    kernel = Kernel(_COPY, 2, blocks=size, threads=1, cluster=size, shared_bytes=gpu.shared_bytes)
    copy = jax.jit(lambda a: launch(kernel, [a], [jax.ShapeDtypeStruct(a.shape, a.dtype)]))
    try:
        (found,) = jax.device_get(copy(word))
    except jax.errors.JaxRuntimeError as error:
        return str(error).splitlines()[0]
    return None if found == 1 else "a trial gave a wrong result"
