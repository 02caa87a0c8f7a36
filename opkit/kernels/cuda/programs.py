"""From a `.cu` file and its settings to a launch, through the same `Kernel` that users have."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from opkit.backends.cpu.codegen import c_type
from opkit.backends.cuda.kernel import Kernel, Size
from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType, int32, int64
from opkit.core.tensor import Tensor
from opkit.kernels.cuda.walks import as_struct
from opkit.kernels.walks import Walk

THREADS = 256  # in a block, unless there is less work than that

_SHARED = Path(__file__).parent
_FAMILIES = _SHARED.parent / "aten"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_HEADERS = {r"\bfloat16": "cuda_fp16.h", r"\bbfloat16": "cuda_bf16.h"}
_MOST_FOR_INT32 = 1 << 30  # half of what fits, since a thread may count past the end
_FEWEST_FOR_OWN_RANK = 1 << 16  # elements; smaller calls of up to 6 axes share one kernel
_SECONDS_A_BLOCK = 3600.0  # these kernels end, however long a row takes on the simulator

kernels: dict[Any, Kernel] = {}  # every one that has been launched


def stored(dtype: DType) -> DType:
    """What a pointer points at. Borrowed memory may hold any byte for True; a C++ bool must not."""
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def wide(dtype: DType) -> DType:
    """What to accumulate in."""
    return dtypes.widened(dtype) if dtype in dtypes.FLOATS else int64


def blocks_for(count: int, each: int = 1) -> tuple[int, int]:
    """A grid and a block whose threads cover `count` elements, taking `each` of them."""
    return -(-count // (THREADS * each)), min(THREADS, -(-count // 32) * 32)


def launch(text: str, name: str, grid: Size, block: Size, *values: Any, **settings: Any) -> DType:
    """Run the kernel `name`. `text` is the name of a file, or generated source.

    Each setting becomes a type or a constant in front of it, and so do `Index` and `most_axes`,
    which follow from the values. A Walk is passed as `ok::Walk` and a tuple as `ok::Numbers`.
    Returns `Index`, for a second launch that must agree on it.
    """
    index: DType = settings.pop("Index", int32)
    if max(map(_reach, values)) >= _MOST_FOR_INT32:
        index = int64
    if 0 in (grid if isinstance(grid, tuple) else (grid,)):
        return index
    most_axes = _most_axes(values)
    key = (text, name, index, most_axes, *settings.items())
    if (kernel := kernels.get(key)) is None:
        settings |= {"Index": index, "most_axes": most_axes}
        kernel = kernels[key] = Kernel(_source(text, settings), name, strided=True)
    arguments = [_argument(value, index, most_axes) for value in values]
    kernel.launch(grid, block, *arguments, timeout=_SECONDS_A_BLOCK)
    return index


def _reach(value: Any) -> Any:
    """It is the span that decides the width of an index: 6 elements can lie 2**31 apart."""
    if isinstance(value, Tensor):
        return max(value.descriptor.element_space, value.descriptor.numel)
    if isinstance(value, Walk):
        return value.reach
    return max(map(abs, value)) if isinstance(value, tuple) else 0


def _most_axes(values: tuple[Any, ...]) -> int:
    ranks = [len(value.axes) for value in values if isinstance(value, Walk)]
    sizes = [value.descriptor.numel for value in values if isinstance(value, Tensor)]
    is_small = ranks and all(size < _FEWEST_FOR_OWN_RANK for size in sizes)
    return max([6 if is_small else 1, *ranks])


def _argument(value: Any, index: DType, most_axes: int) -> Any:
    if isinstance(value, Walk):
        return as_struct(value, index, most_axes)
    if isinstance(value, tuple):
        return np.array(value, index)
    if isinstance(value, Tensor) and value.dtype == dtypes.bool_:
        descriptor = TensorDescriptor(stored(value.dtype), value.shape, strides=value.strides)
        return Tensor(descriptor, value.storage, value.offset, "static")
    return value


def _source(text: str, settings: dict[str, Any]) -> str:
    lines = [_setting(name, value) for name, value in settings.items()]
    body = f'#include "{text}"' if text.endswith(".cu") else text
    own = "\n".join(['#include "prelude.cuh"', *lines, "", body])
    headers = [f"#include <{name}>\n" for word, name in _HEADERS.items() if re.search(word, own)]
    return "".join(headers) + _included(own, set())


def _setting(name: str, value: Any) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {c_type(value)};"
    if isinstance(value, str):
        return f"using {name} = struct {value};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _included(text: str, seen: set[str]) -> str:
    """One text, with each file where it is first included: a driver compiles no other files."""

    def contents(found: re.Match[str]) -> str:
        if found[1] in seen:
            return ""
        seen.add(found[1])
        path = _SHARED / found[1] if (_SHARED / found[1]).exists() else _FAMILIES / found[1]
        return _included(path.read_text(encoding="utf-8"), seen)

    return _INCLUDE.sub(contents, text)
