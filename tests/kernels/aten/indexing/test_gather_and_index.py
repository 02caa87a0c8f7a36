"""Operators that take indices or masks, against PyTorch."""

import itertools

import numpy as np
import pytest
from awkward_inputs import NUMBERS, arrangements, edge_values, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import REAL

pytestmark = pytest.mark.slow

aten = ok.ops.aten
SHAPES = [(), (0,), (1,), (3,), (2, 3), (3, 1), (0, 2), (2, 0), (2, 3, 2)]
each_dtype = pytest.mark.parametrize("dtype", REAL, ids=str)
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def integers(shape, low, high, seed=0, dtype="int64"):
    return ok.tensor(np.array(np.random.default_rng(seed).integers(low, high, shape)), dtype)


def flags(shape, seed=0):
    return integers(shape, 0, 2, seed, "bool")


@each_shape
def test_shapes_and_bounds_along_an_axis(shape, torch):
    check, x = Oracle(torch).check, small_values(shape)
    choices = [(-1, (0, 1)), (0, (0, 2)), (1, (0, 3)), (3, (0, 1)), (0, (-1, 0))]
    for other, (dim, bounds) in itertools.product(SHAPES, choices):
        index = integers(other, *bounds)
        check("gather", x, dim, index)
        check("scatter.value", x, dim, index, 7)
        check("index_select", x, dim, index)
        for src in (small_values(other, seed=1), small_values((3, 2), seed=1)):
            check("scatter.src", x, dim, index, src)
            check("scatter_add", x, dim, index, src)
        check("embedding", x, index)


def test_strides_of_every_argument(torch):
    check = Oracle(torch).check
    for x, index in zip(arrangements((3, 4)), [*arrangements((2, 3), "int64")][::-1], strict=True):
        index.numpy()[...] = index.numpy() % 3
        check("gather", x, 1, index)
        check("embedding", x, index)
        check("index_select", x, 1, index[0])
        check("index.Tensor", x, [None, index])
        check("scatter.src", small_values((3, 3)), 0, index, x)
        check("scatter_add", x.clone(), 0, index, x)
        check("index_put", x.clone(), [index], x[0], True)
        check("masked_select", x[:2, :3], index > 0)
        check("masked_scatter", small_values((2, 3)), index > 0, x)
        check("nonzero", x)


@each_dtype
def test_dtypes(dtype, torch):
    check, x = Oracle(torch).check, edge_values(dtype)
    index, picks = integers(x.shape, 0, len(x)), flags(x.shape)
    check("nonzero", x)
    check("masked_select", x, picks)
    check("embedding", x[:, None], index)
    for name in ("gather", "index_select"):
        check(name, x, 0, index)
    for number in NUMBERS:
        check("scatter.value", x, 0, index, number)
        check("index_put", x, [picks], ok.tensor(number))
    for other in REAL:
        y, small = small_values(x.shape, other, 1), small_values(x.shape, dtype)
        check("scatter.src", x, 0, index, y)
        check("scatter_add", small, 0, index, y)
        check("masked_scatter", x, picks, y)
        for accumulate in (False, True):
            check("index_put", small, [index], y, accumulate)


@each_dtype
def test_dtypes_of_indices_and_masks(dtype, torch):
    check, x = Oracle(torch).check, small_values((5,))
    unusual = integers(x.shape, 0, 2, dtype=dtype)
    check("gather", x, 0, unusual)
    check("gather", x, 0, unusual[:0])
    check("scatter.value", x, 0, unusual, 1)
    check("index_select", x, 0, unusual)
    check("embedding", x[:, None], unusual)
    check("index.Tensor", x, [unusual])
    check("masked_select", x, unusual)
    check("masked_scatter", x, unusual, x)
    check("repeat_interleave.Tensor", integers((4,), 0, 3, dtype=dtype))


def random_indices(shape, rng):
    indices, axis = [], 0
    while axis < len(shape) + (rng.random() < 0.05) and (not indices or rng.random() < 0.8):
        seed, kind = rng.integers(99), rng.random()
        if kind < 0.3:
            indices.append(None)
        elif kind < 0.55:
            covered = shape[axis : axis + rng.integers(1, 3)] if rng.random() < 0.9 else (2,)
            indices.append(flags(covered or (1,), seed))
            axis += indices[-1].ndim - 1
        else:
            lens = [(), (1,), (2,), (2,), (3, 1), (3, 2), (0,)][rng.integers(7)]
            most = 2 if rng.random() < 0.9 or 0 in shape else 4  # the next test has the rest
            indices.append(integers(lens, -most, most, seed))
        axis += 1
    return indices


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 0, 3), (2, 3, 2), (3, 2, 2, 3)], ids=str)
def test_index_and_index_put(shape, torch):
    check, rng, layouts = Oracle(torch).check, np.random.default_rng(0), [*arrangements(shape)]
    for _ in range(60):
        x, indices = layouts[rng.integers(len(layouts))], random_indices(shape, rng)
        if all(index is None for index in indices):  # PyTorch's refusal is an internal assertion
            with pytest.raises(ok.IndexingError, match="must hold a tensor"):
                aten.index(x, indices)
            continue
        found = check("index.Tensor", x, indices)
        selected = found[0].shape if found else ()
        for lens in (selected, selected[1:], (1, *selected), (2,)):
            values = small_values(lens, seed=1)
            check("index_put", x.clone(), indices, values, bool(rng.integers(2)))


def test_a_bad_index_is_refused_even_where_it_selects_nothing():
    with pytest.raises(ok.IndexingError, match="holds 3"):
        aten.index(ok.empty((2, 0)), [ok.tensor([3])])  # PyTorch checks only as it copies


@each_shape
def test_masks(shape, torch):
    check, x = Oracle(torch).check, small_values(shape)
    check("nonzero", x)
    check("nonzero", x * 0)
    for seed, other in enumerate(SHAPES):
        check("masked_select", x, flags(other, seed))
        for source in ((), (0,), (2, 2), (20,)):
            check("masked_scatter", x, flags(other, seed), small_values(source, seed=1))


@pytest.mark.parametrize("size", [None, 0, 3, 4, -1])
def test_repeat_interleave(size, torch):
    for repeats in ([], [0], [2, 0, 1], 3, [[1, 2]]):
        Oracle(torch).check(
            "repeat_interleave.Tensor", ok.tensor(repeats, "long"), output_size=size
        )


def test_negative_and_overflowing_repeats_are_refused():
    with pytest.raises(ok.InvalidValueError, match="must not be negative"):
        aten.repeat_interleave(ok.tensor([4, -1]), output_size=3)  # PyTorch writes past its result
    with pytest.raises(ok.AllocationError):
        aten.repeat_interleave(ok.tensor([2**62] * 4))
    with pytest.raises(ok.AllocationError):
        aten.repeat_interleave(ok.tensor([2**58]))


@pytest.mark.parametrize("bad", [3, -4, 2**62, -(2**63)])
def test_a_bad_index_is_named_and_nothing_is_written(bad):
    x, out = small_values((3, 2)), ok.tensor([7.0])
    before, index = x.tolist(), ok.tensor([[0, bad]])
    for call in (
        lambda: aten.gather.out(x, 0, index, out=out),
        lambda: aten.index_select.out(x, 0, index[0], out=out),
        lambda: aten.embedding.out(x, index, out=out),
        lambda: aten.index.Tensor_out(x, [index], out=out),
        lambda: aten.scatter_(x, 0, index, 9),
        lambda: aten.scatter_add_(x, 0, index, x),
        lambda: aten.index_put_(x, [index], out),
    ):
        with pytest.raises(ok.IndexingError, match=f"holds {bad} at .* axis 0, of length 3"):
            call()
        assert (x.tolist(), out.tolist()) == (before, [7.0])


def test_writing_in_place_reads_its_arguments_first():
    for write in (
        lambda x: aten.index_put_(x, [x], x),
        lambda x: aten.scatter_(x, 0, x, x),
        lambda x: aten.index_put.out(x, [x], x, out=x),
        lambda x: aten.gather.out(x, 0, aten.gather(x, 0, x), out=x),
    ):
        assert write(ok.tensor([1, 2, 0])).tolist() == [0, 1, 2]
    x = ok.tensor([1, 2, 0])
    assert aten.index_put_(x, [x], x, True).tolist() == [1, 3, 2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_add_up_in_float32(dtype):
    x, ones = aten.zeros([1], dtype=dtype), aten.ones([4096], dtype=dtype)
    index = aten.zeros([4096], dtype="int64")
    assert aten.scatter_add(x, 0, index, ones).tolist() == [4096]
    assert aten.index_put(x, [index], ones, True).tolist() == [4096]
    assert aten.index_put_(x, [index], ones, True).tolist() == [4096]


@pytest.mark.parametrize("options", [(1, False), (-1, True), (2, True)], ids=str)
def test_embeddings_options_change_its_gradient_as_in_pytorch(options, torch):
    def gradient(system):
        weight = system.tensor(np.arange(8.0).reshape(4, 2)).requires_grad_()
        rows = system.ops.aten.embedding(weight, system.tensor([[1, 2, 2], [2, 0, 1]]), *options)
        (rows * system.tensor(np.arange(12.0).reshape(2, 3, 2))).sum().backward()
        return weight.grad.numpy()

    np.testing.assert_allclose(gradient(ok), gradient(torch), rtol=1e-15)


def test_the_unused_part_of_src_gets_a_zero_gradient():
    src = aten.ones([2, 3]).requires_grad_()
    aten.scatter_add(aten.zeros([2, 2]), 1, ok.tensor([[1, 1]]), src).sum().backward()
    assert src.grad.tolist() == [[1, 1, 0], [0, 0, 0]]
