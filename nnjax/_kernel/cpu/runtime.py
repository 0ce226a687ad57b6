"""The XLA FFI handler around a kernel, which shares the kernel's blocks among XLA's threads.

The handler is LLVM IR too, so no C compiler is needed. It calls the generated function `BLOCK` once
for each block. Its first operand starts with the numbers of threads and of blocks, and its first
result is the scratch. For a loop over time, the operands are the `Sizes`, the mask, the order of
the rows, and then the program's own operands.
"""

import mmap
import sys
from string import Template
from typing import NamedTuple, TypeVar

from nnjax._kernel.cpu.machine import CACHE_LINE, Machine
from nnjax._kernel.llvm.ir import Index, Writer

# From jaxlib's xla/ffi/api/c_api.h. XLA supports an FFI version for at least twelve months.
FFI_VERSION = 0, 3
METADATA_EXTENSION = 1
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "Buffer.data": 24,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Error_Destroy_Args.error": 16,
    "ThreadPool_Schedule_Args.ctx": 16,
    "ThreadPool_Schedule_Args.task": 24,
    "ThreadPool_Schedule_Args.data": 32,
}


class Sizes(NamedTuple):
    """The sizes that a loop's kernel reads at run time, from an array of int32.

    The caller fills the fields with numbers. `read_sizes` fills them with the names of IR values.
    """

    threads: Index
    blocks: Index
    block: Index  # rows in each block
    rows: Index
    steps: Index
    first_step: Index  # the time at which the loop starts
    direction: Index  # 1 or -1
    step_stride: Index  # the strides of the time and batch axes, in rows
    row_stride: Index


_Fields = TypeVar("_Fields", bound=NamedTuple)


# The scratch starts with the *board*, through which the threads synchronize. It has a line of this
# many bytes for each thread, which the handler zeroes. That is two cache lines, since CPUs fetch
# them in pairs.
BOARD_LINE = 128
PANELS_CLAIMED, PANELS_DONE = 64, 72  # offsets of the two counters for packing, in the first line

_SPINS = 1024  # before a waiting thread starts to offer its core to others
_PAUSE = {
    "x86": "call void @llvm.x86.sse2.pause()",
    "arm": "call void @llvm.aarch64.hint(i32 1)",
}
_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14

# The function that the generator writes. `%thread` picks the part of the scratch to use.
BLOCK = "internal void @block(ptr %frame, i64 %thread, i64 %block)"


def operand(w: Writer, index: int) -> str:
    return _data(w, "CallFrame.args.args", index)


def result(w: Writer, index: int) -> str:
    return _data(w, "CallFrame.rets.rets", index)


def read_sizes(w: Writer, kind: type[_Fields]) -> _Fields:
    """Loads the first operand into a named tuple of i64 values, such as `Sizes`."""
    pointer = operand(w, 0)
    words = [w(f"load i32, ptr {w.at(pointer, (i, 4))}") for i in range(len(kind._fields))]
    return kind._make(w(f"sext i32 {word} to i64") for word in words)


def board(w: Writer) -> str:
    """Returns the address of the board, which is the first whole cache line of the scratch."""
    unaligned = w.at(result(w, 0), (CACHE_LINE - 1, 1))
    return w.call("ptr", "llvm.ptrmask.p0.i64", ("ptr", unaligned), ("i64", -CACHE_LINE))


def wait(w: Writer, pointer: str, comparison: str, other: Index, machine: Machine) -> str:
    """Spins until the i64 at `pointer` passes `icmp comparison` with `other`. Returns its value."""
    spins = w.slot("i64", 0)
    with w.repeat() as stop_if:
        value = w(f"load atomic i64, ptr {pointer} acquire, align 8")
        stop_if(w(f"icmp {comparison} i64 {value}, {other}"))
        w.do(_PAUSE[machine.architecture])
        spins.set(w.linear((spins.get(), 1), (1, 1)))
        with w.only_if(w(f"icmp sgt i64 {spins.get()}, {_SPINS}")):
            w("call i32 @sched_yield()")
    return value


def ask_for_huge_pages(w: Writer, pointer: str, size: Index) -> None:
    """Asks Linux to back a large result with huge pages, as NumPy does for its arrays.

    XLA gets large buffers fresh from the system at each call, and the faults for all their small
    pages can take as long as the loop itself.
    """
    if sys.platform == "linux":
        with w.only_if(w(f"icmp sge i64 {size}, {_HUGE_PAGE}")):
            page = w.call("ptr", "llvm.ptrmask.p0.i64", ("ptr", pointer), ("i64", -mmap.PAGESIZE))
            w.call("i32", "madvise", ("ptr", page), ("i64", size), ("i32", _MADV_HUGEPAGE))


def _data(w: Writer, field: str, index: int) -> str:
    """Returns the data pointer of one of the call frame's operands or results."""
    pointer = "%frame"
    for offset in OFFSETS[field], 8 * index, OFFSETS["Buffer.data"]:
        pointer = w(f"load ptr, ptr {w.at(pointer, (offset, 1))}")
    return pointer


class _Template(Template):
    idpattern = r"[\w.]+"


# The handler asks XLA's thread pool for helpers. The calling thread claims blocks like any helper,
# and waits only for blocks that a running thread has claimed, so a busy pool cannot deadlock it. A
# helper may start after the call has returned. It then finds no block, and touches nothing but the
# job, which is reference-counted.
TEXT = _Template("""
; the next block, blocks done, references, the next thread's number, all blocks, the call frame
%Job = type {i64, i64, i64, i64, i64, ptr}

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()

define internal void @work(ptr %job) nounwind {
  %done = getelementptr %Job, ptr %job, i32 0, i32 1
  %threads = getelementptr %Job, ptr %job, i32 0, i32 3
  %blocks.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %frame.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %thread = atomicrmw add ptr %threads, i64 1 monotonic
  %blocks = load i64, ptr %blocks.at
  %frame = load ptr, ptr %frame.at
  br label %claim
claim:
  %block = atomicrmw add ptr %job, i64 1 monotonic
  %any = icmp slt i64 %block, %blocks
  br i1 %any, label %run, label %end
run:
  call void @block(ptr %frame, i64 %thread, i64 %block)
  atomicrmw add ptr %done, i64 1 release
  br label %claim
end:
  ret void
}

define internal void @release(ptr %job) nounwind {
  %references = getelementptr %Job, ptr %job, i32 0, i32 2
  %before = atomicrmw sub ptr %references, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define internal void @help(ptr %job) nounwind {
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

define internal void @ask_for_help(ptr %frame, ptr %job) nounwind {
  %arguments = alloca [5 x i64]
  store [5 x i64] [i64 40, i64 0, i64 0, i64 0, i64 0], ptr %arguments
  %api.at = getelementptr i8, ptr %frame, i64 $CallFrame.api
  %api = load ptr, ptr %api.at
  %context.at = getelementptr i8, ptr %frame, i64 $CallFrame.ctx
  %context = load ptr, ptr %context.at
  %context.to = getelementptr i8, ptr %arguments, i64 $ThreadPool_Schedule_Args.ctx
  store ptr %context, ptr %context.to
  %task.to = getelementptr i8, ptr %arguments, i64 $ThreadPool_Schedule_Args.task
  store ptr @help, ptr %task.to
  %data.to = getelementptr i8, ptr %arguments, i64 $ThreadPool_Schedule_Args.data
  store ptr %job, ptr %data.to
  %schedule.at = getelementptr i8, ptr %api, i64 $Api.XLA_FFI_ThreadPool_Schedule
  %schedule = load ptr, ptr %schedule.at
  %error = call ptr %schedule(ptr %arguments)
  %scheduled = icmp eq ptr %error, null
  br i1 %scheduled, label %end, label %no_pool
no_pool:
  store i64 24, ptr %arguments
  %error.to = getelementptr i8, ptr %arguments, i64 $Error_Destroy_Args.error
  store ptr %error, ptr %error.to
  %destroy.at = getelementptr i8, ptr %api, i64 $Api.XLA_FFI_Error_Destroy
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %arguments)
  call void @release(ptr %job)
  br label %end
end:
  ret void
}

define internal void @execute(ptr %frame) nounwind {
entry:
  %local = alloca %Job
  %operands.at = getelementptr i8, ptr %frame, i64 $CallFrame.args.args
  %operands = load ptr, ptr %operands.at
  %buffer = load ptr, ptr %operands
  %sizes.at = getelementptr i8, ptr %buffer, i64 $Buffer.data
  %sizes = load ptr, ptr %sizes.at
  %threads.32 = load i32, ptr %sizes
  %threads = sext i32 %threads.32 to i64
  %blocks.at = getelementptr i32, ptr %sizes, i64 1
  %blocks.32 = load i32, ptr %blocks.at
  %blocks = sext i32 %blocks.32 to i64
  %counted = insertvalue %Job zeroinitializer, i64 %threads, 2
  %sized = insertvalue %Job %counted, i64 %blocks, 4
  %fresh = insertvalue %Job %sized, ptr %frame, 5
  %results.at = getelementptr i8, ptr %frame, i64 $CallFrame.rets.rets
  %results = load ptr, ptr %results.at
  %result = load ptr, ptr %results
  %scratch.at = getelementptr i8, ptr %result, i64 $Buffer.data
  %scratch = load ptr, ptr %scratch.at
  %lines = mul i64 %threads, $BOARD_LINE
  %board = add i64 %lines, $CACHE_LINE
  call void @llvm.memset.p0.i64(ptr %scratch, i8 0, i64 %board, i1 false)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %allocate, label %alone
allocate:
  %job = call ptr @malloc(i64 48)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %alone, label %share
alone:
  store %Job %fresh, ptr %local
  call void @work(ptr %local)
  ret void
share:
  store %Job %fresh, ptr %job
  br label %ask
ask:
  %asked = phi i64 [1, %share], [%next, %ask]
  call void @ask_for_help(ptr %frame, ptr %job)
  %next = add i64 %asked, 1
  %more = icmp slt i64 %next, %threads
  br i1 %more, label %ask, label %work
work:
  call void @work(ptr %job)
  %done.at = getelementptr %Job, ptr %job, i32 0, i32 1
  br label %check
check:
  %done = load atomic i64, ptr %done.at acquire, align 8
  %all = icmp eq i64 %done, %blocks
  br i1 %all, label %end, label %wait
wait:
  call i32 @sched_yield()
  br label %check
end:
  call void @release(ptr %job)
  ret void
}

define ptr @handler(ptr %frame) nounwind {
  %extension.at = getelementptr i8, ptr %frame, i64 $CallFrame.extension_start
  %extension = load ptr, ptr %extension.at
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %extended
extended:
  %type.at = getelementptr i8, ptr %extension, i64 $Metadata_Extension.extension_base.type
  %type = load i32, ptr %type.at
  %asked = icmp eq i32 %type, $METADATA_EXTENSION
  br i1 %asked, label %describe, label %execute
describe:
  %metadata.at = getelementptr i8, ptr %extension, i64 $Metadata_Extension.metadata
  %metadata = load ptr, ptr %metadata.at
  %major = getelementptr i8, ptr %metadata, i64 $Metadata.api_version.major_version
  store i32 $MAJOR, ptr %major
  %minor = getelementptr i8, ptr %metadata, i64 $Metadata.api_version.minor_version
  store i32 $MINOR, ptr %minor
  %traits = getelementptr i8, ptr %metadata, i64 $Metadata.traits
  store i32 0, ptr %traits
  ret ptr null
execute:
  call void @execute(ptr %frame)
  ret ptr null
}
""").substitute(
    OFFSETS,
    BOARD_LINE=BOARD_LINE,
    CACHE_LINE=CACHE_LINE,
    METADATA_EXTENSION=METADATA_EXTENSION,
    MAJOR=FFI_VERSION[0],
    MINOR=FFI_VERSION[1],
)
