"""Autograd, autocast and dispatch modes, each of which is a set of kernels on dispatch keys."""
