"""Convolution and its gradients.

`windows` has the geometry of sliding windows, which pooling uses too. `cpu` chooses among the
optimized CPU kernels: convolution.cpp, winograd.cpp, and by way of `planar`, planar.cpp.
"""
