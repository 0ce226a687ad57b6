"""The back end for CPUs: it schedules a program, writes it as LLVM IR, and calls it by FFI.

Start with `call.py`. Three terms recur:

- A *block* is the set of rows that one thread takes through all the steps together.
- A *panel* is a strip of a weight matrix's columns, stored so that it is read straight through.
- A *tile* is the part of a result that is accumulated in vector registers at one time.

The *depth* of a product is its contracted axis.
"""
