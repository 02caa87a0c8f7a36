"""Reverse-mode autograd. Start with `nodes.py`, `kernels.py` and `engine.py`, in that order."""
