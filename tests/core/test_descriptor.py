"""Descriptors, against MIOpen's rules and, where they overlap, against NumPy and PyTorch."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opkit as ok
from opkit import TensorDescriptor as D
from opkit.core.layouts import LAYOUTS

LENS = (2, 8, 3, 5)
MIOPEN_DTYPES = {"Half": 2, "Float": 4, "Int32": 4, "Int8": 1, "BFloat16": 2, "Double": 8}
MIOPEN_DTYPES |= {"Float8": 1, "BFloat8": 1, "Int64": 8}


@st.composite
def strided(draw, lowest=-12):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(lowest, 30)), max_size=4))
    return D("int16", [n for n, _ in axes], strides=[stride for _, stride in axes])


def offsets(descriptor):
    return [descriptor.offset(index) for index in np.ndindex(descriptor.shape)]


def test_the_four_ways_to_build_one():
    nchw, nhwc = (120, 15, 5, 1), (120, 1, 40, 8)
    built = [
        D("float", LENS),
        D("float", LENS, layout="NHWC"),
        D("float", LENS, strides=nhwc),
        D("float", LENS, layout="NHWC", strides=nhwc),
    ]
    assert [d.layout for d in built] == ["NCHW", "NHWC", None, "NHWC"]
    assert [d.strides for d in built] == [nchw, nhwc, nhwc, nhwc]
    assert [d.find_layout() for d in built] == ["NCHW", "NHWC", "NHWC", "NHWC"]
    assert {d.lens for d in built} == {LENS}
    assert [D("float", (2,) * rank).layout for rank in (1, 3, 5, 6)] == [None, None, "NCDHW", None]


@pytest.mark.parametrize(("name", "size"), MIOPEN_DTYPES.items())
def test_every_miopen_dtype(name, size):
    descriptor = D(name, (2, 3))
    assert (descriptor.nbytes, descriptor.miopen_refusal()) == (6 * size, None)
    assert [other for other in MIOPEN_DTYPES if D(other, (2, 3)) == descriptor] == [name]


@pytest.mark.parametrize(
    ("layout", "lens", "strides", "offset"),
    [
        ("NCHW", (2, 8, 3, 5), (120, 15, 5, 1), 223),
        ("NHWC", (2, 8, 3, 5), (120, 1, 40, 8), 230),
        ("CHWN", (2, 8, 3, 5), (1, 30, 10, 2), 207),
        ("NCHWc4", (2, 2, 3, 5), (120, 60, 20, 4), 234),
        ("NCHWc8", (2, 1, 3, 5), (120, 120, 40, 8), 230),
        ("CHWNc4", (2, 3, 5, 2), (120, 40, 8, 4), 230),
        ("CHWNc8", (1, 3, 5, 2), (240, 80, 16, 8), 222),
    ],
)
def test_one_tensor_in_each_layout_of_rank_4(layout, lens, strides, offset):
    d = D("float", LENS, layout=layout)
    assert (d.lens, d.strides, d.shape, d.offset((1, 6, 2, 3))) == (lens, strides, LENS, offset)
    assert (d.numel, d.element_space, d.nbytes, d.is_packed) == (240, 240, 960, True)
    assert (d.is_contiguous, d.overlaps_itself) == (layout == "NCHW", False)
    assert sorted(offsets(d)) == list(range(240))
    assert (d.possible_layouts(), d.layout_string()) == ((layout,), layout.rstrip("48"))
    assert d.is_possible_layout(layout)
    assert d.is_possible_layout(layout.rstrip("48"))
    assert d.miopen_refusal() is None
    assert d == D("float", lens, layout=layout, strides=strides)  # the stored form
    assert d == eval(repr(d), {"TensorDescriptor": D})


def test_the_layouts_of_rank_5():
    assert D("float", (2, 8, 4, 3, 5), layout="NCDHW").strides == (480, 60, 15, 5, 1)
    assert D("float", (2, 8, 4, 3, 5), layout="NDHWC").strides == (480, 1, 120, 40, 8)
    assert len(LAYOUTS) == 9


def test_with_one_channel_nhwc_is_contiguous():
    d = D("float", (2, 1, 3, 5), layout="NHWC")
    assert (d.strides, d.is_contiguous) == ((15, 1, 5, 1), True)
    assert d.possible_layouts() == ("NCHW", "NHWC")


def test_gaps_overlaps_and_nameless_orders():
    gaps = D("half", (2, 2, 2, 2), strides=(1000, 100, 10, 1))
    assert (gaps.numel, gaps.element_space, gaps.nbytes, gaps.is_packed) == (16, 1112, 2224, False)
    ones = D("half", (2, 2, 2, 2), strides=(1, 1, 1, 1))
    assert (ones.element_space, ones.miopen_refusal(), ones.overlaps_itself) == (5, None, True)
    assert ones.possible_layouts() == ("NCHW", "NHWC", "CHWN")
    odd = D("half", (2, 2, 2, 2), strides=(1, 10, 1000, 100))
    assert (odd.layout_string(), odd.find_layout(), odd.possible_layouts()) == ("HWCN", None, ())
    assert odd.is_possible_layout("HWCN")
    both = D("half", (3, 3), strides=(2, 2))
    assert both.is_packed
    assert both.overlaps_itself


AMBIGUOUS = [((4, 1, 2, 3), (6, 1, 3, 1), "NHWC"), ((2, 3, 1, 1), (3, 1, 1, 1), "NCHW")]


@pytest.mark.parametrize(("lens", "strides", "picked"), AMBIGUOUS)
def test_length_1_axes_make_layouts_ambiguous(lens, strides, picked):
    d = D("float", lens, strides=strides)
    assert (d.possible_layouts(), d.is_contiguous) == (("NCHW", "NHWC"), True)
    assert d == D("float", lens, layout=picked)


@pytest.mark.parametrize(("lens", "strides", "picked"), AMBIGUOUS)
def test_ambiguous_strides_are_read_as_pytorch_reads_them(torch, lens, strides, picked):
    theirs = torch.empty_strided(lens, strides).zero_()
    assert theirs.is_contiguous()
    assert theirs.is_contiguous(memory_format=torch.channels_last)
    # A result that is larger on every axis shows which of the two was assumed.
    ours, options = ok.from_dlpack(theirs), ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    weight = torch.zeros(2, lens[1], 2, 2)
    wanted = torch.ops.aten.convolution(theirs, weight, None, *options)
    found = ok.ops.aten.convolution(ours, ok.from_dlpack(weight), None, *options)
    assert found.strides == wanted.stride() == D("float", found.shape, layout=picked).strides


def test_index_width_depends_on_the_span_not_the_count():
    d = D("int8", (3, 2), strides=(2**30, 1))
    assert (d.offset((2, 1)), d.numel, d.element_space) == (2147483649, 6, 2147483650)
    assert d.offset(np.array([2, 1], np.int32)) == 2147483649
    assert d.dims_fit_int32  # as in MIOpen, which checks no product


def test_what_fits_an_int32():
    def fits(lens, strides):
        d = D("int8", lens, strides=strides)
        return d.lens_fit_int32, d.dims_fit_int32

    assert fits((2**31 - 1,), (2**31 - 1,)) == (True, True)
    assert fits((2**31,), (1,)) == (False, False)
    assert fits((2,), (2**31,)) == fits((2,), (-(2**31) - 1,)) == (True, False)


def test_layout_strings_sort_by_stride_then_length_with_any_letters():
    assert D("float", (2, 3, 4), strides=(1, 8, 2)).layout_string("abc") == "bca"
    assert D("float", (1, 3), strides=(1, 1)).layout_string("xy") == "yx"
    assert D("float", (3, 3), strides=(1, 1)).layout_string("xy") == "xy"
    assert D("float", (2, 3, 4)).layout_string() == "UNKNOWN"
    assert D("float", LENS, layout="NCHWc4").layout_string("NCHW") == "NCHWc"


def test_possible_layouts_under_other_labels():
    d = D("float", (2, 3, 4), strides=(1, 8, 2))
    orders = map("".join, itertools.permutations("abc"))
    assert [order for order in orders if d.is_possible_layout(order, "abc")] == ["bca"]
    assert not d.is_possible_layout("NCHW")
    plain, vectorised = D("float", LENS), D("float", LENS, layout="NCHWc4")
    assert not any(plain.is_possible_layout(name) for name in ("NCHWc", "NCHWc4", "NCDHW", "NCH"))
    assert not any(vectorised.is_possible_layout(name) for name in ("NCHW", "NCHWc8", "CHWNc"))
    for layout, labels in (("NCHW", "NCH"), ("NCHW", "NCHX"), ("NCHW", "NNHW"), (1, None)):
        with pytest.raises(ok.OpkitError):
            plain.is_possible_layout(layout, labels)


def test_miopens_printed_form():
    assert (
        D("float", LENS, layout="NHWC").miopen_text() == "{2, 8, 3, 5}, {120, 1, 40, 8}, packed, "
    )
    assert D("float", (2, 2), strides=(3, 1)).miopen_text() == "{2, 2}, {3, 1}, "


def test_equality_order_and_immutability():
    named, bare = D("float", LENS, layout="NHWC"), D("float", LENS, strides=(120, 1, 40, 8))
    assert len({named, bare, copy.deepcopy(named), pickle.loads(pickle.dumps(named))}) == 1
    assert named not in (D("half", LENS, layout="NHWC"), D("float", LENS), None)
    assert named < D("float", LENS) < D("half", (3,))
    assert not D("half", LENS) < D("float", LENS)
    vectorised = D("float", LENS, layout="NCHWc4")
    assert vectorised != D("float", vectorised.lens, strides=vectorised.strides)
    with pytest.raises(AttributeError, match="immutable"):
        named.lens = ()


@pytest.mark.parametrize(
    ("dtype", "lens", "options", "message"),
    [
        ("quad", (-1,), {}, "no dtype 'quad'"),
        ("float", (-1,), {"layout": "NCHW"}, "needs 4 lengths"),
        ("float", LENS, {"layout": "NDHWC"}, "needs 5 lengths"),
        ("float", (2, -1), {"strides": (1,)}, "axis 1 has -1"),
        ("float", (2**63,), {}, "axis 0 has 9223372036854775808"),
        ("float", (2, 2), {"strides": (2**63,)}, "needs 2 strides"),
        ("float", (2,), {"strides": (2**63,)}, "fit in 64 bits"),
        ("float", LENS, {"layout": "NHWC", "strides": (120, 15, 5, 1)}, "impossible for layout"),
        ("float", (2, 6, 3, 5), {"layout": "NCHWc4"}, "multiple of 4, found 6"),
        ("float", (2, 4, 3, 5), {"layout": "CHWNc8"}, "multiple of 8, found 4"),
        ("float", LENS, {"layout": "nhwc"}, "Did you mean 'NHWC'"),
        *(("float", lens, {}, "sequence of ints") for lens in (None, 3, "NC", (2.0,), (True,))),
    ],
)
def test_validation_in_miopens_order(dtype, lens, options, message):
    with pytest.raises(ok.OpkitError, match=message):
        D(dtype, lens, **options)


@pytest.mark.parametrize(
    ("descriptor", "why"),
    [
        (D("bool", (2,)), "no bool"),
        (D("uint8", (2,)), "no uint8"),
        (D("float", ()), "no rank 0"),
        (D("float", (2, 0)), "axis 1 has 0"),
        (D("float", (2,), strides=(0,)), "every stride"),
        (D("float", (2,), strides=(-1,)), "axis 0 has -1"),
        (D("float", (2, 1, 3, 5), layout="NHWC", strides=(15, 15, 5, 1)), "length-1 axes"),
    ],
)
def test_what_only_miopen_refuses(descriptor, why):
    assert why in descriptor.miopen_refusal()


def test_symbolic_lengths():
    d = D("float", ("batch", 8, "h", 5), layout="NHWC")
    assert repr((d.strides, d.numel)) == "((40*h, 1, 40, 8), 40*batch*h)"
    assert (d.is_packed, d.is_contiguous, d.possible_layouts()) == (True, False, ("NHWC",))
    assert (
        len({d, D("float", ("batch", 8, "h", 5), layout="NHWC"), D("float", ("n", 8, "h", 5))}) == 2
    )
    assert "symbolic" in d.miopen_refusal()


@pytest.mark.parametrize("index", [(0, 0), (0, 8, 0, 0), (-1, 0, 0, 0), (0.0, 0, 0, 0), 3])
def test_a_bad_index_is_refused(index):
    with pytest.raises(ok.OpkitError, match="index"):
        D("float", LENS, layout="NCHWc4").offset(index)


@settings(max_examples=500)
@given(strided())
def test_queries_agree_with_listing_every_offset(d):
    found = offsets(d)
    assert d.numel == len(found)
    assert d.element_space == (max(found) - min(found) + 1 if found else 0)
    assert d.lowest_offset == min(found, default=0)
    assert d.overlaps_itself == (len(set(found)) < len(found))
    assert d.is_contiguous == (found == list(range(len(found))))


def test_overlap_is_exact_for_interleaved_axes():
    for lens in ((2, 3, 2), (4, 2, 3)):
        for strides in itertools.combinations(range(1, 16), 3):
            d = D("int8", lens, strides=strides)
            assert d.overlaps_itself == (len(set(offsets(d))) < d.numel), d


def test_overlap_of_huge_tensors_needs_no_search():
    assert D("int8", (2**30, 2**30), strides=(2, 2)).overlaps_itself
    assert not D("int8", (2**20,) * 3, strides=(1, 2**40, 2**20)).overlaps_itself


@given(strided(lowest=0))
def test_bytes_and_contiguity_are_pytorchs(torch, d):
    theirs = torch.empty_strided(d.lens, d.strides, dtype=torch.int16)
    assert (d.nbytes, d.is_contiguous) == (
        theirs.untyped_storage().nbytes(),
        theirs.is_contiguous(),
    )
    assert D("int16", d.lens).strides == torch.empty(d.lens).stride()
