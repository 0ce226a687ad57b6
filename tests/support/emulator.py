"""Runs a GPU kernel's LLVM IR on the CPU, with a fiber for each thread.

The order is chosen to expose races. A warp runs as far as it can before the next one starts, and
so does each block of a cluster. A read that lacks a barrier therefore sees poison or a stale value
in one of the two opposite orders.

Each `load` and `store` is checked for alignment and bounds, and raises `KernelError`. Guard pages
catch the accesses of intrinsics, and kill the process.

It differs from a GPU in that a shuffle also orders the warp's memory accesses, a send arrives at
once, and subnormals are flushed either in the whole module, float64 included, or not at all.
"""

import ctypes
import functools
import itertools
import mmap
import platform
import re
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llvmlite import binding

from nnjax._kernel.llvm.modules import parsed

WARP = 32
ALIGNMENT = 16  # bytes, of every buffer
GUARD = 2**16  # bytes on each side of a buffer, a multiple of any page size
STACK = 2**17 + 320  # bytes; not a power of two, or all the stacks would share a few cache sets
FRAME = 256  # bytes at the top of a new stack, from which @switch takes its registers

# The keys are those that emulator.ll gives to @require.
FAILURES = {
    1: "diverged from threads that wait at line {detail}",
    2: "made a misaligned access at {place}",
    3: "made a forbidden access at {place}",
    4: f"needs more than {STACK} bytes of stack",
    5: "needs an address in its shared memory, but has {place}",
    6: "used an inbox that is not open, at {place}",
    7: "expected bytes twice in one phase of the inbox at {place}",
    8: "waited for parity {detail}, which is neither 0 nor 1",
    9: "sent to rank {detail}, which is outside the cluster",
    10: "sent to the block of rank {detail}, which has ended",
}


class KernelError(Exception):
    """The kernel would fault, hang or be undefined on a GPU."""


def run(kernel, operands, results, *, backwards):
    """Runs a kernel, and returns NumPy arrays with the shapes and dtypes of `results`.

    `backwards` reverses the order of lanes, warps and blocks. It also puts each buffer against the
    guard page after it, and not the one before it.
    """
    if kernel.threads % WARP or not 0 < kernel.threads <= 1024:
        raise ValueError(f"a block has 1 to 32 whole warps, not {kernel.threads} threads")
    if not 1 <= kernel.cluster <= 8 or kernel.blocks % kernel.cluster:
        raise ValueError(f"{kernel.blocks} blocks do not form clusters of {kernel.cluster}")
    memory = _Memory(kernel, [np.asarray(a) for a in operands], results, at_end=backwards)
    with _lock:
        code = _compiled(kernel.text, len(operands) + len(results))
        cluster = _Cluster(kernel, code, memory, backwards)
        for first in range(0, kernel.blocks, kernel.cluster)[:: -1 if backwards else 1]:
            cluster.run(first)
    return [
        np.ndarray(result.shape, result.dtype, buffer.copy())
        for result, buffer in zip(results, memory.results, strict=True)
    ]


# The scheduler keeps its state in globals, and LLVM compiles for one thread at a time.
_lock = threading.Lock()
_libc = ctypes.CDLL(None)


def _structure(**fields):
    return np.dtype(list(fields.items()), align=True)


# emulator.ll describes these four.
_THREAD = _structure(
    stack="i8", watched="i8", parity="i4", line="i4", index="i8", warp="i8", block="i8", limit="i8"
)
_GROUP = _structure(
    parity="i4",
    arrived="i4",
    threads="i4",
    line="i4",
    first="i8",
    members="i8",
    index="i4",
    ended="i4",
    shared="i8",
    values=("i4", (2, WARP)),
)
_LAUNCH = _structure(
    failure="i4",
    line="i4",
    thread="i8",
    detail="i8",
    entry="i8",
    arguments="i8",
    cluster="i8",
    ranks="i8",
    arena="i8",
    arena_bytes="i8",
    buffers="i8",
    shared_bytes="i8",
)
_BUFFER = _structure(start="i8", load_end="i8", store_end="i8", owner="i8")
_PAGE = 4096  # bytes of the arena that one _BUFFER describes


def _addresses(array):
    """Returns the address of each element of a vector."""
    return array.ctypes.data + array.itemsize * np.arange(len(array))


def _mapped(size):
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # most of a stack is never touched
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _protect(pages, access):
    assert (
        _libc.mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), access) == 0
    )


class _Memory:
    """An arena with the operands, the results and one cluster's shared memory, between guards."""

    def __init__(self, kernel, operands, results, at_end):
        sizes = {f"operand {i}": a.nbytes for i, a in enumerate(operands)}
        for i, result in enumerate(results):
            sizes[f"result {i}"] = int(np.prod(result.shape)) * np.dtype(result.dtype).itemsize
        for rank in range(kernel.cluster):
            sizes[f"rank {rank}'s shared memory"] = kernel.shared_bytes
        spans = [size + -size % GUARD + 2 * GUARD for size in sizes.values()]
        self.arena = _mapped(sum(spans))
        self.names = list(sizes)
        self.owners = np.repeat(np.arange(len(spans)), np.array(spans) // _PAGE)  # of each page
        self.bounds = np.zeros(len(spans), _BUFFER)
        _protect(self.arena, 0)
        buffers, regions = [], np.split(self.arena, np.cumsum(spans)[:-1])
        for i, (size, region) in enumerate(zip(sizes.values(), regions, strict=True)):
            inside = region[GUARD:-GUARD]
            offset = (inside.size - size) // ALIGNMENT * ALIGNMENT if at_end else 0
            start, writable = region.ctypes.data + GUARD + offset, i >= len(operands)
            self.bounds[i] = start, start + size, start + size * writable, 0
            buffers.append(inside[offset : offset + size])
            if size:
                _protect(inside, mmap.PROT_READ | mmap.PROT_WRITE)
                buffers[i][:] = 0xFF if writable else np.frombuffer(operands[i].tobytes(), np.uint8)
                if not writable:
                    _protect(inside, mmap.PROT_READ)
        self.results = buffers[len(operands) : -kernel.cluster]
        self.shared = buffers[-kernel.cluster :]

    def place(self, address):
        offset = address - self.arena.ctypes.data
        if not 0 <= offset < self.arena.size:
            return f"address {address:#x}"
        i = self.owners[offset // _PAGE]
        start, end, *_ = self.bounds[i].item()
        return f"byte {address - start} of {self.names[i]} ({end - start} bytes)"


class _Cluster:
    """The scheduler's structures, which each cluster of the grid uses in turn."""

    def __init__(self, kernel, code, memory, backwards):
        self.kernel, self.memory = kernel, memory
        order = slice(None, None, -1 if backwards else 1)
        count = kernel.cluster * kernel.threads
        self.ranks = np.arange(kernel.cluster)[order]
        self.threads = threads = np.zeros(count, _THREAD)
        self.groups = np.zeros(1 + kernel.cluster + count // WARP, _GROUP)
        cluster, self.blocks, warps = np.split(self.groups, [1, 1 + kernel.cluster])
        for groups, members in (cluster, self.blocks), (self.blocks, warps), (warps, threads):
            groups["threads"] = count // len(groups)
            groups["members"] = each = len(members) // len(groups)
            groups["first"] = _addresses(members)[::each]
        self.blocks["shared"] = memory.bounds["start"][-kernel.cluster :][order]

        # A frame that overflows the first stack lands in the spare ones below it.
        spare = 8
        self.stacks = (
            _mapped((spare + count) * STACK).view(np.int64).reshape(-1, STACK // 8)[spare:]
        )
        threads["limit"] = self.stacks.ctypes.data + STACK * np.arange(count)
        threads["stack"] = threads["limit"] + STACK - FRAME
        threads["index"] = np.tile(np.arange(kernel.threads)[order], kernel.cluster)
        threads["warp"] = np.repeat(_addresses(warps), WARP)
        threads["block"] = np.repeat(_addresses(self.blocks), kernel.threads)
        threads["watched"], threads["parity"] = threads["warp"], 1  # ready to run
        self.fresh = threads.copy(), self.groups.copy()

        self.by_rank = _addresses(self.blocks)[order].copy()
        memory.bounds["owner"][-kernel.cluster :] = self.by_rank
        self.pages = memory.bounds[memory.owners]
        self.arguments = memory.bounds["start"].copy()
        self.launch = np.zeros((), _LAUNCH)
        for field, value in {
            "entry": code["enter"],
            "arguments": self.arguments.ctypes.data,
            "cluster": cluster.ctypes.data,
            "ranks": self.by_rank.ctypes.data,
            "arena": memory.arena.ctypes.data,
            "arena_bytes": memory.arena.size,
            "buffers": self.pages.ctypes.data,
            "shared_bytes": kernel.shared_bytes,
        }.items():
            self.launch[field] = value
        self.flushes = bool(_FLUSHING.search(kernel.text))

    def run(self, first_block):
        cpu, runtime = _cpu(), _runtime()
        self.threads[:], self.groups[:] = self.fresh
        self.blocks["index"] = first_block + self.ranks
        self.stacks[:, (cpu.return_address - FRAME) // 8] = runtime["fiber"]
        for shared in self.memory.shared:
            shared[:] = 0xFF
        run_cluster = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(runtime["run_cluster"])
        run_cluster(self.launch.ctypes.data, cpu.flush_bits, cpu.flush_bits * self.flushes)
        if self.launch["failure"]:
            raise KernelError(self._failure())
        if self.threads["line"].any():
            raise KernelError(self._deadlock())

    def _line(self, number):
        return f"line {number}: {self.kernel.text.splitlines()[number - 1].strip()}"

    def _failure(self):
        failure, line, thread, detail, *_ = self.launch.item()
        i = (thread - self.threads.ctypes.data) // _THREAD.itemsize
        block = self.blocks["index"][i // self.kernel.threads]
        what = FAILURES[failure].format(detail=detail, place=self.memory.place(detail))
        return f"thread {self.threads['index'][i]} of block {block} {what}\n  {self._line(line)}"

    def _deadlock(self):
        report = ["deadlock: no thread can run"]
        by_block = self.threads.reshape(self.kernel.cluster, -1)
        for block, threads in zip(self.blocks["index"], by_block, strict=True):
            for line in np.unique(threads["line"]):
                there = threads["index"][threads["line"] == line]
                what = f"wait at {self._line(line)}" if line else "have ended"
                report.append(f"block {block}: {there.size} threads, from {there.min()}, {what}")
        return "\n  ".join(report)


class _Cpu(NamedTuple):
    """One architecture's assembly for switching fibers and float modes, which IR cannot express."""

    switch: list[str]  # (ptr where to save the stack pointer, ptr the stack pointer to resume)
    float_mode: list[str]
    set_float_mode: list[str]
    return_address: int  # its offset in the frame that `switch` saves
    flush_bits: int  # the bits of the float mode that flush subnormals


_X86_SAVED = ["rbp", "rbx", "r12", "r13", "r14", "r15"]
_X86 = _Cpu(
    switch=[
        *(f"pushq %{register}" for register in _X86_SAVED),
        "movq %rsp, (%rdi)",
        "movq %rsi, %rsp",
        *(f"popq %{register}" for register in reversed(_X86_SAVED)),
        # A `ret` to another stack's caller would always be mispredicted.
        "popq %rax",
        "jmpq *%rax",
    ],
    float_mode=["stmxcsr -4(%rsp)", "movl -4(%rsp), %eax", "retq"],
    set_float_mode=["movl %edi, -4(%rsp)", "ldmxcsr -4(%rsp)", "retq"],
    return_address=48,
    flush_bits=0x8040,
)
_ARM_SAVED = [f"x{i}, x{i + 1}" for i in range(19, 31, 2)]
_ARM_SAVED += [f"d{i}, d{i + 1}" for i in range(8, 16, 2)]
_ARM = _Cpu(
    switch=[
        "sub sp, sp, #160",
        *(f"stp {pair}, [sp, #{16 * i}]" for i, pair in enumerate(_ARM_SAVED)),
        "mov x2, sp",
        "str x2, [x0]",
        "mov sp, x1",
        *(f"ldp {pair}, [sp, #{16 * i}]" for i, pair in enumerate(_ARM_SAVED)),
        "add sp, sp, #160",
        "ret",
    ],
    float_mode=["mrs x0, fpcr", "ret"],
    set_float_mode=["msr fpcr, x0", "ret"],
    return_address=88,
    flush_bits=1 << 24,
)


def _cpu():
    return {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}[platform.machine()]


def _runtime_text(cpu):
    text = Path(__file__).with_suffix(".ll").read_text()
    for header, instructions in {
        "void @switch(ptr %save, ptr %resume)": cpu.switch,
        "i64 @float_mode()": cpu.float_mode,
        "void @set_float_mode(i64 %mode)": cpu.set_float_mode,
    }.items():
        body = r"\0A".join(instructions)
        text += f'define {header} naked noinline {{\ncall void asm sideeffect "{body}", ""()\n'
        text += "unreachable\n}\n"
    return text


_FLUSHING = re.compile(
    r'"denormal-fp-math(-f32)?"="preserve-sign|denormal_fpenv\([^)]*preservesign'
)
_CALL = re.compile(r"(@gpu\.\w+\()(\s*\))?")
_TYPE = r"(?P<type><[^>]*>|\w+)"
_POINTER = r",\s*ptr (?P<pointer>[%@][\w.]+)(?:,\s*align (?P<align>\d+))?"
_LOAD = re.compile(rf"\s*%[\w.]+ = load (?:volatile )?{_TYPE}{_POINTER}")
_STORE = re.compile(rf"\s*store (?:volatile )?{_TYPE} .*{_POINTER}")


def _instrumented(text):
    """Adds a check before each load and store, and passes its line number to each @gpu call."""
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if access := _LOAD.match(line) or _STORE.match(line):
            kind = access["type"]
            size = f"ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)"
            natural = (
                f"ptrtoint (ptr getelementptr ({{i8, {kind}}}, ptr null, i32 0, i32 1) to i64)"
            )
            line = (
                f"call void @check_access(i32 {number}, ptr {access['pointer']}, i64 {size}, "
                f"i64 {access['align'] or natural}, i64 {1 if access.re is _LOAD else 2}) {line}"
            )
        elif call := _CALL.search(line):
            rest = ")" if call[2] else ", "
            line = f"{line[: call.end(1)]}i32 {number}{rest}{line[call.end() :]}"
        lines.append(line)
    return "\n".join(lines)


@functools.lru_cache(maxsize=32)
def _compiled(text, pointers):
    """Compiles a kernel for the CPU. The library's code is freed when the cache drops it."""
    arguments = ", ".join(f"ptr %p{i}" for i in range(pointers))
    lines = [_instrumented(text), "define void @enter(ptr %arguments) {"]
    for i in range(pointers):
        lines.append(f"%at{i} = getelementptr ptr, ptr %arguments, i64 {i}")
        lines.append(f"%p{i} = load ptr, ptr %at{i}")
    lines += [f"call void @block({arguments})", "ret void", "}"]
    exported = r"^define (\w+ @(?:gpu\.\w+|check_access)\(.*\))"
    lines += [f"declare {h}" for h in re.findall(exported, _runtime_text(_cpu()), re.MULTILINE)]
    _runtime()
    builder = _library("\n".join(lines), level=0).add_jit_library("runtime")
    return builder.export_symbol("enter").link(_linker(), f"kernel{next(_numbers)}")


_numbers = itertools.count()


@functools.cache
def _runtime():
    builder = _library(_runtime_text(_cpu()), level=2)
    return builder.export_symbol("run_cluster").export_symbol("fiber").link(_linker(), "runtime")


def _library(text, level):
    target = _target(level)
    with parsed(text, target) as module:
        passes = binding.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(target, options))
        code = target.emit_object(module)
    return binding.JITLibraryBuilder().add_object_img(code).add_current_process()


@functools.cache
def _target(level):
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
        opt=level,
        reloc="pic",
        codemodel="small",
    )


@functools.cache
def _linker():
    return binding.create_lljit_compiler(use_jit_link=True)
