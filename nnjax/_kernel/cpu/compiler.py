"""From LLVM IR to a registered FFI target. llvmlite is imported only when one is needed."""

import ctypes
import functools
import hashlib
import sys
import threading
from typing import Any

import jax

from nnjax._kernel.cpu import windows
from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.llvm.modules import parsed
from nnjax._kernel.program.support import Unsupported

_ON_WINDOWS = sys.platform == "win32"

_lock = threading.Lock()
_handlers: dict[str, int] = {}
_refusals: dict[str, str] = {}


def register(kind: str, text: str, machine: Machine) -> str:
    """Compiles a module, unless an equal one has been. Returns the name of its target.

    The name depends only on the code and the CPU. A second process that finds an executable in
    JAX's persistent cache has lowered the function first, and so has registered that name.
    """
    content = "\n".join([machine.cpu, *sorted(machine.features), text])
    name = f"nnjax_{kind}_{hashlib.sha256(content.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in _handlers and name not in _refusals:
            try:
                _handlers[name] = _load(name, _compile(text, machine))
                _offer_to_xla(name, _handlers[name])
            except Unsupported as reason:
                _refusals[name] = reason.cause
    if name in _refusals:
        raise Unsupported(_refusals[name])
    return name


def _offer_to_xla(name: str, address: int) -> None:
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    except jax.errors.JaxRuntimeError as error:  # as when it no longer has our FFI version
        raise Unsupported(f"XLA refused it with {error}") from None


def _compile(text: str, machine: Machine) -> bytes:
    from llvmlite import binding

    target = _target(machine)
    with parsed(text, target) as module:
        # The generator has vectorized and unrolled, so a few passes do, and compile quickly.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        builder = binding.create_pass_builder(target, binding.create_pipeline_tuning_options())
        passes.run(module, builder)
        return target.emit_object(module)


def _load(name: str, code: bytes) -> int:
    from llvmlite import binding

    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    if _ON_WINDOWS:
        for symbol, address in windows.imports(code).items():
            builder.import_symbol(symbol, address)
    try:
        library = builder.export_symbol("handler").link(_linker(), name)
    except RuntimeError as error:  # as when the C library lacks a function
        raise Unsupported(f"LLVM could not link it: {error}") from None
    # XLA cannot forget a target, and a helper may still be queued at exit, so the code stays.
    library.detach()
    return library["handler"]


@functools.cache
def _target(machine: Machine) -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # A feature that the CPU's model has may be off, in a virtual machine for one.
    known = binding.get_host_cpu_features()
    features = ",".join(f"{'+' if name in machine.features else '-'}{name}" for name in known)
    triple, options = binding.get_process_triple(), {"reloc": "pic", "codemodel": "small"}
    if _ON_WINDOWS:
        # llvmlite has no JITLink there. With the older linker, sections and libraries may lie
        # over 2 GiB apart. The object is ELF, with the calling convention of Windows.
        triple, options = f"{triple}-elf", {"reloc": "static", "codemodel": "large"}
    return binding.Target.from_triple(triple).create_target_machine(
        machine.cpu, features, **options
    )


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    return binding.create_lljit_compiler(use_jit_link=not _ON_WINDOWS)
