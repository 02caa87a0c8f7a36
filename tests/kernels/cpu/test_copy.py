"""The optimized kernels that move data, against the portable ones."""

import itertools

import numpy as np
import pytest
from strided import assert_as_portable, on_library, strided

import opkit as ok

aten = ok.ops.aten
SIZES = ["bool", "bfloat16", "float32", "int64"]  # one dtype of each size
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 17, 33, 70]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def shapes(rng, count, ranks=(0, 1, 2, 3, 4)):
    while count:
        shape = rng.choice(LENGTHS, rng.choice(ranks)).tolist()
        if np.prod(shape) < 100_000:
            count -= 1
            yield shape


@pytest.mark.parametrize("dtype", SIZES)
def test_a_copy_from_any_strides(rng, dtype):
    for shape in [*shapes(rng, 100), (301, 517), (3, 70_001), (70_001, 3), (200_003,)]:
        x = strided(rng, shape, dtype)
        assert_as_portable(aten.clone, x, memory_format="contiguous")
        if len(shape) == 4:
            assert_as_portable(aten.clone, x, memory_format="channels_last")


def test_a_copy_into_a_view_leaves_the_gaps_alone(rng):
    for shape in shapes(rng, 100, (1, 2, 3)):
        x, memory = strided(rng, shape), np.full([2 * n + 1 for n in shape], 99, np.float32)
        place = tuple(slice(1, 1 + n * gap, gap) for n in shape for gap in [rng.integers(1, 3)])
        wanted = memory.copy()
        wanted[place] = x.numpy()
        on_library("optimized", aten.copy_, ok.from_numpy(memory[place]), x)
        np.testing.assert_array_equal(memory, wanted)


VALUES = np.tile([-300.7, -129, -1.5, -0.0, 0.4, 127.9, 256, 1000.3, 2049.0001, 60000], 10)


@pytest.mark.parametrize("source", ["bool", "int64", "float16", "float32", "float64"])
def test_casts_wrap_and_round_as_the_portable_ones_do(source):
    for target in ok.core.dtypes.REAL:
        assert_as_portable(aten._to_copy, ok.from_numpy(VALUES.astype(source)), dtype=target)


@pytest.mark.parametrize("target", ["uint8", "int8"])
def test_strided_casts_wrap_too(target):
    assert_as_portable(aten._to_copy, ok.from_numpy(VALUES.astype("float32")[::3]), dtype=target)


def test_a_copy_that_is_written_past_the_cache():
    x = ok.from_numpy(np.arange(4099 * 1031, dtype=np.float32).reshape(4099, 1031)[:, 1:])
    assert_as_portable(aten.clone, x)


@pytest.mark.parametrize("layout", ["NHWC", "NCHWc4", "NCHWc8", "CHWNc4"])
def test_layouts_there_and_back(rng, layout):
    x = strided(rng, (3, 24, 13, 11), layout="contiguous")
    (there,), (wanted,) = (
        on_library(n, ok.to_layout, x, layout) for n in ("optimized", "portable")
    )
    np.testing.assert_array_equal(there.storage.numpy(), wanted.storage.numpy())
    (back,) = on_library("optimized", ok.to_layout, there, "NCHW", source=layout)
    np.testing.assert_array_equal(back.storage.numpy(), x.storage.numpy())


def test_a_view_is_copied_onto_its_own_base(library):
    x = ok.tensor([[1.0, 2.0], [3.0, 4.0]])
    aten.transpose_copy.int_out(x, 0, 1, out=x)
    assert x.tolist() == [[1, 3], [2, 4]]


def test_cat_and_stack(rng):
    for shape in shapes(rng, 40, (1, 2, 3)):
        axis = int(rng.integers(-len(shape), len(shape)))
        assert_as_portable(aten.stack, [strided(rng, shape) for _ in range(3)], axis)
        parts = []
        for shape[axis] in rng.choice(LENGTHS, 3):
            parts.append(strided(rng, shape))
        assert_as_portable(aten.cat, parts, axis)
    mixed = [strided(rng, (5, 9), dtype, "contiguous") for dtype in ("float16", "float64")]
    assert_as_portable(aten.cat, mixed, 1)


def test_padding_and_cutting(rng):
    for shape in shapes(rng, 80, (1, 2, 3, 4)):
        pad = [int(rng.integers(-((n - 1) // 2), 4)) for n in shape[::-1] for _ in range(2)]
        assert_as_portable(aten.constant_pad_nd, strided(rng, shape), pad, 1.5)


def test_flipping_rolling_and_repeating(rng):
    for shape in shapes(rng, 40, (1, 2, 3)):
        x, rank = strided(rng, shape), len(shape)
        dims = rng.integers(-rank, rank, 3).tolist()
        assert_as_portable(aten.flip, x, list({dim % rank for dim in dims}))
        assert_as_portable(aten.roll, x, rng.integers(-80, 80, 3).tolist(), dims)
        assert_as_portable(aten.roll, x, [5])
        assert_as_portable(aten.repeat, x, rng.integers(1, 3, rank + 1).tolist())


@pytest.mark.parametrize("dtype", SIZES)
def test_filling(rng, dtype):
    for length, value in itertools.product([1, 3, 31, 70_001], [0, 3]):
        assert_as_portable(aten.full, [length], value, dtype=dtype)
        assert_as_portable(aten.full_like, strided(rng, (length, 2), dtype), value)


def test_a_remembered_plan_keeps_the_sign_of_a_zero(library):
    x = aten.ones([3])
    for zero in (0.0, -0.0, 0.0):
        for found in (
            aten.full([3], zero),
            aten.fill(x, zero),
            aten.constant_pad_nd(x, [1, 0], zero),
        ):
            assert np.signbit(found.numpy()[0]) == np.signbit(zero)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_index_select_and_embedding(rng, dtype):
    for shape in shapes(rng, 40, (1, 2, 3)):
        axis = int(rng.integers(len(shape)))
        places = rng.integers(0, shape[axis], (6, 5)).astype(dtype)
        x = strided(rng, shape, layout="contiguous")
        assert_as_portable(aten.index_select, x, axis, ok.from_numpy(places[0]))
        table = strided(rng, (shape[axis], shape[-1]))
        assert_as_portable(aten.embedding, table, ok.from_numpy(places))


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("shape", [(2, 3), (1,)])
def test_a_bad_index_is_refused_before_out_is_touched(library, bad, shape):
    table, index, out = aten.ones((4, 3)), ok.tensor([0, bad]), aten.zeros(shape)
    with pytest.raises(ok.IndexingError, match=f"holds {bad}"):
        aten.embedding.out(table, index, out=out)
    with pytest.raises(ok.IndexingError, match=f"holds {bad}"):
        aten.index_select.out(table, 0, index, out=out)
    assert out.shape == shape
    assert not out.numpy().any()
