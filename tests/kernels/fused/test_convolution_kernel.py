"""`fused::convolution`, direct and by Winograd's method, against PyTorch in float64."""

import sys

import numpy as np
import pytest
from guard_pages import before_a_guard_page
from strided import assert_as_portable, strided

import opkit as ok

fused = ok.ops.fused
LAST = {3: (0, 2, 1), 4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def convolve(x, weight, bias, residual, options, *activation, winograd=False, **out):
    *_, transposed, _, groups = options
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    filters = fused.pack_filters(weight, transposed, groups)
    factors = fused.winograd_filters(filters) if winograd else None
    operands = x, filters, bias, residual, channels
    return fused.convolution(*operands, *options, *activation, winograd=factors, **out)


def reference(torch, x, weight, bias, options):
    given = [t if t is None else torch.tensor(t.numpy().astype(float)) for t in (x, weight, bias)]
    return torch.convolution(*given, *options).numpy()


def plain(padding=1, groups=1):
    return [1, 1], [padding] * 2, [1, 1], False, [0, 0], groups


def random_call(rng):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 3, 19, 70]))
    takes, gives = (1, 1) if groups > 3 else rng.choice([1, 3, 17, 40, 67], 2).tolist()
    window, stride, dilation = (rng.integers(1, most, rank).tolist() for most in (4, 4, 3))
    transposed, lens = bool(rng.integers(2)), rng.choice([5, 7, 11][: 4 - rank], rank).tolist()
    extra = rng.integers(0, stride).tolist() if transposed else [0] * rank
    options = stride, rng.integers(0, 3, rank).tolist(), dilation, transposed, extra, groups
    ends = (groups * takes, gives) if transposed else (groups * gives, takes)
    x = strided(rng, (int(rng.integers(1, 3)), groups * takes, *lens))
    return x, strided(rng, (*ends, *window)), strided(rng, (groups * gives,)), options


@pytest.mark.parametrize("library", ["portable", "optimized"])
def test_any_geometry_and_strides_with_a_residual_and_a_clamp(torch, library):
    rng = np.random.default_rng(0)
    for _ in range(60):
        x, weight, bias, options = random_call(rng)
        sums = reference(torch, x, weight, bias, options)
        residual = strided(rng, sums.shape)
        with ok.kernel_library(library):
            found = convolve(x, weight, bias, residual, options, "clamp", -50, 200).numpy()
        np.testing.assert_array_equal(found, (sums + residual.numpy()).clip(-50, 200), f"{options}")
        assert found.transpose(LAST[found.ndim]).flags.c_contiguous


def test_packing_is_the_same_in_both_libraries():
    rng = np.random.default_rng(1)
    for _ in range(20):
        _, weight, _, (*_, transposed, _, groups) = random_call(rng)
        assert_as_portable(fused.pack_filters, weight, transposed, groups)
    assert_as_portable(fused.winograd_filters, strided(rng, (2, 3, 3, 3, 32, 16)))


@pytest.mark.parametrize(
    ("shape", "filters", "padding", "groups"),
    [
        ((1, 16, 1, 1), 1, 1, 1),
        ((2, 32, 7, 5), 67, 0, 1),
        ((3, 96, 13, 18), 40, 2, 2),
        ((1, 272, 14, 14), 130, 1, 1),
    ],
)
def test_winograds_method_is_as_accurate(torch, shape, filters, padding, groups):
    rng, options = np.random.default_rng(0), plain(padding, groups)
    x, weight, bias = (
        ok.from_numpy(rng.standard_normal(lens, np.float32))
        for lens in (shape, (filters, shape[1] // groups, 3, 3), (filters,))
    )
    sums = reference(torch, x, weight, bias, options)
    residual = strided(rng, sums.shape)
    wanted = sums + residual.numpy()
    wanted = np.where(wanted > 0, wanted, wanted / 4)
    for winograd in (False, True):
        with ok.kernel_library("optimized"):
            found = convolve(
                x, weight, bias, residual, options, "leaky_relu", 0.25, winograd=winograd
            )
        assert np.abs(found.numpy() - wanted).max() <= 3e-6 * np.abs(sums).max()


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_winograds_method_keeps_infinities_and_nans_in_their_windows(special):
    rng = np.random.default_rng(0)
    x, weight = (strided(rng, s, layout="contiguous") for s in [(1, 16, 9, 11), (70, 16, 3, 3)])
    x.numpy()[0, 3, 4, 5] = x.numpy()[0, 0, 0, 10] = special
    with ok.kernel_library("optimized"):
        direct, found = (convolve(x, weight, None, None, plain(), winograd=w) for w in (0, 1))
    np.testing.assert_array_equal(found.numpy(), direct.numpy())
    assert (~np.isfinite(found.numpy()[0, 0])).sum() == 9 + 4


def test_winograds_method_has_the_same_bits_at_any_thread_count():
    rng, before = np.random.default_rng(0), ok.cpu.get_num_threads()
    x, weight = (
        ok.from_numpy(rng.standard_normal(s, np.float32)) for s in [(2, 32, 31, 29), (80, 32, 3, 3)]
    )
    results = set()
    try:
        for count in (1, 3):
            ok.cpu.set_num_threads(count)
            results.add(convolve(x, weight, None, None, plain(), winograd=True).numpy().tobytes())
    finally:
        ok.cpu.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(
    ("takes", "gives", "groups", "winograd"),
    [
        (17, 19, 1, False),
        (19, 19, 19, False),
        (67, 67, 67, False),
        (3, 5, 1, False),
        (16, 21, 1, True),
    ],
)
def test_it_touches_nothing_outside_its_tensors(torch, takes, gives, groups, winograd):
    rng = np.random.default_rng(0)

    def guarded(*lens):
        return before_a_guard_page(rng.integers(-3, 4, lens).astype(np.float32))

    for padding in (0, 1):
        x, options = guarded(1, 7, 5, takes).permute(0, 3, 1, 2), plain(padding, groups)
        weight, bias = guarded(gives, takes // groups, 3, 3), guarded(gives)
        lens = (1, 5 + 2 * padding, 3 + 2 * padding, gives)
        residual, out = (guarded(*lens).permute(0, 3, 1, 2) for _ in range(2))
        with ok.kernel_library("optimized"):
            convolve(x, weight, bias, residual, options, winograd=winograd, out=out)
        wanted = reference(torch, x, weight, bias, options) + residual.numpy()
        np.testing.assert_array_equal(out.numpy(), wanted)


def test_operands_that_do_not_belong_together_are_refused():
    x, weight = ok.zeros(1, 16, 5, 5), ok.zeros(20, 16, 3, 3)
    filters = fused.pack_filters(weight, False, 1)
    with pytest.raises(ok.ShapeError, match=r"'filters' .* must be pack_filters of 40"):
        fused.convolution(x, filters, None, None, 40, *plain())
    with pytest.raises(ok.ShapeError, match="'residual' must have the result's shape"):
        fused.convolution(x, filters, None, x, 20, *plain())
    with pytest.raises(ok.ShapeError, match="'winograd' needs a stride"):
        convolve(x, weight, None, None, ([2, 2], *plain()[1:]), winograd=True)
    with pytest.raises(ok.ShapeError, match="'order' must hold each axis"):
        fused.reorder(x, [0, 1, 1, 2])
