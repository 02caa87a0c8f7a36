"""Compiling and launching kernels. It knows no operator."""
