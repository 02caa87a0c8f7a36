"""The driver of "cuda". A buffer is a flat CuPy array of bytes, from CuPy's memory pool.

Copies and launches go to CuPy's current stream, on the GPU that was current at the first use.
"""

import collections
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from opkit.backends.cuda import installation, nvrtc
from opkit.backends.cuda.devices import Launch, Pointer
from opkit.backends.cuda.kernel import MOST_SHARED_BYTES
from opkit.backends.faults import KernelFault
from opkit.backends.parameters import parameter_count, signature_size
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import Array
from opkit.core.errors import AllocationError, DeviceError, ErrorCode, UnsupportedError

_WITHOUT = "Without a GPU, use device='sim', which runs the same kernels."
_PTX_VARIABLE = re.compile(
    r"^(?:\.visible |\.weak )?\.(?:global|const) .*?\.[a-z]+(\d+) (\w+)(?:\[(\d+)\])?( = .*)?;",
    re.M,
)


class CuPyProgram(NamedTuple):
    function: Any  # it keeps its module loaded
    signature: bytes
    most_threads: int
    static_shared_bytes: int
    module: Any
    variables: tuple[tuple[Any, Any], ...] = ()  # a module's buffer, and this kernel's copy of it


class CuPyVariables:
    """Each kernel is compiled alone, since a template's arguments are known only when it is asked
    for. So each has a copy of the variables, which is filled before a launch and emptied after it.
    """

    def __init__(self, driver: "CuPyDriver") -> None:
        self._driver = driver
        self._pointers: dict[str, Pointer] = {}  # by symbol

    def pointers(self) -> list[Pointer]:
        return list(self._pointers.values())

    def compile(self, source: str, name: str) -> CuPyProgram:
        return self._load(source, name)[0]

    def find(self, source: str, probe: str) -> tuple[bytes, object] | None:
        program, ptx = self._load(source, probe)
        used = re.findall(r"\w+", ptx.partition(f".entry {probe}(")[2].partition("\n}")[0])
        found = [self._pointers[symbol] for symbol in used if symbol in self._pointers]
        return (program.signature, found[0].buffer) if found else None

    def _load(self, source: str, name: str) -> tuple[CuPyProgram, str]:
        driver, cuda = self._driver, self._driver.cupy.cuda
        program, pairs = driver.compile(source, name), []
        architecture = int(driver.gpu.compute_capability)
        ptx = nvrtc.compile_kernel(source, name, architecture, ptx=True).code.decode()
        words = collections.Counter(re.findall(r"\w+", ptx))
        for bits, symbol, length, value in _PTX_VARIABLE.findall(ptx):
            # NVRTC declares every constant, used or not, and tables of its own.
            if words[symbol] == 1 or symbol.startswith(("__unnamed", "__const", "_ZTV")):
                continue
            if re.search(r"\b[A-Za-z_]", value):
                raise UnsupportedError(
                    f"{name}: on 'cuda', a module's variable cannot start as an address, as "
                    f"{symbol} does.\nKeep an index in it, or use ok.cuda.Kernel."
                )
            size = int(bits) // 8 * int(length or 1)
            with driver._on_gpu():
                memory = cuda.UnownedMemory(program.module.get_global_var(symbol), size, program)
                own = driver.cupy.ndarray((size,), np.uint8, cuda.MemoryPointer(memory, 0))
                if symbol not in self._pointers:
                    buffer, descriptor = driver.allocate(size), TensorDescriptor("uint8", (size,))
                    _copy(buffer, own)
                    self._pointers[symbol] = Pointer(buffer, 0, descriptor, symbol, False)
            pairs.append((self._pointers[symbol].buffer, own))
        return program._replace(variables=tuple(pairs)), ptx


class CuPyDriver:
    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            cause = "is not installed" if error.name == "cupy" else f"does not load: {_gist(error)}"
            raise DeviceError(
                f"device 'cuda' needs CuPy, which {cause}.\n"
                f"{installation.cupy_advice()}\n{_WITHOUT}",
                ErrorCode.NotFound,
            ) from None
        try:
            cupy.cuda.runtime.getDeviceCount()
            self.gpu = cupy.cuda.Device()
        except RuntimeError as error:
            raise DeviceError(
                f"device 'cuda' needs an NVIDIA GPU and its driver. CUDA says: {_gist(error)}.\n"
                "Check that `nvidia-smi` lists one, and a CUDA version no older than CuPy's.\n"
                f"{_WITHOUT}",
                ErrorCode.NotFound,
            ) from None
        # If NVRTC is missing or too new, say so now and not at the first kernel.
        compiles, loads = nvrtc.version()[0], cupy.cuda.runtime.driverGetVersion() // 1000
        if compiles > loads:
            raise DeviceError(
                f"NVRTC is of CUDA {compiles}, and the GPU's driver loads code of CUDA {loads} at "
                f"most.\n{installation.cuda12_advice()} Or update the driver.",
                ErrorCode.NotSupported,
            )
        self.cupy = cupy

    @property
    def name(self) -> str:
        """The GPU's own."""
        return str(self.cupy.cuda.runtime.getDeviceProperties(self.gpu.id)["name"].decode())

    @property
    def most_shared_bytes(self) -> int:
        return int(self.gpu.attributes["MaxSharedMemoryPerBlockOptin"])

    def allocate(self, nbytes: int) -> Any:
        with self._on_gpu():
            try:
                return self.cupy.empty(nbytes, np.uint8)
            except self.cupy.cuda.memory.OutOfMemoryError:  # the pool has emptied its cache by now
                free, total = self.gpu.mem_info
                raise AllocationError(
                    f"cannot allocate {nbytes:,} bytes on 'cuda': {free:,} of {total:,} are free.\n"
                    "Delete tensors that are no longer needed, or use smaller ones. `nvidia-smi` "
                    "shows who holds the rest."
                ) from None

    def read(self, buffer: Any) -> Array:
        with self._on_gpu():
            data: Array = buffer.get()  # it waits for the current stream
            return data

    def write(self, buffer: Any, data: Array) -> None:
        with self._on_gpu():
            buffer[: len(data)].set(data)
            # From pinned memory the copy is still under way, and `data` is about to be let go.
            self.cupy.cuda.get_current_stream().synchronize()

    def compile(self, source: str, name: str) -> CuPyProgram:
        cuda = self.cupy.cuda
        with self._on_gpu():
            binary = nvrtc.compile_kernel(source, name, int(self.gpu.compute_capability))
            module = cuda.Module()
            module.load(binary.code)
            function = module.get_function(binary.symbol)
            address = module.get_global_var("opkit_signature")
            count = parameter_count(self._bytes_at(address, 4))
            threads, shared = (
                cuda.driver.funcGetAttribute(attribute, function.ptr)
                for attribute in (
                    cuda.driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                    cuda.driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                )
            )
            signature = self._bytes_at(address, signature_size(count))
            return CuPyProgram(function, signature, threads, shared, module)

    def new_variables(self) -> CuPyVariables:
        return CuPyVariables(self)

    def launch(self, program: CuPyProgram, launch: Launch) -> list[KernelFault]:
        # CuPy passes None as a null pointer, and a NumPy array of one element as its bytes.
        copies = {id(shared): own for shared, own in program.variables}
        arguments = [
            np.uint64(copies.get(id(each.buffer), each.buffer).data.ptr + each.offset)
            if isinstance(each, Pointer)
            else each
            for each in launch.arguments
        ]
        if launch.members:
            packed = launch.with_members([b"" if a is None else a.tobytes() for a in arguments])
            for i, _ in launch.members:
                arguments[i] = np.frombuffer(packed[i], f"V{len(packed[i])}").reshape(())
        with self._on_gpu():
            for shared, own in program.variables:
                _copy(own, shared)
            if program.static_shared_bytes + launch.shared_bytes > MOST_SHARED_BYTES:
                self._opt_in(program)
            program.function(
                launch.grid,
                launch.block,
                arguments[: launch.parameter_count],
                launch.shared_bytes,
                enable_cooperative_groups=launch.cooperative,
            )
            for shared, own in program.variables:
                _copy(shared, own)
        return []

    def _opt_in(self, program: CuPyProgram) -> None:
        """To all that the card has: Kernels share a program, and each checks its own limit."""
        api, most = self.cupy.cuda.driver, self.most_shared_bytes - program.static_shared_bytes
        attribute = api.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        api.funcSetAttribute(program.function.ptr, attribute, most)

    def _bytes_at(self, address: int, nbytes: int) -> bytes:
        data, runtime = np.empty(nbytes, np.uint8), self.cupy.cuda.runtime
        runtime.memcpy(data.ctypes.data, address, nbytes, runtime.memcpyDeviceToHost)
        return data.tobytes()

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.gpu.id):
                yield
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            raise DeviceError(
                f"CUDA says: {_gist(error)}.\n"
                "Launches do not wait, so the cause may be an earlier kernel. Run it on 'sim', "
                "which names the line.\nAfter an illegal access, the process must be restarted.",
                ErrorCode.Internal,
            ) from None


def _copy(to: Any, source: Any) -> None:
    to.data.copy_from_device_async(source.data, len(source))


def _gist(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return (lines[-1] if lines else type(error).__name__)[:200].rstrip(".")
