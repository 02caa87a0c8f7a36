"""What lessons 03 and 07 say of PyTorch and ONNX, asked of them."""

import itertools
import math
from pathlib import Path

import numpy as np
import onnx
import pytest

import opkit as ok
from opkit import course

# Lesson 03's calls, over a function that makes a tensor and a namespace of aten operators.
CALLS = [
    lambda t, aten: t([0.5, 3], "float16") * t([30000], "float64"),
    lambda t, aten: t([0.5, 3], "float16") * t([30000], "float64").squeeze(),
    lambda t, aten: t([0.5, 3], "float32") * t(30000, "float64"),
    lambda t, aten: t([10, 120, 250], "uint8") + 10,
    lambda t, aten: t([256], "bfloat16") + 1,
    lambda t, aten: t([2048], "float16") + 1,
    lambda t, aten: t([2**24], "float32") + 1,
    lambda t, aten: t([2**24 + 1], "int64") + t([0], "float32"),
    lambda t, aten: t([0.5, 3], "float16") * 0.5,
    lambda t, aten: t([0.5, 3], "float16") * t(0.5, "float64"),
    lambda t, aten: t([1, 2], "int8") * t(2, "int64"),
    lambda t, aten: t([1, 2], "int8") * 0.5,
    lambda t, aten: t([1, 2], "int8") + 0.5,
    lambda t, aten: t([1, 2], "int8") * t(0.5, "float64"),
    lambda t, aten: t(0.5, "float16") * t(0.5, "float64"),
    lambda t, aten: t([10, 120, 250], "uint8") == 266,
    lambda t, aten: t([1, 2], "int8") / t([1, 2], "int8"),
    lambda t, aten: t([0], "int8").exp(),
    lambda t, aten: t([1, 2], "int8") < 1.5,
    lambda t, aten: t([1, 2], "int8").sum(),
    lambda t, aten: aten.div(t([9, -9, 9], "int64"), t([4, 4, -4], "int64"), rounding_mode="floor"),
    lambda t, aten: aten.div(t([9, -9, 9], "int64"), t([4, 4, -4], "int64"), rounding_mode="trunc"),
    lambda t, aten: sum(t([40000] * 3, "float16")) / 3,
    lambda t, aten: sum(t([1] * 4096, "float16")) / 4096,
    lambda t, aten: t([40000] * 3, "float16").mean(),
    lambda t, aten: t([1] * 4096, "float16").mean(),
    lambda t, aten: t([40000] * 3, "float16").sum() / 3,
    lambda t, aten: t([40000] * 3, "float16").sum(dtype=t(0, "float32").dtype) / 3,
    lambda t, aten: aten.mul.out(t([20], "uint8"), t([13], "uint8"), out=t([0], "int64")),
    lambda t, aten: t([20], "int64") * t([13], "uint8"),
]


@pytest.mark.parametrize("call", CALLS)
def test_pytorch_gives_each_result_of_lesson_03(torch, call):
    ours = call(ok.tensor, ok.ops.aten)
    theirs = call(lambda data, name: torch.tensor(data, dtype=getattr(torch, name)), torch.ops.aten)
    assert (f"torch.{ours.dtype}", ours.tolist()) == (str(theirs.dtype), theirs.tolist())


def test_python_numbers_become_int64_and_float32(torch):
    for data, name in [([1], "int64"), ([1.0], "float32")]:
        assert (ok.tensor(data).dtype, torch.tensor(data).dtype) == (name, getattr(torch, name))


def test_the_same_dtypes_are_refused(torch):
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.mm(torch.ones(1, 1), torch.ones(1, 1).half())
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.ones(2, dtype=torch.int8).add_(0.5)
    assert torch.can_cast(torch.float64, torch.float16)
    assert not torch.can_cast(torch.float16, torch.int64)


def test_remainder_follows_the_divisor_and_fmod_the_number_divided(torch):
    top, bottom = torch.tensor([9, -9, 9]), torch.tensor([4, 4, -4])
    assert torch.remainder(top, bottom).tolist() == (top % bottom).tolist() == [1, 3, -3]
    assert torch.fmod(top, bottom).tolist() == [1, -1, 1]


def test_the_ported_addition_is_pytorchs(torch):
    add = course.Lesson(3).exercises["add_like_torch"].solution
    names = ("bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64")
    operands = [np.full(shape, 2049).astype(name) for name in names for shape in [(), (2,)]]
    for a, b in itertools.product(operands, operands):
        wanted = (torch.from_numpy(a) + torch.from_numpy(b)).numpy()
        np.testing.assert_array_equal(np.asarray(add(a, b)), wanted, strict=True)


def test_onnx_add_takes_one_type():
    assert [each.type_str for each in onnx.defs.get_schema("Add").inputs] == ["T", "T"]


def test_resizing_a_view_overwrites_its_neighbour(torch):
    b = torch.zeros(6)
    with pytest.warns(UserWarning, match="was resized"):
        torch.add(torch.tensor([1.0, 2.0, 3.0]), 10, out=b[1:3])
    assert b.tolist() == [0, 11, 12, 13, 0, 0]


def test_out_is_unbound(torch):
    out = torch.empty(2, 3)
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.neg(torch.ones(100), out=out) is out
    assert out.shape == (100,)


def test_overlap_is_refused_only_without_gaps(torch):
    base = torch.tensor([-1.0, 0.0, -3.0, 0.0, -5.0, 0.0, -7.0])
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.mul(base[0:3], 2, out=base[1:4])
    assert torch.mul(base[0:5:2], 2, out=base[2:7:2]).tolist() == [-2, -4, -8]


def test_leaky_relu_takes_floats_and_an_out_of_the_same_dtype(torch):
    leaky = torch.ops.aten.leaky_relu.out
    result = leaky(torch.tensor([math.nan, -math.inf, -2, 3]), 0.5, out=torch.empty(4))
    np.testing.assert_array_equal(result, [math.nan, -math.inf, -1, 3])
    assert torch.tensor(math.nan).relu().isnan()
    with pytest.raises(RuntimeError, match="Double"):
        leaky(torch.ones(2), 0.5, out=torch.empty(2, dtype=torch.float64))
    with pytest.raises(NotImplementedError, match="Long"):
        leaky(torch.tensor([1]), 0.5, out=torch.tensor([1]))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("include/c10/core/ScalarType.h", "promoteTypes"),
        ("include/c10/core/ScalarType.h", "canCast"),
        ("include/ATen/native/TypeProperties.h", "ResultTypeState"),
        ("_prims_common/__init__.py", "class ELEMENTWISE_TYPE_PROMOTION_KIND"),
        ("include/ATen/OpMathType.h", "opmath_type"),
        ("include/ATen/native/Resize.h", "resize_output"),
        ("include/ATen/MemoryOverlap.h", "assert_no_partial_overlap"),
        ("include/ATen/TensorIterator.h", "TensorIteratorBase"),
    ],
)
def test_the_files_named_hold_what_the_lessons_say(torch, file, name):
    assert name in (Path(torch.__file__).parent / file).read_text(encoding="utf-8")
