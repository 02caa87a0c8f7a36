"""Operators that read or write where a tensor of indices or a mask says."""
