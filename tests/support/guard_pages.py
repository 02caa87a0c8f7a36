"""Tensors that a kernel cannot overrun without crashing."""

import ctypes
import mmap

import numpy as np

import opkit as ok


def before_a_guard_page(array):
    """A copy whose last byte is followed by memory that may be neither read nor written."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return ok.from_numpy(copy)
