"""Kernels such as users write, on a device against the simulator."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np

from opkit.backends.cuda import sources
from opkit.backends.cuda.kernel import Kernel, Size
from opkit.core.dtypes import FLOATS, Array
from opkit.core.tensor import Tensor
from opkit.testing.assertions import assert_close
from opkit.variants.functional import tensor

SOURCE = Path(__file__).with_name("right_kernels.cu").read_text(encoding="utf-8")
SUMS = [name for name in sources.kernel_names(SOURCE) if name.startswith("sum_")]


def _whole(*shape: int, dtype: str = "float32") -> Array:
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def _fractions(count: int, dtype: str = "float32") -> Array:
    return np.linspace(0.01, 0.99, count).astype(dtype)


def _sum() -> tuple[object, ...]:
    return 4, 128, _whole(500), _whole(1), 500


def _matmul(dtype: str) -> tuple[object, ...]:
    matrices = (_whole(*shape, dtype=dtype) for shape in ((19, 21), (21, 10), (19, 10)))
    return (2, 3), (8, 8), *matrices, 19, 21, 10


def _round_trip(dtype: str) -> tuple[object, ...]:
    return 4, 64, _fractions(256), _whole(256, dtype=dtype), _whole(256)


# Each kernel's grid, block and arguments.
CASES: dict[str, Callable[[], tuple[object, ...]]] = {
    **dict.fromkeys(SUMS, _sum),
    "blas::matmul<float, 8>": lambda: _matmul("float32"),
    "blas::matmul<half, 8>": lambda: _matmul("float16"),
    "blas::matmul<nv_bfloat16, 8>": lambda: _matmul("bfloat16"),
    "softmax_in_place": lambda: (3, 32, _whole(3, 70), 70),
    "indices": lambda: ((2, 3, 4), (4, 8, 2), _whole(24, 64, dtype="int32")),
    "lanes": lambda: (1, 32, _whole(8, 32, dtype="int32")),
    "every_atomic": lambda: (2, 64, np.zeros(12, "int32")),
    "half_axpy": lambda: (
        *(1, 32, 1.5, _fractions(64, "half"), _whole(64, dtype="half")),
        *(True, _whole(1, dtype="half")),
    ),
    "round_trip<half>": lambda: _round_trip("float16"),
    "round_trip<nv_bfloat16>": lambda: _round_trip("bfloat16"),
    "maths": lambda: (1, 32, _fractions(32), _whole(14, 32)),
}


def check(name: str, device: str) -> None:
    """Raise unless the kernel leaves in its tensors what it leaves there on "sim"."""
    for found, expected in zip(_launched(name, device), _launched(name, "sim"), strict=True):
        # A GPU's maths functions may be a few units off in the last place of a float32.
        rtol, atol = (1e-5, 1e-7) if expected.dtype in FLOATS else (0, 0)
        assert_close(found, expected, rtol=rtol, atol=atol)


def _launched(name: str, device: str) -> list[Tensor]:
    grid, block, *values = CASES[name]()
    moved = [tensor(v, device=device) if isinstance(v, np.ndarray) else v for v in values]
    Kernel(SOURCE, name).launch(cast(Size, grid), cast(Size, block), *moved, shared_bytes=512)
    return [each.to("cpu") for each in moved if isinstance(each, Tensor)]
