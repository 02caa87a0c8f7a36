"""`resize_out` gives a kernel written by hand the rule that the derived kernels follow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit.kernels import resize_out

shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)


def outcome(action, out):
    try:
        action(out)
    except ok.ShapeError:
        return "refused", out.descriptor
    return "resized", out.descriptor


@given(shapes, shapes, st.sampled_from(["static", "bound", "unbound"]))
def test_it_agrees_with_a_derived_kernel(first, shape, dynamism):
    x = ok.tensor(np.ones(shape), "float32")
    out, other = (ok.empty(first, dynamism=dynamism) for _ in range(2))
    found = outcome(lambda out: resize_out(out, shape), out)
    wanted = outcome(lambda out: ok.ops.aten.neg.out(x, out=out), other)
    assert found[0] == wanted[0]
    assert out.numpy().shape == other.shape == (shape if found[0] == "resized" else first)
    assert out.descriptor.is_contiguous


def test_a_view_of_the_right_shape_is_left_alone_and_any_other_is_refused():
    base = ok.tensor(np.arange(8))
    out = base[1::3]
    resize_out(out, [3])
    with pytest.raises(ok.ShapeError, match="static"):
        resize_out(out, (2,))
    assert (out.tolist(), out.strides, out.offset) == ([1, 4, 7], (3,), 1)


def test_a_bound_out_grows_back_in_the_same_memory():
    out = ok.empty((2, 3), dynamism="bound")
    memory = out.numpy()
    for shape in [(1, 1), (3, 2)]:
        resize_out(out, shape)
        assert np.shares_memory(out.numpy(), memory)


def test_a_meta_tensor_takes_symbolic_lengths():
    out = ok.empty(0, device="meta")
    resize_out(out, ("batch", 3))
    assert str(out.shape) == "(batch, 3)"


@pytest.mark.parametrize("shape", [(-1,), (1.5,), None, ("batch",), (1,) * 65, (2**62,)])
def test_a_shape_that_cannot_be_leaves_out_as_it_was(shape):
    out = ok.tensor([1.0, 2.0])
    with pytest.raises(ok.OpkitError):
        resize_out(out, shape)
    assert out.tolist() == [1, 2]


def test_out_must_be_a_tensor():
    with pytest.raises(ok.ArgumentError, match="found ndarray"):
        resize_out(np.zeros(2), (2,))
