"""Writing LLVM IR, for any back end that compiles with LLVM."""
