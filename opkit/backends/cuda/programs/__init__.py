"""Whole CUDA programs: host code runs as a process, and its kernels on the simulator."""
