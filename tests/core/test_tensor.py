"""Making, viewing, indexing, resizing and showing tensors."""

import copy
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opkit as ok

aten = ok.ops.aten
DATA = [1, 1.5, True, [], [[], []], [1, 2], [1, 2.5], [True, 2], (True, False), range(3), [1e300]]
DATA += [np.ones(2), np.ones(2, np.int8), np.float64(1), [2.0**63, -1]]


@pytest.mark.parametrize("data", DATA, ids=repr)
@pytest.mark.parametrize("dtype", [None, "bool", "float16", "bfloat16", "float64"])
def test_data_becomes_what_it_does_in_pytorch(torch, data, dtype):
    ours, theirs = ok.tensor(data, dtype), torch.tensor(data, dtype=dtype and getattr(torch, dtype))
    assert (f"torch.{ours.dtype}", ours.shape) == (str(theirs.dtype), theirs.shape)
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ok.tensor([[1], [2, 3]]), "rectangular"),
        (lambda: ok.tensor(["1"]), "real numbers"),
        (lambda: ok.tensor([1j]), "real numbers"),
        (lambda: ok.tensor(None), "real numbers"),
        (lambda: ok.tensor([2**63]), "does not fit int64"),
        (lambda: ok.tensor([2**63, -1]), "does not fit int64"),
        (lambda: ok.tensor([300], "uint8"), "does not fit uint8"),
        (lambda: ok.tensor([float("nan")], "int32"), "does not fit int32"),
        (lambda: ok.tensor(np.ma.masked_array([1], [True])), "no mask"),
        (lambda: ok.tensor([1], "float8"), "descriptors only"),
        (lambda: ok.tensor([1], device="gpu"), "no device 'gpu'"),
        (lambda: ok.empty(-1), "axis 0 has -1"),
        (lambda: ok.empty(2, dynamism="dynamic"), "dynamism must be one of"),
        (lambda: ok.empty(("n",)), "need device='meta'"),
        (lambda: ok.empty((2**40, 2**40)), "cannot allocate"),
        (lambda: ok.empty(2).item(), "a single element"),
        (lambda: bool(ok.empty(0)), "a single element"),
        (lambda: len(ok.tensor(1)), "no length"),
        (lambda: ok.empty(1, device="meta").item(), "no data"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ok.OpkitError, match=message):
        make()


def test_empty():
    x = ok.empty((2, 8, 3, 5), "half", layout="NHWC")
    assert (x.strides, x.storage.nbytes, x.dynamism) == ((120, 1, 40, 8), 480, "unbound")
    assert ok.empty((2, 8, 3, 5), layout="NCHWc4").shape == (2, 2, 3, 5, 4)
    assert ok.empty(np.int64(3)).shape == ok.empty(3).shape == (3,)
    assert ok.empty((2**40, 2**20), device="meta").descriptor.nbytes == 2**62


def test_one_element_is_a_python_number():
    x = ok.tensor([[2.5]], "bfloat16")
    assert (x.item(), float(x), int(x), bool(x), f"{x:.2f}") == (2.5, 2.5, 2, True, "2.50")
    assert type(x.item()) is type(x.tolist()[0][0]) is float


def test_views_share_storage_and_its_version():
    x = ok.tensor([[0, 1, 2], [3, 4, 5]])
    column = x.t()[1]
    assert (column.storage, column.offset, column.strides) == (x.storage, 1, (3,))
    column += 10
    assert (x.tolist(), x.storage.version) == ([[0, 11, 2], [3, 14, 5]], 1)


def test_after_a_reallocation_views_follow_and_arrays_stay():
    out = ok.tensor([1.0, 2.0])
    view, array = out[:1], out.numpy()
    assert view.tolist() == [1]
    aten.neg(ok.tensor([5.0, 6.0, 7.0]), out=out)
    assert (out.tolist(), view.tolist(), array.tolist()) == ([-5, -6, -7], [-5], [1, 2])


@pytest.mark.parametrize(
    ("dynamism", "allowed"),
    [
        ("static", [(2, 3)]),
        ("bound", [(1, 1), (3, 2), (0, 9), (2, 3)]),
        ("unbound", [(1, 1), (3, 2), (0, 9), (6,), (7, 1), (2, 3)]),
    ],
)
def test_each_out_has_its_own_rule_for_resizing(dynamism, allowed):
    out = ok.empty((2, 3), dynamism=dynamism)
    for shape in [(1, 1), (3, 2), (0, 9), (6,), (7, 1), (2, 3)]:
        before, x = out.shape, ok.tensor(np.ones(shape, np.float32))
        if shape in allowed:
            assert aten.neg(x, out=out).tolist() == (-x).tolist()
        else:
            with pytest.raises(ok.ShapeError, match=f"it is {dynamism}"):
                aten.neg(x, out=out)
            assert out.shape == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_views_together_and_leave_the_original(duplicate):
    x = ok.tensor([1, 2, 3], "bfloat16")
    x.numpy()
    base, view = duplicate((x, x[1:]))
    view.fill_(0)
    assert (base.tolist(), x.tolist(), base.device) == ([1, 0, 0], [1, 2, 3], "cpu")


BINARY = "add sub mul truediv floordiv mod pow eq ne lt le gt ge and_ or_ xor".split()  # noqa: SIM905


@pytest.mark.parametrize("name", BINARY)
def test_pythons_operators(torch, name):
    function, a, b = getattr(operator, name), [[-7], [2]], [1, 2, 4]
    for left, right in ((a, b), (a, 2), (3, b)):
        ours = function(*(ok.tensor(v) if isinstance(v, list) else v for v in (left, right)))
        theirs = function(*(torch.tensor(v) if isinstance(v, list) else v for v in (left, right)))
        assert (f"torch.{ours.dtype}", ours.tolist()) == (str(theirs.dtype), theirs.tolist())


BOUNDS = st.none() | st.integers(-5, 5)
PARTS = st.integers(-4, 4) | st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3))


@settings(max_examples=400)
@given(st.lists(PARTS | st.sampled_from([None, ...]), max_size=4).map(tuple))
def test_indexing_is_numpys(index):
    array = np.arange(24).reshape(2, 3, 4)
    x = ok.tensor(array)
    try:
        wanted = array[index]
    except IndexError:
        with pytest.raises(ok.IndexingError):
            x[index]
        return
    assert (x[index].shape, x[index].tolist()) == (wanted.shape, wanted.tolist())
    assert x[index].storage is x.storage
    array[index] = x[index] = -1
    assert x.tolist() == array.tolist()


def test_assignment_broadcasts_and_a_tensor_can_be_an_index():
    x = ok.tensor([[0, 0], [0, 0]])
    x[:] = ok.tensor([1, 2])
    x[0] = ok.tensor([[[3, 4]]])
    x[ok.tensor(1), np.int8(0)] += 4
    assert [row.tolist() for row in x] == [[3, 4], [5, 2]]


@pytest.mark.parametrize("index", [1.0, "a", [0.0], ok.tensor([3]), slice(None, None, -1)])
def test_bad_indices_are_refused(index):
    with pytest.raises(ok.OpkitError):
        ok.empty(3)[index]


@pytest.mark.parametrize("index", [True, [0], [2, -3], np.array([True, False, True])], ids=str)
def test_masks_and_lists_read_a_copy_and_write_in_place(index):
    array = np.arange(3)
    x = ok.tensor(array)
    assert x[index].tolist() == array[index].tolist()
    assert x[index].storage is not x.storage
    array[index] = x[index] = -1
    assert x.tolist() == array.tolist()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickled_views_still_share_their_memory(protocol):
    x = ok.tensor([1, 2, 3])
    base, view = pickle.loads(pickle.dumps((x, x[1:]), protocol))
    view += 10
    assert (base.tolist(), x.tolist()) == ([1, 12, 13], [1, 2, 3])


def test_a_copy_is_as_writable_as_its_own_memory():
    read_only = ok.from_numpy(np.frombuffer(bytes(2), np.uint8))
    assert copy.deepcopy(read_only).add_(1).tolist() == [1, 1]
    buffers = []
    pickled = pickle.dumps(ok.tensor([1]), 5, buffer_callback=buffers.append)
    with pytest.raises(ok.InvalidValueError, match="read-only"):
        pickle.loads(pickled, buffers=map(bytes, buffers)).add_(1)


@pytest.mark.parametrize(
    ("dtype", "number"), [("float16", 15000), ("bfloat16", 2**24), ("float32", 2**24)]
)
def test_a_large_float_shows_all_its_digits(dtype, number):
    assert repr(ok.tensor([number], dtype)) == f"tensor([{number}.], dtype={dtype})"


def test_display():
    assert repr(ok.tensor([1.5, 2], "bfloat16")) == "tensor([1.5, 2. ], dtype=bfloat16)"
    assert repr(ok.tensor(True)) == "tensor(True, dtype=bool)"
    assert repr(ok.tensor([[1, 2], [3, 4]]).t()).splitlines() == [
        "tensor([[1, 3],",
        "        [2, 4]], dtype=int64, strides=(1, 2))",
    ]
    assert repr(ok.empty((0, 2))) == "tensor([], shape=(0, 2), dtype=float32)"
    meta = ok.empty(("n", 2), device="meta")
    assert repr(meta) == "tensor(..., shape=(n, 2), dtype=float32, device='meta')"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_huge_tensor_shows_its_edges_without_being_read(dtype):
    text = repr(ok.tensor([1], dtype).expand(2**50))
    assert text.startswith("tensor([1., 1., 1., ..., 1., 1., 1.], shape=(1125899906842624,)")
    array = np.arange(7 * 2 * 90.0).reshape(7, 2, 90)
    assert np.array2string(array, separator=", ", prefix="tensor(") in repr(ok.tensor(array))
