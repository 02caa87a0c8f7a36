"""`out=` gives the right answer, or refuses and leaves `out` as it was."""

import numpy as np
import pytest
from awkward_inputs import arrangements, small_values
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit.testing import TensorFactory, assert_equal, expect_failure

aten = ok.ops.aten
t = ok.tensor


def test_out_does_not_pick_the_compute_dtype(library):
    out = ok.empty(1, "int64")
    assert aten.mul.out(t([20], "uint8"), t([13], "uint8"), out=out).tolist() == [4]


def test_a_view_is_never_resized(library):
    base = aten.zeros([6])
    with expect_failure("InvalidArgument", match="static"):
        aten.add.out(t([1.0, 2.0, 3.0]), 10, out=base[1:3])
    assert base.tolist() == [0] * 6


def test_an_out_that_overlaps_itself_is_refused(library):
    base = t([7.0] * 9)
    for out in (base[0].expand(3, 3), base.as_strided((3, 3), (2, 2))):
        with expect_failure(match="overlaps itself"):
            aten.neg.out(aten.ones([3, 3]), out=out)
    assert base.tolist() == [7] * 9


def test_an_out_that_overlaps_an_input_gets_the_right_answer(library):
    a = aten.arange(1.0, 9.0)
    aten.mul.out(a[0:6:2], 10, out=a[2:8:2])
    assert a.tolist() == [1, 2, 10, 4, 30, 6, 50, 8]


@st.composite
def windows(draw):
    """Twenty elements of an array of 70."""
    step = draw(st.sampled_from([1, 2, 3, -1, -2]))
    start = draw(st.integers(0, 4))
    return lambda array: array[::step][start : start + 20]


@pytest.mark.parametrize("name", ["portable", "optimized"])
@given(source=windows(), target=windows())
def test_any_overlap_reads_the_input_first(name, source, target):
    for op, sign in ((aten.neg.out, -1), (aten.clone.out, 1), (lambda x, out: out.copy_(x), 1)):
        memory, expected = np.arange(70.0), np.arange(70.0)
        target(expected)[...] = sign * source(expected)
        with ok.kernel_library(name):
            op(ok.from_numpy(source(memory)), out=ok.from_numpy(target(memory)))
        assert_equal(memory, expected)


def test_in_place_with_a_view_of_itself(library):
    x = small_values((40, 40))
    expected = x + x.t() + (x + x.t())[0]
    x += x.t()
    x += x[0]
    assert_equal(x, expected)


def test_an_input_may_be_the_out_that_grows_or_is_rearranged(library):
    x = t([1.0, 2.0])
    assert aten.add.out(x, t([[10.0], [20.0]]), out=x).tolist() == [[11, 12], [21, 22]]
    x = small_values((5, 40))
    expected = -x.t().clone()
    assert_equal(aten.neg.out(x.t(), out=x), expected)


def test_an_out_with_any_strides_is_written_and_nothing_else(library):
    x = small_values((2, 3, 4), seed=1)
    for out in arrangements(x.shape):
        if not out.descriptor.overlaps_itself:
            memory, strides = out.storage.numpy("float32"), out.strides
            memory[...] = 99
            assert_equal(aten.neg.out(x, out=out), -x)
            assert (out.strides, np.count_nonzero(memory != 99)) == (strides, 24)


def test_a_resized_out_has_the_strides_of_the_result_unless_it_is_bound(library):
    tf = TensorFactory("float")
    x = tf.full_channels_last((2, 3, 4, 5), 1)
    for op in (aten.neg.out, aten.clone.out):
        assert op(x, out=ok.empty(0)).strides == x.strides
        assert op(x, out=tf.zeros((120, 1, 1, 1), dynamism="bound")).descriptor.is_contiguous


def test_views_follow_an_out_that_grows():
    out = t([1.0, 2.0])
    view, array = out[1:], out.numpy()
    aten.neg.out(aten.arange(5.0), out=out)
    assert (view.tolist(), array.tolist()) == ([-1], [1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: aten.div.out_mode(t([1, 2]), t([1, 0]), rounding_mode="floor", out=out), "0"),
        (lambda out: aten.add.out(t([1, 2]), t([1, 2, 3]), out=out), "do not broadcast"),
        (lambda out: aten.add.out(t([1, 2]), 0.5, out=out), "to hold the float32 result"),
        (lambda out: aten.neg.out(t([1, 2], device="meta"), out=out), "must be on 'meta'"),
        (lambda out: aten.full.out([4], 1e30, out=out), "cannot hold"),
        (lambda out: out.add_(t([[1], [2]])), "never resizes"),
    ],
)
def test_a_refusal_changes_nothing(call, message, library):
    out = t([7])
    with expect_failure("InvalidArgument", match=message):
        call(out)
    assert_equal(out, t([7]))


def test_too_large_a_result_changes_nothing(library):
    out, huge = t([7.0]), t(1.0).expand(2**30, 2**30)
    for call in (
        lambda: aten.neg.out(huge, out=out),
        lambda: aten.clone.out(huge, out=out),
        lambda: aten._to_copy.out(t(1, "int8").expand(huge.shape), out=out),
        lambda: aten.zeros.out([2**62, 4], out=out),
    ):
        with expect_failure("MemoryAllocationFailed"):
            call()
    assert_equal(out, t([7.0]))


def test_read_only_memory_is_refused(library):
    with expect_failure(match="read-only"):
        aten.neg.out(t([1.0]), out=ok.from_numpy(np.frombuffer(bytes(4), np.float32)))
