"""What lessons 11 to 21 say of PyTorch, asked of PyTorch, and of opkit where no output shows it."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import opkit as ok
from opkit.testing import CheckError, check_op


def test_pytorch_resizes_any_out(torch):
    with warnings.catch_warnings(action="ignore"):
        assert torch.exp(torch.zeros(2), out=torch.zeros(3)).shape == (2,)


def test_pytorchs_relu_keeps_a_nan(torch):
    assert torch.tensor([float("nan"), -1.0]).relu().isnan().tolist() == [True, False]


def test_inductor_plans_no_arena_by_default_but_reuses_buffers(torch):
    from torch._inductor import config

    assert (config.memory_planning, config.allow_buffer_reuse) == (False, True)


def test_deterministic_algorithms_are_off_by_default_and_about_atomics(torch):
    assert not torch.are_deterministic_algorithms_enabled()
    assert "scatter_add" in torch.use_deterministic_algorithms.__doc__


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("testing/_internal/common_methods_invocations.py", ["OpInfo(", "sample_inputs_func"]),
        ("include/ATen/cpu/vec/vec_base.h", ["struct Vectorized"]),
        ("include/ATen/native/cpu/Loops.h", ["void cpu_kernel_vec("]),
        ("include/ATen/Parallel.h", ["void parallel_for("]),
        ("include/ATen/TensorIterator.h", ["GRAIN_SIZE = 32768"]),
        ("_inductor/constant_folding.py", ["def constant_fold("]),
        ("_inductor/scheduler.py", ["def fuse_nodes("]),
        ("_inductor/codegen/cpp.py", ["class CppKernel("]),
        ("_inductor/codegen/memory_planning.py", ["class MemoryPlanner"]),
        ("include/ATen/cuda/detail/KernelUtils.h", ["CUDA_KERNEL_LOOP", "blockDim.x * gridDim.x"]),
        ("include/ATen/cuda/detail/OffsetCalculator.cuh", ["struct OffsetCalculator", "divmod"]),
        (
            "include/ATen/native/cuda/CUDALoops.cuh",
            ["void elementwise_kernel(", "void vectorized_elementwise_kernel("],
        ),
        ("include/ATen/native/cuda/Loops.cuh", ["with_32bit_indexing"]),
        ("include/ATen/native/cuda/block_reduce.cuh", ["BlockReduceSum", "WARP_SHFL_DOWN"]),
        ("include/ATen/native/cuda/Reduce.cuh", ["global_reduce", "atomicAdd(&semaphores"]),
    ],
)
def test_the_files_that_the_lessons_name_hold_what_they_say(torch, file, words):
    text = (Path(torch.__file__).parent / file).read_text(encoding="utf-8")
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize(("does_tail", "shape"), [(False, (263,)), (True, (2, 3, 5))])
def test_the_checker_first_meets_each_bug_where_lesson_12_says(does_tail, shape):
    failing = []

    def relu(x):
        count, result = x.descriptor.numel, ok.empty(x.shape, x.dtype)
        done = count if does_tail else count // 4 * 4
        read = x.storage.numpy(x.dtype)[x.offset :][:done]
        result.storage.numpy(x.dtype)[:done] = np.maximum(read, 0)
        if (x.ndim == 1 and done < count) or (does_tail and not x.descriptor.is_contiguous):
            failing.append(x.shape)
        return result

    with pytest.raises(CheckError):
        check_op(relu)
    assert failing[0] == shape
