"""Reductions: sum, mean, prod, any, min, max and variance, and also cumsum, topk and cdist.

The optimized kernels are operations for one of two loops: reduce.h on the CPU, which `cpu`
launches, and kernels/cuda/reduce.cuh on a GPU.
"""
