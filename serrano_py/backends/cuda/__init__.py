"""Kernels as CUDA C, products by cuBLAS, and the streams that run them."""
