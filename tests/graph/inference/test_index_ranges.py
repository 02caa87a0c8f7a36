"""An index that is computed from a length bounds that length. Runs say where the bound lies."""

import random

import numpy as np
import pytest
from onnx_models import parse

import opkit as ok
from opkit import graph

aten = ok.ops.aten
TABLE = ok.zeros((12, 2))
POSITIONS = ok.arange(100)[None]

# Each takes the positions, the length, and another length.
INDICES = {
    "offset": lambda i, n, past: i + past,
    "falling": lambda i, n, past: ok.arange(n - 1, -1, -1),
    "distances": lambda i, n, past: i[:, None] - i[None] + 7,
    "absolute": lambda i, n, past: (i[:, None] - i).abs(),
    "halved": lambda i, n, past: i.flip(0) // 2,
    "subtracted": lambda i, n, past: 9 - i,
    "counted": lambda i, n, past: ok.ones((past, n), dtype="int64").cumsum(1) + 1,
    "sliced": lambda i, n, past: ok.arange(n + past)[None].t()[past:],
    "buffer": lambda i, n, past: POSITIONS[:, :n],
    "joined": lambda i, n, past: ok.cat([ok.tensor([0]), i * 2]),
    "flattened": lambda i, n, past: ok.arange(2)[:, None] * past + i,
    "clamped": lambda i, n, past: i.clamp(max=15).repeat(past, 1),
}
LOOKUPS = {
    "index": lambda i: TABLE[i],
    "take_along_dim": lambda i: aten.take_along_dim(TABLE[:, 0], i, 0),
    "scatter": lambda i: aten.scatter(TABLE[:, 0], 0, i, 1.0),
    "one_hot": lambda i: aten.one_hot(i, 12),
}


def works(g, n, past):
    try:
        graph.run(g, {"x": np.zeros((n, past), np.float32)})
    except (ok.IndexingError, ok.ShapeError, ok.InvalidValueError):
        return False
    return True


def verdicts(make, look_up, sizes):
    """At each size, whether the conditions hold, and whether the graph runs."""

    def function(x):
        return look_up(make(ok.arange(x.shape[0]), *x.shape))

    g = graph.capture(function, {"x": ok.empty(("n", "past"), "float32", "meta")})
    conditions = graph.infer(g).conditions
    return [(all(graph.at(conditions, n=n, past=p)), works(g, n, p)) for n, p in sizes]


def embedding(indices):
    return aten.embedding(TABLE, indices)


@pytest.mark.parametrize("name", [*INDICES, *LOOKUPS])
def test_the_bound_is_exact(name):
    make, look_up = INDICES.get(name, lambda i, n, past: i), LOOKUPS.get(name, embedding)
    found = verdicts(make, look_up, [(n, past) for n in range(27) for past in (0, 3)])
    assert set(found) == {(True, True), (False, False)}


STEPS = [
    *[lambda x, n: x + 2, lambda x, n: 6 - x, lambda x, n: x * -2, lambda x, n: x // 3],
    *[lambda x, n: x.abs(), lambda x, n: x.flip(-1), lambda x, n: x[..., 1::2]],
    *[lambda x, n: x[..., -3:], lambda x, n: x[..., :4], lambda x, n: x.clamp(1, 13)],
    *[lambda x, n: x[..., None] - ok.arange(n), lambda x, n: x - x.flip(-1), lambda x, n: x + n],
    *[lambda x, n: x.transpose(0, -1), lambda x, n: x.flatten(), lambda x, n: x.cumsum(0)],
    *[lambda x, n: ok.cat([x, x + 1]), lambda x, n: ok.where(x < 0, x + 12, x), lambda x, n: x * 0],
    *[lambda x, n: x * n, lambda x, n: (x * n)[..., None] + ok.arange(n)],
]


def check_necessary(seed):
    steps = random.Random(seed).choices(STEPS, k=3)

    def make(x, n, past):
        for step in steps:
            x = step(x, n)
        return x

    found = verdicts(make, embedding, [(n, 1) for n in (0, 1, 2, 3, 5, 7, 8, 12, 13)])
    assert (False, True) not in found, seed
    return (False, False) in found


def test_no_size_that_works_is_ruled_out():
    assert sum(map(check_necessary, range(30))) >= 10


@pytest.mark.parametrize(
    ("nodes", "bound"),
    [
        ("u = Unsqueeze(r, o) w = Tile(u, oo) y = GatherND(t, w)", 32),
        ("u = Unsqueeze(r, o) y = ScatterND(t, u, x)", 32),
        ("c = ConstantOfShape <value=int64[1] {1}> (s) q = CumSum(c, z) y = Gather(t, q)", 31),
        ("q = Slice(r, o, s) y = GatherElements(t, q)", 32),
    ],
)
def test_in_onnx(nodes, bound):
    model = parse(
        f"""g (float[n] x, float[32] t) => (y) <int64 z = {{0}}, int64 one = {{1}},
        int64[1] o = {{1}}, int64[2] oo = {{1, 1}}> {{
        s = Shape(x) m = Squeeze(s) r = Range(z, m, one) {nodes} }}""",
        19,
    )
    assert [each.holds for each in graph.infer(graph.from_onnx(model)).conditions] == [
        f"n <= {bound}"
    ]
