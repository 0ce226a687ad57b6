"""Choosing what runs a loop, the kernel or the scan that defines it, and lowering it so.

An `Obstacle` is a reason why the kernel cannot be used. Under `"kernel"` the obstacles become an
error, and otherwise the loop runs as the scan, and `explain` reports them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
from jax import Array
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import mlir

from nnjax._base.implementation import current_implementation
from nnjax._base.source import calling_line
from nnjax._jaxpr.equations import holds
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._kernel.cpu import machine
from nnjax._kernel.gpu import device
from nnjax._kernel.program.support import Obstacle, Unsupported
from nnjax._loop import on_cpu, on_gpu
from nnjax._loop.definition import (
    definition_in_chunks,
    definition_on_accelerator,
    differentiable_definition,
)
from nnjax._loop.loop import Loop, Operands, Run
from nnjax._loop.marks import Fallback, mark_p, marked
from nnjax._loop.outcomes import Outcome, is_explaining, reasons, record, recording
from nnjax._loop.plain_types import with_plain_types, x64_for_loop

# An operand or a result of a lowering rule. `mlir.Value` is generic only to the type checker.
_Value: TypeAlias = "mlir.Value[Any]"


def new_loop(*, masked: bool, reverse: bool, time_major: bool) -> Loop:
    """Returns a `Loop` with the current `nnjax.implementation`, and no operands counted yet."""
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
    """Whether `implementation` asks for a kernel. "auto" does so only on tested hardware."""
    return is_tested if implementation == "auto" else implementation != "scan"


def fall_back(*obstacles: Obstacle) -> Run:
    """Returns a `Run` for a loop that these obstacles keep from being a `row_scan`.

    It runs the loop as a plain `lax.scan`, for JAX to transform, or raises if the kernel is
    demanded. The step's own obstacles, such as its side effects, need not be given.
    """

    def run(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
        types = [*map(jax.typeof, operands.flat())]

        def outcome(platform: str, module: mlir.ModuleContext | None) -> Outcome:
            found = _obstacles_around(platform, module, loop)
            if loop.implementation != "scan":
                found += [*obstacles, *_obstacles_inside(platform, body, loop, types)]
            return Outcome(None, found or [Obstacle("the step has side effects")])

        if is_explaining():
            with_marks = marked(body, loop, operands.mask, outcome)
            return differentiable_definition(with_marks, loop, operands)
        if loop.implementation == "kernel":
            platform = jax.default_backend()
            _refuse(loop, outcome(platform if platform in ("cpu", "gpu") else "", None).obstacles)
        return differentiable_definition(body, loop, operands)

    return run


def lower_on_cpu(
    ctx: mlir.LoweringRuleContext, *operands: _Value, body: Jaxpr, loop: Loop
) -> Sequence[_Value]:
    return _lower_either("cpu", definition_in_chunks, ctx, operands, body, loop)


def lower_on_gpu(
    ctx: mlir.LoweringRuleContext, *operands: _Value, body: Jaxpr, loop: Loop
) -> Sequence[_Value]:
    scan = definition_on_accelerator
    with contextlib.suppress(Unsupported):
        if not ctx.module_context.lowering_parameters.for_export:  # it may run on another GPU
            scan = functools.partial(scan, room=device.current().allowance // 2)
    return _lower_either("gpu", scan, ctx, operands, body, loop)


def lower_elsewhere(
    ctx: mlir.LoweringRuleContext, *operands: _Value, body: Jaxpr, loop: Loop
) -> Sequence[_Value]:
    return _lower_either("", definition_on_accelerator, ctx, operands, body, loop)


def offer_kernel(primitive: Primitive, call: Callable[..., Array]) -> None:
    """Registers a CPU lowering that runs `call(*operands)` in place of a primitive's definition.

    The definition is still used if no kernel is wanted or possible, or if `call` raises
    `Unsupported`. The primitive must have a parameter `implementation`: the choice in force when it
    was traced.
    """

    def lower(ctx: mlir.LoweringRuleContext, *operands: _Value, **params: Any) -> Sequence[_Value]:
        is_wanted = tries_kernel(params["implementation"], is_tested("cpu"))
        if is_wanted and not _obstacles_of_module(ctx.module_context):
            with contextlib.suppress(Unsupported):
                return mlir.lower_fun(call, multiple_results=False)(ctx, *operands)
        rule = mlir.lower_fun(DEFINITIONS[primitive.name], multiple_results=False)
        return rule(ctx, *operands, **params)

    mlir.register_lowering(primitive, lower, platform="cpu")


def _lower_either(
    platform: str,
    scan: Run,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[_Value],
    body: Jaxpr,
    loop: Loop,
) -> Sequence[_Value]:
    """Lowers a loop as the platform's kernel if it can, and otherwise as `scan`.

    `platform` is "cpu", "gpu", or "" for a platform that has no kernel.
    """

    def lower(f: Run) -> Sequence[_Value]:
        def run(*operands: Array) -> list[Array]:
            return f(body, loop, loop.split(operands))

        if is_explaining() and holds(body.eqns, {"row_scan", mark_p.name}):
            outcome.jaxpr = jax.make_jaxpr(run)(*ctx.avals_in).jaxpr
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)

    with recording(body, loop, ctx.avals_in) as outcome:
        outcome.obstacles = _obstacles_around(platform, ctx.module_context, loop)
        if not outcome.obstacles:
            try:
                results = lower(_kernel(platform))
            except Unsupported as reason:
                outcome.obstacles = [*reason.obstacles]
            else:
                outcome.kernel = platform
                return results
        elif loop.implementation == "kernel" or (is_explaining() and loop.implementation != "scan"):
            outcome.obstacles += _obstacles_inside(platform, body, loop, ctx.avals_in)
        if loop.implementation == "kernel" and not is_explaining():
            _refuse(loop, outcome.obstacles)
        outcome.chunk = None
        with x64_for_loop(body):
            return lower(scan)


def _kernel(platform: str) -> Run:
    return with_plain_types(on_cpu.call_kernel if platform == "cpu" else on_gpu.call_kernel)


def _obstacles_around(
    platform: str, module: mlir.ModuleContext | None, loop: Loop
) -> list[Obstacle]:
    """Returns the obstacles that do not depend on the step. `module` is None before lowering."""
    if loop.implementation == "scan":
        return [Obstacle('the implementation is "scan"')]
    if not platform:
        return [Obstacle("it is only for CPUs and NVIDIA GPUs")]
    found = [] if module is None else _obstacles_of_module(module)
    if not tries_kernel(loop.implementation, is_tested(platform)):
        found.append(Obstacle('it is untested on this hardware, so only "experimental" takes it'))
    return found


def _obstacles_of_module(module: mlir.ModuleContext) -> list[Obstacle]:
    if module.lowering_parameters.for_export:
        return [Obstacle("jax.export cannot store a kernel, which lives in this process only")]
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        shards = math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        shards = axes.num_devices
    if shards > 1:
        return [Obstacle("XLA cannot split a kernel between devices, but jax.shard_map can")]
    return []


def _obstacles_inside(
    platform: str, body: Jaxpr, loop: Loop, types: Sequence[Any]
) -> list[Obstacle]:
    """Returns the step's own obstacles, by tracing the kernel for a loop that will not use it.

    A report can then list all the obstacles at once, and not only the first.
    """
    sizes = (size for aval in types for size in aval.shape)
    if not platform or any(map(jax.export.is_symbolic_dim, sizes)):
        return []
    try:
        jax.make_jaxpr(lambda *a: _kernel(platform)(body, loop, loop.split(a)))(*types)
    except Unsupported as reason:
        return [*reason.obstacles]
    return []


def _refuse(loop: Loop, obstacles: Iterable[Obstacle]) -> NoReturn:
    first, *others = found = reasons(obstacles)
    if others:
        listed = "".join(f"\n  - {reason}" for reason in found) + "\n"
    else:
        listed = f" {first._replace(line=first.line or loop.caller)}. "
    where = f" at {loop.caller}" if others and loop.caller else ""
    raise NotImplementedError(
        f"The kernel cannot run this loop{where}:{listed}"
        'Under nnjax.implementation("auto") it runs as a lax.scan.'
    ) from None


def _lower_mark(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    operand: _Value,
    *,
    fallback: Fallback,
    **_: object,
) -> Sequence[_Value]:
    """Lowers a mark as the identity, and records the outcome of the loop that it is in."""
    record(fallback, lambda: fallback.outcome(platform, ctx.module_context))
    return [operand]


mlir.register_lowering(mark_p, functools.partial(_lower_mark, ""))
mlir.register_lowering(mark_p, functools.partial(_lower_mark, "cpu"), platform="cpu")
mlir.register_lowering(mark_p, functools.partial(_lower_mark, "gpu"), platform="cuda")
