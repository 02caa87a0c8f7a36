"""Capstone: a new operator through the whole stack."""

from functools import partial
from typing import Any

import numpy as np

import opkit as ok
from opkit import graph, kernels
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt, show
from opkit.course.exercises import exercise
from opkit.course.launches import Launches
from opkit.course.own_operator import check_own_operator
from opkit.graph.onnx.table import registered

_HALVES = "a is the first half of each row, and b the second."


def _swiglu(x: Array) -> Array:
    a, b = np.split(x.astype("float64"), 2, axis=-1)
    return np.asarray(a * (1 + np.tanh(a / 2)) / 2 * b, x.dtype)


def _check_define_swiglu(attempt: Attempt) -> None:
    with ok.Library("lesson26", "exercise") as lib:
        attempt.call(lib)
        op: Any = ok.find_op("lesson26::swiglu")
        attempt.require(op is not None, "it should define an operator called swiglu in lib.")

        def call(x: ok.Tensor) -> Any:
            attempt.case = f"swiglu({show(x)})"
            return op(x)

        cases = [((6,), "float32"), ((4, 6), "float32"), ((3, 2, 10), "float64")]
        for shape, dtype in [*cases, ((5, 2), "float16"), ((0, 4), "float32"), ((3, 0), "float32")]:
            data = attempt.rng.normal(0, 2, shape).astype(dtype)
            attempt.expect(call(ok.tensor(data)), ok.tensor(_swiglu(data)), note=_HALVES)
        note = "exp(a) overflows for a large a, and inf / inf is NaN."
        attempt.expect(call(ok.tensor([200.0, -200, 2, 2])), ok.tensor([400.0, 0]), note=note)
        for kind, x, why in [
            (ok.ShapeError, ok.empty((2, 3), device="meta"), "a row of 3 has no halves."),
            (ok.ShapeError, ok.tensor(1.0), "a tensor with no axes has no rows."),
            (ok.DTypeError, ok.tensor([1, 2]), "it takes floating dtypes only."),
        ]:
            attempt.expect_error(kind, partial(call, x), why)
        _check_swiglu_on_names(attempt, op)


def _check_swiglu_on_names(attempt: Attempt, op: ok.Operator) -> None:
    attempt.case = "a graph that calls swiglu on float32[batch, n]"
    g = graph.Graph()
    g.push("y", g.call(op, g.pull("x", "float32", ("batch", "n")), name="halved"))
    report = graph.infer(g)
    for cause in report.why("halved"):
        attempt.fail(f"the shape is unknown: {cause.why}\nUse kernels.require, with no `if`.")
    for n in range(6):
        holds = all(graph.at(report.conditions, batch=3, n=n))
        attempt.require(holds or n % 2, f"its conditions rule out n = {n}, which works.")
        attempt.require(not (holds and n % 2), "it should record that n is even: use require.")
        if holds:
            found = graph.at(report.values["halved"], batch=3, n=n)
            attempt.expect(found, (3, n // 2), f"the shape at batch = 3 and n = {n}")


@exercise(
    "Rules and a portable kernel",
    _check_define_swiglu,
    hints=[
        "Follow `define` above: kernels.general(lib, schema, dtype rule, shape rule)(kernel). "
        "Both functions must call their argument x, as the schema does.",
        "Require an axis first, and then x.lens[-1] % 2 == 0. In the kernel, x[..., :half] is a.",
    ],
)
def define_swiglu(lib: ok.Library) -> None:
    def shape_rule(x: ok.TensorDescriptor) -> object:
        kernels.require(len(x.lens) >= 1, "'x' must have at least one axis.")
        *outer, n = x.lens
        kernels.require(n % 2 == 0, f"the rows of 'x' must have an even length, found {n}.")
        return (*outer, n // 2)

    @kernels.general(lib, "swiglu(Tensor x) -> Tensor", kernels.same(kernels.FLOATS), shape_rule)
    def swiglu(x: Array) -> object:
        a, b = np.split(x, 2, axis=-1)
        return a / (1 + np.exp(-a)) * b


def _check_swiglu_gradient(attempt: Attempt) -> None:
    note = "The first half is for a, which comes in twice: use the product rule. Then comes b's."
    for *outer, half in [(1,), (3,), (4, 2), (2, 3, 5), (0, 2)]:
        grad, x = (ok.tensor(attempt.rng.normal(size=(*outer, n))) for n in (half, 2 * half))
        attempt.compare(grad, x, note=note)
    note = "exp overflows for a large argument, and inf / inf is NaN. .sigmoid() is safe."
    attempt.compare(ok.tensor([1.0, 1.0]), ok.tensor([200.0, -200.0, 2.0, 3.0]), note=note)
    try:
        attempt.compare(ok.empty((2, 3), device="meta"), ok.empty((2, 6), device="meta"))
    except ok.DeviceError:
        attempt.fail("on the meta device it must still work. Use operators, not NumPy.")


@exercise(
    "Its gradient",
    _check_swiglu_gradient,
    hints=[
        "There is one formula for each half. The result is (a * s) * b, so b's is grad * a * s.",
        "The derivative of a * s is s + a * s * (1 - s). Join the halves with ok.cat([...], -1).",
    ],
)
def swiglu_gradient(grad: ok.Tensor, x: ok.Tensor) -> ok.Tensor:
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    s = a.sigmoid()
    return ok.cat([grad * b * (s + a * s * (1 - s)), grad * a * s], -1)


def _check_swiglu_cuda(attempt: Attempt) -> None:
    for *outer, half in [(3,), (4, 3), (2, 3, 5), (3, 333), (0, 2), (2, 0)]:
        data = attempt.rng.normal(0, 2, (*outer, 2 * half)).astype("float32")
        data.flat[:1] = 200  # whose exp overflows
        out = ok.empty((*outer, half), device="sim")
        launches = Launches(attempt, out, ok.tensor(data, device="sim"), out)
        note = f"{_HALVES} A row of x is twice as long as one of out, and a may be large."
        launches.expect(_swiglu(data), note=note)
        launches.require_shared_work(64)


@exercise(
    "Its CUDA kernel",
    _check_swiglu_cuda,
    hints=[
        "Thread i makes out[i], if i is below the count of out's elements. With rows of n "
        "elements in out, that is row i / n and column i % n.",
        "Its a is x[row * 2 * n + column], and its b lies n further on.",
    ],
)
def swiglu_cuda(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void swiglu(const float* x, float* out, int count, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= count) return;
        const float* row = x + i / n * 2 * n;
        float a = row[i % n], b = row[n + i % n];
        out[i] = a / (1 + expf(-a)) * b;
    }"""
    count = int(out.descriptor.numel)
    ok.cuda.Kernel(source, "swiglu").launch((count + 255) // 256, 256, x, out, count, out.shape[-1])


_SKIP_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"


def _rms_norm(x: ok.Tensor, weight: ok.Tensor, eps: float) -> ok.Tensor:
    return x * ok.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def _model(node: str) -> graph.Graph:
    from onnx import parser  # slow to load, and only this check needs it

    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    inputs = "float[1, seq, 4] x, float[1, seq, 4] skip, float[4] weight, float[4] bias"
    return graph.from_onnx(parser.parse_model(f"{header} g ({inputs}) => (y, sum) {{ {node} }}"))


def _check_register_skip_norm(attempt: Attempt) -> None:
    shapes = {"x": (1, 3, 4), "skip": (1, 3, 4), "weight": (4,), "bias": (4,)}
    with ok.Library("lesson26", "exercise") as lib:
        rms_norm = lib.op("rms_norm(Tensor x, Tensor weight, float eps=1e-6) -> Tensor", _rms_norm)
        before = registered(_SKIP_NORM, 1)
        attempt.call(lib, rms_norm)
        # Otherwise opkit's own version of the operator would pass in the answer's place.
        is_new = registered(_SKIP_NORM, 1) is not before
        attempt.require(is_new, f"it should register a function as {_SKIP_NORM!r}.")
        for call, eps, size, note in [
            ("<epsilon = 0.5>(x, skip, weight)", 0.5, 1, "Add first, and pass epsilon on."),
            ("<epsilon = 0.25>(x, skip, weight, bias)", 0.25, 1, "The bias is part of the sum."),
            ("(x, skip, weight)", 1e-12, 1e-4, "Its default epsilon is not that of rms_norm."),
        ]:
            attempt.case = f"the node  y, , , sum = {_SKIP_NORM}{call}"
            model = _model(attempt.case.removeprefix("the node"))
            feed = {
                name: attempt.rng.normal(size=s).astype("float32") for name, s in shapes.items()
            }
            feed |= {name: feed[name] * size for name in ("x", "skip")}
            for cause in graph.infer(model).unknowns:
                attempt.fail(f"its shape is unknown: {cause.why}")
            given = {name: array.copy() for name, array in feed.items()}
            found = graph.run(model, given)
            total = ok.tensor(feed["x"] + feed["skip"] + feed["bias"] * ("bias" in call))
            wanted = _rms_norm(total, ok.tensor(feed["weight"]), eps)
            attempt.expect(found[0], wanted, "output 0", note=note)
            attempt.expect(found[1], total, "output 3", note=note)
            attempt.expect(given, feed, "the inputs", note="Other nodes read them too: avoid +=.")


@exercise(
    "A vendor's operator with several outputs",
    _check_register_skip_norm,
    hints=[
        "The name is the domain, a dot, and the operator. An optional input is a parameter that "
        "defaults to None.",
        "Write def function(x, skip, weight, bias=None, *, epsilon=1e-12), and return four things.",
    ],
)
def register_skip_norm(lib: ok.Library, rms_norm: Any) -> None:
    def skip_norm(
        x: Any, skip: Any, weight: Any, bias: Any = None, *, epsilon: float = 1e-12
    ) -> Any:
        total = x + skip if bias is None else x + skip + bias
        return rms_norm(total, weight, epsilon), None, None, total

    graph.register_onnx(lib, "com.microsoft.SkipSimplifiedLayerNormalization", skip_norm)


def _check_my_operator(attempt: Attempt) -> None:
    def rms_norm(x: ok.Tensor, weight: ok.Tensor, eps: float = 1e-6) -> ok.Tensor:
        return _rms_norm(x.to("float64"), weight, eps).to(x.dtype)

    def swiglu(x: ok.Tensor) -> ok.Tensor:
        kernels.require(x.ndim >= 1 and x.shape[-1] % 2 == 0, "it takes rows of even length.")
        return ok.tensor(_swiglu(x.numpy()))

    check_own_operator(attempt, {"the lesson's rms_norm": rms_norm, "the lesson's swiglu": swiglu})


@exercise(
    "An operator of your own",
    _check_my_operator,
    hints=[
        "Start with the schema, the shape rule, the kernel and one example, and leave out grad=. "
        "The check then lists what is missing.",
        "A gradient formula is written over operators, and returns its argument's shape. If the "
        "result has lost an axis, grad.unsqueeze(-1) puts it back.",
    ],
)
def my_operator(lib: ok.Library) -> Any:
    schema = "squared_distance(Tensor a, Tensor b) -> Tensor"

    def shape_rule(a: Any, b: Any) -> Any:
        kernels.require(len(a.lens) == len(b.lens) >= 1, "'a' and 'b' need one rank, above 0.")
        for left, right in zip(a.lens, b.lens, strict=True):
            kernels.require_equal(left, right, "the lengths of 'a' and 'b'")
        return a.lens[:-1]

    def kernel(a: Any, b: Any) -> Any:
        return np.sum((a - b) ** 2, axis=-1)

    def reference(a: Any, b: Any) -> Any:
        return np.linalg.norm(a.astype("float64") - b, axis=-1) ** 2

    gradients = {
        "a": lambda grad, a, b: 2 * grad.unsqueeze(-1) * (a - b),
        "b": lambda grad, a, b: 2 * grad.unsqueeze(-1) * (b - a),
    }
    kernels.general(lib, schema, kernels.same(kernels.FLOATS), shape_rule, grad=gradients)(kernel)
    return ok.ops.own.squared_distance, [(ok.randn(3, 5), ok.randn(3, 5))], reference
