"""Running a user's C++ kernel with every access checked, as the simulator runs a CUDA kernel."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opkit.backends.cpu import cache, codegen, threads, toolchain
from opkit.backends.cpu.program import Program, whole_text
from opkit.backends.faults import KernelFault, quote
from opkit.backends.parameters import Parameter
from opkit.core.blocks import block
from opkit.core.dims import Dim
from opkit.core.errors import CompileError, InvalidValueError
from opkit.core.locks import new_lock
from opkit.core.tensor import Tensor

if TYPE_CHECKING:
    from opkit.backends.cpu.instrument import Instrumented

_TO_IR = (
    *("-S", "-emit-llvm", "-O0", "-w", "-gline-tables-only", "-fno-discard-value-names"),
    *("-Xclang", "-disable-llvm-passes", "-Xclang", "-disable-O0-optnone"),
    *("-UNDEBUG", "-fno-threadsafe-statics"),
    "-ftrivial-auto-var-init=pattern",  # so a float that was never written is always NaN
)
_CLOCK_TICKS = 1000 if sys.platform == "win32" else 1_000_000  # of C's clock(), in a second
# In the order of `Fault` in checks.h: the kind, what happened, and the remedy.
_FAULTS = (
    ("crash", "{crash}", ""),
    ("out-of-bounds", "it {does} {element}, but {extent}.", "Check the index against the length."),
    (
        "out-of-bounds",
        "it {does} an address that is in no argument or variable of its own.",
        "Check how the pointer is computed, and that it is not null.",
    ),
    (
        "misaligned",
        "it {does} a vector at {element}, whose address is not a multiple of the vector's size.",
        "Give the vector's type __attribute__((aligned(1))).",
    ),
    (
        "race",
        "it {does} {element}, which a call on other items {other_does}.",
        "Threads make those calls in no fixed order. Keep each item to its own elements.",
    ),
    (
        "timeout",
        "it is still looping after {timeout:g} s.",
        "Check that the loop moves its counter, and that its condition can become false.",
    ),
    ("crash", "it overflows its stack.", "Check that the recursion ends."),
    ("crash", "it divides an integer by zero.", ""),
)


class _Local(threading.local):
    timeout: float | None = None  # None outside `checked_kernels`


local = _Local()
_running = new_lock()  # a checked build keeps its state in globals


@block
def checked_kernels(timeout: float = 10.0) -> Iterator[None]:
    """Inside the block, this thread runs each `ok.cpu.Kernel` in a slower build with checks.

    A bad address, a race between items, a crash, or a range of items that takes over `timeout`
    seconds then raises `ok.cuda.KernelFault` with its line.
    """
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidValueError(f"'timeout' must be seconds above 0, found {timeout!r}.")
    outer, local.timeout = local.timeout, timeout
    try:
        yield
    finally:
        local.timeout = outer


class _State(ctypes.Structure):
    """`State` in checks.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("arguments", "argument_count", "begin", "end"),
            *("range", "clock_ticks", "finds_races", "has_heap"),
            *("site", "fault", "region", "address", "is_write", "region_start", "region_size"),
        )
    )


class _Argument(NamedTuple):
    """The memory behind a pointer parameter."""

    name: str
    pointer: int
    itemsize: int
    start: int  # before `pointer`, if a stride is negative
    size: int
    shadow: int = 0


@functools.cache
def _build(program: Program) -> tuple[cache.Library, Instrumented]:
    zig = toolchain.find_zig()
    if zig is None:
        raise CompileError(
            "checking a C++ kernel needs the ziglang package.\nRun: pip install ziglang"
        )
    compiler = toolchain.zig_clang(zig).with_flags("-fno-finite-loops")
    found = with_checks(whole_text(program.source, program.name), compiler)
    return cache.load(found.code, compiler.with_flags("-O1"), file="kernel.ll"), found


def with_checks(text: str, compiler: toolchain.Compiler) -> Instrumented:
    """A kernel's whole text as LLVM IR, with the hooks of checks.h in it."""
    from opkit.backends.cpu.instrument import instrument  # it would slow `import opkit`

    return instrument(compiler.translate(text + codegen.own_file("checks.h"), *_TO_IR).text)


def run(
    program: Program,
    count: int,
    fields: Sequence[Dim],
    tuples: Mapping[Parameter, slice],
    operands: Sequence[tuple[Parameter, Tensor]],
) -> None:
    """Launch it on a few ranges of the items in turn, the last first."""
    library, build = _build(program)
    library.opkit_state.restype = ctypes.c_void_p
    written = {tensor.storage for parameter, tensor in operands if not parameter.is_const}
    shadows = {storage: np.zeros(int(storage.nbytes), np.uint8) for storage in written}
    arguments = [_tensor(*pair, shadows.get(pair[1].storage)) for pair in operands]
    words = array.array("q", [each.pointer for each in arguments]).tobytes()
    job = threads.Job(threads.address(library.opkit_checked_task), 1, 0, fields)
    record = job.packed()
    first_field = record.buffer_info()[0] + 8 * (len(record) - len(fields))
    for parameter, place in tuples.items():
        start, size = first_field + 8 * place.start, 8 * (place.stop - place.start)
        arguments.append(_Argument(parameter.name, start, 8, start, size))
    records = ((each.start, each.size, ~k, each.shadow) for k, each in enumerate(arguments))
    regions = array.array("q", itertools.chain.from_iterable(records))
    ticks = int(min(local.timeout or 0, 1e6) * _CLOCK_TICKS)
    cuts = sorted({0, min(count, 1), count // 3, count * 3 // 4, count})
    with _running:
        state = _State.from_address(library.opkit_state())
        for number, items in enumerate(reversed(list(itertools.pairwise(cuts))), 1):
            settings = number, ticks, not build.has_atomics, build.has_heap
            _State.__init__(
                state, regions.buffer_info()[0], len(arguments), *items, *settings, 0, 0
            )
            try:
                threads.runtime().run(ctypes.c_void_p(record.buffer_info()[0]), words)
            except KernelFault as crash:
                raise _fault(program.source, build, state, arguments, crash) from None


def _tensor(parameter: Parameter, tensor: Tensor, shadow: np.ndarray | None) -> _Argument:
    itemsize, base = tensor.dtype.itemsize, tensor.storage.address
    pointer = base + int(tensor.offset) * itemsize
    start = pointer + int(tensor.descriptor.lowest_offset) * itemsize
    marks = 0 if shadow is None else shadow.ctypes.data + start - base
    return _Argument(parameter.name, pointer, itemsize, start, int(tensor.descriptor.nbytes), marks)


def _fault(
    source: str, build: Instrumented, state: _State, arguments: list[_Argument], crash: KernelFault
) -> KernelFault:
    kind, story, remedy = _FAULTS[state.fault]
    name, index, extent = None, None, ""
    if "{element}" in story:
        name, index, extent = _place(build, state, arguments)
    words = story.format(
        crash=str(crash).removeprefix("crash: ").replace("the kernel", "it"),
        does="writes" if state.is_write else "reads",
        other_does="reads" if state.is_write else "writes",
        element=f"byte {state.address - state.region_start} of {name}"
        if index is None
        else f"{name}[{index}]",
        extent=extent,
        timeout=local.timeout,
    )
    lines = (build.lines[state.site],) if state.site else ()
    place = f" at line {lines[0]}" if lines else ""
    items = f"given items {state.begin} to {state.end - 1}"
    message = [f"{kind}{place}: {items}, {words}", *(quote(source, n) for n in lines), remedy]
    return KernelFault("\n".join(message).strip(), kind, lines, array=name, element=index)


def _place(
    build: Instrumented, state: _State, arguments: list[_Argument]
) -> tuple[str, int | None, str]:
    """The name of the region, the index in it if it is an array, and how far it reaches."""
    if state.region < 0:
        name, pointer, itemsize, start, size, _ = arguments[~state.region]
    else:
        name, length = build.variables[state.region]
        pointer, start, size = state.region_start, state.region_start, state.region_size
        if not length:
            return name, None, f"{name} has {size} bytes"
        itemsize = size // length
    index, first, count = (
        (state.address - pointer) // itemsize,
        (start - pointer) // itemsize,
        size // itemsize,
    )
    if first:
        return name, index, f"{name} spans elements {first} to {first + count - 1}"
    return name, index, f"{name} has {count} element{'s' * (count != 1)}"
