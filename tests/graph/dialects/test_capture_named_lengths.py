"""`graph.capture` on examples whose lengths have names."""

import numpy as np
import pytest

import opkit as ok
from opkit import graph

WEIGHT, TABLE = ok.arange(12.0).view(3, 4), ok.arange(40.0)


def captured(function):
    shapes = {"x": ("n", 4), "y": ("m", 4)}
    return graph.capture(function, {k: ok.empty(v, "float32", "meta") for k, v in shapes.items()})


def changed_in_place(x, y):
    total = ok.zeros(x.shape[0], 4)
    total += x
    return total.mul_(2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ok.linear(x, WEIGHT) * x.shape[0],
        lambda x, y: x.t().reshape(x.shape[0] * 2, 2) + TABLE[: x.shape[0] * 2, None],
        lambda x, y: ok.arange(y.shape[0], y.shape[0] * y.shape[0] + x.shape[0] % 3),
        lambda x, y: ok.cat([x, y])[(x.shape[0] + y.shape[0]) // 2 :],
        lambda x, y: ok.ones(x[1:].shape[0], x[:2].shape[0]).to(y),
        lambda x, y: ok.full(x[x > 0].shape, 3.0),
        lambda x, y: ok.scaled_dot_product_attention(x, WEIGHT, WEIGHT, WEIGHT[:, 0] > 0),
        lambda x, y: ok.scaled_dot_product_attention(x, y, y, is_causal=True),
        lambda x, y: (ok.rand(y.shape[0]), ok.dropout(x, 0.5, True))[1],
        changed_in_place,
    ],
)
def test_the_graph_gives_what_the_function_does_at_any_sizes(function):
    g, rng = captured(function), np.random.default_rng(0)
    runs = lambda feed: [function(**feed)], lambda feed: graph.run(g, feed), graph.compile(g)
    for sizes in ((5, 3), (7, 6), (1, 2), (0, 1)):
        x, y = (ok.tensor(rng.standard_normal((n, 4)), "float32") for n in sizes)
        results = []
        for run in runs:
            ok.manual_seed(0)
            results.append(run({"x": x, "y": y})[0].numpy())
        for found in results[1:]:
            np.testing.assert_allclose(found, results[0], rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x if x.shape[0] > 1 else y, "cannot branch on"),
        (lambda x, y: x if x.sum() > 0 else y, "no data"),
        (lambda x, y: sum(x[i] for i in range(x.shape[0])), "is symbolic"),
        (lambda x, y: WEIGHT.add_(1), "changes a tensor that no call made"),
        (lambda x, y: WEIGHT[0].add_(x[0]), "changes a tensor that no call made"),
        (lambda x, y: x.new_zeros(ok.empty(("k",), "int64", "meta").shape), "the length k"),
    ],
)
def test_what_would_hold_at_some_sizes_only_is_refused(function, message):
    with pytest.raises(ok.OpkitError, match=message):
        captured(function)
    assert WEIGHT[0, 0] == 0


def test_a_weight_is_copied_unless_it_is_mapped_from_a_file(tmp_path):
    np.ones(4, np.float32).tofile(tmp_path / "weight")
    mapped, plain = np.memmap(tmp_path / "weight", np.float32, "r"), np.ones(4, np.float32)
    g = captured(lambda x, y: x * ok.from_numpy(mapped) + ok.from_numpy(plain))
    held = [node.attributes["value"].tensor.numpy() for node in g.nodes if node.op == "ConstGen"]
    assert [np.shares_memory(*pair) for pair in zip(held, (mapped, plain), strict=True)] == [1, 0]
