"""Fitting a generated loop to its operands' strides, and launching it."""

import array
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opkit.backends.cpu import cache, codegen, threads
from opkit.backends.cpu.codegen import Loop
from opkit.core.dtypes import Array
from opkit.core.errors import CompileError

_CHUNK = 1 << 15  # elements that a thread claims at a time
_BYTES_PER_THREAD = 1 << 21  # with less traffic than this, waking a thread costs more than it saves


class Axis(NamedTuple):
    length: int
    steps: tuple[int, ...]  # in bytes, one for each operand


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """The axes in the last operand's memory order, innermost first, joined wherever all allow.

    Dense operands of any rank become one long row, which is what vectorises well.
    """
    axes = [Axis(n, tuple(s[axis] for s in strides)) for axis, n in enumerate(shape) if n != 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.steps[-1])):
        if merged and axis.steps == tuple(step * merged[-1].length for step in merged[-1].steps):
            merged[-1] = Axis(merged[-1].length * axis.length, merged[-1].steps)
        else:
            merged.append(axis)
    return merged


def access_of(loop: Loop, row: Axis) -> tuple[str, ...]:
    """How each operand steps along the innermost axis."""
    return tuple(
        "Dense" if step == dtype.itemsize else "Strided" if step else "Repeated"
        for step, dtype in zip(row.steps, loop.operands, strict=True)
    )


@functools.cache
def _compiled(loop: Loop, access: tuple[str, ...]) -> Callable[[int], None]:
    compiler = cache.working_compiler()
    if isinstance(compiler, str):
        raise CompileError(f"there is no C++ compiler: {compiler}")
    source = f'{codegen.headers()}\n#line 1 "generated"\n{codegen.generate(loop, access)}'
    run = cache.load(source, compiler).run
    run.argtypes, run.restype = [ctypes.c_void_p], None
    return run


class Launcher:
    """A loop fitted to one shape and set of byte strides. Only the addresses change per call."""

    def __init__(self, loop: Loop, shape: Sequence[int], strides: Sequence[Sequence[int]]) -> None:
        sizes = tuple(dtype.itemsize for dtype in loop.operands)
        axes = merged_axes(shape, strides) or [Axis(1, sizes)]
        count = math.prod(shape)
        self.loop = loop
        self.access = access_of(loop, axes[0])
        self.most_threads = count * sum(sizes) // _BYTES_PER_THREAD
        # The fields of Job in loop.h, before and after the addresses.
        self._head = [0, count, _CHUNK, len(axes)]
        self._tail = [number for axis in axes for number in (axis.length, *axis.steps)]

    @property
    def source(self) -> str:
        """The generated part of the C++."""
        return codegen.generate(self.loop, self.access)

    @functools.cached_property
    def function(self) -> Callable[[int], None]:
        """The compiled loop. The first use may wait for the compiler."""
        return _compiled(self.loop, self.access)

    def prepare(self) -> None:
        """Do all that can fail, for a caller who is about to resize the output."""
        self.function  # noqa: B018
        if self.most_threads > 1:
            threads.thread_count()

    def __call__(self, operands: Sequence[Array]) -> None:
        job = array.array("q", [*self._head, *(a.ctypes.data for a in operands), *self._tail])

        def work() -> object:
            self.function(job.buffer_info()[0])
            return operands  # named here so that they outlive a helper, even after an interrupt

        if self.most_threads < 2:
            work()
        else:
            threads.run_together(work, self.most_threads)
