"""Views of parts, every view's `_copy` form, and copies that move elements, against PyTorch."""

import itertools
import re

import numpy as np
import pytest
from awkward_inputs import NUMBERS, arrangements, edge_values, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import REAL

pytestmark = pytest.mark.slow

aten = ok.ops.aten
SHAPES = [(), (0,), (5,), (2, 3), (3, 1), (2, 0, 3), (2, 3, 4), (2, 3, 2, 2)]
each_dtype = pytest.mark.parametrize("dtype", REAL, ids=str)
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def some(shape):
    """Permuted, with gaps and an offset, reversed, and expanded."""
    return list(arrangements(shape))[-2 * len(shape) - 2 :][:4]


def view_calls(shape):
    yield from ((name,) for name in ("alias", "detach", "lift_fresh", "t", "squeeze"))
    yield ("view_as_real",)
    yield "expand", (2, *shape)
    for dim in (-1, 0, 1, 4):
        yield from ((name, dim) for name in ("unsqueeze", "squeeze.dim", "unbind.int"))
        yield "squeeze.dims", [dim]
        yield "transpose.int", 0, dim
        yield "permute", [dim, *range(len(shape) - 1)]
        yield "select.int", dim, -2
        yield "slice.Tensor", dim, 1, None, 2
        yield from (("split.Tensor", size, dim) for size in (-1, 0, 1, 2, 9))
        yield from (("split_with_sizes", n, dim) for n in ([], [0], [2, 0, 1], [3, -1], [1, 1]))
        for pair in [(0, 0), (0, 1), (1, 2), (-2, 1), (-2, 3), (2, 0), (-9, 1), (1, -1), (2, 9)]:
            yield "narrow", dim, *pair
            yield "unfold", dim, *pair
        yield from (("diagonal", offset, dim, 0) for offset in (-9, -1, 0, 2))


def copy_name(name):
    base, dot, overload = name.partition(".")
    return f"{base}_copy{dot}{overload}"


@each_shape
def test_views_and_their_copies(shape, torch):
    check = Oracle(torch).check
    for x, (name, *args) in zip(itertools.cycle(some(shape)[:3]), view_calls(shape)):
        if check(name, x, *args) is None:
            with pytest.raises(ok.OpkitError):
                ok.find_op(f"aten::{copy_name(name)}")(x, *args)
            continue
        copy = ok.find_op(f"aten::{copy_name(name)}")
        results = Oracle(torch).check_overload(copy, x, *args)
        assert all(r.descriptor.is_contiguous and r.dynamism == "unbound" for r in results)
        copies, views = copy(x, *args), ok.find_op(f"aten::{name}")(x, *args)
        if isinstance(copies, ok.Tensor):
            copies, views = [copies], [views]
        assert all(
            c.storage is not v.storage is x.storage for c, v in zip(copies, views, strict=True)
        )


def test_view_copy_takes_any_strides_and_as_strided_copy_reads_the_storage(torch):
    check = Oracle(torch).check
    for x, size in itertools.product(arrangements((2, 3, 2)), [(-1,), (6, 2), (2, 6), (5,)]):
        check("view_copy", x, size)
    for offset in (None, 0, 3, 8):
        check("as_strided_copy", small_values((8,))[2:], (2, 3), (1, 2), offset)


def test_a_list_of_outs_is_checked_as_a_whole():
    x, first, second = ok.tensor([1, 2, 3]), ok.tensor([7, 7]), ok.tensor([7])
    for outs in ([first], [first, second.to("int32")], [first, first[:1]], [first, x[:2]]):
        with pytest.raises(ok.OpkitError):
            aten.split_copy.Tensor_out(x, 2, out=outs)
        assert (first.tolist(), x.tolist()) == ([7, 7], [1, 2, 3])
    assert aten.split_with_sizes_copy.out(x, [2, 1], out=[first, second]) is None
    assert (first.tolist(), second.tolist()) == ([1, 2], [3])
    aten.unbind_copy.int_out(x, out=[x[1], x[2], x[0]])
    assert x.tolist() == [3, 1, 2]


@pytest.mark.parametrize("name", ["view_as_real", "view_as_real_copy"])
def test_complex_views_say_why_they_refuse(name):
    with pytest.raises(ok.DTypeError, match="opkit has no complex dtypes"):
        getattr(aten, name)(ok.tensor([1.0]))


def test_a_piece_that_is_never_used_gets_a_zero_gradient():
    x = aten.ones([2, 3]).requires_grad_()
    (aten.split(x, 2, 1)[1].sum() + 2 * aten.unbind(x)[0].sum()).backward()
    assert x.grad.tolist() == [[2, 2, 3], [0, 0, 1]]


def test_writing_through_a_piece_reaches_the_gradient():
    x = aten.ones([3]).requires_grad_()
    y = x.clone()
    head, tail = aten.split(y, 2)
    head *= 5
    (y.sum() + tail.sum()).backward()
    assert x.grad.tolist() == [5, 5, 2]


@pytest.mark.parametrize("shape", [(2, 4, 3), (2, 1, 3, 2), (2, 2, 2, 2)], ids=str)
def test_a_refused_view_names_axes_that_it_would_merge_and_cannot(shape):
    refusals = 0
    for x, size in itertools.product(arrangements(shape), [(-1,), (2, -1), (-1, 2), (2, -1, 2)]):
        try:
            expected = np.reshape(x.numpy(), size, copy=False)
        except ValueError:
            with pytest.raises(ok.ShapeError, match="Use reshape") as refusal:
                x.view(size)
            outer, inner = map(int, re.search(r"axes (\d)-(\d)", str(refusal.value)).groups())
            assert x.strides[outer] != x.strides[inner] * x.shape[inner]
            assert set(x.shape[outer + 1 : inner]) <= {1}
            assert np.prod(shape[inner:]) not in np.cumprod(x.reshape(size).shape[::-1])
            refusals += 1
        else:
            assert x.view(size).tolist() == expected.tolist()
    assert refusals


@each_shape
def test_moving_elements(shape, torch):
    check = Oracle(torch).check
    for x in some(shape)[1:3]:
        for dims in ([], [0], [-1], [1, 0], [0, 0], [4]):
            check("flip", x, dims)
            for shifts in ([], [1], [-7], [2**63 - 1, 2]):
                check("roll", x, shifts, dims)
        for diagonal in (-9, -1, 0, 1, 2**40):
            check("tril", x.clone(), diagonal)
        for repeats in ([], [2], [0, 2], [1, 2, 1], [2, 1, 1, 1, 2], [-1, 1, 1]):
            check("repeat", x, repeats)
        for dim in range(-1, len(shape) + 2):
            check("stack", [x], dim)
            check("stack", [x, x * 2, x], dim)
            check("stack", [x, small_values((2, 3))], dim)
    check("stack", [])


def test_channels_last_is_kept(torch):
    check = Oracle(torch).check
    x = small_values((2, 3, 4, 5)).contiguous(memory_format="channels_last")
    for dim in range(4):
        check("flip", x, [dim])
        check("roll", x, [1], [dim])
        Oracle(torch).check_overload(aten.stack.default, [x, x], dim)
        check("index.Tensor", x, [*[None] * dim, ok.tensor([1, 0])])
        check("index.Tensor", x, [*[None] * dim, aten.ones([x.shape[dim]], dtype="bool")])
        check("select_scatter", x, aten.select(x, dim, 0), dim, 1)
    check("full_like", x, 2)


@each_shape
def test_replacing_a_part(shape, torch):
    check = Oracle(torch).check
    for x, dim in itertools.product(some(shape)[:1], [-1, 0, 4]):
        for lens in {(), shape[1:], shape[:-1], (1, *shape[1:]), (*shape[:-1], 2)}:
            src = small_values(lens, seed=1)
            for index in (-1, 2):
                check("select_scatter", x.clone(), src, dim, index)
            for bounds in [(), (1, 2), (-3, None, 2), (0, 1, 0)]:
                check("slice_scatter", x.clone(), src, dim, *bounds)


@each_dtype
def test_dtypes(dtype, torch):
    check, x = Oracle(torch).check, aten.repeat(edge_values(dtype), [2, 1])
    check("flip", x, [1])
    check("roll", x, [3])
    check("tril", aten.repeat(x, [15, 1]), -1)
    check("repeat", x, [2, 2])
    check("t_copy", x)
    for other in REAL:
        y = small_values(x.shape, other).abs() if other != "bool" else x > 0
        check("stack", [x, y])
        check("stack", [x[0, 1], y[0, 0]])
        check("select_scatter", x, y[0], 0, 1)
        check("slice_scatter", x, y)
        Oracle(torch).check_overload(aten.stack.out, [x], out=ok.empty(0, other))
        Oracle(torch).check_overload(aten.full_like.default, x, 2, dtype=other)
    for number in NUMBERS:
        check("full_like", x, number)
        check("full_like", x[0, 0], number)
        check("scalar_tensor", number, dtype=dtype)
        check("scalar_tensor", number)


@each_shape
def test_full_like_chooses_pytorchs_strides(shape, torch):
    for x in arrangements(shape):
        for memory_format in (None, "contiguous", "channels_last"):
            Oracle(torch).check("full_like", x, 2, memory_format=memory_format)


def test_full_like_takes_only_the_descriptor():
    x = ok.empty(2, "float64", "meta").requires_grad_()
    assert aten.full_like(x, 3).device == "meta"
    filled = aten.full_like(x, 3, device="cpu")
    assert (filled.tolist(), filled.dtype, filled.requires_grad) == ([3, 3], x.dtype, False)
