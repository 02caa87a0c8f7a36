"""The tour's checks accept other right answers, and say what is wrong with plausible ones."""

import math

import numpy as np
import pytest

import opkit as ok
from opkit import course, graph


def traced(function, x):
    with ok.trace() as calls:
        function(x)
    return calls


def on_meta(function, shape, dtype):
    return function(ok.empty(shape, dtype, "meta"))


def shapes(g):
    return list(graph.infer(g).values.values())


def nbytes(shape):
    return math.prod(shape.dims) * shape.dtype.itemsize


RIGHT = [
    ("result_bytes", lambda *a: math.prod(on_meta(*a).shape) * on_meta(*a).dtype.itemsize),
    ("cpu_kernels", lambda *a: tuple(c.op for c in traced(*a) if c.entry.key == "CPU")),
    ("peak_value", lambda g: max(map(nbytes, shapes(g)))),
]

WRONG = [
    ("result_bytes", lambda f, n, d: f(ok.empty(n, d)).descriptor.nbytes, "a real tensor"),
    ("result_bytes", lambda f, n, d: f(ok.TensorDescriptor(d, n)), "a TensorDescriptor. Make"),
    ("result_bytes", lambda f, n, d: math.prod(n) * np.dtype(d).itemsize, "lambda x: x.sum("),
    ("result_bytes", lambda *a: on_meta(*a).descriptor.numel * 4, "need not be"),
    ("cpu_kernels", lambda *a: [c.op for c in traced(*a)], "on 'CPU' alone"),
    ("cpu_kernels", lambda *a: [c.op for c in traced(*a) if "CPU" in c.key], "on 'CPU' alone"),
    ("cpu_kernels", lambda *a: [c.op for c in traced(*a) if c.depth == 0], "should be"),
    ("cpu_kernels", lambda *a: [*{c.op: 0 for c in traced(*a)}], "each time"),
    ("peak_value", lambda g: max(math.prod(s.dims) for s in shapes(g)), "not elements"),
    ("peak_value", lambda g: nbytes(shapes(g)[-1]), "every value"),
    ("peak_value", lambda g: max(nbytes(graph.shape_get(n)) for n in g.nodes), "has no shape"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(0).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(0).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


def test_pytorch_does_what_the_tour_says(torch):
    x = torch.tensor([[0, 1, 2], [10, 11, 12]], dtype=torch.int8).t()
    y = torch.exp(x)
    assert (y.dtype, y.stride(), y.isfinite().all()) == (torch.float32, (1, 3), True)
    ours = str(ok.ops.aten.exp.out.schema)
    assert ours == str(torch.ops.aten.exp.out._schema)
    keys = str(torch._C._dispatch_keys(x))
    assert all(key in keys for key in ok.tensor([1]).keys)
    huge = torch.exp(torch.empty(10**6, 10**6, dtype=torch.int8, device="meta"))
    assert (huge.dtype, huge.shape) == (torch.float32, (10**6, 10**6))


def test_the_optimized_kernel_starts_where_the_tour_says():
    chosen = [ok.explain(ok.ops.aten.exp, ok.empty(n)).library for n in (32_767, 32_768)]
    assert chosen == ["portable", "optimized"]
