import numpy as np
import pytest

import opkit as ok
from opkit.core.dtypes import REAL
from opkit.testing import TensorDescriptorParams, TensorFactory, TensorListFactory

tf = TensorFactory("float32")


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("sizes", [(), (0,), (2, 0, 3), (2, 3)], ids=str)
def test_every_dtype_and_size(dtype, sizes):
    factory = TensorFactory(dtype)
    for made, value in ((factory.zeros(sizes), 0), (factory.ones(sizes), 1)):
        assert (made.dtype, made.shape, made.dynamism) == (dtype, sizes, "static")
        assert (made.numpy() == value).all()


def test_data_is_in_memory_order():
    assert tf.make((2, 3), range(6)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tf.make((2, 3), range(6), (1, 2)).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert tf.make_with_dimorder((2, 3), range(6), (1, 0)).strides == (1, 2)
    last = tf.make_channels_last((2, 8, 3, 5), range(240))
    assert (last.strides, last.numpy()[1, 6, 2, 3]) == ((120, 1, 40, 8), 230)
    assert tf.zeros_channels_last((2, 8, 4, 3, 5)).strides == (480, 1, 120, 40, 8)


def test_only_channels_last_like_moves_values():
    plain = tf.make((1, 2, 2, 2), range(8))
    moved = tf.channels_last_like(plain)
    assert moved.tolist() == plain.tolist()
    assert moved.storage.numpy("float32").tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_like_takes_only_the_sizes():
    other = TensorFactory("int64").full_channels_last((2, 3, 4, 5), 7)
    for made in (
        tf.zeros_like(other),
        tf.ones_like(other),
        *TensorListFactory("float").zeros_like([other]),
    ):
        assert made.descriptor == ok.TensorDescriptor("float32", (2, 3, 4, 5))


def test_data_is_copied():
    data = np.zeros(2, np.float32)
    tf.make((2,), data).fill_(1)
    assert not data.any()


def test_a_bound_tensor_keeps_a_dim_order_that_its_strides_do_not_show():
    out = tf.zeros_channels_last((24, 1, 1, 1), dynamism="bound")
    assert ok.ops.aten.exp.out(tf.ones((1, 2, 3, 4)), out=out).strides == (24, 1, 8, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.make((2, 2), [1, 2, 3]), "must have 4 values"),
        (lambda: tf.make((2, 2), range(4), (0, 1)), "no gaps"),
        (lambda: tf.make((2, 2), range(4), (3, 1)), "no gaps"),
        (lambda: tf.make((2, 2), range(4), (-2, 1)), "no gaps"),
        (lambda: tf.make((3, 3), range(9), (2, 2)), "no gaps"),
        (lambda: tf.make_with_dimorder((2, 2), range(4), (0, 0)), "each axis"),
        (lambda: tf.zeros_channels_last((2, 2)), "needs rank 4"),
        (lambda: tf.zeros((-1,)), "lengths must be"),
        (lambda: tf.zeros((1,), dynamism="dynamic"), "dynamism must be"),
        (lambda: tf.zeros_like([1]), "must be a Tensor"),
        (lambda: TensorFactory("uint8").full((1,), 256), "does not fit"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ok.OpkitError, match=message):
        make()


@pytest.mark.parametrize(
    ("options", "text", "strides"),
    [
        ({}, "none, {2,8,3,5}, {}", (120, 15, 5, 1)),
        ({"strides": []}, "none, {2,8,3,5}, {}", (120, 15, 5, 1)),
        ({"layout": "NHWC"}, "NHWC, {2,8,3,5}, {}", (120, 1, 40, 8)),
        ({"strides": [1, 2, 16, 48]}, "none, {2,8,3,5}, {1,2,16,48}", (1, 2, 16, 48)),
        (
            {"layout": "NHWC", "strides": (200, 1, 50, 9)},
            "NHWC, {2,8,3,5}, {200,1,50,9}",
            (200, 1, 50, 9),
        ),
    ],
)
def test_params_print_and_build(options, text, strides):
    params = TensorDescriptorParams("half", [2, 8, 3, 5], **options)
    assert (str(params), params.ndim) == (f"float16, {text}", 4)
    assert params.descriptor() == ok.TensorDescriptor("half", (2, 8, 3, 5), strides=strides)
    assert {eval(repr(params))} == {params}


def test_params_may_hold_a_case_that_is_refused():
    params = TensorDescriptorParams("float", (2, 2), layout="NHWC")
    with pytest.raises(ok.ShapeError, match="needs 4 lengths"):
        params.descriptor()


def test_strides_may_be_an_array():
    made = TensorFactory("int32").make((2, 2), [0, 1, 2, 3], np.array([1, 2]))
    assert made.tolist() == [[0, 2], [1, 3]]
