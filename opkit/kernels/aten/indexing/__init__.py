"""Operators that read or write the elements that a tensor of indices or a mask selects.

These are gather and scatter, index_select and embedding, index and index_put, and the masked ones.
"""
