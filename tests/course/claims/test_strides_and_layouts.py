"""What lessons 01 and 02 say of PyTorch, asked of PyTorch."""

from pathlib import Path

import numpy as np
import pytest


def test_overlapping_writes_and_negative_strides_are_refused(torch):
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.arange(4).expand(3, 4).add_(1)
    with pytest.raises(ValueError, match="negative"):
        torch.from_numpy(np.arange(5)[::-1])
    x = torch.arange(5)
    assert x.flip(0).untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_a_contiguous_tensor_can_have_an_offset(torch):
    row = torch.arange(6).view(2, 3)[1].contiguous()
    assert row.storage_offset() == 3
    assert row.data_ptr() == row.untyped_storage().data_ptr() + 3 * row.element_size()


def test_views_are_decided_the_same_way(torch):
    y = torch.arange(24).view(2, 3, 4).transpose(1, 2)
    for shape in [(2, 12), (8, 3)]:
        with pytest.raises(
            RuntimeError, match="not compatible with input tensor's size and stride"
        ):
            y.view(shape)
    assert y.view(2, 2, 2, 3).stride() == (12, 2, 1, 4)
    assert torch.arange(1, 7).unfold(0, 3, 2).tolist() == [[1, 2, 3], [3, 4, 5]]


def test_results_follow_the_first_input(torch):
    x = torch.zeros(1, 3, 2, 2)
    last = x.contiguous(memory_format=torch.channels_last)
    assert last.exp().stride() == (last + x).stride() == (12, 1, 6, 3)
    assert (x + last).stride() == last.contiguous().stride() == (12, 4, 2, 1)
    assert (last.dim_order(), last.layout) == ((0, 2, 3, 1), torch.strided)
    with pytest.raises(RuntimeError, match="view size"):
        last.view(1, -1)


def test_strides_count_elements_and_as_strided_keeps_the_offset(torch):
    x = torch.arange(12).view(3, 4)
    assert (x.stride(), x.numpy().strides) == ((4, 1), (32, 8))
    assert (x[1:, ::2].stride(), x[1:, ::2].storage_offset()) == ((4, 2), 4)
    assert x[1:].as_strided((2,), (5,)).tolist() == [4, 9]


def test_reshape_shares_memory_only_if_there_is_a_view(torch):
    for columns, changed in [(np.s_[:, ::2], 6), (np.s_[:, :3], 0)]:
        base = torch.zeros(3, 4)
        base[columns].reshape(-1).fill_(1)
        assert base.sum() == changed


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("c10/core/TensorImpl.h", "sizes_and_strides_"),
        ("c10/core/TensorImpl.h", "storage_offset_"),
        ("ATen/TensorUtils.h", "computeStride"),
        ("ATen/native/CanUse32BitIndexMath.h", "canUse32BitIndexMath"),
        ("ATen/core/TensorBase.h", "suggest_memory_format"),
    ],
)
def test_the_headers_named_hold_what_the_lessons_say(torch, header, name):
    assert name in (Path(torch.__file__).parent / "include" / header).read_text(encoding="utf-8")
