"""The adapter that lets the checks run on a PyTorch operator. It is imported only to check one.

The checks work on opkit's tensors. `op_info.py` copies those into PyTorch's, with the same strides
and offsets, makes the call, and copies back what the call did. Start with `runner.py`.
"""
