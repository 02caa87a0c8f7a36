"""The CUDA library's kernels against the CPU's portable ones.

The cases take the paths that small samples never reach: packs, tiles, several warps or blocks.
"""

import operator
from collections.abc import Callable
from math import inf, nan

import numpy as np

from opkit.core.creation import from_numpy
from opkit.core.dtypes import FLOATS
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.tracing import trace
from opkit.kernels.layout_conversion import to_layout
from opkit.kernels.libraries import kernel_library
from opkit.testing.assertions import assert_close
from opkit.variants.functional import tensor


def r(*shape: int, dtype: str = "float32", scale: float = 1) -> Tensor:
    """Random numbers, which are the same for the same shape."""
    return tensor(np.random.default_rng(shape).normal(size=shape) * scale, dtype)


def last(x: Tensor) -> Tensor:
    return to_layout(x, "NHWC")


def backwards(x: Tensor) -> Tensor:
    return from_numpy(x.numpy()[::-1, ::-1])


def holed(x: Tensor) -> Tensor:
    """With rows that start at -inf, are all -inf, or hold +inf or NaN."""
    array = x.numpy()
    array[0, :-3], array[1], array[2, 5], array[3, [9, 700]] = -inf, -inf, inf, nan
    return x


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    transposed: bool = False,
    groups: int = 1,
) -> tuple[object, ...]:
    extra = [int(transposed and stride > 1)]
    return "convolution", x, w, bias, [stride], [padding], [dilation], transposed, extra, groups


# Each is a function, so that importing this makes no tensors.
CASES: dict[str, Callable[[], tuple[object, ...]]] = {
    "packs and a tail": lambda: ("add.Tensor", r(9001), r(9001)),
    "packs of half": lambda: ("mul.Tensor", r(9001, dtype="half"), 3.0),
    "packs with a repeated input": lambda: ("add.Tensor", r(3, 5, 600), r(5, 1)),
    "packs in rows with gaps": lambda: ("add.Tensor", r(40, 256)[:, 4:204], r(200)),
    "misaligned": lambda: ("add.Tensor", r(9001)[1:], r(9000)),
    "rows that break packs": lambda: ("add.Tensor", r(40, 203)[:, :200], r(200)),
    "negative strides": lambda: ("add.Tensor", backwards(r(70, 90)), r(90, 70).t()),
    "bfloat16": lambda: ("mul.Tensor", r(9001, dtype="bfloat16"), r(1, dtype="bfloat16")),
    "subnormals": lambda: ("add.Tensor", r(9001, scale=1e-40), r(1, scale=1e-40)),
    "a maths function": lambda: ("gelu", r(9001, scale=3)),
    "eight axes": lambda: ("add.Tensor", r(*[3] * 8).permute(7, 5, 3, 1, 0, 2, 4, 6), r(*[3] * 8)),
    "transposing": lambda: ("copy", r(2, 40, 7, 5), last(r(2, 40, 7, 5, dtype="half"))),
    "sum over blocks": lambda: ("sum", r(70_003)),
    "sum of columns over blocks": lambda: ("sum.dim_IntList", r(1500, 40), [0]),
    "sum of rows": lambda: ("sum.dim_IntList", r(37, 1000), [1]),
    "sum of axes apart": lambda: ("sum.dim_IntList", r(30, 7, 44), [0, 2]),
    "sum of a broadcast": lambda: ("sum.dim_IntList", r(50, 1).expand(3, 50, 60), [0, 2]),
    "first of ties over blocks": lambda: ("max.dim", r(2, 40_000, dtype="int32"), 1),
    "argmin in logical order": lambda: ("argmin", r(90, 100, dtype="int32").t()),
    "first NaN": lambda: ("max.dim", holed(r(6, 1001)), 1),
    "variance far from 0": lambda: ("var_mean.correction", r(2, 40_000) + 100, [1]),
    "softmax of rows": lambda: ("_softmax", holed(r(6, 4100, scale=30)), 1, False),
    "softmax of columns": lambda: ("_log_softmax", holed(r(6, 1001)).t().contiguous(), 0, False),
    "layer norm": lambda: (
        "native_layer_norm",
        *(r(5, 20, 60, dtype="half"), [20, 60], r(20, 60), r(20, 60), 1e-5),
    ),
    "mm": lambda: ("mm", r(70, 35), r(35, 130)),
    "addmm of views": lambda: ("addmm", r(130), r(35, 70).t(), backwards(r(130, 35)).t()),
    "bmm of bytes": lambda: ("bmm", r(3, 5, 40, dtype="int8", scale=30), r(3, 40, 6, dtype="int8")),
    "convolution": lambda: conv(r(2, 6, 11, 9), r(40, 3, 3, 2), r(40), 2, 1, groups=2),
    "channels last": lambda: conv(last(r(2, 5, 9, 9)), r(70, 5, 3, 3), None, 1, 2, 2),
    "transposed": lambda: conv(r(2, 4, 3, 4, 5), r(4, 3, 2, 3, 2), r(6), 2, 1, 1, True, 2),
    "max pool": lambda: (
        "max_pool2d_with_indices",
        last(r(2, 5, 17, 19)),
        [3],
        [2],
        [1],
        [1],
        True,
    ),
    "batch norm": lambda: (
        "_native_batch_norm_legit_no_training",
        *(last(r(2, 8, 20, 20)), r(8), None, r(8), r(8).abs(), 0.1, 1e-5),
    ),
    "rows by index": lambda: ("index_select", r(9, 300), 0, tensor([8, 0, 3, 3])),
    "cat of dtypes": lambda: ("cat", [r(3, 40), r(5, 40, dtype="int32"), r(0)], -2),
    "pad and cut": lambda: ("constant_pad_nd", r(9, 30).t(), [2, -3, -1, 4], 7),
}


def run(case: str, device: str) -> tuple[list[Tensor], set[str]]:
    """The results of the case's call, and the kernel libraries that it used."""
    name, *arguments = CASES[case]()
    arguments = [_moved(each, device) for each in arguments]
    with trace() as calls, kernel_library("portable"):
        results = operator.attrgetter(str(name))(ops.aten)(*arguments)
    libraries = {call.library for call in calls if call.library}
    return list(results) if isinstance(results, list | tuple) else [results], libraries


def _moved(value: object, device: str) -> object:
    """A tensor becomes the same view of a copy of its whole storage, which `to` would not give."""
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    if not isinstance(value, Tensor):
        return value
    storage = tensor(value.storage.numpy(), device=device).storage
    return Tensor(value.descriptor, storage, value.offset, "static")


def check(case: str, device: str) -> None:
    """Raise unless a CUDA kernel runs, and gives the CPU's results."""
    (found, libraries), (expected, _) = run(case, device), run(case, "cpu")
    if libraries != {"CUDA"}:
        raise AssertionError(f"expected only CUDA kernels, found {sorted(libraries)}")
    for ours, cpus in zip(found, expected, strict=True):
        if ours.descriptor != cpus.descriptor:
            raise AssertionError(f"expected {cpus.descriptor}, found {ours.descriptor}")
        values = np.abs(cpus.numpy().astype(np.float64))
        # Float sums differ by their order, in proportion to their terms and not their result.
        rtol = {2: 1e-3, 4: 4e-6}[cpus.dtype.itemsize] if cpus.dtype in FLOATS else 0
        atol = rtol * values[np.isfinite(values)].max(initial=0)
        assert_close(ours.to("cpu"), cpus, rtol=rtol, atol=atol)
