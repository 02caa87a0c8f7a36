"""Reverse-mode autograd."""
