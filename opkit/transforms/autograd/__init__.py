"""Reverse-mode autograd. Read `nodes`, `kernels` and `engine` first; the rest serves those."""
