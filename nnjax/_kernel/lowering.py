"""Which of the two implementations runs a loop: the kernel, or the scan that defines it."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
from jax.interpreters import mlir

from nnjax._base import checks
from nnjax._base.source import Source, calling_line, user_line
from nnjax._kernel import machine
from nnjax._kernel.call import call_kernel
from nnjax._kernel.loop import Loop, definition
from nnjax._kernel.step import Unsupported

Implementation = Literal["auto", "scan", "kernel"]

_chosen = jax.make_user_context(default_value="auto")


def implementation(name: Implementation) -> contextlib.AbstractContextManager[None]:
    """A context that chooses how the sequence operators traced inside it run.

    The choice is part of jit's cache key, and holds for the operators' derivatives too.

    Args:
        name: `"auto"`, the default, takes the compiled CPU kernel where it can, and
            `lax.scan` elsewhere. `"scan"` always takes `lax.scan`. `"kernel"` takes the
            kernel, or raises a `NotImplementedError` that names the cause and its source line.
    """
    checks.choice("implementation", name, get_args(Implementation))
    return _chosen(name)


def new_loop(*, masked: bool, reverse: bool, time_major: bool) -> Loop:
    """A loop with the implementation that is in force."""
    caller = calling_line() if _chosen.value == "kernel" else None
    return Loop(
        masked=masked,
        reverse=reverse,
        time_major=time_major,
        implementation=_chosen.value,
        caller=caller,
    )


def refuse_or_fall_back(loop: Loop, cause: str, source: Source = ()) -> None:
    """To be called where the kernel cannot run. It returns only if the scan may."""
    if loop.implementation == "kernel":
        line = user_line(source) or loop.caller
        raise NotImplementedError(
            f"The kernel cannot run this loop: {cause}{f' ({line})' if line else ''}. "
            'Under nnjax.implementation("auto") it runs as a lax.scan.'
        ) from None


def lower_elsewhere(ctx: Any, *operands: Any, body: Any, loop: Loop) -> Any:
    refuse_or_fall_back(loop, "the kernel is for CPUs only")
    return _lower(definition, ctx, operands, body, loop)


def lower_on_cpu(ctx: Any, *operands: Any, body: Any, loop: Loop) -> Any:
    if loop.implementation == "kernel" or (loop.implementation == "auto" and machine.is_tested()):
        try:
            check_module(ctx.module_context)
            return _lower(call_kernel, ctx, operands, body, loop)
        except Unsupported as reason:
            refuse_or_fall_back(loop, reason.cause, reason.source)
    return _lower(definition, ctx, operands, body, loop)


def _lower(f: Callable[..., Any], ctx: Any, operands: Any, body: Any, loop: Loop) -> Any:
    rule = mlir.lower_fun(lambda *a: f(body, loop, loop.split(a)), multiple_results=True)
    return rule(ctx, *operands)


def check_module(module: Any) -> None:
    if module.lowering_parameters.for_export:
        raise Unsupported("jax.export cannot store a kernel, which lives in this process only")
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        shards = math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        shards = axes.num_devices
    if shards > 1:
        raise Unsupported("XLA cannot split a kernel between devices, but jax.shard_map can")
