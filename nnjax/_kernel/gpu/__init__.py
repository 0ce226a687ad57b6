"""A program as one persistent kernel for an NVIDIA GPU."""
