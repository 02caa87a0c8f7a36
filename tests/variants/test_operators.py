"""Python's operators and the tensor's methods, held to PyTorch's."""

import itertools
import operator

import numpy as np
import pytest

import opkit as ok
from opkit.core.devices import as_device
from opkit.core.storage import Storage

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BITWISE = ["and", "or", "xor"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
ARRAYS = [
    np.array([[1.5, -2.0, 3.0], [4.0, 0.5, -1.0]], np.float32),
    np.array([2, 1, 3], np.int32),
    np.array(2.0),
]


def outcome(system, function, *operands):
    """The result as an array, or None for a refusal."""
    tensors = [system.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    refusals = ok.OpkitError if system is ok else (RuntimeError, TypeError)
    try:
        return function(*tensors).numpy()
    except refusals:
        return None


def assert_same(torch, function, *operands):
    found, expected = (outcome(system, function, *operands) for system in (ok, torch))
    assert (found is None) == (expected is None), operands
    if expected is not None:
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True, err_msg=str(operands))


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE + COMPARISONS)
def test_binary_operators_with_tensors_and_numbers_on_either_side(torch, name):
    for a, b in itertools.product([*ARRAYS, 2, 1.5], repeat=2):
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            assert_same(torch, getattr(operator, f"__{name}__"), a, b)


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE)
def test_augmented_assignment_writes_in_place(torch, name):
    def through_another_name(a, b):
        getattr(operator, f"__i{name}__")(a, b)
        return a

    for a, b in itertools.product(ARRAYS, [*ARRAYS, 2, 1.5]):
        assert_same(torch, through_another_name, a, b)


def assigned(x, index, value):
    x[index] = value
    return x


METHODS = [
    *(operator.neg, operator.pos, abs, lambda x: ~(x > 0), lambda x: x @ x.t(), lambda x: x.T),
    *map(operator.methodcaller, ["t", "squeeze", "contiguous", "clone", "detach", "exp", "log"]),
    *map(operator.methodcaller, ["sqrt", "tanh", "sigmoid", "relu", "abs", "isinf", "isnan"]),
    *map(operator.methodcaller, ["sum", "mean", "neg", "amax", "zero_", "exp_", "relu_"]),
    *(operator.methodcaller(name, 2) for name in ["add", "sub", "mul", "div", "pow", "fill_"]),
    *(operator.methodcaller(name, 2) for name in ["add_", "sub_", "mul_", "div_", "unsqueeze"]),
    lambda x: x.mm(x.T),
    lambda x: x.matmul(x[0]),
    lambda x: x[None].bmm(x.T[None]),
    lambda x: x.copy_(x[0] * 2),
    lambda x: x.sum(dim=1, keepdim=True),
    lambda x: x.mean((0, 1)),
    lambda x: x.transpose(0, 1).reshape(-1),
    lambda x: x.t().view(6),
    lambda x: x.view((3, 2)).permute(1, 0),
    lambda x: x[:1].expand(2, 2, -1),
    lambda x: x.as_strided((2, 2), (1, 2), 1),
    lambda x: x.to(x > 0),
    lambda x: list(x)[1],
    lambda x: assigned(x, (0, slice(1, None)), 9),
    lambda x: assigned(x, 1, x[0]),
]


@pytest.mark.parametrize("method", METHODS)
def test_methods(torch, method):
    assert_same(torch, method, ARRAYS[0])


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, "matmul"])
def test_an_array_on_either_side_counts_as_a_tensor(name):
    function = getattr(operator, f"__{name}__")
    a, b = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32), np.array([2.0, 3.0])
    b = b.astype(a.dtype) if name == "matmul" else b  # which does not promote
    expected = function(ok.tensor(a), ok.tensor(b))
    for found in (function(ok.tensor(a), b), function(a, ok.tensor(b))):
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_a_numpy_number_counts_as_a_python_number():
    x = ok.tensor([1.0], "float16", requires_grad=True)
    for y in (np.float64(2) * x, x * np.float64(2), np.int64(3) - x, np.ones(1, np.float16) + x):
        assert (y.dtype, y.tolist(), y.requires_grad) == (np.float16, [2.0], True)
    assert (np.float32(1) == x).tolist() == [True]


def test_arrays_and_lists_can_be_assigned():
    x = ok.tensor([[0, 0], [0, 0]])
    x[0], x[1] = np.array([1, 2], np.uint8), [3, 4]
    x += np.array([10, 20])
    assert x.tolist() == [[11, 22], [13, 24]]


def test_a_tensor_hashes_by_identity_and_compares_by_element():
    a, b = ok.tensor([1.0, 2.0]), ok.tensor([1.0, 2.0])
    assert {a: "a", b: "b"}[b] == "b"
    assert (a == b).tolist() == [True, True]
    assert operator.eq(a, None) is False
    assert (a != "text") is True
    with pytest.raises(ok.ShapeError):
        bool(a == b)


def test_python_protocols():
    x = ok.tensor([[1, 2], [3, 4]])
    assert (len(x), 3 in x, 5 in x, "3" in x) == (2, True, False, False)
    assert "abc"[x[0, 1]] == "c"
    for mistake in (lambda: len(x[0, 0]), lambda: range(x), lambda: range(ok.tensor(1.0))):
        with pytest.raises(ok.ArgumentError):
            mistake()
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "text"


@pytest.mark.parametrize("name", ["lshift", "rshift"])
def test_shifts(torch, name):
    for a, b in [(ARRAYS[1], ARRAYS[1]), (ARRAYS[1], 2), (64, ARRAYS[1])]:
        assert_same(torch, getattr(operator, name), a, b)
    assert_same(torch, getattr(operator, f"i{name}"), ARRAYS[1], 1)


def test_a_shape_may_be_an_array_a_range_or_a_keyword():
    x = ok.empty((2, 3))
    assert x.reshape(np.array([3, 2])).shape == x.reshape(shape=(3, 2)).shape == (3, 2)
    assert x.permute(range(2)).shape == x.expand(size=[2, 3]).shape == (2, 3)
    assert ok.empty(1).view().shape == ()
    with pytest.raises(ok.ArgumentError, match="no argument 'shap'"):
        x.reshape(shap=6)


def test_to():
    x = ok.tensor([1.5])
    assert x.to("cpu", "float32") is x
    assert repr(x.to("meta", "half")) == repr(x.to(dtype="half", device="meta"))
    assert x.to("long").tolist() == [1]
    with pytest.raises(ok.DTypeError, match="no device either"):
        x.to("gpu")


def test_the_repr_shows_what_autograd_knows():
    x = ok.tensor([1.0], requires_grad=True)
    assert repr(x) == "tensor([1.], dtype=float32, requires_grad=True)"
    assert repr(x * 2) == "tensor([2.], dtype=float32, grad_fn=<MulBackward>)"
    assert repr(x.detach()) == "tensor([1.], dtype=float32)"


def test_a_device_may_have_pytorchs_index_0():
    assert ok.tensor([1], device="cpu:0").to("meta:0").device == "meta"
    with pytest.raises(ok.DeviceError, match="no device 'cpu:1'"):
        ok.empty(1, device="cpu:1")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dlpack_refuses_a_tensor_that_requires_a_gradient(device):
    storage = Storage(as_device(device), np.zeros(4, np.uint8), 4)  # refused before it is read
    x = ok.Tensor(ok.TensorDescriptor("float32", [1]), storage, 0, "static").requires_grad_()
    with pytest.raises(ok.AutogradError, match="detach"):
        x.__dlpack__()
