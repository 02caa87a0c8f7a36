"""Results that do not depend on the processor. These tests run on x86 and on Arm."""

import math
import platform
import zlib

import numpy as np
import pytest
from awkward_inputs import all_pairs
from onnx import TensorProto
from onnx_models import one_node
from opinfo import assert_pinned

import opkit as ok
from opkit import graph
from opkit.core import dtypes

aten = ok.ops.aten
SIZES = [0.9, 127.9, 300.5, 40000, 2**31 - 128, 2**31 - 0.5, 2**31, 2**31 + 1, 2**33 + 5]
SIZES += [2**63 - 1024, 2**63, 1e30, math.inf, math.nan]


def awkward_floats(dtype):
    """Enough for a vector loop, and for the scalar one after it."""
    with np.errstate(over="ignore"):
        return np.tile([*SIZES, *(-size for size in SIZES)], 5).astype(dtype)


def as_on_x86(floats, dtype):
    """Worked out in Python's integers."""
    limits = np.iinfo(dtype)
    limit = 2**63 if dtype in (dtypes.uint8, dtypes.int64) else 2**31
    wholes = [int(x) if abs(x) < limit else -limit for x in floats.astype(float).tolist()]
    return [(whole - limits.min) % 2**limits.bits + limits.min for whole in wholes]


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs x86")
def test_the_rule_is_pytorchs_on_x86(torch):
    for source in dtypes.FLOATS:
        floats = awkward_floats(source)
        theirs = torch.from_numpy(floats.astype(float)).to(getattr(torch, source.name))
        for target in dtypes.INTEGERS:
            assert theirs.to(getattr(torch, target.name)).tolist() == as_on_x86(floats, target)


@pytest.mark.parametrize("source", dtypes.FLOATS, ids=str)
def test_a_float_that_an_integer_cannot_hold(library, source):
    floats = awkward_floats(source)
    for target in dtypes.INTEGERS:
        assert ok.from_numpy(floats).to(target).tolist() == as_on_x86(floats, target), target


def test_every_way_from_a_float_to_an_integer(library):
    floats = awkward_floats("float32")
    x, wanted = ok.from_numpy(floats), as_on_x86(floats, dtypes.int32)
    model, feed = one_node("Cast", [floats], 21, to=TensorProto.INT32)
    found = {
        "tensor": ok.tensor(floats, "int32"),
        "a generated loop": ok.from_numpy(floats.repeat(2)[::2]).to("int32"),
        "copy_": aten.copy_(ok.empty(len(floats), "int32"), x),
        "sum": aten.sum(x[None], [0], dtype="int32"),
        "cumsum": aten.cumsum(x[None], 0, dtype="int32")[0],
        "Cast": graph.run(graph.from_onnx(model), feed)[0],
        "compiled": graph.compile(graph.from_onnx(model))(feed)[0],
    }
    assert {way: y.tolist() for way, y in found.items()} == dict.fromkeys(found, wanted)


def test_a_gpu_saturates_instead(cuda_device):
    x = ok.tensor([math.nan, math.inf, -math.inf, 3e9, -1.5], "float32", cuda_device)
    assert x.to("int32").tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -1]


UNARY = "exp expm1 sigmoid tanh log log1p sin cos atan asin erf sqrt round"
BINARY = "pow atan2 remainder floor_divide maximum"
MATHS = [f"ok::{name}(x)" for name in UNARY.split()]
MATHS += [f"ok::{name}(x, y)" for name in BINARY.split()]
MATHS += [f"ok::widen(ok::to<ok::{name}>(x))" for name in ("float16", "bfloat16")]
MATHS += ["x * y + x"]  # which a compiler for Arm would like to fuse
SOURCE = """
void all(ok::Range items, const float* xs, const float* ys, float* out, bool* has_fma) {
  if (items.begin == 0) *has_fma = ok::has_fma;
  for (ok::int64 i = items.begin; i < items.end; ++i) {
    const float x = xs[i], y = ys[i], results[] = {%s};
    __builtin_memcpy(out + i * (sizeof results / sizeof x), results, sizeof results);
  }
}"""


def spread(*shape):
    """From a formula, since a random generator's stream may change with NumPy's version."""
    places = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
    return ok.from_numpy((((places + 7) ** 2 * 7919 % 100_003 - 50_000) / 9973).astype("float32"))


def checksum(*tensors):
    """The sign of a NaN that arithmetic makes is the processor's choice, so it is left out."""
    arrays = [np.where(np.isnan(x.numpy()), np.nan, x.numpy().astype(float)) for x in tensors]
    return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"


def test_the_optimized_kernels_give_the_same_bits_on_every_processor():
    edges = all_pairs("float32", "float32")
    x, y = (aten.cat([a.view(-1), b]) for a, b in zip(edges, spread(2, 2000), strict=True))
    out, has_fma = ok.empty((len(x), len(MATHS))), ok.empty(1, "bool")
    ok.cpu.Kernel(SOURCE % ", ".join(MATHS), "all").launch(len(x), x, y, out, has_fma)
    if not has_fma.item():
        pytest.skip("needs a processor with FMA")
    found = {name: checksum(out[:, k]) for k, name in enumerate(MATHS)}
    rows, image, window = spread(19, 1003), spread(1, 9, 21, 70), ([1, 1], [0, 0], [1, 1])
    small = ok.tensor(image.numpy() * 20, "int8")
    with ok.kernel_library("optimized"):
        found |= {
            "sum": checksum(aten.sum(rows, [0]), aten.sum(rows, [1])),
            "argmax": checksum(aten.argmax(rows, 0), aten.argmax(rows, 1)),
            "softmax": checksum(aten._softmax(rows, 0, False), aten._softmax(rows, 1, False)),
            "bmm": checksum(aten.bmm(spread(9, 19, 33), spread(9, 21, 33).transpose(1, 2))),
            "max pool": checksum(*aten.max_pool2d_with_indices(image, [3, 3], [1, 1])),
            "max pool of int8": checksum(*aten.max_pool2d_with_indices(small, [3, 3], [1, 1])),
            "depthwise": checksum(
                aten.convolution(image, spread(9, 1, 3, 3), None, *window, False, [0, 0], 9)
            ),
        }
    assert_pinned("bits.txt", [f"{digest} {name}" for name, digest in found.items()])
