"""Compiles LLVM IR and registers it as an FFI target. llvmlite is imported on first use."""

import ctypes
import functools
import hashlib
import sys
import threading
from typing import TYPE_CHECKING

import jax

from nnjax._kernel.cpu import windows
from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.llvm.modules import parsed
from nnjax._kernel.program.support import Unsupported

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT, TargetMachine

_ON_WINDOWS = sys.platform == "win32"

_lock = threading.Lock()
_handlers: dict[str, int] = {}
_refusals: dict[str, str] = {}


def register(kind: str, text: str, machine: Machine) -> str:
    """Compiles and registers a module, once for each text. Returns the name of its FFI target.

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
    except jax.errors.JaxRuntimeError as error:  # for example, if XLA has dropped our FFI version
        raise Unsupported(f"XLA refused it with {error}") from None


def _compile(text: str, machine: Machine) -> bytes:
    from llvmlite import binding

    target = _target(machine)
    with parsed(text, target) as module:
        # The generator has already vectorized and unrolled, so two cheap passes are enough.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        builder = binding.create_pass_builder(target, binding.create_pipeline_tuning_options())
        passes.run(module, builder)
        return target.emit_object(module)


def _load(name: str, code: bytes) -> int:
    """Links object code into this process, and returns the address of its FFI handler."""
    from llvmlite import binding

    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    if _ON_WINDOWS:
        for symbol, address in windows.imports(code).items():
            builder.import_symbol(symbol, address)
    try:
        library = builder.export_symbol("handler").link(_linker(), name)
    except RuntimeError as error:  # for example, if the C library lacks a function
        raise Unsupported(f"LLVM could not link it: {error}") from None
    # The code is never freed. XLA cannot unregister a target, and a helper's task may still be in
    # its thread pool's queue at exit.
    library.detach()
    return library["handler"]


@functools.cache
def _target(machine: Machine) -> "TargetMachine":
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # List every feature: one that the CPU's model implies may be off, as in a virtual machine.
    known = binding.get_host_cpu_features()
    features = ",".join(f"{'+' if name in machine.features else '-'}{name}" for name in known)
    triple = binding.get_process_triple()
    options = {"reloc": "pic", "codemodel": "small"}
    if _ON_WINDOWS:
        # llvmlite has no JITLink there. With the older linker, sections and libraries may lie
        # over 2 GiB apart. The object is ELF, with the calling convention of Windows.
        triple = f"{triple}-elf"
        options = {"reloc": "static", "codemodel": "large"}
    return binding.Target.from_triple(triple).create_target_machine(
        machine.cpu, features, **options
    )


@functools.cache
def _linker() -> "LLJIT":
    from llvmlite import binding

    return binding.create_lljit_compiler(use_jit_link=not _ON_WINDOWS)
