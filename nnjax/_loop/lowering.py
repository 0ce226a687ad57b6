"""Which of the two implementations runs a loop: the kernel, or the scan that defines it."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from nnjax._base.implementation import current_implementation
from nnjax._base.source import Source, calling_line, user_line
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._kernel.cpu import machine
from nnjax._kernel.gpu import device
from nnjax._kernel.program.support import Unsupported
from nnjax._loop import on_cpu, on_gpu
from nnjax._loop.definition import definition_in_chunks, definition_on_accelerator
from nnjax._loop.loop import Loop, Run
from nnjax._loop.plain_types import with_plain_types


def new_loop(*, masked: bool, reverse: bool, time_major: bool) -> Loop:
    """A loop with the implementation that is in force."""
    chosen = current_implementation()
    return Loop(
        masked=masked,
        reverse=reverse,
        time_major=time_major,
        implementation=chosen,
        caller=calling_line() if chosen == "kernel" else None,
    )


def is_tested(platform: str) -> bool:
    """Whether the kernel's tests have run on hardware like this machine's "cpu" or "gpu"."""
    return machine.is_tested() if platform == "cpu" else device.is_tested()


def tries_kernel(implementation: str, is_tested: bool) -> bool:
    """Whether this choice asks for a kernel, on hardware where it is or is not tested."""
    return is_tested if implementation == "auto" else implementation != "scan"


def refuse_or_fall_back(loop: Loop, cause: str, source: Source = ()) -> None:
    """To be called where the kernel cannot run. It returns only if the scan may."""
    if loop.implementation == "kernel":
        line = user_line(source) or loop.caller
        raise NotImplementedError(
            f"The kernel cannot run this loop: {cause}{f' ({line})' if line else ''}. "
            'Under nnjax.implementation("auto") it runs as a lax.scan.'
        ) from None


def lower_on_cpu(ctx: Any, *operands: Any, body: Any, loop: Loop) -> Any:
    return _lower_either(on_cpu.call_kernel, definition_in_chunks, "cpu", ctx, operands, body, loop)


def lower_on_gpu(ctx: Any, *operands: Any, body: Any, loop: Loop) -> Any:
    scan = definition_on_accelerator
    with contextlib.suppress(Unsupported):
        if not ctx.module_context.lowering_parameters.for_export:  # which may run on another GPU
            scan = functools.partial(scan, room=device.current().allowance // 2)
    return _lower_either(on_gpu.call_kernel, scan, "gpu", ctx, operands, body, loop)


def lower_elsewhere(ctx: Any, *operands: Any, body: Any, loop: Loop) -> Any:
    refuse_or_fall_back(loop, "it is only for CPUs and NVIDIA GPUs")
    return _lower(definition_on_accelerator, ctx, operands, body, loop)


def offer_kernel(primitive: Primitive, call: Callable[..., Any]) -> None:
    """On a CPU, `call(*operands)` replaces the definition, unless it is `Unsupported`.

    The primitive has a parameter `implementation`: the choice in force when it was traced.
    """

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        if tries_kernel(params["implementation"], is_tested("cpu")):
            with contextlib.suppress(Unsupported):
                _check_module(ctx.module_context)
                return mlir.lower_fun(call, multiple_results=False)(ctx, *operands)
        rule = mlir.lower_fun(DEFINITIONS[primitive.name], multiple_results=False)
        return rule(ctx, *operands, **params)

    mlir.register_lowering(primitive, lower, platform="cpu")


def _lower_either(
    kernel: Run, scan: Run, platform: str, ctx: Any, operands: Any, body: Any, loop: Loop
) -> Any:
    if tries_kernel(loop.implementation, is_tested(platform)):
        try:
            _check_module(ctx.module_context)
            return _lower(with_plain_types(kernel), ctx, operands, body, loop)
        except Unsupported as reason:
            refuse_or_fall_back(loop, reason.cause, reason.source)
    return _lower(scan, ctx, operands, body, loop)


def _lower(f: Run, ctx: Any, operands: Any, body: Any, loop: Loop) -> Any:
    rule = mlir.lower_fun(lambda *a: f(body, loop, loop.split(a)), multiple_results=True)
    return rule(ctx, *operands)


def _check_module(module: Any) -> None:
    if module.lowering_parameters.for_export:
        raise Unsupported("jax.export cannot store a kernel, which lives in this process only")
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        shards = math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        shards = axes.num_devices
    if shards > 1:
        raise Unsupported("XLA cannot split a kernel between devices, but jax.shard_map can")
