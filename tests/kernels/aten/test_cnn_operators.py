"""The operators that convolutional networks need, held to PyTorch on random calls."""

import random

import numpy as np
import pytest

import opkit as ok


class Draw(random.Random):
    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def array(self, shape, dtype="float64", awkward=False):
        numbers = np.random.default_rng(self.getrandbits(32))
        array = numbers.integers(-6, 7, shape).astype(dtype)
        if awkward:
            array = np.where(numbers.random(shape) < 0.2, numbers.choice([np.nan, -np.inf]), array)
        if array.ndim == 4 and self.random() < 0.3:
            array = array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        return array


def convolution(draw):
    rank, groups, transposed = draw.randint(1, 3), draw.randint(1, 2), draw.random() < 0.5
    first, second = draw.randint(1, 2) * groups, draw.randint(1, 3)
    takes, gives = (first, second * groups) if transposed else (second * groups, first)
    x = draw.array([draw.choice([1, 2, 2]), takes, *draw.ints(rank, 1, 6)])
    weight = draw.array([first, second, *draw.ints(rank, 1, 3)])
    bias = draw.choice([None, draw.array([gives])])
    options = draw.ints(rank, 1, 3), draw.ints(rank, 0, 1), draw.ints(rank, 1, 2)
    return x, weight, bias, *options, transposed, draw.ints(rank, 0, transposed), groups


def image(draw, **options):
    return draw.array([*draw.ints(draw.randint(1, 2), 1, 3), *draw.ints(2, 2, 8)], **options)


def window(draw):
    return draw.ints(2, 1, 4), draw.choice([[], draw.ints(2, 1, 3)]), draw.ints(2, 0, 1)


def max_pool2d_with_indices(draw):
    return image(draw, awkward=True), *window(draw), draw.ints(2, 1, 2), draw.random() < 0.5


def avg_pool2d(draw):
    x = image(draw, dtype=draw.choice(["float32", "int64", "int32"]))
    return x, *window(draw), draw.random() < 0.5, draw.random() < 0.5, draw.choice([None, 3, -2])


def _native_batch_norm_legit_no_training(draw):
    x = draw.array(draw.ints(draw.randint(2, 5), 1, 3))
    weight, bias, mean, variance = (draw.array([x.shape[1]]) for _ in range(4))
    return x, draw.choice([weight, None]), draw.choice([bias, None]), mean, variance**2, 0.1, 1e-3


def _softmax(draw):
    x = draw.array(draw.ints(draw.randint(0, 3), 0, 3), awkward=True)
    return np.asarray(x * 200), draw.randint(-1, max(x.ndim - 1, 0)), False


def _log_softmax(draw):
    return _softmax(draw)


def cat(draw):
    shape, dim = draw.ints(draw.randint(1, 4), 1, 3), draw.randint(-2, 2)
    shapes = [
        [draw.randint(1, 3) if axis == dim % len(shape) else n for axis, n in enumerate(shape)]
        for _ in range(draw.randint(1, 3))
    ]
    shapes += draw.choice([[], [], [], [[0]], [[5, 5]]])
    return [draw.array(s, draw.choice(["int8", "float16", "int64"])) for s in shapes], dim


def constant_pad_nd(draw):
    x = draw.array(draw.ints(draw.randint(1, 4), 2, 4), draw.choice(["float32", "int16"]))
    return x, draw.ints(2 * draw.randint(0, 2), -2, 3), draw.choice([0, 2.5, -1])


def converted(value, convert):
    if isinstance(value, list | tuple):
        return [converted(item, convert) for item in value]
    return convert(value) if isinstance(value, np.ndarray) else value


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize(
    "sample",
    [
        convolution,
        max_pool2d_with_indices,
        avg_pool2d,
        _native_batch_norm_legit_no_training,
        _softmax,
        _log_softmax,
        cat,
        constant_pad_nd,
    ],
)
def test_results_and_refusals_are_pytorchs(torch, sample):
    ours, theirs = (getattr(ops.aten, sample.__name__).default for ops in (ok.ops, torch.ops))
    draw, accepted = Draw(0), 0
    for _ in range(250):
        args = sample(draw)
        try:
            expected = as_tuple(theirs(*converted(args, torch.from_numpy)))
        except (RuntimeError, IndexError):
            with pytest.raises(ok.OpkitError):
                ours(*converted(args, ok.from_numpy))
            continue
        accepted += 1
        found = as_tuple(ours(*converted(args, ok.from_numpy)))
        on_meta = as_tuple(ours(*converted(args, lambda a: ok.from_numpy(a).to("meta"))))
        for result, meta, wanted in zip(found, on_meta, expected, strict=True):
            np.testing.assert_allclose(result.numpy(), wanted.numpy(), 1e-6, 1e-9, strict=True)
            assert (meta.shape, meta.dtype) == (result.shape, result.dtype)
    assert accepted > 80


def test_channels_last_is_kept():
    aten = ok.ops.aten
    x = ok.empty((2, 3, 8, 8), device="meta", layout="NHWC")
    weight, channel = ok.empty((4, 3, 3, 3), device="meta"), ok.empty((3,), device="meta")
    for result in (
        aten.convolution(x, weight, None, [1], [0], [1], False, [0], 1),
        aten.max_pool2d_with_indices(x, 2)[0],
        aten.avg_pool2d(x, 2),
        aten._native_batch_norm_legit_no_training(x, None, None, channel, channel, 0.1, 1e-5)[0],
        aten.cat([x, x], 1),
        aten.constant_pad_nd(x, [1, 1]),
    ):
        assert result.descriptor.possible_layouts() == ("NHWC",)


def test_a_batch_too_large_for_one_set_of_columns(torch):
    draw = Draw(1)
    x, weight = draw.array([5, 8, 150, 150], "float32"), draw.array([2, 8, 7, 7], "float32")
    options = None, [1], [3], [1], False, [0], 1
    found = ok.ops.aten.convolution(ok.from_numpy(x), ok.from_numpy(weight), *options)
    expected = torch.ops.aten.convolution(torch.from_numpy(x), torch.from_numpy(weight), *options)
    np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_window_counts_are_expressions_over_symbolic_lengths():
    x = ok.empty(("N", 3, "H", 9), device="meta")
    pooled = ok.ops.aten.avg_pool2d(x, 3, 2, 1, True)
    for height in range(1, 12):
        real = ok.ops.aten.avg_pool2d(ok.empty((2, 3, height, 9), device="meta"), 3, 2, 1, True)
        assert eval(str(pooled.shape), {"N": 2, "H": height}) == real.shape


def small_network(system, x, parameters):
    aten, (first, bias, second, third, head) = system.ops.aten, parameters
    x = aten.reflection_pad2d(x, [1, 1, 1, 1])
    x = aten.convolution(x, first, bias, [1], [0], [1], False, [0], 1).relu()
    x = aten.max_pool2d_with_indices(x, 2)[0]
    x = aten.convolution(x, second, None, [2], [1], [1], False, [0], 2).tanh()
    x = aten.convolution(x, third, None, [2], [0], [1], True, [1], 1)
    x = aten.avg_pool2d(aten.upsample_bilinear2d.vec(x, None, False, [1.5, 1.5]), 2)
    return aten._adaptive_avg_pool2d(x, [2, 2]).reshape(len(x), -1) @ head


def train(system, steps, dtype="float64"):
    """The loss at each step of gradient descent."""
    numbers = np.random.default_rng(0)
    shapes = (4, 1, 3, 3), (4,), (6, 2, 3, 3), (6, 3, 2, 2), (12, 3)
    starts = [numbers.normal(0, 0.4, shape).astype(dtype) for shape in shapes]
    parameters = [system.tensor(start, requires_grad=True) for start in starts]
    images = system.tensor(numbers.normal(size=(6, 1, 12, 12)).astype(dtype))
    labels = system.tensor(np.eye(3, dtype=dtype)[[0, 1, 2] * 2])
    losses = []
    for _ in range(steps):
        scores = system.ops.aten._log_softmax(small_network(system, images, parameters), 1, False)
        loss = -(scores * labels).sum() / len(labels)
        loss.backward()
        losses.append(loss.item())
        with system.no_grad():
            for parameter in parameters:
                parameter -= 0.5 * parameter.grad
                parameter.grad = None
    return losses


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-12), ("float32", 1e-5)])
def test_a_small_network_trains_with_pytorchs_losses(torch, dtype, rtol):
    losses = train(ok, 10, dtype)
    np.testing.assert_allclose(losses, train(torch, 10, dtype), rtol)
    assert losses[-1] < 0.9 * losses[0]


def test_a_training_step_counts_pytorchs_flops(torch):
    from torch.utils.flop_counter import FlopCounterMode

    with ok.FlopCounterMode() as ours:
        train(ok, 1)
    with FlopCounterMode(display=False) as theirs:
        train(torch, 1)
    counts = theirs.get_flop_counts()["Global"]
    assert ours.counts == {str(op).replace(".", "::"): count for op, count in counts.items()}
    assert ours.counts["aten::convolution_backward"] > 0
