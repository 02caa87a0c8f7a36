"""The CUDA library's speed, against the device's copy bandwidth and against CuPy.

Pointwise kernels and reductions should reach 90% of the copy bandwidth and be no slower than
CuPy's; softmax should be twice as fast as the CuPy expression.
"""

import importlib
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from opkit.core.creation import from_dlpack
from opkit.core.dtypes import Array  # here, a CuPy array too
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.variants.functional import tensor

aten = ops.aten

_COLUMNS, _MOST_ROWS = 4096, 32768  # 512 MiB of float32, far more than any cache
_MATRICES = 12  # that must fit at once: ballast, inputs, two results and CuPy's temporaries


class Case(NamedTuple):
    name: str
    ours: Callable[..., Tensor]
    theirs: Callable[..., Array]  # gets CuPy or NumPy first
    shapes: str = "m"  # of the inputs: "m" is the matrix, "r" one of its rows and "s" a square
    dtype: str = "float32"
    least_share: float = 0.9  # of the copy bandwidth
    least_speedup: float = 1.0  # over CuPy
    uses_blas: bool = False  # in CuPy


def _softmax(xp: ModuleType, x: Array) -> Array:
    weights = xp.exp(x - x.max(1, keepdims=True))
    return cast(Array, weights / weights.sum(1, keepdims=True))


def _layer_norm(xp: ModuleType, x: Array, weight: Array) -> Array:
    deviation = xp.sqrt(x.var(1, keepdims=True) + 1e-5)
    return cast(Array, (x - x.mean(1, keepdims=True)) / deviation * weight)


CASES = [
    Case("exp", aten.exp, lambda xp, x: xp.exp(x)),
    Case("relu", aten.relu, lambda xp, x: xp.maximum(x, 0)),
    Case("add", aten.add, lambda xp, x, y: x + y, "mm"),
    Case("add, float16", aten.add, lambda xp, x, y: x + y, "mm", "float16"),
    Case("add a row", aten.add, lambda xp, x, y: x + y, "mr"),
    Case("sum", aten.sum, lambda xp, x: x.sum()),
    Case("sum of each row", lambda x: aten.sum(x, [1]), lambda xp, x: x.sum(1)),
    Case("sum of each column", lambda x: aten.sum(x, [0]), lambda xp, x: x.sum(0)),
    Case("amax", aten.amax, lambda xp, x: x.max()),
    Case("softmax", lambda x: aten._softmax(x, 1, False), _softmax, least_share=0, least_speedup=2),
    Case(
        "transpose",
        lambda x: x.t().contiguous(),
        lambda xp, x: x.T.copy("C"),
        least_share=0,
        least_speedup=0,
    ),
    Case(
        "layer norm",
        lambda x, weight: aten.native_layer_norm(x, weight.shape, weight, None, 1e-5)[0],
        _layer_norm,
        "mr",
        least_share=0,
        least_speedup=0,
    ),
    Case(
        "matmul",
        aten.mm,
        lambda xp, x, y: x @ y,
        "ss",
        least_share=0,
        least_speedup=0,
        uses_blas=True,
    ),
]


class Timing(NamedTuple):
    moved: int  # the bytes that the call must read and write
    ours: float  # seconds
    theirs: float | None  # None if CuPy cannot do it here


class Rehearsal:
    """The simulator against NumPy. Its results are checked, but its times say nothing of a GPU."""

    xp: ModuleType = np
    rounds, has_blas = 1, True

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape

    def upload(self, array: Array) -> Array:
        return array

    def share(self, array: Array) -> Tensor:
        return tensor(array, device="sim")

    def unshare(self, x: Tensor) -> Array:
        return x.numpy()

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def seconds(self, call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


class Gpu:
    """Times the device, by CUDA events.

    The launches queue up behind some copies, so that neither side's Python is in the time.
    """

    rounds, launches = 5, 10

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self.xp = shape, importlib.import_module("cupy")
        self.xp.get_default_memory_pool().free_all_blocks()  # the last case's may not fit this one
        self.ballast = self.xp.zeros(shape, np.float32), self.xp.zeros(shape, np.float32)

    @property
    def has_blas(self) -> bool:
        """cuBLAS is a package of its own, which CuPy loads when it is first named."""
        try:
            return self.xp.cuda.cublas is not None
        except ImportError:
            return False

    def upload(self, array: Array) -> Array:
        uploaded = self.xp.empty(array.shape, array.dtype)
        uploaded.set(array)  # cupy.asarray would take as much pinned memory again
        self.xp.cuda.get_current_stream().synchronize()
        return cast(Array, uploaded)

    def share(self, array: Array) -> Tensor:
        return from_dlpack(array)

    def unshare(self, x: Tensor) -> Array:
        return cast(Array, self.xp.from_dlpack(x))

    def copy(self, target: Any, source: Any) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes)

    def seconds(self, call: Callable[[], object]) -> float:
        cuda = self.xp.cuda
        start, end = cuda.Event(), cuda.Event()
        for _ in range(5 * self.launches):
            self.copy(*self.ballast)
        start.record()
        for _ in range(self.launches):
            call()
        end.record()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / 1000 / self.launches


_BENCHES: dict[str, type[Gpu | Rehearsal]] = {"cuda": Gpu, "sim": Rehearsal}


def matrix_shape(device: str) -> tuple[int, int]:
    """As large as the free memory allows, up to 512 MiB."""
    if device == "sim":
        return 96, 64
    cupy = importlib.import_module("cupy")
    cupy.get_default_memory_pool().free_all_blocks()
    free, rows = cupy.cuda.Device().mem_info[0], _MOST_ROWS
    while rows > 1 and _MATRICES * rows * _COLUMNS * 4 > free:
        rows //= 2
    return rows, _COLUMNS


def copy_bandwidth(device: str, shape: tuple[int, int]) -> float:
    """In bytes a second, counting both the read and the write."""
    bench = _BENCHES[device](shape)
    source, target = bench.xp.zeros(shape, np.float32), bench.xp.zeros(shape, np.float32)
    return 2 * int(source.nbytes) / _best(bench, lambda: bench.copy(target, source))[0]


def measure(name: str, device: str, shape: tuple[int, int]) -> Timing:
    """Time the case of this name. A wrong result is an error, and is not timed."""
    case, bench = next(each for each in CASES if each.name == name), _BENCHES[device](shape)
    side = min(shape)
    shapes = {"m": shape, "r": shape[1:], "s": (side, side)}
    random, xp = np.random.default_rng(0), bench.xp
    inputs = [random.random(shapes[kind], np.float32).astype(case.dtype) for kind in case.shapes]
    arrays = [bench.upload(each) for each in inputs]
    tensors = [bench.share(each) for each in arrays]
    has_rival = not case.uses_blas or bench.has_blas
    found = bench.unshare(case.ours(*tensors))
    expected = case.theirs(xp, *arrays) if has_rival else bench.upload(case.theirs(np, *inputs))
    if found.shape != expected.shape or not xp.allclose(found, expected, rtol=1e-3, atol=1e-5):
        raise AssertionError(f"opkit's result differs from {(xp if has_rival else np).__name__}'s")
    moved = sum(each.nbytes for each in (*arrays, expected))
    if not has_rival:
        return Timing(moved, _best(bench, lambda: case.ours(*tensors))[0], None)
    ours, theirs = _best(bench, lambda: case.ours(*tensors), lambda: case.theirs(xp, *arrays))
    return Timing(moved, ours, theirs)


def _best(bench: Gpu | Rehearsal, *calls: Callable[[], object]) -> list[float]:
    """They take turns, so that a change of clock speed hits all alike."""
    rounds = [[bench.seconds(call) for call in calls] for _ in range(bench.rounds)]
    return [min(times) for times in zip(*rounds, strict=True)]


def verdict(case: Case, share: float, speedup: float) -> str:
    """Whether the case's targets are met."""
    if not (case.least_share or case.least_speedup):
        return "none"
    return "met" if share >= case.least_share and speedup >= case.least_speedup else "MISSED"
