"""Operators that compute each element from the inputs' elements at the same index.

They need no kernel files: the CPU and CUDA loops are generated from each one's C expression.
"""
