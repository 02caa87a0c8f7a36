"""The "cuda" driver. All but its refusals needs a GPU. tests/testing/gpu runs it over a stub."""

import subprocess
import sys

import numpy as np
import pytest

import opkit as ok
from opkit.backends.cuda.installation import cupy_advice

aten = ok.ops.aten


def refusal(setup):
    script = f"""{setup}
import opkit as ok
try:
    ok.tensor([1.0]).to("cuda")
except ok.DeviceError as error:
    print(error)"""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


def test_without_cupy_the_error_says_what_to_install():
    message = refusal("import sys; sys.modules['cupy'] = None")
    assert all(words in message for words in ("needs CuPy", cupy_advice(), "device='sim'"))


def test_without_a_gpu_the_error_says_what_to_check():
    pytest.importorskip("cupy")
    message = refusal("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert all(words in message for words in ("needs an NVIDIA GPU", "nvidia-smi", "device='sim'"))


@pytest.fixture
def cupy():
    try:
        ok.empty(0, device="cuda")
    except ok.DeviceError as error:
        pytest.skip(str(error).splitlines()[0])
    import cupy

    return cupy


def test_too_large_a_tensor_says_what_is_free(cupy):
    with pytest.raises(ok.AllocationError, match="are free"):
        ok.empty(2**45, "uint8", "cuda")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_cupy_gets_the_same_memory(cupy, dtype):
    x = ok.tensor(np.arange(24).reshape(4, 6), dtype, "cuda")[1:, ::2].t()
    array = cupy.from_dlpack(x)
    assert (array.shape, array.dtype) == (x.shape, x.dtype)
    assert array.data.ptr == x.storage.address + x.offset * x.dtype.itemsize
    assert array.strides == x.descriptor.byte_strides


def test_borrowed_memory_may_be_misaligned_reversed_and_borrowed_twice(cupy):
    array = cupy.arange(20_001, dtype="float32")
    head, tail = ok.from_dlpack(array[:-1]), ok.from_dlpack(array[1:])
    assert (tail.device, tail.dynamism) == ("cuda", "static")
    aten.add.out(head, 0.5, out=tail)
    np.testing.assert_array_equal(array.get()[1:], np.arange(20_000) + 0.5)
    assert (
        ok.from_dlpack(array[2::-1]).tolist() == ok.tensor(array[2::-1]).tolist() == [1.5, 0.5, 0]
    )
    with pytest.raises(ok.ExportError, match="negative stride"):
        cupy.from_dlpack(ok.from_dlpack(array[::-1]))


def test_pytorch_shares_both_ways(cupy, torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch for CUDA")
    theirs = torch.ones(3, 2, device="cuda").t()
    back = torch.from_dlpack(ok.from_dlpack(theirs).mul_(2))
    assert (back.data_ptr(), back.stride()) == (theirs.data_ptr(), theirs.stride())
    assert theirs.sum().item() == 12


def test_launches_go_to_the_current_stream(cupy):
    x = ok.tensor([1.0], device="cuda").add_(1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()  # what goes to this stream is now recorded, and not run
        x.add_(1)
        recorded = stream.end_capture()
        assert x.item() == 2
        recorded.launch()
        assert x.item() == 3


def test_sim_and_cuda_mix_only_by_a_copy(cupy):
    x = ok.tensor([1.0], device="sim")
    assert (x.to("cuda") + 1).to("sim").tolist() == [2]
    with pytest.raises(ok.DeviceError, match="must be on 'sim'"):
        x + x.to("cuda")
