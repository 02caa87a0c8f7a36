"""Operators that return a view: a tensor with other lengths and strides over the same storage.

They move no data, so each is a rule over descriptors and has no kernel.
"""
