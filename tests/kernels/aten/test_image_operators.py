"""Convolution, pooling, resizing and padding, held to PyTorch on seeded random calls."""

import contextlib
import random

import ml_dtypes
import numpy as np
import pytest
from awkward_inputs import small_values
from oracle import Oracle, each_tensor

import opkit as ok
from opkit.core import conditions, dtypes

pytestmark = pytest.mark.slow

aten = ok.ops.aten


class NoOracle(Exception):
    """A call on which PyTorch is wrong, or crashes. test_image_corners.py has such calls."""


class Draw(random.Random):
    """Mostly good arguments. One dtype serves a whole call."""

    def start(self, dtype=None):
        self.dtype = dtype or self.choice(
            [*dtypes.REAL, *dtypes.FLOATS, dtypes.uint8, dtypes.float32]
        )
        return self

    def flag(self, chance=0.5):
        return self.random() < chance

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def option(self, count, low, high):
        """Now and then it has another length, or a value that is too small."""
        count = self.choice([0, 1, 1, count + 1]) if self.flag(0.06) else count
        return self.ints(count, low - self.flag(0.03), high)

    def lens(self, count, high):
        # With nothing to compute, PyTorch does not look at the dtype.
        chance = 0.06 * (self.dtype in (dtypes.float32, dtypes.float64))
        return [0 if self.flag(chance) else self.randint(1, high) for _ in range(count)]

    def tensor(self, shape, special=False):
        seed, rank = self.getrandbits(32), len(shape)
        array = small_values(shape, self.dtype, seed).numpy()
        if special and self.dtype in dtypes.FLOATS and array.size and self.flag(0.3):
            array.flat[self.randrange(array.size)] = self.choice([np.nan, np.inf, -np.inf])
        return self.arranged(array, rank)

    def arranged(self, array, rank):
        kind = self.randrange(6)
        if kind == 0 and rank == 4:
            return aten.clone(ok.tensor(array), memory_format="channels_last")
        if kind == 1:
            return ok.tensor(np.repeat(array, 2, -1))[..., 1::2]
        return ok.from_numpy(array[..., ::-1]) if kind == 2 else ok.tensor(array)

    def image(self, rank=2, special=True):
        return self.tensor([*self.lens(self.randint(1, 2), 3), *self.lens(rank, 8)], special)

    def result_of(self, name, *args):
        """Something of the forward result's shape. PyTorch's backward kernels trust the rest."""
        on_meta = each_tensor(lambda x: ok.empty(x.shape, device="meta"), args)
        try:
            found = ok.find_op(f"aten::{name}")(*on_meta)
        except ok.OpkitError:
            raise NoOracle from None
        shape = (found[0] if isinstance(found, tuple) else found).shape
        if 0 in shape[1:] or 0 in args[0].shape[1:]:
            raise NoOracle
        return self.tensor(shape)


def convolution(draw):
    rank, groups, transposed = draw.randint(1, 3), draw.randint(1, 2), draw.flag()
    first, second = draw.randint(1, 2) * groups, draw.randint(1, 3)
    takes, gives = (first, second * groups) if transposed else (second * groups, first)
    # With an empty batch, PyTorch does not check the options of a transposed call.
    x = draw.tensor([max(*draw.lens(1, 2), int(transposed)), takes, *draw.ints(rank, 2, 5)])
    weight = draw.tensor([first, second, *draw.ints(rank, 1, 3)])
    bias = draw.choice([None, draw.tensor([gives])])
    dilation = draw.option(rank, 1, 1 + draw.flag())
    options = draw.option(rank, 1, 3), draw.option(rank, 0, 1), dilation, transposed
    extra = draw.option(rank, 0, transposed and draw.flag())
    return x, weight, bias, *options, extra, groups


def convolution_backward(draw):
    x, weight, _, *options = convolution(draw)
    if draw.dtype == dtypes.int64:  # PyTorch takes it by accident, if the call is dilated
        raise NoOracle
    grad = draw.result_of("convolution", x, weight, None, *options)
    return grad, x, weight, [grad.shape[1]], *options, [True] * 3


def window(draw):
    return draw.option(2, 1, 4), draw.choice([[], draw.option(2, 1, 3)]), draw.option(2, 0, 1)


def max_pool2d_with_indices(draw):
    return draw.image(), *window(draw), draw.option(2, 1, 1 + draw.flag()), draw.flag()


def max_pool2d_with_indices_backward(draw):
    x, *options = max_pool2d_with_indices(draw)
    grad = draw.result_of("max_pool2d_with_indices", x, *options)
    places = np.random.default_rng(0).integers(0, max(x.shape[-1] * x.shape[-2], 1), grad.shape)
    return grad, x, *options, ok.tensor(places)


def avg_pool2d(draw):
    return (
        draw.image(),
        *window(draw),
        draw.flag(),
        draw.flag(),
        draw.choice([None, None, 3, -2, 0]),
    )


def avg_pool2d_backward(draw):
    x, *options = avg_pool2d(draw)
    return draw.result_of("avg_pool2d", x, *options), x, *options


def _adaptive_avg_pool2d(draw):
    return draw.image(), draw.option(2, 1, 9)


def _adaptive_avg_pool2d_backward(draw):
    x = draw.image()
    return draw.result_of("_adaptive_avg_pool2d", x, draw.ints(2, 1, 9)), x


def resizing(name, form):
    def sample(draw):
        shape = [*draw.lens(1, 2), *draw.lens(1, 5), *draw.lens(2, 9)]
        options = [draw.flag()] * ("bilinear" in name)
        factors = [draw.choice([0.3, 0.5, 0.75, 1.0, 1.7, 2.0, 2.6, 3.0]) for _ in range(2)]
        by_size = draw.flag()
        scaled = [int(n * factor) for n, factor in zip(shape[2:], factors, strict=True)]
        size = draw.option(2, 1, 12) if by_size else scaled
        if name.endswith("_aa") and (size[1:] == [1] or size == shape[2:]):
            raise NoOracle
        x = draw.tensor(shape, special=True)
        if draw.dtype == dtypes.uint8:
            x = draw.arranged(np.random.default_rng(0).integers(0, 256, shape, np.uint8), 4)
        if form == "vec":
            by_factors = by_size == draw.flag(0.05)
            return x, size if by_size else None, *options, factors if by_factors else None
        if not by_size:
            options += factors
        if form == "backward":
            return draw.tensor([*shape[:2], *size]), size, shape, *options
        return x, size, *options

    return sample


def grid_sampler_2d(draw):
    x = draw.tensor([*draw.lens(2, 3), *draw.lens(2, 6)])
    shape = [x.shape[0] + draw.flag(0.03), *draw.lens(2, 4), 2 + draw.flag(0.03)]
    places = np.random.default_rng(draw.getrandbits(32)).integers(-28, 29, shape) / 8
    grid = draw.arranged(ok.tensor(places, draw.dtype).numpy(), 4)
    return x, grid, *draw.ints(2, 0, 2), draw.flag()


def pixel_shuffle(draw):
    shape = [*draw.lens(draw.randint(0, 2), 2), draw.choice([4, 8, 9, 36]), *draw.lens(2, 3)]
    return draw.tensor(shape[draw.flag(0.1) :]), draw.choice([-1, 0, 1, 2, 2, 2, 3])


def pixel_unshuffle(draw):
    shape = [*draw.lens(draw.randint(0, 3), 2), *draw.choices([2, 4, 6], k=2)]
    if 0 in shape:
        raise NoOracle
    return draw.tensor(shape), draw.choice([-1, 0, 1, 2, 2, 2, 3])


def padding(name, rank, backward):
    def sample(draw):
        x = draw.image(rank)
        deepest = draw.choice([0, 1, 4]) if len(x) else 0  # PyTorch would give a negative length
        widths = draw.option(2 * rank, -deepest, 5 - rank)
        return (draw.result_of(name, x, widths), x, widths) if backward else (x, widths)

    return sample


def constant_pad_nd(draw):
    x = draw.tensor(draw.lens(draw.randint(1, 4), 4))
    return x, draw.option(2 * draw.randint(0, 2), -2, 3), draw.choice([0, 2.5, -1, 300, True])


SAMPLES = {
    sample.__name__: sample
    for sample in (
        *(convolution, convolution_backward, max_pool2d_with_indices, avg_pool2d),
        *(max_pool2d_with_indices_backward, avg_pool2d_backward, constant_pad_nd),
        *(_adaptive_avg_pool2d, _adaptive_avg_pool2d_backward, grid_sampler_2d),
        *(pixel_shuffle, pixel_unshuffle),
    )
}
for name in ("upsample_nearest2d", "upsample_bilinear2d", "_upsample_bilinear2d_aa"):
    for suffix, form in (("", "default"), (".vec", "vec"), ("_backward", "backward")):
        SAMPLES[name + suffix] = resizing(name, form)
for rank in (1, 2, 3):
    for name in (f"reflection_pad{rank}d", f"replication_pad{rank}d"):
        SAMPLES[name] = padding(name, rank, False)
        SAMPLES[f"{name}_backward"] = padding(name, rank, True)


def calls(name, count, dtype=None):
    draw = Draw(0)
    for _ in range(count):
        with contextlib.suppress(NoOracle):
            args = SAMPLES[name](draw.start(dtype))
            yield draw.dtype, args


@pytest.mark.parametrize("name", SAMPLES)
def test_results_and_refusals_are_pytorchs(torch, name):
    accepted = 0
    for dtype, args in calls(name, 70):
        # Terms of a few units may cancel, so a rounding error need not shrink with the result.
        epsilon = float(ml_dtypes.finfo(dtype).eps) if dtype in dtypes.FLOATS else 0
        accepted += Oracle(torch, 4, 16 * epsilon).check(name, *args) is not None
    assert accepted > 10


@pytest.mark.parametrize("name", SAMPLES)
def test_symbolic_shapes_and_their_conditions_match_the_real_call(name):
    op, compared = ok.find_op(f"aten::{name}"), 0
    for _, args in calls(name, 5, dtypes.float32):
        sizes = {}

        def named(x, sizes=sizes):
            names = [f"n{len(sizes) + axis}" for axis in range(x.ndim)]
            sizes.update(zip(names, x.shape, strict=True))
            return ok.empty(names, x.dtype, "meta")

        real = shape_or_none(op, each_tensor(lambda x: x.to("meta"), args))
        with conditions.recording(conditions.ShapeEnv()) as shape_env:
            symbolic = shape_or_none(op, each_tensor(named, args))
        holds = symbolic is not None and all(eval(str(c), sizes) for c in shape_env.conditions)
        assert holds == (real is not None), args
        if holds:
            assert eval(str(symbolic), sizes) == real, args
            compared += 1
    assert compared


def shape_or_none(op, args):
    try:
        found = op(*args)
    except ok.OpkitError:
        return None
    return (found[0] if isinstance(found, tuple) else found).shape
