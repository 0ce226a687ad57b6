"""XLA's compiler for NVIDIA GPUs, and `ptxas`. Both come with the extra `cuda-compiler`.

Neither needs a GPU or a driver. XLA checks the attributes of a call to PTX, but not the PTX.
"""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies
from jax.extend.mlir import ir

PTX_CALL = "__gpu$xla.gpu.ptx"


class Chip(NamedTuple):
    name: str
    capability: int  # the major version
    cores: int
    fpus_per_core: int
    shared_bytes_per_core: int
    gigahertz: float
    l2_bytes: int
    memory_bytes: int
    bytes_per_second: int


# The figures are those of XLA's h100_sxm.txtpb and a100_sxm_80.txtpb.
CHIPS = {
    "H100": Chip(
        "NVIDIA H100 80GB HBM3", 9, 132, 128, 233472, 1.98, 52428800, 84942979072, 3352320000000
    ),
    "A100": Chip(
        "NVIDIA A100-SXM4-80GB", 8, 108, 64, 167936, 1.41, 41943040, 85100068864, 2039040000000
    ),
}
_DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ major: {chip.capability} }}
  core_count: {chip.cores}
  fpus_per_core: {chip.fpus_per_core}
  clock_rate_ghz: {chip.gigahertz}
  l2_cache_size: {chip.l2_bytes}
  device_memory_size: {chip.memory_bytes}
  memory_bandwidth: {chip.bytes_per_second}
  shared_memory_per_core: {chip.shared_bytes_per_core}
  shared_memory_per_block_optin: {shared_bytes_per_block}
  shared_memory_per_block: 49152
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "{chip.name}"
"""
# XLA's defaults, which quick_compile.py would otherwise override.
_OPTIONS = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


def _installed(package, pattern):
    """Returns the paths in a namespace package that match `pattern`, without importing it."""
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else []
    return [path for folder in folders for path in Path(folder).glob(pattern)]


_HAS_PLUGIN = bool(_installed("jax_plugins", "xla_cuda*"))
_PTXAS = next(iter(_installed("nvidia", "*/bin/ptxas")), None) or shutil.which("ptxas")

required = pytest.mark.skipif(
    not (_HAS_PLUGIN and _PTXAS),
    reason=f"needs the cuda-compiler extra, for {'ptxas' if _HAS_PLUGIN else 'the CUDA plugin'}",
)


def quiet_the_plugin():
    """Silences the CUDA plugin on a machine with no GPU, in this process and its children.

    Call it before JAX starts its backends. With no GPU, the plugin logs a traceback and stays
    unregistered, unless JAX is kept to the CPU. JAX also warns on import when the plugin is a
    release behind it.
    """
    if not _HAS_PLUGIN or any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"])):
        return
    if not jax.config.jax_platforms:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:JAX plugin jax_cuda"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


@functools.cache
def devices(chip, count=1):
    """Devices that JAX can compile for, but not run on."""
    jax.devices()  # registers the plugin
    figures = CHIPS[chip]
    # The driver reserves 1 KiB for each block.
    description = _DESCRIPTION.format(
        chip=figures, shared_bytes_per_block=figures.shared_bytes_per_core - 1024
    )
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


def lowered(f, arguments, chip):
    """Lowers `f(*arguments)` for one chip. Only the arguments' shapes and dtypes matter."""
    single = getattr(jax.sharding, "make_single_device_sharding", None)
    sharding = (single or jax.sharding.SingleDeviceSharding)(devices(chip)[0])
    placed = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding, weak_type=a.weak_type),
        jax.eval_shape(lambda *a: a, *arguments),
    )
    return jax.jit(f, out_shardings=sharding).lower(*placed)


def compiled(f, arguments, chip):
    return lowered(f, arguments, chip).compile(_OPTIONS)


_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.\-]+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%[\w.\-]+ = .*? ([a-z][\w\-]*)\((.*)", re.MULTILINE)
_NO_LAUNCH = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier"
    "|.*-done|(async|call|fusion)-update"
)


def launches_in_loops(compiled):
    """Counts, for each loop of the module, the kernels, copies and library calls of an iteration.

    The count includes what the body calls, such as a command buffer, and the costliest branch of a
    conditional. A loop inside another has its own entry, and adds nothing to the outer one's.
    """
    computations = {
        name: _INSTRUCTION.findall(body) for name, body in _COMPUTATION.findall(compiled.as_text())
    }

    def in_callees(attributes, rest):
        found = re.findall(rf"\b(?:{attributes})=(%[\w.\-]+|\{{[^}}]*\}})", rest)
        names = re.findall(r"%([\w.\-]+)", " ".join(found))
        return [sum(launches(*instruction) for instruction in computations[n]) for n in names]

    def launches(opcode, rest):
        if opcode in ("call", "call-start", "async-start"):
            return sum(in_callees("to_apply|calls", rest))
        if opcode == "conditional":
            return max(in_callees("branch_computations|true_computation|false_computation", rest))
        allocates = 'custom_call_target="AllocateBuffer"' in rest
        return 0 if opcode == "while" or allocates or _NO_LAUNCH.fullmatch(opcode) else 1

    # XLA does not evaluate the condition of a loop whose number of iterations it knows.
    return [
        sum(in_callees("body" if '"known_trip_count":{' in rest else "body|condition", rest))
        for instructions in computations.values()
        for opcode, rest in instructions
        if opcode == "while"
    ]


def kernels_in(module):
    """The PTX of each call to a kernel in a lowered or compiled module."""
    text, string = module.as_text(), r'"(?:[^"\\]|\\.)*"'
    with ir.Context():
        if isinstance(module, jax.stages.Lowered):
            pattern = rf"@{re.escape(PTX_CALL)}\(.*?backend_config = ({string})"
            configs = [ir.Attribute.parse(found).value for found in re.findall(pattern, text)]
        else:
            pattern = rf'custom_call_target="{re.escape(PTX_CALL)}".*?backend_config=({string}|.*)'
            configs = [
                found[1:-1].encode().decode("unicode_escape") if found[0] == '"' else found
                for found in re.findall(pattern, text)
            ]
        kernels = [re.search(rf"kernel_data = ({string})", config)[1] for config in configs]
        return [ir.Attribute.parse(kernel).value for kernel in kernels]


class Usage(NamedTuple):
    """The resources that one thread of a kernel uses."""

    registers: int
    spilled_bytes: int  # of stores and loads together
    stack_bytes: int


@functools.cache
def assemble(ptx, chip):
    """Runs `ptxas` and returns the `Usage`. Raises `ValueError` with its messages if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [_PTXAS, "--verbose", f"--gpu-name=sm_{CHIPS[chip].capability}0", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report = done.stdout + done.stderr
    if done.returncode:
        raise ValueError(f"ptxas refused the kernel for the {chip}:\n{report}")

    def numbers(unit):  # one for each function that was not inlined
        return [int(number) for number in re.findall(rf"(\d+) {unit}", report)]

    return Usage(
        max(numbers("registers")),
        sum(numbers("bytes spill")),
        max(numbers("bytes (?:stack frame|cumulative stack)")),
    )
