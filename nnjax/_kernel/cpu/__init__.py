"""The back end for CPUs: a schedule, a renderer of LLVM IR, and the FFI call."""
