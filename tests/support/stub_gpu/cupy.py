"""A stand-in for CuPy on a tiny T4 with no cuBLAS. Put this folder on a new process's path.

Its memory is the host's. NVRTC compiles each kernel for real, and the simulator then runs the
source on the raw addresses that were passed. So it exercises opkit's side of every call to CuPy,
and shows nothing about a GPU.

STUB_GPU_BREAKS names a kernel that makes an illegal access, after which every launch fails.
STUB_GPU_DRIVER is the driver's version of CUDA.
"""

import contextlib
import ctypes
import os
import weakref
from types import SimpleNamespace

import numpy as np
from numpy import allclose, exp, maximum, sqrt  # noqa: F401

import opkit as ok
from opkit.backends.cuda import cards, nvrtc
from opkit.backends.cuda.devices import Launch, Pointer, driver

_allocations = weakref.WeakValueDictionary()  # by address
_sources = {}  # by cubin
_state = SimpleNamespace(is_broken=False, clock=0)


class CUDARuntimeError(RuntimeError):
    pass


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_device_async(self, src, size):
        ctypes.memmove(self.ptr, src.ptr, size)


class Device(contextlib.nullcontext):
    id, compute_capability, mem_info = 0, "75", (2**20, 2**30)
    attributes = {"MaxSharedMemoryPerBlockOptin": 2**16}  # noqa: RUF012


class ndarray(np.ndarray):
    device = Device()

    def __new__(cls, shape, dtype, memptr, strides=None):
        memory = (ctypes.c_char * memptr.mem.size).from_address(memptr.mem.ptr)
        memory.mem = memptr.mem
        return super().__new__(cls, shape, dtype, memory, memptr.ptr - memptr.mem.ptr, strides)

    @property
    def data(self):
        root = self
        while isinstance(root.base, np.ndarray):
            root = root.base
        if root.base is None:
            _allocations[root.ctypes.data] = root
            mem = UnownedMemory(root.ctypes.data, root.nbytes, root)
        else:
            mem = root.base.mem
        return MemoryPointer(mem, self.ctypes.data - mem.ptr)

    def get(self):
        return np.array(self)

    def set(self, arr):
        assert (type(arr), arr.shape, arr.dtype) == (np.ndarray, self.shape, self.dtype)
        self[...] = arr

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        return self

    def __matmul__(self, other):
        return cuda.cublas


def zeros(shape, dtype):
    return np.zeros(shape, dtype).view(ndarray)


empty = zeros


def from_dlpack(array):
    return array.__dlpack__()


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


class Module:
    def load(self, cubin):
        self._source, self._name = _sources[cubin]
        self._program = driver("sim").compile(self._source, self._name)
        self._variables = None  # until one is asked for, the simulator keeps them itself
        self._signature = np.frombuffer(self._program.signature, np.uint8)

    def get_global_var(self, name):
        if name == "opkit_signature":
            return self._signature.ctypes.data
        if self._variables is None:
            shared = driver("sim").new_variables()
            self._program = shared.compile(self._source, self._name)
            self._variables = {s: (p, p.buffer.read()) for s, p in shared._pointers.items()}
        return self._variables[f"@{name}"][1].ctypes.data

    def get_function(self, name):
        def launch(grid, block, args, shared_mem, enable_cooperative_groups):
            _state.is_broken |= self._name == os.environ.get("STUB_GPU_BREAKS")
            if _state.is_broken:
                raise CUDARuntimeError("cudaErrorIllegalAddress: an illegal memory access")
            usual = 48 * 1024 - self._program.static_shared_bytes
            if shared_mem > getattr(self._program, "max_dynamic_shared_bytes", usual):
                raise CUDARuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
            launch = Launch(grid, block, args, shared_mem, 60, False, enable_cooperative_groups)
            _simulate(self._program, launch, list((self._variables or {}).values()))

        launch.ptr = self._program
        return launch


def _simulate(program, launch, variables):
    sim, copies, args = driver("sim"), {}, launch.arguments

    def pointer(address):
        start = max(each for each in _allocations if each <= address)
        data = _allocations[start].ravel("K").view(np.uint8).view(np.ndarray)
        if start not in copies:
            copies[start] = data, sim.allocate(len(data))
            sim.write(copies[start][1], data)
        before = address - start  # the view below spans all of the allocation
        whole = ok.TensorDescriptor("uint8", (before + 1, len(data) - before), strides=(-1, 1))
        return Pointer(copies[start][1], before, whole, "an argument", False)

    arguments = [pointer(int(each)) if isinstance(each, np.uint64) else each for each in args]
    members = {}
    for i, each in enumerate(args):
        if isinstance(each, np.ndarray) and each.dtype.kind == "V":  # a struct may hold addresses
            words = np.frombuffer(each.tobytes(), np.uint64, each.nbytes // 8).tolist()
            members |= {(i, 8 * j): pointer(w) for j, w in enumerate(words) if w in _allocations}
    for variable, data in variables:
        sim.write(variable.buffer, data)
        copies[id(data)] = data, variable.buffer
    arguments += [*members.values(), *(variable for variable, _ in variables)]
    extra = {"members": list(members), "variable_count": len(variables)}
    sim.launch(program, launch._replace(arguments=arguments, **extra))
    for data, buffer in copies.values():
        data[:] = sim.read(buffer)


class Event:
    def record(self):
        self._time = _state.clock = _state.clock + 1

    def synchronize(self):
        pass


def _start():
    """A cubin cannot be run here, so note the source of each."""
    compile_kernel = nvrtc.compile_kernel

    def noting(source, name, architecture, **options):
        binary = compile_kernel(source, name, architecture, **options)
        _sources[binary.code] = source, name
        return binary

    nvrtc.compile_kernel = noting
    cards.set_simulated_card("T4")
    return 1


class _Cuda(SimpleNamespace):
    @property
    def cublas(self):
        raise ImportError("libcublas.so.12: cannot open shared object file")


cuda = _Cuda(
    Device=Device,
    Event=Event,
    MemoryPointer=MemoryPointer,
    Module=Module,
    UnownedMemory=UnownedMemory,
    get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    get_elapsed_time=lambda start, end: end._time - start._time,
    memory=SimpleNamespace(OutOfMemoryError=MemoryError),
    driver=SimpleNamespace(
        CUDADriverError=CUDARuntimeError,
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK="most_threads",
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES="static_shared_bytes",
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="max_dynamic_shared_bytes",
        funcSetAttribute=setattr,
        funcGetAttribute=lambda attribute, program: getattr(program, attribute),
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: int(os.environ.get("STUB_GPU_DRIVER", 13)) * 1000,
        getDeviceCount=_start,
        getDeviceProperties=lambda device: {"name": b"Stub T4"},
        memcpy=lambda to, source, size, kind: ctypes.memmove(to, source, size),
        memcpyDeviceToHost=2,
    ),
)
