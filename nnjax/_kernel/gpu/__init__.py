"""The back end for NVIDIA GPUs: a program as one persistent kernel, which runs all the steps.

Start with `call.py`. Block, warp, lane and cluster have their CUDA meanings, and a block's *rank*
is its number in its cluster. One block or cluster runs one row, or one *part* of a row (see
`parts.py`). `tiling.py` defines *turns* and *digits*, and `products.py` defines *quads*.
"""
