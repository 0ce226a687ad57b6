"""Compiles a traced step, with its loop over time, to machine code or C. It knows no cell.

`program` turns the step into a form that no back end owns. `cpu` and `gpu` render that as LLVM IR,
with the help of `llvm`, and `c` renders it as C.
"""
