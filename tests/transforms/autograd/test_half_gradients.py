"""Gradients in float16 and bfloat16, against float64 on the same values."""

import ml_dtypes
import numpy as np
import pytest
from gradient_cases import all_cases, built, call, case

import opkit as ok

pytestmark = pytest.mark.slow

aten = ok.ops.aten
LONG = 70_000  # more than float16 can count


def normal(mean, spread, *shape):
    return lambda rng: rng.normal(mean, spread, shape)


def zeros(*shape):
    return lambda rng: np.zeros(shape, int)


def gradients(each, dtype, compute, upstream):
    """The inputs and the upstream gradient are rounded to `dtype`, and given in `compute`."""

    def make(array):
        return (
            ok.tensor(array).to(dtype).to(compute) if array.dtype.kind == "f" else ok.tensor(array)
        )

    name, args, kwargs = each
    args, leaves = built(args, make)
    result = call(ok, name, args, kwargs)
    result.backward(make(upstream * np.random.default_rng(1).uniform(0.5, 1, result.shape)))
    assert all(leaf.grad.dtype == compute for leaf in leaves)
    return [leaf.grad.numpy().astype(float) for leaf in leaves]


def assert_accurate(each, dtype, upstream, ulps):
    """Errors count against the largest element. What `dtype` cannot hold is left out."""
    info = ml_dtypes.finfo(dtype)
    found, exact = (gradients(each, dtype, compute, upstream) for compute in (dtype, "float64"))
    for ours, wanted in zip(found, exact, strict=True):
        fits = abs(wanted) < 0.99 * float(info.max)
        ulp = abs(wanted[fits]).max(initial=0) * float(info.eps) + float(info.smallest_subnormal)
        np.testing.assert_allclose(ours[fits], wanted[fits], 0, ulps * ulp, err_msg=each[0])


def takes_16_bits(name, args, kwargs):
    is_direct_distance = name.startswith("_pdist") or (name.startswith("_cdist") and args[-1] == 2)
    return not (is_direct_distance or "2d_aa" in name)


# A formula that reads the result inherits its rounding, as in PyTorch. The grid sampler rounds its
# places as PyTorch does, so it is compared below at places that lose nothing.
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("upstream", [2.0**-13, 2.0**13])
def test_every_formula(dtype, upstream):
    for each in all_cases():
        if takes_16_bits(*each) and each[0] != "grid_sampler_2d.default":
            assert_accurate(each, dtype, upstream, ulps=2)


def eighths(rng):
    return rng.integers(-7, 7, (1, 2, 2, 2)) / 8


HARD = [
    (case("amax.default", normal(0, 0, 256, 256), []), 1024),
    (case("max.default", normal(0, 0, LONG)), 1024),
    (case("_log_softmax.default", normal(0, 1, 4, 128), 1, False), 1024),
    (case("_softmax.default", normal(0, 3, 4, 3000), 1, False), 2**-8),
    (case("var.correction", normal(0, 100, 50)), 1024),
    (case("var_mean.correction", normal(300, 1, 2, 3001), [1]), 1024),
    (case("prod.default", normal(2**-7, 2**-10, 4)), 1024),
    (case("mean.default", normal(0, 1, LONG)), 1024),
    (case("add.Tensor", normal(0, 1, LONG), normal(0, 1, 1), alpha=1e-4), 2**-8),
    (case("mul.Tensor", normal(0, 1e-3, 3000), normal(0, 1, 1)), 2**-13),
    (case("div.Tensor", normal(1, 1, 3000), normal(300, 1, 1)), 2**-8),
    *((case(f"{n}.default", normal(1000, 10, 4)), 1024) for n in ("atan", "asinh", "acosh")),
    (case("atan2.default", normal(300, 10, 4), normal(300, 10, 4)), 1024),
    (case("reciprocal.default", normal(0.002, 1e-4, 4)), 2**-7),
    (case("pow.Tensor_Scalar", normal(0.002, 1e-4, 4), -1.5), 2**-10),
    (case("addmm.default", normal(0, 1, 2), *[normal(1, 0.1, 2, 2)] * 2, alpha=1e-3), 60_000),
    (case("as_strided.default", normal(0, 1, 1200), [600, 600], [1, 1]), 1),
    (case("embedding.default", normal(0, 1, 2, 2), zeros(LONG), -1, True), 1024),
    (case("index.Tensor", normal(0, 1, 3), [zeros(LONG)]), 2**-4),
    (case("gather.default", normal(0, 1, 3), 0, zeros(LONG)), 2**-4),
    (case("repeat.default", normal(0, 1, 2), [3000]), 1),
    (case("replication_pad1d.default", normal(0, 1, 1, 2), [3000, LONG]), 2**-4),
    (case("avg_pool2d.default", normal(0, 1, 1, 100, 100), 50, 1), 1),
    (case("grid_sampler_2d.default", normal(0, 1, 1, 200, 2, 2), eighths, 0, 0, True), 2048),
    (
        case("native_layer_norm.default", normal(300, 1, 3000, 8), [8], normal(1, 1, 8), None, 0.1),
        8,
    ),
]


@pytest.mark.parametrize(("each", "upstream"), HARD, ids=[each[0] for each, _ in HARD])
def test_where_a_step_on_the_way_leaves_float16(each, upstream):
    assert_accurate(each, "float16", upstream, ulps=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_gradients_of_many_uses_add_up(dtype):
    x = ok.tensor([1.0], dtype, requires_grad=True)
    aten.cat([x] * 4096).sum().backward()
    assert (x.grad.dtype, x.grad.item()) == (dtype, 4096)


def test_a_view_of_a_base_that_overlaps_itself():
    x = ok.tensor([1.0], "float16", requires_grad=True)
    aten.as_strided(x.expand(LONG), [1], [1]).backward(ok.tensor([1024.0], "float16"))
    assert x.grad.item() == pytest.approx(1024, rel=1e-3)


def test_a_second_derivative_in_16_bits():
    x = ok.tensor([300.0], "float16", requires_grad=True)
    scale = ok.tensor([2.0**15], "float16")
    (first,) = ok.grad(aten.atan(x), x, scale, create_graph=True)
    (second,) = ok.grad(first, x)
    assert (first.dtype, second.dtype) == ("float16", "float16")
    assert second.item() == pytest.approx(2**15 * -600 / (300**2 + 1) ** 2, rel=1e-3)


def test_a_users_formula_gets_16_bit_tensors_as_they_are(lib):
    seen = []

    def formula(grad, x):
        seen.extend([grad.dtype, x.dtype])
        return grad * 2 * x

    square = lib.define("square(Tensor x) -> Tensor")
    lib.impl("square", lambda x: x * x, "CPU")
    ok.register_gradient(lib, "square", {"x": formula})
    x = ok.tensor([3.0], "float16", requires_grad=True)
    square(x).backward()
    assert (seen, x.grad.item()) == (["float16", "float16"], 6)


def test_products_run_backward_in_16_bits():
    x = aten.ones([2, 2], dtype="bfloat16").requires_grad_()
    y = (x @ x).relu()
    with ok.LoggingMode() as log:
        y.backward(y.detach())
    assert {line.count("float32") for line in log.lines if "aten::mm" in line} == {0}


@pytest.mark.parametrize("name", ["clamp", "hardtanh"])
def test_an_element_at_a_rounded_bound(torch, name):
    def gradient(system, dtype):
        x = system.tensor([0.1, 0.2, 0.3], dtype=dtype, requires_grad=True)
        getattr(system.ops.aten, name)(x, 0.1, 0.3).sum().backward()
        return x.grad.tolist()

    assert gradient(ok, "float16") == gradient(torch, torch.float16)
    assert gradient(ok, "bfloat16") == gradient(torch, torch.bfloat16)
