"""What PyTorch's samples leave out of the everyday tensor operators.

That is special values, gradients at kinks, 16 bits, symbolic shapes, the simulator and graphs.
"""

import numpy as np
import pytest
from awkward_inputs import all_pairs, edge_values
from oracle import Oracle

import opkit as ok
from opkit import graph
from opkit.core.conditions import ShapeEnv, recording
from opkit.core.dims import evaluated
from opkit.core.dtypes import REAL
from opkit.testing import assert_close, assert_equal

aten = ok.ops.aten
NAN, INF = float("nan"), float("inf")

# Each is a function of one matrix, over either system's `ops.aten`.
CALLS = {
    "flatten": lambda a, x: a.flatten(a.t(x)),
    "unflatten": lambda a, x: a.unflatten(a.cat([x, x], 1), 1, [2, -1]),
    "chunk": lambda a, x: a.chunk(a.cat([x, x, x], 1), 3, 1)[2],
    "tensor_split": lambda a, x: a.tensor_split(x, 3, 1)[2],
    "movedim": lambda a, x: a.movedim(a.atleast_3d(x), 0, -1),
    "meshgrid": lambda a, x: a.meshgrid([a.sum(x, [0]), a.sum(x, [1])], indexing="xy")[0],
    "dstack": lambda a, x: a.dstack([x, x]),
    "tile": lambda a, x: a.tile(x, [2]),
    "rot90": lambda a, x: a.rot90(x, 3),
    "triu": lambda a, x: a.triu(x, 1),
    "diag_embed": lambda a, x: a.diag_embed(x, -1),
    "trace": lambda a, x: a.trace(x),
    "diff": lambda a, x: a.diff(x, 2, 1, x),
    "repeat_interleave": lambda a, x: a.repeat_interleave(x, 2, 1),
    "likes": lambda a, x: x + a.ones_like(x) + a.new_full(x, [1], 2),
    "eye": lambda a, x: x + a.eye(*x.shape, dtype=x.dtype, device=x.device),
    "square_": lambda a, x: a.square_(a.clone(x)),
    "clamp_min_": lambda a, x: a.clamp_min_(a.clone(x), 0),
    "multiply_": lambda a, x: a.multiply_(a.clone(x), 3),
    "__and__": lambda a, x: x * a.__and__(x > 0, x < 2),
    "zero_": lambda a, x: x + a.zero_(a.clone(x)),
    "lerp": lambda a, x: a.lerp(x, a.flip(x, [1]), x),
    "addcmul": lambda a, x: a.addcmul(x, x, x, value=0.5),
    "exp2": lambda a, x: a.exp2(x),
    "erfc": lambda a, x: a.erfc(x),
    "frac": lambda a, x: a.frac(x),
    "round": lambda a, x: a.round(x, decimals=1),
    "nan_to_num": lambda a, x: a.nan_to_num(x, 1.0, 2.0, 3.0),
    "where": lambda a, x: a.where.ScalarOther(x > 0, x, 2),
    **{
        name: lambda a, x, name=name: getattr(a, name)(x, a.flip(x, [0]))
        for name in ("fmax", "fmin", "copysign", "hypot", "logaddexp", "xlogy")
    },
    "all": lambda a, x: x * a.all(x, 1, True),
    "nansum": lambda a, x: a.nansum(x, [1]),
    "nanmean": lambda a, x: a.nanmean(x, [1]),
    "logsumexp": lambda a, x: a.logsumexp(x, [1]),
    "std": lambda a, x: a.std(x, [1]),
    **{
        f"norm {order}": lambda a, x, order=order: a.linalg_vector_norm(x, order, [1])
        for order in (1, 2, 3, 0.5, INF, -INF)
    },
    "aminmax": lambda a, x: a.sub(*a.aminmax(x, dim=1)),
    "median": lambda a, x: a.median(x),
    "median.dim": lambda a, x: a.median(x, 1)[0],
    "sort": lambda a, x: a.sort(x, stable=True, descending=True)[0],
    "cumprod": lambda a, x: a.cumprod(x, 1),
    "cummax": lambda a, x: a.cummax(x, 1)[0],
    "logcumsumexp": lambda a, x: a.logcumsumexp(x, 1),
    "take_along_dim": lambda a, x: a.take_along_dim(x, a.argsort(x, stable=True), 1),
    "index_add": lambda a, x: a.index_add(x, 0, a.zeros_like(a.argsort(a.sum(x, [1]))), x),
    "index_fill": lambda a, x: a.index_fill(
        x, 1, a.zeros([2], dtype=a.argsort(x).dtype, device=x.device), a.sum(x)
    ),
    **{
        f"scatter {how}": lambda a, x, how=how: a.scatter_reduce(
            x, 1, a.zeros_like(a.argsort(x)), a.flip(x, [0]), how
        )
        for how in ("mean", "prod", "amax")
    },
}
TIES = np.array([[0, 2, -2, 2], [1.5, 1.5, 1.5, 1.5], [0, 0, 0, 0], [-1, 0, 0.25, 0]])
SPECIAL = np.array([[INF, 1, -2, 0], [-INF, 0, 3, 3], [1, NAN, 2, -INF], [1, 2, 0.5, INF]])
PLAIN = np.random.default_rng(0).uniform(0.5, 2, (3, 4))
every_call = pytest.mark.parametrize("name", CALLS)


def result_and_gradient(system, name, x):
    result = CALLS[name](system.ops.aten, x.requires_grad_())
    seed = system.tensor(np.random.default_rng(1).normal(size=tuple(result.shape)))
    result.backward(seed.to(result.dtype))
    return result.detach(), x.grad


@every_call
def test_values_and_gradients_at_ties_and_zeros(torch, name):
    found, expected = (result_and_gradient(each, name, each.tensor(TIES)) for each in (ok, torch))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, ok.tensor(theirs.numpy()))


@every_call
def test_values_at_infinities_and_nan(torch, name):
    expected = CALLS[name](torch.ops.aten, torch.tensor(SPECIAL))
    assert_close(CALLS[name](aten, ok.tensor(SPECIAL)), ok.tensor(expected.numpy()))


@every_call
def test_16_bits_are_as_near_the_truth_as_pytorchs(torch, name):
    """Or within a last digit of the largest element."""
    x = (PLAIN * 3).astype(np.float16)
    truth = result_and_gradient(torch, name, torch.tensor(x).double())
    found, theirs = (result_and_gradient(each, name, each.tensor(x)) for each in (ok, torch))
    for ours, other, true in zip(found, theirs, truth, strict=True):
        assert ours.dtype == np.float16
        allowed = max((other - true).abs().max(), true.abs().max() * 2**-10)
        assert np.abs(ours.numpy() - true.numpy()).max() <= allowed


@every_call
def test_symbolic_shapes_need_no_conditions(name):
    with recording(ShapeEnv()) as env:
        shape = CALLS[name](aten, ok.empty(("rows", "columns"), device="meta")).shape
    needs_elements = name in ("aminmax", "median.dim", "norm inf", "norm -inf")
    assert len(env.conditions) == needs_elements, env.conditions
    lens = [evaluated(length, {"rows": 3, "columns": 4}) for length in shape]
    assert tuple(lens) == CALLS[name](aten, ok.tensor(PLAIN)).shape


def test_chunks_of_a_named_length():
    x = ok.empty(("n",), device="meta")
    (n,) = x.shape
    with recording(ShapeEnv()) as env:
        assert [each.shape for each in aten.chunk(aten.cat([x, x]), 2)] == [(n,), (n,)]
        assert not env.conditions
        assert len(aten.chunk(x, 4)) == 4
    for size in range(20):
        has_four = len(aten.chunk(ok.empty(size), 4)) == 4
        assert all(evaluated(each, {"n": size}) for each in env.conditions) == has_four


def test_unique_values_and_their_counts_share_one_symbol():
    values, inverse, counts = aten._unique2(ok.empty(("n", 2), device="meta"), True, True, True)
    assert values.shape == counts.shape and inverse.shape == ("n", 2)


@every_call
def test_captured_and_compiled(name):
    def function(x):
        return CALLS[name](aten, x)

    captured = graph.capture(function, {"x": ok.tensor(PLAIN)})
    inputs = {"x": ok.tensor(TIES[:3])}
    with ok.kernel_library("portable"):
        assert_close(graph.compile(captured)(inputs)[0], function(inputs["x"]))


@pytest.mark.parametrize(
    "name", ["flatten", "likes", "zero_", "triu", "sort", "cumprod", "logsumexp"]
)
def test_on_the_simulator(name):
    found = CALLS[name](aten, ok.tensor(PLAIN, "float32", "sim"))
    assert found.device == "sim"
    assert_close(found.to("cpu"), CALLS[name](aten, ok.tensor(PLAIN, "float32")))


UNARY = "square isfinite isposinf isneginf nan_to_num exp2 erfc erfinv frac sgn signbit deg2rad"
BINARY = "fmax fmin copysign.Tensor hypot logaddexp xlogy.Tensor isclose rsub.Tensor"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_edge_values(torch, name):
    for dtype in REAL:
        Oracle(torch, ulps=4).check(name, edge_values(dtype))


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_edge_values(torch, name):
    for left, right in [*zip(REAL, REAL, strict=True), (REAL[5], REAL[8])]:
        Oracle(torch, ulps=4).check(name, *all_pairs(left, right))


@pytest.mark.parametrize("name", ["hypot", "logaddexp", "xlogy.Tensor"])
def test_c_expressions_at_edge_values(torch, name):
    with ok.kernel_library("optimized"):
        Oracle(torch, ulps=4).check_overload(
            ok.find_op(f"aten::{name}"), *all_pairs(*REAL[8:9] * 2)
        )


def test_erfinv_inverts_erf_to_the_last_digits():
    x = ok.tensor(np.geomspace(1e-300, 0.4, 200))
    assert_close(aten.erfinv(aten.erf(x)), x, rtol=1e-15, atol=0)
    tails = ok.tensor(2.0 ** -np.arange(1, 53))
    assert_close(aten.erfc(aten.erfinv(1 - tails)), tails, rtol=1e-13, atol=0)


def test_results_that_fit_are_found_though_their_squares_do_not():
    for dtype, size in (("float16", 300), ("float32", 1e30), ("float32", 1e-30)):
        x = ok.tensor([3 * size, -4 * size], dtype)
        for found, true in ((aten.linalg_vector_norm(x), 5), (aten.std(x, correction=0), 3.5)):
            assert found.item() == pytest.approx(true * size, rel=1e-3, abs=0)


def test_an_excluded_self_takes_no_share_of_a_tie():
    x, src = (ok.zeros(1, requires_grad=True) for _ in range(2))
    aten.scatter_reduce(x, 0, ok.tensor([0]), src, "amax", include_self=False).sum().backward()
    assert (x.grad.item(), src.grad.item()) == (0, 1)


def test_a_view_as_another_dtype_shares_the_bytes():
    x = ok.tensor([[0.0, 1.0], [-2.0, 0.5]])
    halves = aten.view.dtype(x[1:], "int16")
    assert_equal(halves, ok.tensor(x.numpy()[1:].view(np.int16)))
    aten.zero_(halves)
    assert x.tolist() == [[0, 1], [0, 0]]
    compiled = graph.compile(graph.capture(lambda x: aten.view.dtype(x * 2, "int32") + 1, {"x": x}))
    assert_equal(compiled({"x": x})[0], aten.view.dtype(x * 2, "int32") + 1)


def test_an_in_place_composite_never_resizes_or_changes_its_dtype():
    x = ok.tensor([1, 2])
    with pytest.raises(ok.ShapeError, match="never resizes"):
        aten.clamp_min_(x, ok.tensor([[3], [4]]))
    with pytest.raises(ok.DTypeError, match="In place"):
        aten.exp2_(x)
    assert x.tolist() == [1, 2]


N = 20_000
DRAWS = {  # with the mean and the variance of each
    "rand_like": (aten.rand_like, 1 / 2, 1 / 12),
    "randn_like": (aten.randn_like, 0, 1),
    "uniform_": (lambda x: aten.uniform_(x, -1, 3), 1, 16 / 12),
    "normal_": (lambda x: aten.normal_(x, 2, 3), 2, 9),
    "normal": (lambda x: aten.normal(x + 1, x + 2), 1, 4),
    "exponential_": (lambda x: aten.exponential_(x, 2), 1 / 2, 1 / 4),
    "bernoulli": (lambda x: aten.bernoulli(x + 0.25), 1 / 4, 3 / 16),
    "bernoulli_": (lambda x: aten.bernoulli_(x, 0.25), 1 / 4, 3 / 16),
    "randint": (lambda x: aten.randint(-1, 3, x.shape), 1 / 2, 15 / 12),
    "randint_like": (lambda x: aten.randint_like(x, 4), 3 / 2, 15 / 12),
    "randperm": (lambda x: aten.randperm(N)[: N // 2] / N, 1 / 2, 1 / 12),
    "multinomial": (lambda x: aten.multinomial(x[:, None] + ok.tensor([3, 0, 1]), 1), 1 / 2, 3 / 4),
    "second pick": (
        lambda x: aten.multinomial(x[:, None] + ok.tensor([3, 0, 1]), 2)[:, 1],
        3 / 2,
        3 / 4,
    ),
    "with replacement": (lambda x: aten.multinomial(ok.tensor([3.0, 0, 1]), N, True), 1 / 2, 3 / 4),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_their_distribution_and_are_never_folded(name):
    draw, mean, variance = DRAWS[name]
    inputs = {"x": ok.zeros(N)}
    compiled = graph.compile(graph.capture(lambda x: draw(x.clone()), inputs))
    ok.manual_seed(0)
    first, second = (compiled(inputs)[0].numpy().copy() for _ in range(2))
    assert abs(first.mean() - mean) < 5 * (variance / first.size) ** 0.5
    assert first.var() == pytest.approx(variance, rel=0.1)
    assert (first != second).any()
    ok.manual_seed(0)
    assert (draw(ok.zeros(N)).numpy() == first).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: aten.uniform_(x, 2, 1), "'from' and 'to' must be finite and rise"),
        (lambda x: aten.normal_(x, generator=object()), "'generator' must be None"),
        (lambda x: aten.bernoulli(x + 1), "from 0 to 1, found 2"),
        (lambda x: aten.randint_like(x, 2**30), "float32 holds the integers from"),
        (lambda x: aten.multinomial(x * 0, 1), "no row may be all 0"),
        (lambda x: aten.take_along_dim(x, ok.tensor([2])), "outside axis 0"),
        (lambda x: aten.index_copy(x, 0, ok.tensor([-1]), x[:1]), "outside axis 0"),
        (lambda x: ok.where(x > 0, x.char(), 300), "'other' is 300, which int8 cannot hold"),
        (lambda x: aten.multiply(x, ok.ones(3)), "aten::multiply.Tensor: .* do not broadcast"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ok.OpkitError, match=message):
        call(ok.ones(2))
