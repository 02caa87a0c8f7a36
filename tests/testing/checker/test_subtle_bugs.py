"""Faults that ordinary values on short axes do not show, each beside an operator that is right."""

import numpy as np
import pytest

import opkit as ok
from opkit.testing import CheckError, check_op

pytestmark = pytest.mark.slow

F32 = {"dtypes": ["float32"]}


def cause(op, *example, **options):
    with pytest.raises(CheckError) as caught:
        check_op(op, examples=[example], **options)
    with pytest.raises(AssertionError):
        exec(caught.value.reproduction, {})
    return caught.value.cause


def of_rows(function):
    def op(x):
        if x.ndim != 2 or not x.numel():
            raise ok.ShapeError("x must be a matrix with elements.")
        return ok.tensor(function(x.numpy()), x.dtype)

    return op


def softmax(x, least=-np.inf, seen=None):
    exps = np.exp(x - x[:, :seen].max(-1, keepdims=True, initial=least))
    return exps / exps.sum(-1, keepdims=True)


def online_softmax(x):
    largest, total = x[:, :1], 0
    for block in np.array_split(x, min(x.shape[1], 3), -1):
        before, largest = largest, np.maximum(largest, block.max(-1, keepdims=True))
        total = total * np.exp(before - largest) + np.exp(block - largest).sum(-1, keepdims=True)
    return np.exp(x - largest) / total


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def one_pass_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


@pytest.mark.parametrize(
    ("wrong", "right", "dtype", "expected"),
    [
        (online_softmax, softmax, "float32", "wrong on -inf"),
        (lambda x: softmax(x, least=0), softmax, "float32", "overflow"),
        (lambda x: softmax(x, seen=1024), softmax, "float32", "overflow"),
        (one_pass_variance, lambda x: x.var(-1), "float32", "cancellation"),
        (rms_norm, lambda x: rms_norm(x.astype("float32")), "float16", "overflow"),
    ],
)
def test_a_formula_that_loses_extreme_inputs(wrong, right, dtype, expected):
    x, options = np.ones((2, 5), dtype), {"reference": lambda x: right(x), "dtypes": [dtype]}
    with np.errstate(all="ignore"):
        assert cause(of_rows(wrong), x, **options) == expected


def test_a_formula_that_keeps_them():
    check_op(of_rows(softmax), lambda x: softmax(x), examples=[np.ones((2, 5), "f")], **F32)


def test_without_a_reference_a_lost_result_is_noted():
    report = check_op(of_rows(one_pass_variance), examples=[np.ones((2, 5), "f")], **F32)
    assert "with 4096 added" in report.notes[0]


def test_a_result_that_the_next_call_overwrites(torch):
    def twice_into(workspaces, empty):
        def twice(x):
            key = tuple(x.shape), x.dtype
            return workspaces.setdefault(key, empty(x)).copy_(x * 2)

        return twice

    assert cause(twice_into({}, ok.empty_like), ok.ones(3), **F32) == "result overwritten"
    assert cause(twice_into({}, torch.empty_like), torch.ones(3), **F32) == "result overwritten"


def in_blocks(torch, function):
    def op(x):
        torch._check(x.ndim == 2)
        return torch.cat([function(block) for block in x.split(1024, -1)], -1)

    return op


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cumsum"])
def test_a_row_that_is_done_block_by_block_needs_no_reference(torch, name):
    op = in_blocks(torch, lambda x: getattr(x, name)(-1))
    assert cause(op, torch.ones(2, 5), **F32) == "wrong at large sizes"


def test_blocks_that_may_be_meant_are_listed_as_not_checked(torch):
    op = in_blocks(torch, lambda x: x - x.mean(-1, keepdim=True))
    assert "whether blocks are meant" in check_op(op, examples=[torch.ones(2, 5)], **F32).unchecked


def test_a_sum_that_is_kept_in_16_bits(torch):
    def total(x):
        torch._check(x.ndim == 1 and len(x) > 0)
        return torch.tensor(np.cumsum(x.detach().numpy())[-1])

    options = {"reference": lambda x: x.sum(), "dtypes": ["float32", "float16"]}
    assert cause(total, torch.ones(5), **options) == "wrong result"


def test_the_reference_of_a_pytorch_operator_gets_pytorchs_tensors(torch):
    biased = lambda x: x.var(correction=0)  # noqa: E731
    assert cause(biased, torch.ones(5), reference=lambda x: x.var(), **F32) == "wrong result"


BACKWARDS_OF_A_SQUARE = {
    "right": lambda grad, x: 2 * grad * x,
    "loses the sign": lambda grad, x: 2 * grad.abs() * x,
    "ignores strides": lambda grad, x: (
        2 * grad * x.as_strided(x.shape, (x * 1).contiguous().stride())
    ),
    "one block": lambda grad, x: 2 * grad * x * (x.new_ones(x.numel()).cumsum(0) < 256).view_as(x),
    "wrong in float32": lambda grad, x: (1 + (x.itemsize == 8)) * grad * x,
    "NaN at 0": lambda grad, x: 2 * grad * x * x / x,
    "writes to grad": lambda grad, x: grad.mul_(2) * x,
    "writes to x": lambda grad, x: grad * x.data.mul_(2),
}


@pytest.mark.parametrize("how", BACKWARDS_OF_A_SQUARE)
def test_a_backward_that_is_wrong_on_some_calls(torch, how):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return BACKWARDS_OF_A_SQUARE[how](grad, *ctx.saved_tensors)

    options = {"dtypes": ["float32", "float64"]}
    if how == "right":
        check_op(Square, examples=[torch.ones(2, 3)], **options)
    else:
        assert cause(Square, torch.ones(2, 3), **options) == "wrong gradient"
