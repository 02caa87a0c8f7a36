"""The counters equal theory on the textbook cases, and the picture shows who touches what."""

import math

import numpy as np
import pytest

import opkit as ok
from opkit import viz

SOURCE = """template <class T> __global__ void gather(const T* x, T* y, int stride, int offset) {
  y[blockIdx.x * 64 + threadIdx.x] = x[threadIdx.x * stride + offset];
}
template <class T> __global__ void banks(T* y, int stride) {
  __shared__ T s[32 * 33];
  for (int i = threadIdx.x; i < 32 * 33; i += 32) s[i] = T();
  __syncthreads();
  y[threadIdx.x] = s[threadIdx.x * stride];
}"""


def gather(stride, offset=0, ctype="float", grid=2, block=64):
    x, y = ok.tensor(np.ones(4096, "float32"), device="sim"), ok.empty(512, device="sim")
    return ok.cuda.Kernel(SOURCE, f"gather<{ctype}>").profile(grid, block, x, y, stride, offset)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors"), [(1, 0, 4), (1, 1, 5), (2, 0, 8), (8, 0, 32), (0, 0, 1)]
)
def test_sectors(stride, offset, sectors):
    read, write = gather(stride, offset).rows
    assert read == (2, "global", "read", 4, 4 * sectors, 16 if stride else 4)
    assert (read.sectors_per_request, write.sectors_per_request) == (sectors, 4)


def test_a_float4_is_one_request_and_a_float3_is_three():
    assert gather(1, ctype="float4").rows[0][3:] == (4, 64, 64)
    assert gather(1, ctype="float3").rows[0][3:] == (12, 144, 48)


@pytest.mark.parametrize("stride", [0, 1, 2, 3, 4, 12, 16, 32, 33])
@pytest.mark.parametrize(("ctype", "lanes"), [("float", 32), ("double", 16)])
def test_bank_conflicts(stride, ctype, lanes):
    kernel = ok.cuda.Kernel(SOURCE, f"banks<{ctype}>")
    fill, read, _ = kernel.profile(1, 32, ok.empty(32, ctype, "sim"), stride).rows
    assert (fill.requests, fill.conflict_ways) == (33, 1)
    assert read.conflict_ways == (math.gcd(stride, lanes) if stride else 1)


def test_an_empty_launch_has_no_rows():
    profile = gather(1, grid=0)
    assert profile.rows == ()
    with pytest.raises(ok.InvalidValueError, match="no access"):
        viz.draw(profile)


def test_touches_and_their_picture():
    profile = gather(2, 1, block=3)
    assert profile.is_complete and profile.arrays == {"x": (4096,), "y": (512,)}
    assert [each[2:] for each in profile.touches("x", block=1)] == [(1, 0, 1), (1, 1, 3), (1, 2, 5)]
    picture = viz.draw(profile, block=None)
    rows = [line.split()[:7] for line in picture.text.splitlines() if line.startswith(" ")]
    assert rows == [
        ["[0]", ".", "0:0+", ".", "0:1+", ".", "0:2+"],
        ["[0]", "0:0", "0:1", "0:2", ".", ".", "."],
        ["[64]", "1:0", "1:1", "1:2", ".", ".", "."],
    ]
    assert picture.png.startswith(b"\x89PNG")
    with pytest.raises(ok.InvalidValueError, match="no array 'z'; it touches 'x', 'y'"):
        viz.draw(profile, array="z")


def test_a_headers_line_is_not_taken_for_the_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "put.cuh").write_text("\n__device__ void put(float* y) { y[1] = 2; }")
    source = '#include "put.cuh"\n__global__ void k(float* y) { y[0] = 1; put(y); }'
    profile = ok.cuda.Kernel(source, "k").profile(1, 1, ok.empty(2, device="sim"))
    assert [(row.line, row.requests) for row in profile.rows] == [(2, 1), (2, 1)]
    own, heading, included = repr(profile).splitlines()[2:]
    assert "y[0] = 1" in own and heading == "in put.cuh:" and "y[1] = 2" in included
