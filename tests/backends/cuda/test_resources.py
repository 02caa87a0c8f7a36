"""Registers, spills and shared memory from NVRTC, and occupancy against NVIDIA's calculator."""

import ctypes
import random
import sys
from pathlib import Path

import pytest
from optional_packages import oracle

import opkit as ok
from opkit.backends.cpu import toolchain
from opkit.backends.cuda import nvrtc
from opkit.backends.cuda.cards import CARDS, MULTIPROCESSORS, find_card
from opkit.backends.cuda.resources import Resources
from opkit.backends.cuda.simulator import compiler

SOURCE = """__global__ void other(float* y) { __shared__ float s[9]; s[*(int*)y] = 1; *y = s[1]; }
__global__ void __launch_bounds__(1024) heavy(float* y, int n) {
  __shared__ float s[1000];
  float r[96];
  s[threadIdx.x] = threadIdx.x;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 96; i++) r[i] = s[(i + threadIdx.x) % 96];
  for (int k = 0; k < n; k++)
#pragma unroll
    for (int i = 0; i < 96; i++) r[i] = r[i] * r[(i + 1) % 96] + s[k];
#pragma unroll
  for (int i = 0; i < 96; i++) y[threadIdx.x * 96 + i] = r[i];
}
__global__ void another(float* y) { *y = 1; }"""
CALCULATOR = """#include "cuda_occupancy.h"
extern "C" __attribute__((visibility("default"))) int blocks(
    int sm, int most_threads, int most_shared, int reserved, int threads, int shared, int regs) {
  cudaOccDeviceProp card;
  card.computeMajor = sm / 10, card.computeMinor = sm % 10, card.warpSize = 32, card.numSms = 1;
  card.maxThreadsPerBlock = 1024, card.maxThreadsPerMultiprocessor = most_threads;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.sharedMemPerBlock = 49152, card.sharedMemPerMultiprocessor = most_shared;
  card.sharedMemPerBlockOptin = most_shared - reserved, card.reservedSharedMemPerBlock = reserved;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024, kernel.numRegs = regs, kernel.numBlockBarriers = 1;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = most_shared - reserved;
  cudaOccDeviceState state;
  cudaOccResult found;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&found, &card, &kernel, &state, threads, shared))
    return -1;
  return found.activeBlocksPerMultiprocessor;
}"""


@pytest.fixture(scope="module")
def profile():
    y = ok.empty(96 * 96, device="sim")
    return ok.cuda.Kernel(SOURCE, "heavy").profile(1, 96, y, 0, shared_bytes=100)


def test_a_kernel_that_spills(profile):
    oracle("cuda"), oracle("cuda.pathfinder")
    found = profile.resources("T4")
    # 1,024 threads leave 64 registers to each, so at least 32 of the 96 floats do not fit.
    assert found.registers == 64 and min(found.spilled_bytes, found.stack_bytes) >= 32 * 4
    assert found.shared_bytes == 4000 + 100
    assert ".target sm_75" in found.ptx and "fma.rn.f32" in found.ptx and "\0" not in found.ptx
    assert "94% in theory: 10 blocks of 96 threads" in repr(found)
    assert found.limited_by == ("threads", "registers")
    assert profile.resources().card.name == "A100"


def test_errors(profile, monkeypatch):
    with pytest.raises(ok.InvalidValueError, match="no card 'T5'"):
        profile.resources("T5")
    monkeypatch.setattr(nvrtc, "_toolkit", nvrtc._toolkit.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(ok.DeviceError, match=r"(?s)resources come from NVRTC.*pip install"):
        profile.resources()


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "blocks", "occupancy", "cause"),
    [
        (256, 16, 0, 8, 1, "threads"),
        (32, 16, 0, 32, 0.5, "blocks"),
        (256, 65, 0, 3, 0.375, "registers"),  # 2,304 to a warp, so 7 warps to a quarter
        (128, 16, 41 << 10, 3, 0.1875, "shared memory"),  # 42 KiB with the system's, out of 164
        (1024, 65, 0, 0, 0, "registers"),
    ],
)
def test_occupancy_of_an_a100(threads, registers, shared, blocks, occupancy, cause):
    found = Resources("k", find_card("A100"), "", threads, registers, 0, 0, shared, "")
    assert (found.resident_blocks, found.occupancy, *found.limited_by) == (blocks, occupancy, cause)
    assert ("does not fit" in repr(found)) == (blocks == 0)


def test_occupancy_is_that_of_nvidias_calculator():
    oracle("cuda")
    folder = oracle("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if not (folder and Path(folder, "cuda_occupancy.h").exists()) or nvrtc.version() < (12, 8):
        pytest.skip("needs a cuda_occupancy.h that knows every card")
    clang = toolchain.zig_clang(compiler.zig(), ("-w", "-fno-exceptions", "-fno-rtti"))
    binary = clang.with_flags(f"-I{folder}").compile(CALCULATOR).output
    calculator, chance = ctypes.CDLL(compiler.Library(binary).path()).blocks, random.Random(0)
    for card in CARDS:
        each = MULTIPROCESSORS[card.architecture]
        limits = card.architecture, each.threads, each.shared_bytes, each.reserved_bytes
        for _ in range(2000):
            shared = chance.randint(0, card.most_shared_bytes) >> chance.randrange(18)
            threads, registers = (chance.randint(1, 1 << chance.randint(5, n)) for n in (10, 8))
            kernel = threads, shared, min(registers, 255)
            assert min(each.limits(*kernel).values()) == calculator(*limits, *kernel), card
