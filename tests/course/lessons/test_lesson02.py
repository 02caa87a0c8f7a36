"""Lesson 02's checks accept other right answers, and say what is wrong with plausible ones."""

import math

import numpy as np
import pytest

import opkit as ok
from opkit import course


def in_memory_order(values, letters):
    return [values["NCHW".index(letter)] for letter in letters]


def row_major(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_by_numpy(shape, letters):
    stored = np.empty(in_memory_order(shape, letters), np.int8)
    return np.einsum(f"{letters}->NCHW", stored).strides


def descriptor(shape, strides):
    return ok.TensorDescriptor("int8", shape, strides=strides)


def fits_by_permuting(shape, strides, letters):
    return descriptor(*(in_memory_order(dims, letters) for dims in (shape, strides))).is_contiguous


def fits_excusing_only_c(shape, strides, letters):
    assumed = strides_by_numpy(shape, letters)
    return all(strides[a] == assumed[a] or (a == 1 and shape[1] == 1) for a in range(4))


def pack_by_numpy(x, lanes, fill=0, interleave=False):
    n, c, h, w = x.shape
    blocks = -(-c // lanes)
    packed = np.full((n, blocks, h, w, lanes), fill, x.dtype)
    for channel in range(c):
        block, lane = divmod(channel, blocks)[::-1] if interleave else divmod(channel, lanes)
        packed[:, block, :, :, lane] = x.numpy()[:, channel]
    return ok.tensor(packed)


def split(x, lanes):
    return x.reshape(x.shape[0], x.shape[1] // lanes, lanes, *x.shape[2:]).permute(0, 1, 3, 4, 2)


def nchw(x, letters):
    return x.permute([letters.index(letter) for letter in "NCHW"])


RIGHT = [
    ("layout_strides", strides_by_numpy),
    ("as_nchw", lambda x, s: x.as_strided(nchw(x, s).shape, nchw(x, s).strides)),
    ("fits", fits_by_permuting),
    ("pack", pack_by_numpy),
]

WRONG = [
    ("layout_strides", lambda n, s: row_major(n), "should be"),
    ("layout_strides", lambda n, s: row_major(in_memory_order(n, s)), "in the order N, C, H, W"),
    ("layout_strides", lambda n, s: in_memory_order(row_major(n), s), "should be"),
    ("as_nchw", lambda x, s: x.permute(["NCHW".index(letter) for letter in s]), "OLD axis"),
    ("as_nchw", lambda x, s: x.permute(0, 3, 1, 2), "has shape"),
    ("as_nchw", lambda x, s: x.reshape(nchw(x, s).shape), "differs in"),
    ("as_nchw", lambda x, s: nchw(x, s).contiguous(), "a copy"),
    ("fits", lambda n, s, name: descriptor(n, s).is_packed, "the order is another"),
    ("fits", lambda n, s, name: name in descriptor(n, s).possible_layouts(), "a crop"),
    ("fits", lambda n, s, name: s == strides_by_numpy(n, name), "never used"),
    ("fits", fits_excusing_only_c, "not only C"),
    ("pack", split, "the data has not moved"),
    ("pack", lambda x, lanes: split(x, lanes).contiguous(), "ShapeError"),
    ("pack", lambda x, lanes: x.reshape(split(x, lanes).shape), "differs in"),
    ("pack", lambda x, lanes: pack_by_numpy(x, lanes, fill=1), "spare lanes"),
    ("pack", lambda x, lanes: pack_by_numpy(x, lanes, interleave=True), "c // lanes"),
    ("pack", lambda x, lanes: pack_by_numpy(x, lanes).to("float32"), "has dtype"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(2).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(2).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
