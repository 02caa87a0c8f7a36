"""The operators that models are written in, against PyTorch, where its own samples do not reach."""

import itertools

import numpy as np
import pytest
from opinfo import Call, disagreement
from oracle import Oracle, each_tensor

import opkit as ok
from opkit.testing import assert_close

aten = ok.ops.aten
INF, NAN = float("inf"), float("nan")


def f(*shape, dtype="float64"):
    return ok.tensor(np.random.default_rng(shape).normal(size=shape), dtype)


def t(data, dtype=None):
    return ok.tensor(np.array(data), dtype)


def gradients(op, args, kwargs, kind):
    """For the floating tensors among the first three arguments."""
    tensors = []
    each_tensor(tensors.append, args[:3], kind)
    leaves = [x.requires_grad_() for x in tensors if "float" in str(x.dtype)]
    result = op(*args, **kwargs)
    (result * result.detach().clamp(-1, 2).nan_to_num(1.0) + result).sum().backward()
    return [x.grad for x in leaves]


@pytest.fixture
def same(torch):
    """Asserts that a call gives PyTorch's results, or that both refuse it."""
    oracle = Oracle(torch)

    def check(name, *args, with_gradients=False, **kwargs):
        call = Call(name, args, kwargs)
        assert disagreement(oracle, call) is None, f"{call}: {disagreement(oracle, call)}"
        if with_gradients:
            ours = each_tensor(lambda x: x.clone(), args), kwargs, ok.Tensor
            theirs = each_tensor(oracle.to_torch, args), each_tensor(oracle.to_torch, kwargs)
            expected = gradients(oracle.torch_op(name), *theirs, torch.Tensor)
            for a, b in zip(gradients(ok.find_op(f"aten::{name}"), *ours), expected, strict=True):
                is_finite = b.isfinite().numpy()
                found, wanted = a.numpy()[is_finite], b.numpy()[is_finite]
                np.testing.assert_allclose(found, wanted, 1e-6, 1e-9, err_msg=str(call))

    return check


ACTIVATIONS = [
    *[(name,) for name in ("silu", "mish", "log_sigmoid", "selu", "relu6", "hardsigmoid")],
    *[("hardswish",), ("softplus",), ("softplus", -2, 3), ("celu", 0.5), ("celu", -2)],
    *[("threshold", 1, -2), ("hardshrink", 3), ("softshrink", 3)],
]


@pytest.mark.parametrize("call", ACTIVATIONS, ids=str)
def test_activations_at_their_kinks_and_far_out(same, call, library):
    name, *options = call
    values = [0, 1, 3, 6, 20, 21, 50, 800, 1e30, INF]
    x = t([*values, *(-v for v in values)])
    same(name, x, *options, with_gradients=library == "portable")
    same(name, aten.cat([x, t([NAN])]).to("float32"), *options)
    for dtype in ("float16", "int32") if library == "portable" else ():
        same(name, t([-7, -3, 0, 1, 3, 7], dtype), *options)


@pytest.mark.parametrize("name", ["silu", "mish", "softplus", "log_sigmoid", "selu"])
def test_activations_keep_their_digits_near_zero_and_in_the_tails(torch, name, library):
    x = np.concatenate([np.linspace(-80, 80, 2001), np.geomspace(1e-20, 1, 99)]).astype("float32")
    truth = getattr(torch.ops.aten, name)(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(getattr(aten, name)(ok.tensor(x)).numpy(), truth, 5e-7)


Q, K, V = f(2, 4, 3, 5), f(2, 4, 6, 5), f(2, 4, 6, 2)
SEEN = np.random.default_rng(0).random((2, 1, 3, 6)) < [[0.7], [0], [0.5]]
X, CLASSES, WEIGHT = f(4, 3), t([2, -100, 0, 1]), t([0.5, 0.0, 2.0])
HIDDEN = t([[0, -INF, 1], [NAN, NAN, NAN], [1, 2, -INF], [3, 1, 2]])
SDPA, ENTROPY = "scaled_dot_product_attention", "cross_entropy_loss"
DIFFERENTIATED = [
    (SDPA, Q, K, V, t(SEEN)),
    (SDPA, Q, K, V, t(np.where(SEEN, 0.5, -INF))),
    (SDPA, Q, K, V, t(np.where(SEEN[0, 0], 0.5, -INF), "float32"), {"scale": -2.0}),
    (SDPA, Q, K[:, :2], V[:, :1], None, 0.0, True, {"enable_gqa": True}),
    (SDPA, K, Q[0], Q[0, 0], None, 0.0, True),
    (SDPA, Q[0, 0], K[0, 0], V[0, 0], t(SEEN[0, 0, 0])),
    ("_safe_softmax", t([[-INF, -INF], [0, -INF], [1, 2]]), 1),
    *[
        (ENTROPY, X, CLASSES, {"weight": weight, "reduction": r, "label_smoothing": smoothing})
        for weight, r, smoothing in itertools.product((None, WEIGHT), range(3), (0.0, 0.3))
    ],
    (ENTROPY, X, t([-100] * 4)),
    (ENTROPY, HIDDEN, CLASSES),
    (ENTROPY, f(3), t(1), {"weight": WEIGHT + 1, "label_smoothing": 0.2}),
    (ENTROPY, f(3), f(3).abs(), {"weight": WEIGHT, "label_smoothing": 0.2}),
    (ENTROPY, f(2, 3, 2), f(2, 3, 2).abs(), {"weight": WEIGHT, "label_smoothing": 0.2}),
    (ENTROPY, f(2, 3, 1, 2, 1), t([0, 1, 2, 1]).view(2, 1, 2, 1), None, 0, 1, 0.2),
    ("nll_loss", HIDDEN, t([1, 1, 0, 1]), None, 2, 1),
    *[
        (f"{name}_loss", t([0, 1, -1, 0.5, 1e200, INF]), t([0.0] * 6), 0)
        for name in ("l1", "huber", "smooth_l1")
    ],
    ("smooth_l1_loss", f(2, 3), f(3), 2, 0.0),
    ("mse_loss", f(2, 1), f(3, dtype="float32"), 2),
    ("kl_div", f(3), t([0, 0.25, 0.75]), 2),
    ("binary_cross_entropy", t([0, 1, 0, 1, 1e-20]), t([0, 0, 1, 1, 0.5]), None, 0),
    ("binary_cross_entropy_with_logits", t([-800, 0, 800.0]), t([1, 0.5, 0]), None, WEIGHT, 0),
    ("cosine_similarity", t([[0, 0], [1e-7, 0], [3, 4]]), t([1.0, 2.0]), -1),
    ("cosine_similarity", f(2, 1), f(2, 3)),
    ("pairwise_distance", X, X, 2.0, 0.0),
    ("prelu", t([[INF, 0, -1]]), WEIGHT),
    ("rms_norm", t([[0, 0, 0], [1e-9, 0, 0]]), [3], WEIGHT),
    ("batch_norm", f(0, 3), WEIGHT, WEIGHT, None, None, True, 0.1, 1e-5, False),
    ("linear", f(3), f(2, 3), f()),
    ("linear", f(2, 0, 3), f(4, 3), f(4)),
    ("linear", f(2, 4, 3), f(2, 3), f(1, 2)),
    ("conv2d.padding", f(2, 4, 5), f(4, 1, 2, 4), f(4), [1], "same", [3, 1], 2),
    ("pad", f(2, 3, 4), [-1, 2, 3, 0], "circular"),
    ("grid_sampler", f(1, 2, 3, 4, 2), f(1, 2, 1, 3, 3), 0, 2, False),
    ("tensordot", f(2, 1, 3), f(3, 4, 2), [1, -1], [1, 0]),
    ("einsum", "ab,bc,cd->da", [f(2, 3), f(3, 4), f(4, 2)], {"path": [1, 2, 0, 1]}),
]


def split(call):
    return (call[:-1], call[-1]) if isinstance(call[-1], dict) else (call, {})


@pytest.mark.filterwarnings("ignore:An output with one")  # from PyTorch's losses that broadcast
@pytest.mark.parametrize("call", DIFFERENTIATED, ids=lambda call: call[0])
def test_values_and_gradients_in_the_corners(same, call):
    args, kwargs = split(call)
    same(*args, with_gradients=True, **kwargs)


REFUSED = [
    (SDPA, Q, K.to("float32"), V),
    (SDPA, Q.to("int64"), K.to("int64"), V.to("int64")),
    (SDPA, Q, V, V),
    (SDPA, Q, K, Q[..., :2]),
    (SDPA, Q, K, V, t(SEEN, "int64")),
    (SDPA, Q[0], K[0], V[0], t(SEEN)),
    (SDPA, Q, K, V, None, 1.5),
    (SDPA, Q, K[:, :2], V[:, :2]),
    (SDPA, Q, K[:, :3], V[:, :3], {"enable_gqa": True}),
    (SDPA, f(5), f(5), f(5)),
    (ENTROPY, X, t([0, 3, 0, 0])),
    (ENTROPY, X, t([0, -1, 0, 0])),
    (ENTROPY, X, t([0, 1, 0])),
    (ENTROPY, X, CLASSES.to("int32")),
    (ENTROPY, X, CLASSES.to("float64")),
    (ENTROPY, X, CLASSES, f(4)),
    (ENTROPY, X, CLASSES, WEIGHT.to("float32")),
    (ENTROPY, X, CLASSES, {"label_smoothing": 1.5}),
    (ENTROPY, X, X, {"ignore_index": 1}),
    ("nll_loss", f(2, 3, 2), t([[0, 1]] * 2)),
    ("binary_cross_entropy", t([1.5]), t([1.0])),
    ("binary_cross_entropy", t([0.5]), t([NAN])),
    ("binary_cross_entropy", t([0.5]), t([1.0], "float32")),
    ("binary_cross_entropy_with_logits", X, WEIGHT),
    ("mse_loss", CLASSES, CLASSES),
    ("huber_loss", X, X, 1, 0.0),
    ("smooth_l1_loss", X, X, 1, -1.0),
    ("kl_div", X, t([1, 0, 0])),
    ("one_hot", t([3]), 3),
    ("one_hot", t([-1])),
    ("one_hot", t([1], "int32")),
    ("one_hot", t([], "int64")),
    ("celu", X, 0),
    ("softshrink", X, -1),
    ("prelu", X, f(4)),
    ("softmax.int", CLASSES, 0),
    ("dropout", X, -0.5, False),
    ("dropout", CLASSES, 0.5, True),
    ("feature_dropout", WEIGHT, 0.5, True),
    ("rms_norm", X, [4]),
    ("rms_norm", X, [3], f(1)),
    ("group_norm", X, 2),
    ("batch_norm", X, None, None, None, None, False, 0.1, 1e-5, False),
    ("batch_norm", X, None, None, WEIGHT, None, True, 0.1, 1e-5, False),
    ("instance_norm", f(2, 3, 4), f(6), None, None, None, True, 0.1, 1e-5, False),
    ("linear", X, f(2, 4)),
    ("linear", X, f(2, 3), f(3)),
    ("linear", X, f(2, 3, dtype="float32")),
    ("conv1d", f(1, 1, 4, 4), f(1, 1, 2, 2)),
    ("conv1d.padding", f(1, 4), f(1, 1, 2), None, [2], "same"),
    ("conv1d.padding", f(1, 4), f(1, 1, 2), None, [1], "full"),
    ("pad", X, [4, 0], "circular"),
    ("pad", X, [1, 1], "reflect", 2.0),
    ("pad", X, [1, 1, 1, 1], "replicate"),
    ("pad", X, [1, 1], "edge"),
    ("max_pool1d", CLASSES[None], [2]),
    ("max_pool1d", f(1, 1, 4, 4), [2]),
    ("grid_sampler", f(1, 1, 2, 2, 2), f(1, 1, 1, 1, 3), 2, 0, False),
    ("dot", WEIGHT, f(4)),
    ("mv", X, X),
    ("inner", X, f(1)),
    ("tensordot", X, X, [0], [1]),
    *[
        ("einsum", equation, [X, X])
        for equation in ("ij", "ij,jk", "ii,jk", "i,ij", "ij,ij->k", "ij,ij->ii", "i.,ij", "i1,ij")
    ],
    ("einsum", "ij,ij", [X, X], {"path": [0, 0]}),
]


@pytest.mark.parametrize("call", REFUSED, ids=lambda call: call[0])
def test_mistakes_are_refused_by_name(call):
    (name, *args), kwargs = split(call)
    with pytest.raises(ok.OpkitError, match=f"^aten::{name}: "):
        ok.find_op(f"aten::{name}")(*args, **kwargs)


def test_pytorch_refuses_those_mistakes_too(same):
    for args, kwargs in map(split, REFUSED):
        same(*args, **kwargs)


@pytest.mark.parametrize(("device", "library"), [("cpu", "optimized"), ("sim", "portable")])
def test_the_fast_products_take_any_strides(device, library):
    def products(x):
        matrix, vector = x[0, :, ::2], x[1, 1:, 0]
        return [
            aten.baddbmm(x[:, :1, :4], x[..., 2:], x[..., :4], beta=2, alpha=3),
            aten.addmv(x[1, :, 1], matrix, vector, beta=2, alpha=3),
            aten.addmv(x[1, 1, 1], matrix, vector),
            aten.mv(matrix, vector),
            aten.dot(vector, matrix[2]),
        ]

    x = f(2, 4, 6, dtype="float32")
    with ok.kernel_library(library):
        found = products(x.to(device))
    for a, b in zip(found, products(x.to("float64")), strict=True):
        assert_close(a.to("cpu"), b.to("float32"))


def random_einsum(rng):
    lens = dict(zip("abcD", rng.integers(0 if rng.random() < 0.1 else 1, 4, 4), strict=True))
    terms, operands = [], []
    for _ in range(rng.integers(1, 5)):
        stretched = {x: 1 if rng.random() < 0.2 else n for x, n in lens.items()}
        letters = [*rng.choice([*lens], rng.integers(4))]
        shape = [stretched[letter] for letter in letters]
        if rng.random() < 0.4:
            place = rng.integers(len(letters) + 1)
            letters[place:place] = ["..."]
            shape[place:place] = [rng.choice([1, n]) for n in (2, 3)[rng.integers(3) :]]
        terms.append("".join(letters))
        operands.append(ok.tensor(rng.normal(size=shape)))
    output = "".join(rng.permutation([*lens, "..."])[: rng.integers(4)])
    return ", ".join(terms) + (f"->{output}" if rng.random() < 0.6 else ""), operands


def test_random_einsums(same):
    rng = np.random.default_rng(0)
    for _ in range(300):
        same("einsum", *random_einsum(rng))


RESIZES = {f"upsample_nearest{rank}d": rank for rank in (1, 3)}
RESIZES |= {f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)}
RESIZES |= {"upsample_linear1d": 1, "upsample_trilinear3d": 3}
RESIZES |= {"upsample_bicubic2d": 2, "_upsample_bicubic2d_aa": 2}


@pytest.mark.parametrize("name", RESIZES)
def test_random_resizes(same, name):
    rng, rank = np.random.default_rng(0), RESIZES[name]
    for trial in range(24):
        x = rng.uniform(0, 255, (1, 2, *rng.integers(2, 12, rank)))
        corners = [] if "nearest" in name else [bool(rng.integers(2))]
        size, factors = rng.integers(1, 20, rank).tolist(), rng.uniform(0.6, 2.5, rank).tolist()
        by = (size, *corners, None) if trial % 2 else (None, *corners, factors)
        same(f"{name}.vec", ok.tensor(x, ("float32", "float64", "uint8")[trial % 3]), *by)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_training_updates_the_running_statistics(torch, name):
    def run(system):
        x, mean, variance = (system.tensor(each.numpy()) for each in (f(2, 3, 4), f(3), WEIGHT))
        options = True, 0.25, 1e-5, False
        getattr(system.ops.aten, name)(x.requires_grad_(), None, None, mean, variance, *options)
        assert not mean.requires_grad
        return np.stack([mean.numpy(), variance.numpy()])

    np.testing.assert_allclose(run(ok), run(torch), 1e-12)
    assert ok.Tag.pure not in getattr(aten, name).default.tags


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_rounded_once(dtype):
    """The intermediate values here are too large for float16, or too fine for bfloat16."""
    big, many = (f(4, 8, 16) * 200).to(dtype), f(70_000, 2).to(dtype)
    calls = [
        (lambda x: aten.scaled_dot_product_attention(x, x.flip(1), x, scale=1e-5), big),
        (lambda x: aten.rms_norm(x, [16], x[0, 0]), big),
        (lambda x: aten.cosine_similarity(x, x.flip(1), 2), big),
        (lambda x: aten.mse_loss(x, x * 0), big),
        (lambda x: aten.nll_loss(x * 0 - 2, aten.zeros([len(x)], dtype="int64")), many),
    ]
    for function, x in calls:
        assert_close(function(x), function(x.to("float32")).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dropout", "feature_dropout", "dropout_", "feature_dropout_"])
def test_dropout(name):
    op, x = getattr(aten, name), aten.ones([40, 50, 2]).requires_grad_()
    given = x.clone()
    assert op(given, 0.5, False) is given and op(given, 0.0, True) is given
    ok.manual_seed(0)
    result = op(given, 0.75, True)
    result.sum().backward()
    values = result.detach().numpy()
    assert (result is given) == name.endswith("_") and x.grad.tolist() == values.tolist()
    assert set(values.flat) == {0, 4} and abs(values.mean() - 1) < 0.15
    assert (values[..., 0] == values[..., 1]).all() == name.startswith("feature")


def test_attention_drops_weights_and_not_results():
    ok.manual_seed(0)
    zeros, value = aten.zeros([200, 4]), ok.tensor([[1.0, 1.0], [10.0, 10.0]])
    result = aten.scaled_dot_product_attention(zeros, zeros[:2], value, None, 0.5)
    assert {tuple(row) for row in result.tolist()} == {(0, 0), (1, 1), (10, 10), (11, 11)}
