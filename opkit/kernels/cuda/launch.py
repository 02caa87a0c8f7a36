"""Launching the built-in `.cu` files, through the same `Kernel` class that users have."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from opkit.backends import sources
from opkit.backends.cuda.kernel import Kernel
from opkit.backends.iterator import TensorIterator
from opkit.backends.launch import (
    VECTOR_BYTES,
    Buffer,
    Launch,
    Operand,
    Runner,
    Schedule,
    as_array,
    picker,
)
from opkit.backends.loop_ir import c_type, stored
from opkit.core import dtypes
from opkit.core.dtypes import DType, int32, int64
from opkit.kernels.numbers import converted

Size: TypeAlias = int | tuple[int, ...]
Setting: TypeAlias = DType | str | int

SHARED = Path(__file__).parent  # the files that all families share
THREADS = 256  # in a block, unless there is less work than that

_HEADERS = {r"\bfloat16": "cuda_fp16.h", r"\bbfloat16": "cuda_bf16.h"}
_MOST_FOR_INT32 = 1 << 30  # half of the range, since a thread may count past the end
_FEWEST_FOR_OWN_RANK = 1 << 16  # elements; smaller calls of up to 6 axes share one kernel
_FEWEST_FOR_PACKS = 1 << 12  # elements; below that, a second kernel is not worth compiling
_SECONDS_A_BLOCK = 3600.0  # a long timeout, since these kernels end but are slow on the simulator
_TILE_SIDE = sources.constant(SHARED / "tiles.cuh", "side")

kernels: dict[object, Kernel] = {}  # every kernel made so far, by source and settings


@dataclass(frozen=True, repr=False)
class CudaLaunch(Launch):
    """A kernel on `grid` blocks of `block` threads.

    A buffer on the host is passed by value, after the casts at its place in `casts`.
    """

    kernel: Kernel
    grid: Size
    block: Size
    index: DType  # the type in which the kernel counts
    most_axes: int  # the number of axes that its iterators have room for
    casts: Mapping[int, tuple[DType, ...]]

    def load(self, slots: Sequence[Buffer]) -> Runner:
        arguments = [_argument(value, self.index, self.most_axes) for value in self.arguments]
        buffers = {place: each for place, each in enumerate(arguments) if isinstance(each, Buffer)}
        operands_of = picker([*buffers.values()], slots)

        @np.errstate(all="ignore")
        def run(operands: Sequence[Operand]) -> None:
            values = list(arguments)
            for place, operand in zip(buffers, operands_of(operands), strict=True):
                casts = self.casts.get(place)
                values[place] = converted(as_array(operand), casts).item() if casts else operand
            self.kernel.launch(self.grid, self.block, *values, timeout=_SECONDS_A_BLOCK)

        return run

    def _size(self) -> str:
        return f"<<<{self.grid}, {self.block}>>>"


def launch(
    schedule: Schedule,
    source: Path | str,
    name: str,
    grid: Size,
    block: Size,
    *values: object,
    casts: Mapping[int, tuple[DType, ...]] | None = None,
    **settings: Setting,
) -> DType:
    """Add a launch of the kernel `name` of a file, or of generated source.

    Each setting becomes a type or a constant in front of it, and so do `Index` and `most_axes`,
    which follow from the values. An iterator is passed as `ok::Iterator` and a tuple as
    `ok::Numbers`. Returns `Index`, for a second launch that must agree on it.
    """
    is_wide = settings.pop("Index", int32) == int64 or max(map(_reach, values)) >= _MOST_FOR_INT32
    index = int64 if is_wide else int32
    if 0 in (grid if isinstance(grid, tuple) else (grid,)):
        return index
    most_axes = _most_axes(values)
    settings |= {"Index": index, "most_axes": most_axes}
    key = (source, name, *settings.items())
    if (kernel := kernels.get(key)) is None:
        kernel = kernels[key] = Kernel(_whole_source(source, settings), name, strided=True)
    schedule.add(CudaLaunch(name, values, kernel, grid, block, index, most_axes, casts or {}))
    return index


def launch_tiles(
    schedule: Schedule,
    file: Path,
    sizes: tuple[int, int, int],
    dtype: DType,
    *values: object,
    **settings: Setting,
) -> None:
    """Launch a kernel that is built on tiles.cuh, with a block for each tile of each product.

    `sizes` are the number of products, and the rows and the columns of each one's result.
    """
    products, rows, columns = sizes
    # A thread has 4 by 4 sums, unless the result is so thin that most would lie outside it.
    rows_each, columns_each = (4 if length > _TILE_SIDE else 1 for length in (rows, columns))
    tiles = -(-rows // (_TILE_SIDE * rows_each)) * -(-columns // (_TILE_SIDE * columns_each))
    settings |= {"T": dtype, "Wide": accumulator(dtype)}
    settings |= {"rows_each": rows_each, "columns_each": columns_each}
    block = _TILE_SIDE, _TILE_SIDE
    launch(schedule, file, file.stem, products * tiles, block, *values, casts=None, **settings)


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are kept."""
    return dtypes.widened(dtype) if dtype in dtypes.FLOATS else int64


def blocks_for(count: int, each: int = 1) -> tuple[int, int]:
    """A grid and a block whose threads cover `count` elements, taking `each` of them."""
    return -(-count // (THREADS * each)), min(THREADS, -(-count // 32) * 32)


def pack_width(
    inner: TensorIterator, buffers: Mapping[int, Buffer], outer: Iterable[TensorIterator] = ()
) -> int:
    """How many elements of each buffer one instruction can move. They are keyed by operand.

    A pack must be dense, stay within a row, and start at a multiple of its own size.
    """
    width = VECTOR_BYTES // max(buffer.dtype.itemsize for buffer in buffers.values())
    others = [axis for each in outer for axis in each.axes]
    if not inner.axes or inner.size * math.prod(a.length for a in others) < _FEWEST_FOR_PACKS:
        return 1
    first, *rest = inner.axes
    if rest and first.length % width:
        return 1
    for k, buffer in buffers.items():
        size = buffer.dtype.itemsize
        if first.strides[k] != 1 or (buffer.misalignment + buffer.offset * size) % (width * size):
            return 1
        if any(stride % width for axis in (*rest, *others) for stride in axis.strides[k : k + 1]):
            return 1
    return width


def _reach(value: object) -> int:
    """The largest offset or count in an argument, which decides the type of an index.

    The element count alone would not do, since 6 elements can lie 2**31 apart.
    """
    if isinstance(value, Buffer):
        return max(int(value.descriptor.element_space), value.numel)
    if isinstance(value, TensorIterator):
        return value.reach
    return max(map(abs, value)) if isinstance(value, tuple) else 0


def _most_axes(values: Sequence[object]) -> int:
    ranks = [len(value.axes) for value in values if isinstance(value, TensorIterator)]
    sizes = [value.numel for value in values if isinstance(value, Buffer)]
    is_small = ranks and all(size < _FEWEST_FOR_OWN_RANK for size in sizes)
    return max([6 if is_small else 1, *ranks])


def _argument(value: object, index: DType, most_axes: int) -> object:
    if isinstance(value, Buffer):
        return value._replace(dtype=stored(value.dtype)) if value.home == "device" else value
    if isinstance(value, TensorIterator):
        return as_struct(value, index, most_axes)
    return np.array(value, index) if isinstance(value, tuple) else value


def as_struct(of: TensorIterator, index: DType, most_axes: int) -> bytes:
    """The bytes of `Iterator` in iterator.cuh."""
    fields = [of.size, len(of.axes)]
    for length, strides in of.axes:
        shift = (length - 1).bit_length()
        multiplier = (((1 << shift) - length) << 32) // length + 1 if index == int32 else 0
        fields += [length, multiplier, shift, *strides]
    fields += [0] * ((most_axes - len(of.axes)) * (3 + of.operands))
    return np.array(fields, np.int64).astype(index).tobytes()  # the multiplier's 32 bits wrap


def _whole_source(source: Path | str, settings: Mapping[str, Setting]) -> str:
    lines = [_setting(name, value) for name, value in settings.items()]
    body = sources.read(source) if isinstance(source, Path) else source
    own = "\n".join(['#include "prelude.cuh"', *lines, "", body])
    headers = [f"#include <{name}>\n" for word, name in _HEADERS.items() if re.search(word, own)]
    return "".join(headers) + sources.with_includes(own, SHARED)


def _setting(name: str, value: Setting) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {c_type(value)};"
    if isinstance(value, str):
        return f"using {name} = struct {value};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
