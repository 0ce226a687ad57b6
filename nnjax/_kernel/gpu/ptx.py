"""Compiles a kernel's LLVM IR to PTX, which NVIDIA's driver compiles when XLA loads it."""

import functools
import hashlib
import threading
from typing import TYPE_CHECKING

from nnjax._kernel.gpu.codegen import Kernel
from nnjax._kernel.llvm.ir import Writer
from nnjax._kernel.llvm.modules import parsed

if TYPE_CHECKING:
    from llvmlite.binding import TargetMachine

_lock = threading.Lock()

# The functions that synchronize threads, each with its inline PTX. LLVM has intrinsics for them,
# but their names change between its versions.
_WAITING = {
    "void @gpu.barrier()": "bar.sync 0;",
    "void @gpu.cluster_barrier()": "barrier.cluster.arrive; barrier.cluster.wait;",
    "void @gpu.open(ptr %a)": "mbarrier.init.shared::cta.b64 [$0], 1;",
    "void @gpu.expect(ptr %a, i32 %b)": "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    "void @gpu.wait(ptr %a, i32 %b)": (
        "{ .reg .pred done; again: "
        "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
        "@!done bra again; }"
    ),
    "void @gpu.send(ptr %a, i32 %b, ptr %c, i32 %d)": (
        "{ .reg .b32 place, inbox; "
        "mapa.shared::cluster.u32 place, $0, $3; mapa.shared::cluster.u32 inbox, $2, $3; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], $1, [inbox]; }"
    ),
}

_PRELUDE = """
@memory = external addrspace(3) global [0 x i8], align 16
define internal ptr @gpu.shared() alwaysinline {
  ret ptr addrspacecast (ptr addrspace(3) @memory to ptr)
}
define internal i32 @gpu.thread() alwaysinline {
  %r = call i32 @llvm.nvvm.read.ptx.sreg.tid.x(), !range !{i32 0, i32 THREADS}
  ret i32 %r
}
define internal i32 @gpu.block() alwaysinline {
  %r = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %r
}
define internal i32 @gpu.shuffle(i32 %value, i32 %mask) alwaysinline convergent {
  %r = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %value, i32 %mask, i32 31)
  ret i32 %r
}
define internal i32 @gpu.dot4(i32 %a, i32 %b, i32 %sum) alwaysinline {
  %r = call i32 @llvm.nvvm.idp4a.s.s(i32 %a, i32 %b, i32 %sum)
  ret i32 %r
}
define internal float @gpu.quotient(float %a, float %b) alwaysinline {
  %r = call float asm "div.full.ftz.f32 $0, $1, $2;", "=f,f,f"(float %a, float %b) #0
  ret float %r
}
attributes #0 = { memory(none) nounwind willreturn }
"""


@functools.lru_cache(256)
def compile_kernel(kernel: Kernel) -> tuple[str, str]:
    """Returns the name of the kernel's entry, and its PTX. Neither depends on `kernel.blocks`."""
    from llvmlite import binding

    content = repr(kernel._replace(blocks=0)).encode()
    name = f"nnjax_row_scan_{hashlib.sha256(content).hexdigest()[:16]}"
    w = Writer()
    pointers = ", ".join(f"ptr %p{i}" for i in range(kernel.pointers))
    w.do(f"call void @block({pointers})")
    text = "\n".join(
        [
            _PRELUDE.replace("THREADS", str(kernel.threads)),
            *(_as_function(header, code) for header, code in _WAITING.items()),
            kernel.text.replace("define void @block(", "define internal void @block("),
            w.function(f"ptx_kernel void @{name}({pointers})"),
        ]
    )
    with _lock, parsed(text, target := _target(has_clusters=kernel.cluster > 1)) as module:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = binding.create_pass_builder(target, options)
        builder.getModulePassManager().run(module, builder)
        code = target.emit_assembly(module)

    directives = f".reqntid {kernel.threads}\n.minnctapersm 1\n"
    if kernel.cluster > 1:
        directives += f".explicitcluster\n.reqnctapercluster {kernel.cluster}\n"
    body = code.index("\n{", code.index(f".entry {name}")) + 1
    return name, code[:body] + directives + code[body:]


def _as_function(header: str, code: str) -> str:
    """Wraps inline PTX in an LLVM function.

    Each pointer among its parameters is to shared memory, which PTX addresses with 32 bits.
    """
    w, words = Writer(), []
    for parameter in filter(None, header[header.index("(") + 1 : -1].split(", ")):
        kind, name = parameter.split()
        if kind == "ptr":
            shared = w(f"addrspacecast ptr {name} to ptr addrspace(3)")
            name = w(f"ptrtoint ptr addrspace(3) {shared} to i32")
        words.append(f"i32 {name}")
    constraints = "r," * len(words) + "~{memory}"
    w.do(f'call void asm sideeffect "{code}", "{constraints}"({", ".join(words)}) convergent')
    return w.function(f"internal {header} convergent", inlined=True)


@functools.cache
def _target(*, has_clusters: bool) -> "TargetMachine":
    """Returns the oldest target that will do. The driver compiles its PTX for any later GPU."""
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine("sm_90" if has_clusters else "sm_80", "+ptx81")
