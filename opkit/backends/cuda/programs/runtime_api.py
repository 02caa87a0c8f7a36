"""CUDA's runtime API. include/cuda_runtime.h sends each call to the method of its name.

An argument arrives as an integer, and a result goes back through a pointer, as in C. A call that
CUDA would refuse raises `CudaError`, whose code the program gets. A call that is a bug whatever
CUDA makes of it, such as a copy that is too long, raises a fault.
"""

import enum
import itertools
import math
import time
from collections.abc import Callable

from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import MULTIPROCESSORS, Card
from opkit.backends.cuda.kernel import MOST_BLOCKS, MOST_SHARED_BYTES, MOST_THREADS
from opkit.backends.cuda.programs.context import Context, Shape
from opkit.backends.cuda.programs.device_code import Kernel
from opkit.backends.cuda.programs.messages import allocation_name, host_fault, only_a_stand_in
from opkit.backends.cuda.programs.properties import properties
from opkit.backends.cuda.programs.streams import DEFAULT_STREAMS, Clock, Use
from opkit.backends.cuda.simulator.regions import Allocation
from opkit.backends.cuda.simulator.translate import REGION_SHIFT, address


class Error(enum.IntEnum):
    """Those of cudaError_t that can arise here."""

    Success = 0
    InvalidValue = 1
    MemoryAllocation = 2
    InvalidConfiguration = 9
    InvalidPitchValue = 12
    InvalidSymbol = 13
    InvalidMemcpyDirection = 21
    InvalidDeviceFunction = 98
    InvalidDevice = 101
    InvalidResourceHandle = 400
    HostMemoryAlreadyRegistered = 712
    HostMemoryNotRegistered = 713
    CooperativeLaunchTooLarge = 720


class CudaError(Exception):
    """The call fails with `code`. The message says why, which CUDA does not."""

    def __init__(self, code: Error, why: str) -> None:
        super().__init__(why)
        self.code = code


_KINDS = ("HostToHost", "HostToDevice", "DeviceToHost", "DeviceToDevice", "Default")
_NON_BLOCKING, _DISABLE_TIMING, _MOST_DYNAMIC_SHARED = 1, 2, 8  # as in driver_types.h
_FREED_BY = {
    "cudaMalloc": "cudaFree",
    "cudaMallocManaged": "cudaFree",
    "cudaMallocHost": "cudaFreeHost",
    "cudaHostRegister": "cudaHostUnregister",
}


class Runtime:
    def __init__(self, context: Context, card: Card) -> None:
        self.context, self.card, self.limits = context, card, properties(card)
        self.process, self.memory, self.order = context.process, context.memory, context.streams
        self.site = ""  # of the call that is being served
        self.last_error = Error.Success
        self.unseen: list[str] = []  # the failures that the program has not asked about
        self._handles = itertools.count(0x100, 0x10)
        self._streams = set(DEFAULT_STREAMS)
        self._events: dict[int, float | None] = {}  # when each was recorded
        self._before: dict[int, Clock] = {}  # the work that each event waits for
        self._untimed: set[int] = set()
        self._device_limits = {0: 1024, 1: 1 << 20, 2: 8 << 20}  # by cudaLimit

    # Errors. The last one stays until the program asks for it, since a launch returns nothing.

    def cudaPeekAtLastError(self) -> Error:
        self.unseen.clear()
        return self.last_error

    def cudaGetLastError(self) -> Error:
        error, self.last_error = self.cudaPeekAtLastError(), Error.Success
        return error

    # The device

    def cudaSetDevice(self, device: int) -> None:
        if device != 0:
            raise CudaError(Error.InvalidDevice, "the simulator has only device 0")

    def cudaDeviceGetAttribute(
        self, result: int, size: int, name: int, length: int, device: int
    ) -> None:
        self.cudaSetDevice(device)
        member = self.process.read(name, length).decode()
        if not member:
            raise CudaError(Error.InvalidValue, "there is no such attribute")
        if member == "name":
            self.process.write(result, f"opkit's simulated {self.card.name}\0".encode())
        else:
            self.process.write(result, self.limits.get(member, 0).to_bytes(size, "little"))

    def cudaDeviceSetLimit(self, limit: int, value: int) -> None:
        self._device_limits[limit] = value

    def cudaDeviceGetLimit(self, result: int, limit: int) -> None:
        self.process.store(result, "Q", self._device_limits.get(limit, 0))

    def cudaDeviceSynchronize(self) -> None:
        """Each launch has ended already. Only what its kernel printed is still to come."""
        self.order.wait_for_all()
        self.context.flush_printed()

    def cudaDeviceReset(self) -> None:
        self.cudaDeviceSynchronize()
        for allocation in list(self.memory.live()):
            self.memory.free(allocation, self.site)
        self._streams, self._events = set(DEFAULT_STREAMS), {}
        self.context.reset_variables()

    # Allocation

    def cudaMalloc(self, result: int, size: int) -> None:
        self._allocate("cudaMalloc", result, size)

    def cudaMallocManaged(self, result: int, size: int) -> None:
        self._allocate("cudaMallocManaged", result, size)

    def cudaMallocHost(self, result: int, size: int) -> None:
        self._allocate("cudaMallocHost", result, size)

    def _allocate(self, maker: str, result: int, size: int) -> None:
        self.order.wait_for_all()  # CUDA may do so
        if not result:
            raise CudaError(Error.InvalidValue, "it needs the address of a pointer, found null")
        allocation = Allocation(allocation_name(self.site), maker, self.site, size)
        if size > self.limits["totalGlobalMem"]:
            raise CudaError(Error.MemoryAllocation, f"{self.card.name} has no {size:,} bytes")
        try:
            if size and maker != "cudaMalloc":
                allocation.host = self.process.allocate(size)
                if not allocation.host:
                    raise MemoryError
            pointer = _start(self.memory.add(allocation)) if size else 0
        except MemoryError:
            why = f"the simulator has no room for another {size:,} bytes"
            raise CudaError(Error.MemoryAllocation, why) from None
        self.process.store(result, "Q", pointer)

    def cudaHostRegister(self, pointer: int, size: int) -> None:
        if not (pointer and size) or pointer >> REGION_SHIFT:
            raise CudaError(Error.InvalidValue, "it needs some of the host's memory")
        if self.memory.find(pointer) or self.memory.find(pointer + size - 1):
            raise CudaError(Error.HostMemoryAlreadyRegistered, "the memory is pinned already")
        self.memory.add(Allocation("memory", "cudaHostRegister", self.site, size, pointer))

    def cudaHostGetDevicePointer(self, result: int, pointer: int) -> None:
        """With unified addressing, it is the same pointer."""
        found = self.memory.find(pointer)
        if not (found and found[0].host):
            raise CudaError(Error.InvalidValue, "the memory is not pinned")
        self.process.store(result, "Q", pointer)

    def cudaFree(self, pointer: int) -> None:
        self._free("cudaFree", pointer)

    def cudaFreeHost(self, pointer: int) -> None:
        self._free("cudaFreeHost", pointer)

    def cudaHostUnregister(self, pointer: int) -> None:
        if not self.memory.find(pointer):
            raise CudaError(Error.HostMemoryNotRegistered, "the memory is not registered")
        self._free("cudaHostUnregister", pointer)

    def _free(self, call: str, pointer: int) -> None:
        self.cudaDeviceSynchronize()
        if not pointer:
            return
        if not (found := self.memory.find(pointer)):
            raise host_fault("invalid free", self.site, "CUDA did not allocate this pointer.")
        allocation, offset = found
        if allocation.freed:
            raise host_fault("double free", self.site, f"it frees {allocation}.")
        if offset:
            story = f"the pointer is {offset:,} bytes into {allocation}."
            raise host_fault("invalid free", self.site, story, "Pass the pointer to its start.")
        if (right := _FREED_BY.get(allocation.maker)) != call:
            remedy = f"Use {right}." if right else "A variable is never freed."
            raise host_fault("invalid free", self.site, f"it frees {allocation}.", remedy)
        self.memory.free(allocation, self.site)

    def check_host_free(self, site: str, pointer: int) -> None:
        """The program is about to give a pointer to `free` or `delete`."""
        self.site, found = site, self.memory.find(pointer)
        if found and found[0].maker != "cudaHostRegister":
            self._free("free", pointer)

    def cudaMemGetInfo(self, free: int, total: int) -> None:
        used = sum(each.size for each in self.memory.live() if each.maker == "cudaMalloc")
        self.process.store(free, "Q", max(self.limits["totalGlobalMem"] - used, 0))
        self.process.store(total, "Q", self.limits["totalGlobalMem"])

    def cudaPointerGetAttributes(self, result: int, pointer: int) -> None:
        found = self.memory.find(pointer)
        if not found or found[0].freed:
            self.process.store(result, "iiQQ", 0, -2, 0, pointer)
        elif not found[0].host:
            self.process.store(result, "iiQQ", 2, 0, pointer, 0)
        else:
            kind = 3 if "managed" in found[0].maker.lower() else 1
            self.process.store(result, "iiQQ", kind, 0, pointer, pointer)

    # Copies

    def cudaMemcpy(self, to: int, source: int, size: int, kind: int) -> None:
        self.cudaStreamSynchronize(0)
        self.cudaMemcpyAsync(to, source, size, kind, 0)
        self.cudaStreamSynchronize(0)

    def cudaMemcpyAsync(self, to: int, source: int, size: int, kind: int, stream: int) -> None:
        self._check_stream(stream)
        if kind >= len(_KINDS):
            raise CudaError(Error.InvalidMemcpyDirection, f"{kind} is no cudaMemcpyKind")
        if size:
            self._check_direction(to, source, _KINDS[kind])
            self._check_range("writes", to, size)
            self._check_range("reads", source, size)
            self.memory.copy(to, source, size)
            self._enqueue("the copy", stream, size, to, source)

    def _enqueue(self, what: str, stream: int, size: int, to: int, *others: int) -> None:
        """A copy waits for its stream if it has ordinary host memory, or none of the device's."""
        work = self.order.add(stream, f"{what} at {sources.shown(self.site)}")
        ends = [(pointer, self.memory.find(pointer)) for pointer in (to, *others)]
        on_host = [(pointer, found[0]) for pointer, found in ends if found and found[0].host]
        if len(on_host) == 2 or not all(found for _, found in ends):
            self.order.wait_for(self.order.mark(stream))
            return
        for pointer, allocation in on_host:
            self.order.note(Use(work, allocation, pointer, size, pointer == to))

    def cudaMemcpy2D(
        self, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: int
    ) -> None:
        self.cudaMemcpy2DAsync(to, to_pitch, source, pitch, width, height, kind, 0)
        self.cudaStreamSynchronize(0)

    def cudaMemcpy2DAsync(
        self,
        to: int,
        to_pitch: int,
        source: int,
        pitch: int,
        width: int,
        height: int,
        kind: int,
        stream: int,
    ) -> None:
        if width > min(to_pitch, pitch):
            raise CudaError(Error.InvalidPitchValue, "the width, in bytes, is more than a pitch")
        for row in range(height):
            self.cudaMemcpyAsync(to + row * to_pitch, source + row * pitch, width, kind, stream)

    def cudaMemset(self, to: int, byte: int, size: int) -> None:
        self.cudaMemset2D(to, size, byte, size, 1)

    def cudaMemset2D(self, to: int, pitch: int, byte: int, width: int, height: int) -> None:
        """It waits only if the host can see the memory."""
        self.cudaMemset2DAsync(to, pitch, byte, width, height, 0)
        if (found := self.memory.find(to)) and found[0].host:
            self.order.wait_for(self.order.mark(0))

    def cudaMemsetAsync(self, to: int, byte: int, size: int, stream: int) -> None:
        self._check_stream(stream)
        if size:
            if to and not self.memory.find(to):
                story = "it is given a host pointer."
                raise host_fault("wrong memory", self.site, story, "Use memset on the host.")
            self._check_range("writes", to, size)
            self.memory.write(to, bytes([byte % 256]) * size)
            self._enqueue("the memset", stream, size, to)

    def cudaMemset2DAsync(
        self, to: int, pitch: int, byte: int, width: int, height: int, stream: int
    ) -> None:
        if width > pitch:
            raise CudaError(Error.InvalidValue, "the width, in bytes, is more than the pitch")
        for row in range(height):
            self.cudaMemsetAsync(to + row * pitch, byte, width, stream)

    def _check_direction(self, to: int, source: int, kind: str) -> None:
        """Pinned and managed memory may stand on either side."""
        if not (to and source):
            raise CudaError(Error.InvalidValue, "it is given a null pointer")
        if kind == "Default":
            return
        sides = zip(("source", "destination"), (source, to), kind.split("To"), strict=True)
        for role, pointer, side in sides:
            found = self.memory.find(pointer)
            if (side == "Device" and not found) or (side == "Host" and found and not found[0].host):
                what = f"on the device: it is {found[0]}" if found else "a host pointer"
                story = f"the kind is cudaMemcpy{kind}, but the {role} is {what}."
                remedy = "The destination comes first, and then the source."
                if variable := self.context.stood_for(pointer):
                    remedy = only_a_stand_in(variable)
                raise host_fault("wrong direction", self.site, story, remedy)

    def _check_range(self, does: str, pointer: int, size: int) -> None:
        remedy = "Check the size, which is in bytes."
        if not pointer:
            raise CudaError(Error.InvalidValue, "it is given a null pointer")
        if found := self.memory.find(pointer):
            allocation, offset = found
            if allocation.freed:
                raise host_fault("use after free", self.site, f"it {does} {allocation}.")
            if not 0 <= offset <= allocation.size - size:
                story = f"it {does} {size:,} bytes at offset {offset:,} of {allocation}."
                raise host_fault("out-of-bounds", self.site, story, remedy)
        elif pointer >> REGION_SHIFT:
            story = f"it {does} {pointer:#x}, which is in no allocation."
            raise host_fault("out-of-bounds", self.site, story, "Check that the pointer is set.")
        elif 0 < (room := self.process.measure(pointer)) < size:
            story = f"it {does} {size:,} bytes of a block on the host that has {room:,}."
            raise host_fault("out-of-bounds", self.site, story, remedy)

    # Symbols

    def cudaMemcpyToSymbol(
        self, symbol: int, source: int, size: int, offset: int, kind: int
    ) -> None:
        self.cudaMemcpy(_start(self._variable(symbol)) + offset, source, size, kind)

    def cudaMemcpyFromSymbol(self, to: int, symbol: int, size: int, offset: int, kind: int) -> None:
        self.cudaMemcpy(to, _start(self._variable(symbol)) + offset, size, kind)

    def cudaMemcpyToSymbolAsync(
        self, symbol: int, source: int, size: int, offset: int, kind: int, stream: int
    ) -> None:
        self.cudaMemcpyAsync(_start(self._variable(symbol)) + offset, source, size, kind, stream)

    def cudaMemcpyFromSymbolAsync(
        self, to: int, symbol: int, size: int, offset: int, kind: int, stream: int
    ) -> None:
        self.cudaMemcpyAsync(to, _start(self._variable(symbol)) + offset, size, kind, stream)

    def cudaGetSymbolAddress(self, result: int, symbol: int) -> None:
        self.process.store(result, "Q", _start(self._variable(symbol)))

    def cudaGetSymbolSize(self, result: int, symbol: int) -> None:
        self.process.store(result, "Q", self._variable(symbol).size)

    def _variable(self, symbol: int) -> Allocation:
        if variable := self.context.variable(symbol):
            return variable
        why = "it needs a __device__ or __constant__ variable itself, not its address or its name"
        raise CudaError(Error.InvalidSymbol, why)

    # Streams. Work is done in the order of the calls, which is one of the orders a GPU may take.

    def cudaStreamCreate(self, result: int, flags: int) -> None:
        self._streams.add(stream := next(self._handles))
        if flags & _NON_BLOCKING:
            self.order.non_blocking.add(stream)
        self.process.store(result, "Q", stream)

    def cudaStreamDestroy(self, stream: int) -> None:
        self._check_stream(stream)
        if stream in DEFAULT_STREAMS:
            raise CudaError(Error.InvalidResourceHandle, "a default stream cannot be destroyed")
        self._streams.remove(stream)

    def cudaStreamSynchronize(self, stream: int) -> None:
        self._check_stream(stream)
        self.order.wait_for(self.order.mark(stream))
        self.context.flush_printed()

    def cudaStreamWaitEvent(self, stream: int, event: int) -> None:
        self._check_stream(stream)
        self._check_event(event)
        self.order.mark(stream, self._before.get(event, {}))

    def cudaMemPrefetchAsync(self, stream: int) -> None:
        """It is only a hint, but in the default stream it holds up the others."""
        self._check_stream(stream)
        self.order.mark(stream)

    def _check_stream(self, stream: int) -> None:
        if stream not in self._streams:
            raise CudaError(Error.InvalidResourceHandle, "the stream is destroyed, or not created")

    # Events

    def cudaEventCreate(self, result: int, flags: int) -> None:
        self._events[event := next(self._handles)] = None
        if flags & _DISABLE_TIMING:
            self._untimed.add(event)
        self.process.store(result, "Q", event)

    def cudaEventDestroy(self, event: int) -> None:
        self._check_event(event)
        del self._events[event]
        self._before.pop(event, None)

    def cudaEventRecord(self, event: int, stream: int) -> None:
        self._check_stream(stream)
        self._check_event(event)
        self._before[event] = self.order.mark(stream)
        if event not in self._untimed:
            self._events[event] = time.perf_counter() - self.context.seconds_compiling

    def cudaEventSynchronize(self, event: int) -> None:
        self._check_event(event)
        self.order.wait_for(self._before.get(event, {}))
        self.context.flush_printed()

    def cudaEventElapsedTime(self, result: int, start: int, end: int) -> None:
        first, last = self._events.get(start), self._events.get(end)
        if first is None or last is None:
            raise CudaError(Error.InvalidResourceHandle, "an event has recorded no time")
        if not self.order.has_waited_for(self._before[end]):
            self.context.notes.say(
                f"warning: cudaEventElapsedTime at {sources.shown(self.site)} may fail on a GPU, "
                "since the host has not waited for the event. Call cudaEventSynchronize first."
            )
        self.context.notes.say(
            "note: event times are the simulator's, on this CPU. They say nothing about a GPU."
        )
        self.process.store(result, "f", (last - first) * 1000)

    def _check_event(self, event: int) -> None:
        if event not in self._events:
            raise CudaError(Error.InvalidResourceHandle, "the event is destroyed, or not created")

    # Kernels

    def cudaLaunchKernel(
        self, stub: int, grid_at: int, block_at: int, arguments: int, shared: int, stream: int
    ) -> None:
        kernel, shape = self._kernel(stub), self.context.shape(grid_at, block_at, shared)
        self._check_launch(kernel, shape, stream)
        self.context.launch(kernel, shape, stream, arguments, self.site)

    def _check_launch(self, kernel: Kernel, shape: Shape, stream: int) -> None:
        grid, block, shared = shape
        self._check_stream(stream)
        for label, sizes, limits in (("grid", grid, MOST_BLOCKS), ("block", block, MOST_THREADS)):
            for axis, size, most in zip("xyz", sizes, limits, strict=True):
                if not 1 <= size <= most:
                    why = f"{label}.{axis} must be from 1 to {most}, found {size}"
                    raise CudaError(Error.InvalidConfiguration, why)
        if (threads := math.prod(block)) > MOST_THREADS[0]:
            why = f"a block has {MOST_THREADS[0]} threads at most, found {threads}"
            raise CudaError(Error.InvalidConfiguration, why)
        if threads > kernel.most_threads:
            why = f"__launch_bounds__ allows {kernel.most_threads} threads, found {threads}"
            raise CudaError(Error.InvalidValue, why)
        if shared > (most := _most_dynamic_bytes(kernel)):
            why = f"it asks for {shared:,} bytes of shared memory, and may have {most:,}"
            raise CudaError(Error.InvalidValue, f"{why} unless cudaFuncSetAttribute allows more")

    def cudaLaunchCooperativeKernel(
        self, stub: int, grid_at: int, block_at: int, arguments: int, shared: int, stream: int
    ) -> None:
        """All the blocks must be on the card at once."""
        kernel, shape = self._kernel(stub), self.context.shape(grid_at, block_at, shared)
        self._check_launch(kernel, shape, stream)
        each = self._resident_blocks(kernel, math.prod(shape.block), shared)
        if (blocks := math.prod(shape.grid)) > (most := each * self.limits["multiProcessorCount"]):
            why = f"{self.card.name} holds {most} such blocks at once, found {blocks}"
            raise CudaError(Error.CooperativeLaunchTooLarge, why)
        self.context.launch(kernel, shape, stream, arguments, self.site, cooperative=True)

    def cudaFuncSetAttribute(self, stub: int, attribute: int, value: int) -> None:
        kernel = self._kernel(stub)
        if attribute == _MOST_DYNAMIC_SHARED:
            if value + kernel.static_bytes > (most := self.limits["sharedMemPerBlockOptin"]):
                why = f"a block of {self.card.name} has {most:,} bytes of shared memory at most"
                raise CudaError(Error.InvalidValue, why)
            kernel.most_dynamic_bytes = value

    def cudaFuncGetAttributes(self, result: int, stub: int) -> None:
        kernel, version = self._kernel(stub), self.card.architecture
        self._note_registers()
        sizes = kernel.static_bytes, 0, 0, kernel.most_threads
        self.process.store(result, "3Q5i", *sizes, 0, version, version, _most_dynamic_bytes(kernel))

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, result: int, stub: int, threads: int, shared: int
    ) -> None:
        self._note_registers()
        self.process.store(result, "i", self._resident_blocks(self._kernel(stub), threads, shared))

    def cudaOccupancyMaxPotentialBlockSize(
        self, blocks_at: int, threads_at: int, stub: int, shared: int, limit: int
    ) -> None:
        """The largest block among those that keep the most threads on a multiprocessor."""
        kernel = self._kernel(stub)
        self._note_registers()
        most = min(limit or kernel.most_threads, kernel.most_threads)
        sizes = [most, *range((most - 1) // 32 * 32, 0, -32)]
        fitting = {size: self._resident_blocks(kernel, size, shared) for size in sizes}
        best = max(sizes, key=lambda size: size * fitting[size])
        self.process.store(blocks_at, "i", fitting[best] * self.limits["multiProcessorCount"])
        self.process.store(threads_at, "i", best)

    def _resident_blocks(self, kernel: Kernel, threads: int, shared: int) -> int:
        if not 0 < threads <= kernel.most_threads or shared > _most_dynamic_bytes(kernel):
            return 0
        each = MULTIPROCESSORS[self.card.architecture]
        return each.resident_blocks(threads, kernel.static_bytes + shared)

    def _note_registers(self) -> None:
        self.context.notes.say(
            "note: the simulator counts no registers, so a GPU's occupancy may be lower."
        )

    def _kernel(self, stub: int) -> Kernel:
        if stub not in self.context.kernels:
            raise CudaError(Error.InvalidDeviceFunction, "it is given no __global__ function")
        return self.context.kernels[stub]

    def serve(self, name: str, site: str, arguments: tuple[int, ...]) -> Error:
        """Make one call, and return what the program is to get."""
        method: Callable[..., Error | None] = getattr(self, name)
        self.site = site
        try:
            return method(*arguments) or Error.Success
        except CudaError as error:
            what = "the launch" if name == "cudaLaunchKernel" else name
            failure = f"{what} at {sources.shown(site)} failed with cudaError{error.code.name}"
            self.unseen.append(f"{failure}: {error}.")
            self.last_error = error.code
            return error.code


def _start(allocation: Allocation) -> int:
    """The pointer that the program has to it."""
    return allocation.host or address(allocation.number)


def _most_dynamic_bytes(kernel: Kernel) -> int:
    if kernel.most_dynamic_bytes is None:
        return MOST_SHARED_BYTES - kernel.static_bytes
    return kernel.most_dynamic_bytes
