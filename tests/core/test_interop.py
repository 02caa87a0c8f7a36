"""Memory is shared with NumPy and PyTorch in both directions, and never copied on the way."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import opkit as ok
from opkit.core.dtypes import REAL

VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.swapaxes(0, 2),
    "sliced": lambda a: a[1:, ::2, 1:3],
    "one element": lambda a: a[1, 2, 3, ...],
    "length 1": lambda a: a[:, 1:2, ::2],
}
NUMPY_VIEWS = VIEWS | {"reversed": lambda a: a[::-1, :, ::-2]}


def values(dtype):
    return (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype)


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.parametrize("view", NUMPY_VIEWS.values(), ids=NUMPY_VIEWS)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_numpy_both_ways(dtype, view):
    array = view(values(dtype))
    x = ok.from_numpy(array)
    assert (x.dtype, x.shape, x.tolist()) == (dtype, array.shape, array.tolist())
    for back in (x.numpy(), np.asarray(x), np.asarray(x, copy=False)):
        assert (address(back), back.strides, back.dtype) == (address(array), array.strides, dtype)
    x.fill_(1)
    assert (array == 1).all()
    assert not np.shares_memory(np.array(x), array)
    assert not np.shares_memory(ok.tensor(array).numpy(), array)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_dlpack_both_ways_with_pytorch(torch, dtype, view):
    their_dtype = getattr(torch, dtype.name)
    theirs = view(torch.from_numpy(values("int64")).to(their_dtype))
    ours = ok.from_dlpack(theirs)
    assert (ours.dtype, ours.shape, ours.tolist()) == (dtype, theirs.shape, theirs.tolist())
    assert (address(ours.numpy()), ours.strides) == (theirs.data_ptr(), theirs.stride())
    assert ok.tensor(theirs).tolist() == theirs.tolist()

    ours = ok.from_numpy(view(values(dtype)))
    for theirs in (torch.from_dlpack(ours), torch.from_dlpack(ours.__dlpack__())):
        assert (theirs.dtype, theirs.tolist()) == (their_dtype, ours.tolist())
        assert (theirs.data_ptr(), theirs.stride()) == (address(ours.numpy()), ours.strides)
    theirs.fill_(1)
    assert (ours.numpy() == 1).all()


def test_dlpack_with_numpy_and_with_itself():
    x = ok.tensor(values("float32")).permute(2, 0, 1)
    assert address(np.from_dlpack(x)) == address(x.numpy())
    assert address(np.from_dlpack(x, copy=True)) != address(x.numpy())
    narrow = ok.tensor([1.5, 2], "bfloat16")
    again = ok.from_dlpack(narrow)
    assert (again.dtype, address(again.numpy())) == (narrow.dtype, address(narrow.numpy()))


def test_empty_and_expanded_tensors(torch):
    assert ok.from_dlpack(torch.empty(0, 3)).numpy().shape == (0, 3)
    assert torch.from_dlpack(ok.empty((2, 0))).shape == (2, 0)
    assert ok.from_numpy(np.ones((3, 4))[:0, ::-1]).tolist() == []
    assert ok.from_dlpack(torch.ones(3).expand(2, 3)).strides == (0, 1)
    assert torch.from_dlpack(ok.empty(3).expand(2, 3)).stride() == (0, 1)


def test_shared_memory_outlives_its_first_owner(torch):
    ours = ok.from_dlpack(torch.arange(100_000))
    theirs = torch.from_dlpack(ok.from_numpy(np.arange(100_000)))
    gc.collect()
    litter = [np.full(100_000, -1) for _ in range(8)]
    assert (ours.numpy() == np.arange(100_000)).all()
    assert (theirs.numpy() == np.arange(100_000)).all()
    del litter


def test_a_negative_stride_is_not_exported():
    x = ok.from_numpy(np.arange(4)[::-1])
    with pytest.raises(BufferError, match="negative stride"):
        x.__dlpack__()
    assert np.from_dlpack(x, copy=True).tolist() == [3, 2, 1, 0]


def test_negative_strides_that_are_never_stepped_do_not_abort_pytorch(torch):
    script = """if True:
        import numpy as np, opkit as ok, torch
        base = ok.tensor(np.arange(12))
        for lens, strides in (((1, 3), (-6, 2)), ((0, 3), (1, -1))):
            x = ok.from_memory(base.numpy(), ok.TensorDescriptor("int64", lens, strides=strides))
            assert torch.from_dlpack(x).tolist() == x.tolist()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_read_only_memory_stays_so():
    array = np.arange(3.0)
    array.flags.writeable = False
    x = ok.from_numpy(array)
    assert not x.numpy().flags.writeable
    assert not np.from_dlpack(x).flags.writeable
    for write in (lambda: x.add_(1), lambda: x[1:].fill_(0), x.__dlpack__):
        with pytest.raises(ok.OpkitError, match=r"read-?only"):
            write()
    assert (x + 1).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([1.0], "plain numpy.ndarray"),
        (np.ma.masked_array([1.0]), "plain numpy.ndarray"),
        (np.ones(2, np.complex64), "no dtype 'complex64'"),
        (np.ones(2, np.uint16), "no dtype 'uint16'"),
        (np.array(["a"]), "no dtype"),
        (np.ones(2, np.dtype("f4").newbyteorder()), "byte-swapped"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "misaligned"),
        (np.zeros(2, "f4, i2")["f0"], "part of an element"),
    ],
)
def test_arrays_that_cannot_be_shared(array, message):
    with pytest.raises(ok.OpkitError, match=message):
        ok.from_numpy(array)


def test_pytorch_tensors_that_cannot_be_shared(torch):
    for source in (
        torch.ones(1, requires_grad=True),
        torch.ones(1, device="meta"),
        torch.ones(1, dtype=torch.complex64),
        torch.ones(1).to_sparse(),
        torch.ones(1).__dlpack__(),
    ):
        with pytest.raises(ok.OpkitError):
            ok.from_dlpack(source)


def test_other_devices_share_nothing(lib):
    lib.device("npu")
    x = ok.tensor([1, 2], device="npu")
    x.numpy()[0] = 9
    assert x.tolist() == [1, 2]
    for share in (
        x.__dlpack__,
        lambda: np.asarray(x, copy=False),
        ok.empty(1, device="meta").numpy,
    ):
        with pytest.raises(ok.OpkitError):
            share()


def test_from_memory_checks_what_it_is_given():
    d = ok.TensorDescriptor("int64", (2, 2), strides=(-3, 1))
    assert ok.from_memory(np.arange(5), d).tolist() == [[3, 4], [0, 1]]
    for memory in (np.arange(4), np.arange(10)[::2], np.ones((5, 5), int), np.arange(5.0)):
        with pytest.raises(ok.OpkitError, match="memory"):
            ok.from_memory(memory, d)


def test_importing_opkit_loads_only_numpy_and_ml_dtypes():
    script = """if True:
        import sys
        import ml_dtypes, numpy
        before = set(sys.modules)
        import opkit
        new = set(sys.modules) - before
        packages = {name.partition(".")[0] for name in new}
        packages.discard("_missing_stdlib_info")  # Python 3.15's own, though it does not list it
        assert packages - sys.stdlib_module_names <= {"opkit", "numpy"}, packages
        assert not new & {"opkit.kernels.aten", "opkit.graph", "opkit.viz", "opkit.testing"}
        assert (opkit.tensor([1.0]) + 1).item() == 2
        assert not {"torch", "onnx", "matplotlib"} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
