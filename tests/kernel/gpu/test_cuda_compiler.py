"""The helpers that compile for a GPU with none at hand."""

import json
import subprocess
import sys
from types import SimpleNamespace

import cuda_compiler
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_compiler import assemble, compiled, kernels_in, launches_in_loops, lowered

each_chip = pytest.mark.parametrize("chip", cuda_compiler.CHIPS)


def ptx(values=1, directive="", target="sm_80"):
    """A kernel that holds some values in registers at once."""
    loads = [f"ld.volatile.global.f32 %f{i}, [%in+{4 * i}];" for i in range(values)]
    stores = [f"st.volatile.global.f32 [%out+{4 * i}], %f{i};" for i in range(values)]
    body = "\n\t".join(loads + stores)
    return f""".version 8.0
.target {target}
.address_size 64
// Both kinds of module escape "quotes" and \\backslashes.
.visible .entry copy(.param .u64 p0, .param .u64 p1) {directive} {{
\t.reg .u64 %in, %out;
\t.reg .f32 %f<{values}>;
\tld.param.u64 %in, [p0];
\tld.param.u64 %out, [p1];
\t{body}
\tret;
}}
"""


def launch(text, x):
    config = {"name": "copy", "kernel_type": "ptx", "kernel_data": text, "shared_mem_bytes": 0}
    config |= {f"{level}_{axis}": 1 for level in ("grid", "block") for axis in "xyz"}
    attributes = ", ".join(f"{name} = {json.dumps(value)}" for name, value in config.items())
    return jax.ffi.ffi_call(
        cuda_compiler.PTX_CALL,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        custom_call_api_version=2,
        legacy_backend_config=f"{{{attributes}}}",
    )(x)


@cuda_compiler.required
@each_chip
def test_a_scan_launches_kernels_at_each_step(chip):
    def f(w, xs):
        return jax.lax.scan(lambda h, x: (jnp.sin(h @ w + x), h), xs[0], xs)

    module = compiled(f, [np.zeros((128, 128), "f4"), np.zeros((100, 16, 128), "f4")], chip)
    (launches,) = launches_in_loops(module)
    assert 3 <= launches <= 5  # at least the product, the sine and the counter
    assert kernels_in(module) == []
    (device,) = cuda_compiler.devices(chip)
    assert chip in device.device_kind


@cuda_compiler.required
@each_chip
def test_kernels_come_back_as_they_were_written(chip):
    def f(x):
        return launch(ptx(2), launch(ptx(1), x))

    arguments = [jax.ShapeDtypeStruct((2,), "f4")]
    module = compiled(f, arguments, chip)
    assert kernels_in(module) == kernels_in(lowered(f, arguments, chip)) == [ptx(1), ptx(2)]
    assert launches_in_loops(module) == []


@cuda_compiler.required
@each_chip
def test_ptxas_reports_registers_and_spills(chip):
    registers, spilled, stack = assemble(ptx(64), chip)
    assert (registers >= 64, spilled, stack) == (True, 0, 0)
    registers, spilled, stack = assemble(ptx(64, ".maxnreg 32"), chip)
    assert registers <= 32
    assert spilled >= stack >= 4 * 32


@cuda_compiler.required
def test_ptxas_refuses_a_kernel_for_a_later_chip():
    with pytest.raises(ValueError, match="refused the kernel for the A100"):
        assemble(ptx(target="sm_90"), "A100")


@pytest.mark.thorough
@cuda_compiler.required
def test_the_plugin_is_silent_in_a_child_process():
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU's libraries write logs of their own")
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stderr == ""


def test_launches_are_counted_through_calls_and_branches():
    text = """
%fused (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %sine = f32[] sine(%p)
}
%one (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %a = f32[] fusion(%p), kind=kLoop, calls=%fused
}
%command_buffer (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %a = (f32[], /*index=1*/s8[4]{0}) custom-call(%p), custom_call_target="__cublas$gemm"
  %b = f32[] get-tuple-element(%a), index=0
  %c = ((f32[]), f32[]) fusion-start(%b), kind=kLoop, calls=%fused
  %d = f32[] fusion-done(%c)
  ROOT %e = f32[] call(%d), to_apply=%one
}
%outer (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %a = f32[] conditional(%p, %p, %p), branch_computations={%one, %command_buffer}
  %b = f32[] while(%a), condition=%one, body=%one
  %c = f32[] copy(%b), metadata={op_name="jit(f)/while(x)"}
  ROOT %d = f32[] call(%c), to_apply=%command_buffer
}
ENTRY %main (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %a = f32[] while(%p), condition=%one, body=%outer, backend_config={"known_trip_count":{}}
}
"""
    assert launches_in_loops(SimpleNamespace(as_text=lambda: text)) == [2, 7]
