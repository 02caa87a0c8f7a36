"""Batch, layer and group normalisation against PyTorch."""

import itertools

import numpy as np
import pytest
from awkward_inputs import arrangements, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import FLOATS, REAL
from opkit.testing import assert_close, assert_equal, expect_failure

aten = ok.ops.aten
BATCH_NORM = "_native_batch_norm_legit"
updating = aten._native_batch_norm_legit


def oracle_for(torch, dtype):
    """The outputs are about 1 in size, and PyTorch's own may cancel, so the bound is absolute."""
    eps = torch.finfo(getattr(torch, str(dtype))).eps if dtype in FLOATS else 0
    return Oracle(torch, ulps=4, atol=8 * eps)


def calls(x, dtype):
    """One call of each norm, with parameters of that dtype."""
    (n, c, *rest), last = x.shape, x.shape[-1]
    weight, bias, mean = (small_values((c,), dtype, seed) for seed in (1, 2, 3))
    running = mean, aten.full([c], 2, dtype=dtype)
    for affine in ((weight, bias), (None, bias), (None, None)):
        yield f"{BATCH_NORM}_no_training", x, *affine, *running, 0.25, 0.5
        yield f"{BATCH_NORM}.no_stats", x, *affine, True, 0.25, 0.5
        for training in (False, True):
            yield f"{BATCH_NORM}_functional", x, *affine, *running, training, 0.25, 0.5
            yield BATCH_NORM, x, *affine, *running, training, 0.25, 0.5
        yield "native_group_norm", x, *affine, n, c, int(np.prod(rest)), 2, 0.5
    yield "native_layer_norm", x, [last], small_values((last,), dtype), None, 0.5
    yield "native_layer_norm", x, x.shape[1:], None, small_values(x.shape[1:], dtype), 0.5


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_every_dtype_of_input_and_parameters(torch, dtype):
    x = small_values((3, 4, 2), dtype)
    for parameters in dict.fromkeys((dtype, *FLOATS)):
        for call in calls(x, parameters):
            oracle_for(torch, dtype).check(*call)


@pytest.mark.parametrize("shape", [(1, 2), (2, 4, 1, 1), (0, 2), (2, 2, 0), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_small_and_empty_inputs(torch, shape, dtype):
    for call in calls(small_values(shape, dtype), dtype):
        oracle_for(torch, dtype).check(*call)


def test_any_strides_and_channels_last(torch):
    oracle = oracle_for(torch, "float32")
    for x in arrangements((2, 4, 3, 2)):
        for name, _, *args in list(calls(x, "float32"))[-7::2]:
            if name != "native_group_norm":
                oracle.check(name, x, *args)
        # PyTorch's group norm takes only these two arrangements.
        for memory_format in ("contiguous", "channels_last"):
            args = small_values((4,)), None, 2, 4, 6, 2, 0.5
            expected = oracle.check(
                "native_group_norm", x.clone(memory_format=memory_format), *args
            )
            oracle.compare(aten.native_group_norm(x, *args), expected, strides=False)


def test_what_pytorch_refuses(torch):
    x, one, three, four = (aten.ones(shape) for shape in ([2, 4, 3], [1], [3], [4]))
    for call in [
        ("native_layer_norm", x, [], None, None, 0.1),
        ("native_layer_norm", x, [4], None, None, 0.1),
        ("native_layer_norm", x, [1, 2, 4, 3], None, None, 0.1),
        ("native_layer_norm", x, [3], one, None, 0.1),
        ("native_layer_norm", x, [3], None, three[None], 0.1),
        ("native_layer_norm", x.to("half"), [3], three.to("half"), three, 0.1),
        ("native_group_norm", x, None, None, 2, 4, 3, 0, 0.1),
        ("native_group_norm", x, None, None, 2, 4, 3, 3, 0.1),
        ("native_group_norm", x, None, None, 2, 4, 2, 2, 0.1),
        ("native_group_norm", x, four[None], None, 2, 4, 3, 2, 0.1),
        ("native_group_norm", x, None, three, 2, 4, 3, 2, 0.1),
        (f"{BATCH_NORM}.no_stats", four, None, None, True, 0.1, 0.1),
        (f"{BATCH_NORM}_functional", x, None, None, four[None], four, True, 0.1, 0.1),
    ]:
        assert Oracle(torch).check(*call) is None


def test_what_would_make_pytorch_read_outside_a_tensor():
    x, one = aten.ones([2, 4]), aten.ones([1])
    with expect_failure(match="'training' must be True"):
        updating.no_stats(x, None, None, False, 0.1, 0.1)
    with expect_failure(match="'weight'"):
        updating.no_stats(x, one, None, True, 0.1, 0.1)


def test_a_constant_input_with_no_eps(torch):
    x = aten.ones([2, 2])
    Oracle(torch).check(f"{BATCH_NORM}.no_stats", x, None, None, True, 0.1, 0.0)
    Oracle(torch).check("native_layer_norm", x, [2], None, None, 0.0)
    Oracle(torch).check("native_group_norm", x, None, None, 2, 2, 1, 1, 0.0)


def outs():
    return {name: ok.empty(0) for name in ("out", "save_mean", "save_invstd")}


@pytest.mark.parametrize(("training", "with_out"), list(itertools.product((False, True), repeat=2)))
def test_training_alone_updates_the_running_statistics(training, with_out):
    x, running = ok.tensor([[1.0, 10.0], [3.0, 10.0]]), ok.tensor([[0.0, 1.0], [4.0, 1.0]])
    given = outs() if with_out else {}
    args = x, None, None, running[:, 0], running[:, 1], training, 0.5, 1.0
    expected = aten._native_batch_norm_legit_functional(*args)
    assert running.tolist() == [[0, 1], [4, 1]]
    found = updating(*args, **given)
    assert running.tolist() == ([[1, 1.5], [7, 0.5]] if training else [[0, 1], [4, 1]])
    for a, b in zip(found, expected[:3], strict=True):
        assert_equal(a, b)
    assert all(a is b for a, b in zip(found, given.values(), strict=False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"save_invstd": ok.empty(0, "half")}, "'save_invstd' must be float32"),
        (lambda a: {"out": aten.zeros([9])[:3]}, "'out' must have shape"),
        (lambda a: {"save_mean": a["running_mean"]}, "share memory"),
        (lambda a: {"running_var": a["running_mean"]}, "share memory"),
        (lambda a: {"running_var": aten.ones([1]).expand(2)}, "'running_var' overlaps itself"),
        (lambda a: {"bias": aten.ones([3])}, "'bias'"),
        (lambda a: {"save_mean": ok.empty(0, device="meta")}, "'save_mean' must be on 'cpu'"),
    ],
)
def test_a_refused_call_changes_nothing(change, message):
    args = {"input": small_values((3, 2)), "weight": None, "bias": None, **outs()}
    args |= {"running_mean": aten.full([2], 7.0), "running_var": aten.full([2], 7.0)}
    tensors = {name: (x, x.tolist()) for name, x in args.items() if x is not None}
    with expect_failure(match=message):
        updating.out(**args | change(args), training=True, momentum=0.5, eps=0.1)
    assert all(x.tolist() == before for x, before in tensors.values())


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_used_twice_has_pytorchs_gradients(torch, training):
    def run(system):
        x, weight, mean, variance = (
            system.tensor(np.random.default_rng(seed).uniform(1, 2, shape))
            for seed, shape in enumerate([(4, 2), 2, 2, 2])
        )
        y = x.requires_grad_() * 1
        for _ in range(2):
            args = weight.requires_grad_(), None, mean, variance, training, 0.1, 0.1
            y, *statistics = system.ops.aten._native_batch_norm_legit(y, *args)
            y = y.relu_() + x
        assert not any(each.requires_grad for each in (*statistics, mean, variance))
        (y * y).sum().backward()
        return [each.numpy() for each in (x.grad, weight.grad, mean, variance)]

    for found, expected in zip(run(ok), run(torch), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_statistics_are_summed_in_a_wider_dtype(dtype):
    """The sum would overflow float16, and E[x²] - E[x]² would cancel even in float32."""
    signs = ok.tensor([-1.0, 1.0] * 4096).view(2, 1, 4096)
    x = (signs * 256 + 40960).to(dtype)
    for found in (
        updating.no_stats(x, None, None, True, 0.1, 0.0),
        aten.native_layer_norm(x, [4096], None, None, 0.0),
        aten.native_group_norm(x, None, None, 2, 1, 4096, 1, 0.0),
    ):
        assert_equal(found[0], signs.to(dtype))
        assert (found[1].amax().item(), found[2].amax().item()) == (40960, 1 / 256)


@pytest.mark.parametrize("parameters", ["float16", "float32"])
def test_16_bit_gradients_are_the_rounded_float32_ones(parameters):
    def gradients(name, args):
        leaves = [x.requires_grad_() for x in args[:3] if isinstance(x, ok.Tensor)]
        y = ok.find_op(f"aten::{name}")(*args)[0]
        return ok.grad((y * small_values(y.shape, y.dtype, seed=5)).sum(), leaves)

    x = small_values((3, 4, 50), "half") * 128  # the squares would overflow
    for name, *args in calls(x, parameters):
        wide, narrow = (
            [ok.tensor(a, dtype or a.dtype) if isinstance(a, ok.Tensor) else a for a in args]
            for dtype in ("float32", None)
        )
        for found, expected in zip(gradients(name, narrow), gradients(name, wide), strict=True):
            assert_close(found, expected.to(found.dtype))


def test_symbolic_shapes_are_the_real_ones_and_have_gradients():
    def results(x):
        (n, c, length), weight = x.shape, x.sum([0, 2])
        running = weight.detach().clone(), weight.detach().clone()
        return [
            *updating(x, weight, weight, *running, True, 0.1, 0.1),
            *updating(x, weight, weight, *running, False, 0.1, 0.1),
            *aten.native_layer_norm(x, [c, length], x.sum([0]), x.sum([0]), 0.1),
            *aten.native_group_norm(x, weight, weight, n, c, length, 2, 0.1),
        ]

    x = ok.empty(("N", "C", "L"), device="meta").requires_grad_()
    found = results(x)
    for sizes in [(1, 2, 1), (3, 4, 5)]:
        names = dict(zip("NCL", sizes, strict=True))
        shapes = [tuple(eval(str(length), names) for length in each.shape) for each in found]
        assert shapes == [each.shape for each in results(aten.ones(sizes))]
    sum(each.sum() for each in found).backward()
    assert x.grad.shape == ("N", "C", "L")
