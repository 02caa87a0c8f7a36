"""Views, copies, factories, reductions and matrix products against PyTorch."""

import itertools

import pytest
from awkward_inputs import NUMBERS, arrangements, edge_values, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import FLOATS, REAL, bool_

pytestmark = pytest.mark.slow

aten = ok.ops.aten
SHAPES = [
    (),
    (0,),
    (3,),
    (2, 3),
    (2, 1),
    (2, 0, 3),
    (2, 3, 4),
    (2, 1, 3),
    (2, 3, 1, 1),
    (4, 1, 2, 3),
]
FORMATS = [None, "contiguous", "preserve", "channels_last", "channels_last_3d"]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
each_dtype = pytest.mark.parametrize("dtype", REAL, ids=str)


def forwards(shape):
    """PyTorch gets reversed tensors as copies, of which other views exist."""
    return [x for x in arrangements(shape) if min(x.strides, default=0) >= 0]


@each_shape
def test_views_of_axes(shape, torch):
    check, rank = Oracle(torch).check, len(shape)
    for x in list(arrangements(shape))[:: max(rank - 1, 1)]:
        for name in ("alias", "detach", "t", "squeeze"):
            check(name, x)
        for axis in range(-rank - 2, rank + 2):
            check("unsqueeze", x, axis)
            check("squeeze.dim", x, axis)
            check("squeeze.dims", x, [0, axis])
            check("transpose.int", x, axis, -1)
            check("permute", x, [axis, *range(rank - 1)])
            for index in (-4, -1, 0, 2):
                check("select.int", x, axis, index)
        for size in (
            shape,
            (2, *shape),
            (-1, *shape),
            shape[1:],
            [3 if n == 1 else -1 for n in shape],
        ):
            check("expand", x, size)


def test_slices(torch):
    ends = [None, -9, -2, 0, 1, 4, 2**63 - 1]
    for x, *bounds in itertools.product(arrangements((2, 5)), ends, ends, [-1, 0, 1, 2, 9]):
        Oracle(torch).check("slice.Tensor", x, -1, *bounds)


@each_shape
def test_reshaping(shape, torch):
    sizes = [(), (-1,), (2, -1), (-1, 3), (2, 1, -1), (2, -1, 2), (0, -1), (3, 0), (-1, -1), (-2,)]
    for x, size in itertools.product(forwards(shape), [*sizes, shape, shape[::-1]]):
        Oracle(torch).check("view", x, size)
        Oracle(torch).check("reshape", x, size)


def test_as_strided(torch):
    x = small_values((8,))[2:]
    for size, stride in [((), ()), ((0,), (1,)), ((2, 3), (1, 2)), ((2,), (-1,)), ((2,), (1, 1))]:
        for offset in (None, 0, 3, 8):
            Oracle(torch).check("as_strided", x, size, stride, offset)


@each_shape
def test_copies_choose_pytorchs_strides(shape, torch):
    oracle = Oracle(torch)
    for x in arrangements(shape):
        for memory_format in FORMATS:
            oracle.check("clone", x, memory_format=memory_format)
            oracle.check("_to_copy", x, dtype="double", memory_format=memory_format)
        oracle.check_overload(aten.fill.Scalar, x, 2)
        for source in (small_values(shape[1:]), small_values((2, *shape))):
            oracle.check("copy", x.clone(), source)
    for x, memory_format in itertools.product(forwards(shape), FORMATS[1:]):
        oracle.check("contiguous", x, memory_format=memory_format)


@each_dtype
def test_conversions(dtype, torch):
    for target in REAL:
        # C++ leaves it undefined what a float becomes in an integer that cannot hold it.
        may_overflow = dtype in FLOATS and target not in (*FLOATS, bool_)
        x = small_values((9,), dtype).abs() if may_overflow else edge_values(dtype)
        Oracle(torch).check("_to_copy", x, dtype=target)
        Oracle(torch).check("copy", small_values(x.shape, target), x)


@each_dtype
def test_filling(dtype, torch):
    check = Oracle(torch).check
    for size, number in itertools.product([(), (0,), (2, 3)], NUMBERS):
        check("full", size, number, dtype=dtype)
        check("full", size, number)
        check("fill.Scalar", small_values(size, dtype), number)
    for name, size in itertools.product(["zeros", "ones"], [(), (2, 0), (2, 3), (-1,)]):
        check(name, size, dtype=dtype)


@pytest.mark.parametrize("dtype", [None, *REAL], ids=str)
def test_arange(dtype, torch):
    oracle = Oracle(torch, ulps=1)
    for end in (0, 5, -1, 0.5, -0.5, 3.5, float("nan"), float("inf")):
        oracle.check("arange", end, dtype=dtype)
    for bounds in itertools.product([0, 5, 1.5], [0, 5, 3.5], [2, -2, 0, 0.25, 1.5]):
        oracle.check("arange.start_step", *bounds, dtype=dtype)
    oracle.check("arange", True, dtype=dtype)
    oracle.check("arange.start_step", False, True, True, dtype=dtype)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_empty(device, torch):
    oracle = Oracle(torch)
    for size, memory_format in itertools.product([*SHAPES, (2, 3, 4, 5, 6), (-1,)], FORMATS):
        options = {"dtype": "half", "memory_format": memory_format}
        theirs = oracle.run_torch(aten.empty.memory_format, [size], options)
        if isinstance(theirs, Exception):
            with pytest.raises(ok.OpkitError):
                aten.empty(size, device=device, **options)
        else:
            ours = aten.empty(size, device=device, **options)
            assert (ours.descriptor, ours.device) == (theirs[0].descriptor, device)
    out = ok.empty(0, "int8", device)
    assert aten.empty.out([2, 3], out=out).descriptor == ok.TensorDescriptor("int8", (2, 3))


def test_empty_out_takes_no_memory_format():
    with pytest.raises(ok.InvalidValueError, match="must be None"):
        aten.empty.out([2], memory_format="contiguous", out=ok.empty(2))


@each_shape
def test_reductions_over_axes(shape, torch):
    oracle = Oracle(torch, ulps=1)
    for x in list(arrangements(shape))[:: max(len(shape), 1)]:
        oracle.check("sum", x)
        oracle.check("mean", x)
        for dim, keepdim in itertools.product([[], [0], [-1], [1, 0], [0, 2], [0, 0]], [0, 1]):
            for name in ("sum.dim_IntList", "mean.dim", "amax"):
                oracle.check(name, x, dim, bool(keepdim))


@each_dtype
def test_reduction_dtypes(dtype, torch):
    oracle = Oracle(torch, ulps=1)
    x = ok.tensor([[0, 1, 3], [100, 100, 4]], dtype)
    oracle.check("amax", edge_values(dtype))
    oracle.check("amax", x, [1])
    for name, other in itertools.product(["sum", "mean"], [None, *REAL]):
        oracle.check(name, x, dtype=other)
    for other in REAL:
        for op in (aten.sum.out, aten.mean.dtype_out, aten.amax.out, aten.clone.out):
            oracle.check_overload(op, x, out=ok.empty(0, other))
        for op in (aten.sum.IntList_out, aten.mean.out):
            oracle.check_overload(op, x, [0], out=ok.empty(0, other))


@each_dtype
def test_product_dtypes(dtype, torch):
    oracle, x = Oracle(torch, ulps=2), small_values((2, 3), dtype)
    for other in REAL:
        y = small_values((3, 4), other)
        oracle.check("mm", x, y)
        oracle.check("bmm", x[None], y[None])
        oracle.check("addmm", small_values((2, 4), other), x, y)
        oracle.check_overload(aten.mm.out, x, x.t(), out=ok.empty(0, other))
    bias = edge_values(dtype)[-1].expand(2, 2).clone()  # NaN, for a float
    for beta, alpha in itertools.product([0, 1, 2, 0.5, 300], [1, -1, 0.5]):
        oracle.check("addmm", bias, x, x.t(), beta=beta, alpha=alpha)


def test_product_shapes(torch):
    oracle = Oracle(torch, ulps=1)
    shapes = [(), (0,), (3,), (2, 3), (3, 2), (3, 0), (0, 3), (2, 3, 3), (1, 3, 2), (4, 1, 2, 3)]
    for left, right in itertools.product(shapes, repeat=2):
        for name in ("matmul", "mm", "bmm"):
            oracle.check(name, small_values(left), small_values(right, seed=1))
    for x, y in itertools.product(arrangements((2, 3)), arrangements((3, 4))):
        oracle.check("mm", x, y)
    for shape in [(), (4,), (2, 1), (3,), (1, 2, 4)]:
        oracle.check_overload(aten.addmm.default, small_values(shape), x, y)
