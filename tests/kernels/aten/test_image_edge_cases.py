"""Image operators where random calls do not reach, or where PyTorch is no oracle."""

import itertools

import numpy as np
import pytest
from awkward_inputs import small_values
from oracle import Oracle

import opkit as ok

aten = ok.ops.aten
PLAIN = [1], [0], [1], False, [0], 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3)))
def test_masked_gradients_are_none_and_their_outs_are_left_alone(mask, device):
    shapes = (2, 3, 4), (2, 2, 5), (3, 2, 2)
    args = *(small_values(shape).to(device) for shape in shapes), None, *PLAIN
    whole = aten.convolution_backward(*args, [True] * 3)
    found = aten.convolution_backward(*args, mask)
    outs = {f"out{place}": aten.full([1], 7.0, device=device) for place in range(3)}
    returned = aten.convolution_backward.out(*args, mask, **outs)
    for wanted, full, part, out, back in zip(
        mask, whole, found, outs.values(), returned, strict=True
    ):
        assert back is out
        assert (part is not None, out.shape) == (wanted, full.shape if wanted else (1,))
        if device == "cpu":
            assert out.tolist() == (full.tolist() if wanted else [7])
            assert not wanted or part.tolist() == full.tolist()


def test_a_gradient_of_the_wrong_shape_is_refused():
    x, wrong = aten.ones([1, 1, 4, 4]), aten.ones([1, 2, 3, 3])
    for call in (
        lambda: aten.convolution_backward(wrong, x, x, None, *PLAIN, [True] * 3),
        lambda: aten.max_pool2d_with_indices_backward(
            wrong, x, 2, 1, 0, 1, False, wrong.to("int64")
        ),
        lambda: aten.avg_pool2d_backward(wrong, x, 2, 1, 0, False, True, None),
        lambda: aten._adaptive_avg_pool2d_backward(wrong, x),
        lambda: aten.reflection_pad2d_backward(wrong, x, [-1, 0, -1, 0]),
        lambda: aten.upsample_nearest2d_backward(wrong, [3, 3], x.shape),
    ):
        with pytest.raises(ok.ShapeError, match="'grad_output' must have the forward result's"):
            call()


def test_no_channels_in_give_none_out(torch):
    x, weight, bias = aten.ones([2, 0, 4]), aten.ones([3, 0, 2]), aten.ones([3])
    assert Oracle(torch).check("convolution", x, weight, bias, *PLAIN)[0].shape == (2, 0, 3)
    aten.convolution(x, weight, bias.requires_grad_(), *PLAIN).sum().backward()
    assert bias.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize("index", [-1, 4, 2**62, -(2**63)])
def test_a_pooling_index_outside_its_plane_is_refused(index):
    out, indices = aten.full([2, 2, 2], 7.0), ok.tensor([[[index]], [[0]]])
    args = aten.ones([2, 1, 1]), aten.ones([2, 2, 2]), 2, 2, 0, 1, False, indices
    with pytest.raises(ok.IndexingError, match=f"from 0 to 3; found {index}"):
        aten.max_pool2d_with_indices_backward.grad_input(*args, grad_input=out)
    assert (out.numpy() == 7).all()


def test_ties_and_nans_get_pytorchs_gradient(torch):
    def gradient(system):
        rows = [[1, 1, np.nan, 0], [1, 1, np.nan, 0], [-np.inf] * 4, [-np.inf] * 4]
        x = system.tensor([rows], requires_grad=True)
        system.ops.aten.max_pool2d_with_indices(x, 2, 1)[0].sum().backward()
        return x.grad.tolist()

    assert gradient(ok) == gradient(torch)


def test_what_leaves_an_empty_result_has_a_gradient_of_zeros():
    for call in (
        lambda x: aten.reflection_pad2d(x, [-1, -2, 0, 1]),
        lambda x: aten._adaptive_avg_pool2d(x, [0, 2]),
    ):
        x = aten.ones([1, 2, 3]).requires_grad_()
        call(x).sum().backward()
        assert x.grad.tolist() == [[[0] * 3] * 2]


def test_unshuffling_nothing_still_changes_the_shape(torch):
    expected = torch.ops.aten.pixel_unshuffle(torch.empty(0, 1, 4, 6, device="meta"), 2).shape
    assert aten.pixel_unshuffle(ok.empty((0, 1, 4, 6)), 2).shape == expected == (0, 4, 2, 3)


def test_antialiasing_to_one_column_is_the_transpose_of_that_to_one_row(torch):
    """PyTorch's own single column repeats its first pixel."""
    x = small_values([1, 2, 6, 5], "float64")
    found = aten._upsample_bilinear2d_aa(x, [4, 1], False)
    expected = torch.ops.aten._upsample_bilinear2d_aa(torch.from_dlpack(x).mT, [1, 4], False).mT
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-14)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("size", [[37, 301], [224, 160], [500, 33], [3, 5]])
def test_resizing_a_photograph(torch, dtype, size):
    x = ok.tensor(np.random.default_rng(0).integers(0, 256, (1, 3, 181, 257)), dtype)
    # A place near 256 is rounded by up to 256 epsilons, and neighbours differ by up to 256.
    oracle = Oracle(torch, atol=0 if dtype == "uint8" else 256 * 256 * np.finfo(dtype).eps)
    assert Oracle(torch).check("upsample_nearest2d", x, size)
    for name, corners in itertools.product(
        ["upsample_bilinear2d", "_upsample_bilinear2d_aa"], [0, 1]
    ):
        assert oracle.check(name, x, size, bool(corners))


@pytest.mark.parametrize(
    "factor", [2.0, 0.5, 0.3, 0.6, 1.7, 1 / 3, 0.29, 0.7, float(np.float32(0.6))]
)
def test_a_symbolic_length_is_scaled_exactly_or_not_at_all(factor):
    x = ok.empty((1, 1, "H", 9), device="meta")
    height = aten.upsample_nearest2d.vec(x, None, [factor, 1.0]).shape[2]
    if factor in (0.29, 0.7):
        assert "H" not in height.symbols
    else:
        formula = eval(f"lambda H: {height}")
        assert all(formula(n) == int(n * factor) for n in range(5000))


@pytest.mark.parametrize("factor", [0.0, -1.0, 1e-300, 1e300, float("inf"), float("nan")])
def test_senseless_factors_are_refused(factor):
    with pytest.raises(ok.OpkitError):
        aten.upsample_bilinear2d.vec(aten.ones([1, 1, 2, 2]), None, False, [factor, 1.0])


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", range(3))
@pytest.mark.parametrize("mode", range(3))
def test_sampling_on_pixels_and_borders_has_pytorchs_gradient(torch, mode, padding, corners):
    def gradients(system):
        steps = np.arange(-12, 13) / 4
        x = system.tensor(small_values([1, 2, 4, 5], "float64").numpy(), requires_grad=True)
        grid = system.tensor(np.stack(np.meshgrid(steps, steps), -1)[None], requires_grad=True)
        system.ops.aten.grid_sampler_2d(x, grid, mode, padding, corners).sum().backward()
        return x.grad.numpy(), grid.grad.numpy()

    for found, expected in zip(gradients(ok), gradients(torch), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize("padding", range(3))
@pytest.mark.parametrize("mode", range(3))
def test_sampling_at_places_that_are_not_finite(torch, mode, padding):
    grid = ok.tensor([[[[x, 0.25] for x in (np.nan, np.inf, -np.inf, 0.5)]]])
    x = small_values([1, 2, 3, 4])
    assert Oracle(torch, 4, 1e-6).check("grid_sampler_2d", x, grid, mode, padding, False)


def test_unknown_sampling_modes_are_refused():
    x, grid = aten.ones([1, 1, 2, 2]), aten.zeros([1, 1, 1, 2])
    with pytest.raises(ok.InvalidValueError, match=r"'interpolation_mode' .* 2 \(bicubic\)"):
        aten.grid_sampler_2d(x, grid, 3, 0, False)
    with pytest.raises(ok.InvalidValueError, match="'padding_mode'"):
        aten.grid_sampler_2d(x, grid, 0, -1, False)


@pytest.mark.parametrize("huge", [2**62, 2**63 - 1])
def test_absurd_sizes_are_refused_clearly(huge):
    x = aten.ones([1, 1, 4, 4])
    for call in (
        lambda: aten.avg_pool2d(x, huge, 1, huge // 2),
        lambda: aten._adaptive_avg_pool2d(x, [huge, 1]),
        lambda: aten.upsample_nearest2d(x, [huge, 1]),
        lambda: aten.replication_pad2d(x, [huge, 0, 0, 0]),
    ):
        with pytest.raises((ok.AllocationError, ok.ShapeError)):
            call()
