"""Convolution and its gradients.

`windows` has the geometry of sliding windows, which pooling uses too. `cpu` launches the
optimized CPU kernels, convolution.cpp and winograd.cpp.
"""
