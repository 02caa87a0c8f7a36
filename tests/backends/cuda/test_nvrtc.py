"""The shipped kernels under NVIDIA's own compiler. It needs no GPU, and none of them is run."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from optional_packages import oracle
from oracle import aten_operators

import opkit as ok
from opkit.backends.cuda import nvrtc
from opkit.backends.faults import quote
from opkit.kernels.cuda import launch
from opkit.kernels.patterns.pointwise import Pointwise

pytestmark = pytest.mark.slow

aten = ok.ops.aten
ARCHITECTURES = [75, 80, 90]


@pytest.fixture(autouse=True)
def needs_nvrtc():
    oracle("cuda"), oracle("cuda.pathfinder")


@pytest.fixture
def launched(monkeypatch):
    """The kernels that calls on "sim" would launch."""
    found = {}

    def note(kernel, *args, timeout):
        found[kernel.source, kernel.name] = kernel

    monkeypatch.setattr(ok.cuda.Kernel, "launch", note)
    return found.values()


def e(*shape, dtype="float32"):
    return ok.empty(shape, dtype, "sim")


def long(dtype):
    """Its kernel is the quickest to compile: for one axis, and without packs."""
    return e(1 << 17, dtype=dtype)[::2]


def together(kernels):
    """One source with each kernel's own in a namespace, so that the headers are read once."""
    prelude = (Path(launch.__file__).parent / "prelude.cuh").read_text(encoding="utf-8")
    parts = ["#include <cuda_fp16.h>", "#include <cuda_bf16.h>", prelude]
    for number, source in enumerate(dict.fromkeys(kernel.source for kernel in kernels)):
        own = source.partition(prelude)[2].replace('extern "C" ', "")
        parts.append(f"namespace k{number} {{\nnamespace ok {{ using namespace ::ok; }}\n{own}\n}}")
    return "\n".join([*parts, "__global__ void entry() {}"])


def compile_for_each(source):
    with ThreadPoolExecutor() as pool:
        return list(
            pool.map(lambda arch: nvrtc.compile_kernel(source, "entry", arch), ARCHITECTURES)
        )


def test_every_kernel_compiles_and_keeps_its_values_in_registers(launched):
    x, half, image = e(512, 512), e(512, 512, dtype="half"), e(2, 16, 64, 64, dtype="bfloat16")
    far = aten.as_strided(e(2**31 + 2, dtype="uint8"), [3, 2], [2**30, 1])
    filters = e(32, 16, 3, 3, dtype="bfloat16")
    half + e(512, 1), x.t().to("half").contiguous(), far + 1, aten.arange(3, device="sim")
    half.sum(), aten.prod(far), aten.any(x), x.mean(0), aten.amin(x), aten.max(half, 1)
    aten.argmin(far), aten.var_mean(x, [1])
    with contextlib.suppress(ZeroDivisionError):  # the search for a 0 is not run, so may find one
        aten.remainder(far, far)
    aten._softmax(x, 1, False), aten._log_softmax(half, 0, False)
    aten.native_layer_norm(half, [512], e(512), e(512), 1e-5)
    x @ x, e(2, 3, dtype="int8") @ e(3, 4, dtype="int8")
    aten.convolution(image, filters, None, [1], [1], [1], False, [0], 1)
    aten.convolution(image, filters.transpose(0, 1), None, [2], [1], [1], True, [0], 1)
    aten.max_pool2d_with_indices(image, [2]), aten.avg_pool2d(image, [2])
    aten._adaptive_avg_pool2d(image, [2, 2]), aten.gather(x, 0, ok.tensor([[0]], device="sim"))

    shipped = Path(launch.__file__).parents[1].glob("**/*.cu*")
    for path in shipped:
        opening = path.read_text(encoding="utf-8").partition("\n")[0]
        assert any(opening in kernel.source for kernel in launched), f"{path.name} is not compiled"
    for binary in compile_for_each(together(launched)):
        assert binary.code.startswith(b"\x7fELF")
        assert "warning" not in binary.log
        frames = re.findall(r"(\d+) bytes stack frame", binary.log)
        assert len(frames) > len(launched)
        assert set(frames) == {"0"}


def test_every_pointwise_expression_compiles(launched):
    """In float16 where the operator takes it, and otherwise in int32."""
    definitions = {op.definition for op in aten_operators()}
    pointwise = [each for each in definitions if isinstance(each, Pointwise)]
    for definition in pointwise:
        op, arguments = (
            ok.find_op(f"aten::{definition.schema.full_name}"),
            definition.schema.arguments,
        )
        for dtype in ("half", "int32"):
            values = {"Tensor": long(dtype), "Scalar": 4, "float": 0.25, "int": 2}
            named = {"condition": long("bool"), "mask": long("bool")}
            named |= {"value": long(dtype)[0]} if "masked_fill.Tensor" in op.name else {}
            named |= {"rounding_mode": "floor", "approximate": "tanh"}
            try:
                op.call_boxed([named.get(a.name, values.get(a.type.leaf.kind)) for a in arguments])
                break
            except ok.DTypeError:
                assert dtype == "half", op.name
    assert len(launched) > len(pointwise) / 2  # overloads may share one
    for binary in compile_for_each(together(launched)):
        assert "warning" not in binary.log


def ptx_of(kernel):
    return nvrtc.compile_kernel(kernel.source, kernel.name, 90, ptx=True).code.decode()


def test_a_pointwise_kernel_moves_16_bytes_and_neither_flushes_nor_fuses(launched):
    aten.add(e(1 << 16), e(1 << 16), alpha=3)
    ptx = ptx_of(*launched)
    assert len(re.findall(r"ld\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bu]64)", ptx)) == 4
    assert len(re.findall(r"st\.global\.(v4\.[bfu]32|v2\.[bu]64)", ptx)) == 2
    assert not re.findall(r"\.ftz|fma\.|div\.", ptx)
    assert "mul.rn.f32" in ptx  # with a rounding mode, the assembler may not fuse it either


def test_a_kernel_brings_the_headers_that_it_needs(launched):
    long("half").neg(), long("bfloat16").neg()
    assert ["cvt.rn.bf16.f32" in ptx_of(kernel) for kernel in launched] == [False, True]


def test_a_users_kernel_gets_nvccs_defaults_and_its_templates_name():
    source = "template <class T> __global__ void f(T* x) { x[0] = x[1] * x[2] + INFINITY * x[3]; }"
    binary = nvrtc.compile_kernel(source, "f<float>", 80, ptx=True)
    assert f".entry {binary.symbol}(".encode() in binary.code
    assert b"fma.rn.f32" in binary.code
    assert b"opkit_signature" in binary.code


def test_a_gpu_newer_than_the_compiler_gets_ptx_and_an_older_one_advice():
    source = "__global__ void f() {}"
    assert b".target sm_" in nvrtc.compile_kernel(source, "f", 990).code
    with pytest.raises(ok.CompileError, match="sm_35"):
        nvrtc.compile_kernel(source, "f", 35)


def test_errors_point_at_the_users_line():
    source = "#pragma STDC FP_CONTRACT OFF\n__global__ void f(float* x) {\n  x[0] = y;\n}"
    with pytest.raises(ok.CompileError, match=re.escape(quote(source, 3))):
        nvrtc.compile_kernel(source, "f", 80)
    with pytest.raises(ok.CompileError, match="no __global__ function 'g'"):
        nvrtc.compile_kernel("__global__ void f() {}", "g", 80)


def test_a_missing_header_of_nvidias_names_its_package():
    source = "#include <crt/absent.h>\n__global__ void k() {}"
    with pytest.raises(ok.CompileError, match=r"(?s)line 1.*pip install nvidia-cuda-(crt|nvcc)"):
        nvrtc.compile_kernel(source, "k", 80)
