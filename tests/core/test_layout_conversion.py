"""Data goes from every layout to every other, and lands where the descriptor says."""

import itertools

import numpy as np
import pytest

import opkit as ok
from opkit.core.layouts import LAYOUTS

PAIRS = [
    (a.name, b.name)
    for a, b in itertools.product(LAYOUTS.values(), repeat=2)
    if len(a.letters) == len(b.letters)
]


def memory_in(layout, values):
    """Flat memory filled one element at a time, by `offset` alone."""
    descriptor = ok.TensorDescriptor(values.dtype, values.shape, layout=layout)
    memory = np.zeros(descriptor.element_space, values.dtype)
    for index in np.ndindex(values.shape):
        memory[descriptor.offset(index)] = values[index]
    return memory, descriptor


@pytest.mark.parametrize("lens", [(2, 16, 3, 5), (1, 8, 1, 2), (0, 8, 2, 2)], ids=str)
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_pair(source, target, lens):
    lens = (*lens, 2) if "D" in source else lens
    values = np.arange(np.prod(lens), dtype=np.int32).reshape(lens)
    given, descriptor = memory_in(source, values)
    wanted, wanted_descriptor = memory_in(target, values)

    result = ok.to_layout(ok.from_memory(given, descriptor), target, source=source)
    assert result.storage.numpy("int32").tolist() == wanted.tolist()
    assert result.shape == wanted_descriptor.unvectorised().lens
    assert result.strides == wanted_descriptor.unvectorised().strides or not values.size
    assert not np.shares_memory(result.numpy(), given)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "half", "bfloat16", "double"])
def test_a_strided_view_survives_a_round_trip(dtype):
    x = ok.tensor(np.arange(160).reshape(2, 8, 2, 5) % 7, dtype)[:, :, :, ::2]
    back = ok.to_layout(ok.to_layout(x, "CHWNc4"), "NCHW", source="CHWNc4")
    assert (back.dtype, back.tolist()) == (x.dtype, x.tolist())


@pytest.mark.parametrize(
    ("layout", "name"), [("NHWC", "channels_last"), ("NDHWC", "channels_last_3d")]
)
def test_pytorchs_memory_formats(torch, layout, name):
    x = torch.arange(120.0).reshape((2, 3, 4, 5, 1)[: len(layout)])
    theirs = x.clone(memory_format=getattr(torch, name))
    ours = ok.to_layout(ok.from_dlpack(x), layout)
    assert (ours.strides, ours.tolist()) == (theirs.stride(), theirs.tolist())


def test_on_meta_with_a_symbolic_batch():
    x = ok.empty(("batch", 8, 3, 5), device="meta")
    vectorised = ok.to_layout(x, "CHWNc4")
    assert vectorised.shape == (2, 3, 5, "batch", 4)
    assert ok.to_layout(vectorised, "NHWC", source="CHWNc4").strides == (120, 1, 40, 8)


@pytest.mark.parametrize(
    ("x", "layout", "source", "message"),
    [
        (np.ones((1, 4, 1, 1)), "NHWC", None, "needs a Tensor"),
        (ok.empty((2, 3)), "NHWC", None, "needs 4 lengths"),
        (ok.empty((2, 3, 4, 5)), "NDHWC", None, "needs 5 lengths"),
        (ok.empty((2, 3, 4, 5)), "NCHWc4", None, "multiple of 4"),
        (ok.empty((2, 3, 4, 5)), "NCHW", "NCHWc4", r"held as \(N, C, H, W, 4\)"),
        (ok.empty((2, 8, 4, 5), layout="NCHWc4"), "NCHW", "NCHWc8", "held as"),
        (ok.empty((2, 3, 4, 5)), "HWCN", None, "unknown layout"),
    ],
)
def test_refusals(x, layout, source, message):
    with pytest.raises(ok.OpkitError, match=message):
        ok.to_layout(x, layout, source=source)
