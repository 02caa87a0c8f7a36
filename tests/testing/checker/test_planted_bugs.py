"""Each kind of fault, planted in several ways, is found, named and reproduced."""

import ctypes

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opkit as ok
from opkit import kernels
from opkit.testing import CheckError, check_op

pytestmark = pytest.mark.slow

UNARY = "f(Tensor x) -> Tensor"
SCALED = "f(Tensor x, float k=1.) -> Tensor"
BINARY = "f(Tensor a, Tensor b) -> Tensor"
OUT = "f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"
IN_PLACE = "f_(Tensor(a!) x) -> Tensor(a!)"
aten = ok.ops.aten


def on(key, schema, kernel, *, meta=None, grad=None, **options):
    def plant(lib):
        op = lib.define(schema)
        lib.impl(op.name, kernel, key)
        if meta:
            lib.impl(op.name, meta, "Meta")
        if grad:
            ok.register_gradient(lib, op.name, grad)
        return op, options

    return plant


def cpu(*args, **options):
    return on("CPU", *args, **options)


def catch_all(*args, **options):
    return on(None, *args, **options)


def bare(kernel, **options):
    return lambda lib: (kernel, options)


def pattern(schema, rule, numpy, c=None, grad=None, **options):
    def plant(lib):
        kernels.pointwise(lib, schema, rule, numpy, c, grad=grad)
        return ok.ops.demo.f, options

    return plant


def general(shape, kernel):
    def plant(lib):
        kernels.general(lib, UNARY, kernels.same(), shape)(kernel)
        return ok.ops.demo.f, {}

    return plant


def with_functional(kernel):
    def plant(lib):
        cpu(UNARY, double)(lib)
        cpu(OUT, kernel)(lib)
        return ok.ops.demo.f, {}

    return plant


def like(x, array):
    return ok.tensor(np.asarray(array), x.dtype)


def double(x):
    return like(x, x.numpy() * 2)


def memory(x):
    return x.storage.numpy(x.dtype)


def unstrided(x):
    return memory(x)[x.offset : x.offset + x.descriptor.numel].reshape(x.shape)


def unshifted(x):
    steps = [abs(stride) * x.dtype.itemsize for stride in x.strides]
    return as_strided(memory(x), x.shape, steps)


def writes(fill):
    def kernel(x, *, out):
        fill(x, out)
        return out

    return kernel


def assign(target, values):
    target[...] = values


def vectorised(start, width=8):
    def kernel(x):
        flat, result = x.numpy().ravel(), start(x)
        whole = flat.size // width * width
        result.numpy().reshape(-1)[:whole] = flat[:whole] * 2
        return result

    return kernel


def fill_whole_vectors(x, out):
    whole = x.descriptor.numel // 4 * 4
    out.numpy().flat[:whole] = x.numpy().flat[:whole] * 2


def sum_of_whole_vectors(x):
    flat = x.numpy().ravel()
    return like(x, flat[: flat.size // 8 * 8].sum())


def one_too_far(x, out):
    assign(out.numpy(), x.numpy() * 2)
    end = out.offset + out.descriptor.numel
    memory(out)[end : end + 1] = 0


def index_too_far(x, out):
    assign(out.numpy(), x.numpy() * 2)
    memory(out)[out.offset + out.descriptor.numel] = 0


def last_vector_too_far(x, out):
    memory(out)[out.offset : out.offset + -(-x.descriptor.numel // 8) * 8] = 0
    assign(out.numpy(), x.numpy() * 2)


def pointer_too_far(x):
    result = double(x)
    ctypes.memset(result.numpy().ctypes.data + result.descriptor.nbytes, 0, 1)
    return result


def in_place_too_far(x):
    one_too_far(x, x)
    return x


def scratch(x):
    return like(x, np.abs(x.numpy(), out=x.numpy()))


def cleans_its_input(x):
    np.nan_to_num(x.numpy(), copy=False)
    return double(x)


def asserts_elements(x):
    assert x.descriptor.numel
    return double(x)


def raises_on_empty(x):
    if not x.descriptor.numel:
        raise ValueError("no data")
    return double(x)


def same_meta(x, *rest):
    return ok.empty(x.shape, x.dtype, "meta")


def promoted(a, b):
    return (a * b).dtype


def product(a, b):
    return like(a, a.numpy() @ b.numpy())


MATRICES = [(np.ones((2, 3), "float32"), np.ones((3, 4), "float32"))]

PLANTED = {
    "strides ignored": [
        cpu(UNARY, lambda x: like(x, memory(x).reshape(x.shape))),
        cpu(UNARY, lambda x: like(x, unstrided(x) * 2)),
        cpu(UNARY, lambda x: like(x, x.numpy().ravel("K").reshape(x.shape))),
        cpu(BINARY, lambda a, b: like(a, a.numpy() + unstrided(b))),
        cpu(OUT, writes(lambda x, out: assign(unstrided(out), x.numpy()))),
        with_functional(writes(lambda x, out: assign(out.numpy(), unstrided(x) * 2))),
        catch_all(UNARY, lambda x: x.view(-1).view(x.shape) * 2),
        catch_all(UNARY, lambda x: like(x, unstrided(x).sum())),
        cpu(BINARY, lambda a, b: like(a, a.numpy() @ unstrided(b)), examples=MATRICES),
        bare(lambda x: like(x, np.exp(unstrided(x))), reference=np.exp, dtypes=["float32"]),
    ],
    "storage offset ignored": [
        cpu(UNARY, lambda x: like(x, unshifted(x) * 2)),
        cpu(BINARY, lambda a, b: like(a, unshifted(a) + b.numpy())),
        cpu(OUT, writes(lambda x, out: assign(unshifted(out), x.numpy()))),
        catch_all(UNARY, lambda x: x.as_strided(x.shape, x.strides, 0) * 2),
        cpu(BINARY, lambda a, b: like(a, a.numpy() @ unshifted(b)), examples=MATRICES),
    ],
    "wrong promotion": [
        cpu(UNARY, lambda x: ok.tensor(x.numpy() * np.float64(2)), dtypes=["float32"]),
        cpu(UNARY, lambda x: ok.tensor(x.numpy() * np.float64(2)), meta=same_meta),
        cpu(BINARY, lambda a, b: ok.tensor(np.asarray(a.numpy() + b.numpy()))),
        cpu(BINARY, lambda a, b: like(a, a.numpy() + b.numpy())),
        catch_all(BINARY, lambda a, b: a + b.to(a.dtype)),
        catch_all(BINARY, lambda a, b: (a + b.to(a.dtype)).to(promoted(a, b))),
        cpu(UNARY, lambda x: ok.tensor(np.asarray(np.exp(x.numpy())))),
        cpu(UNARY, lambda x: like(x, np.exp(x.numpy()))),
        cpu(SCALED, lambda x, k: like(x, x.numpy() * k)),
        catch_all(UNARY, lambda x: x.to("float32").exp()),
        catch_all(UNARY, lambda x: x.to("float64").exp(), reference=np.exp),
        catch_all(BINARY, lambda a, b: (a + b) * 1.0, reference=np.add),
        pattern(UNARY, kernels.PROMOTE, np.exp),
        pattern(UNARY, kernels.PROMOTE, np.tanh, reference=np.tanh),
    ],
    "NaN dropped": [
        cpu(UNARY, lambda x: like(x, np.where(x.numpy() > 0, x.numpy(), 0))),
        cpu(UNARY, lambda x: like(x, np.fmax(x.numpy(), 0)), reference=lambda x: x.clip(0)),
        cpu(UNARY, lambda x: like(x, np.nansum(x.numpy()))),
        cpu(UNARY, lambda x: like(x, np.nan_to_num(x.numpy()) * 2)),
        catch_all(BINARY, lambda a, b: aten.where(a > b, a, b)),
        pattern(BINARY, kernels.PROMOTE, np.fmin),
        pattern(UNARY, kernels.PROMOTE, lambda x: np.maximum(x, 0), "x > 0 ? x : T(0)"),
        cpu(OUT, writes(lambda x, out: assign(out.numpy(), np.fmin(x.numpy(), 1)))),
    ],
    "crash on empty input": [
        cpu(UNARY, lambda x: like(x, x.numpy() - x.numpy().max())),
        cpu(UNARY, lambda x: like(x, x.numpy().sum() * (1 / x.descriptor.numel))),
        cpu(UNARY, asserts_elements),
        cpu(UNARY, raises_on_empty),
        catch_all(UNARY, lambda x: (x.reshape(-1)[0], x * 2)[1]),
        cpu(OUT, writes(lambda x, out: assign(out.numpy(), (x.numpy().flat[0], x.numpy())[1]))),
        cpu(BINARY, lambda a, b: (a.numpy().max(), product(a, b))[1], examples=MATRICES),
    ],
    "crash on rank 0": [
        cpu("f(Tensor x, int dim) -> Tensor", lambda x, dim: x.sum(dim) / x.shape[dim]),
        cpu(BINARY, lambda a, b: (len(a.numpy()), (a * b).sum())[1]),
        cpu(UNARY, lambda x: (x.shape[-1], double(x))[1]),
        cpu(UNARY, lambda x: ok.from_numpy(x.numpy() * x.numpy())),
        cpu(UNARY, lambda x: like(x, x.numpy()[:].sum())),
        catch_all(BINARY, lambda a, b: a[:] + b),
        cpu(OUT, writes(lambda x, out: assign(out.numpy()[:], x.numpy()))),
    ],
    "wrong shape on rank 0": [cpu(UNARY, lambda x: like(x, np.ascontiguousarray(x.numpy())))],
    "tail skipped": [
        cpu(UNARY, vectorised(lambda x: ok.empty(x.shape, x.dtype))),
        cpu(UNARY, vectorised(lambda x: ok.empty(x.shape, x.dtype), 64)),
        cpu(UNARY, vectorised(lambda x: like(x, np.zeros(x.shape)))),
        cpu(UNARY, vectorised(lambda x: like(x, np.zeros(x.shape)), 2), reference=lambda x: x * 2),
        cpu(UNARY, vectorised(lambda x: like(x, x.numpy()), 16)),
        cpu(UNARY, vectorised(lambda x: ok.from_numpy(np.empty(x.shape, x.dtype)))),
        cpu(UNARY, sum_of_whole_vectors),
        cpu(OUT, writes(fill_whole_vectors)),
        with_functional(writes(fill_whole_vectors)),
        cpu(IN_PLACE, lambda x: (fill_whole_vectors(x, x), x)[1]),
    ],
    "write past out": [
        cpu(OUT, writes(one_too_far)),
        cpu(OUT, writes(index_too_far)),
        with_functional(writes(last_vector_too_far)),
        cpu(UNARY, pointer_too_far),
        cpu(IN_PLACE, in_place_too_far),
        bare(lambda x, out: one_too_far(x, out)),
    ],
    "input mutated": [
        cpu(UNARY, scratch),
        cpu(UNARY, cleans_its_input),
        catch_all(BINARY, lambda a, b: a + b.mul_(2)),
        catch_all(SCALED, lambda x, k: x.mul_(k).clone()),
        pattern(UNARY, kernels.PROMOTE, lambda x: np.multiply(x, x, out=x)),
        cpu(OUT, writes(lambda x, out: out.copy_(x.mul_(2)))),
        bare(scratch),
    ],
    "undeclared alias": [
        cpu(UNARY, lambda x: x),
        cpu(UNARY, lambda x: ok.from_numpy(x.numpy().T)),
        catch_all(UNARY, lambda x: x.contiguous()),
        catch_all("f(Tensor x, float k=2.) -> Tensor", lambda x, k: x if k == 1 else x * k),
        catch_all("f(Tensor(a) a, Tensor b) -> Tensor(a)", lambda a, b: b),
        catch_all("f(Tensor x) -> (Tensor, Tensor)", lambda x: (x * 2, x.reshape(-1))),
        bare(lambda x: x.to("float64") if x.dtype == "float64" else x * 1),
    ],
    "Meta kernel disagrees": [
        cpu(UNARY, double, meta=lambda x: ok.empty(x.shape, x.dtype)),
        cpu(UNARY, double, meta=lambda x: ok.empty(x.shape[::-1], x.dtype, "meta")),
        cpu(UNARY, double, meta=lambda x: ok.empty(x.shape, "float32", "meta")),
        cpu(UNARY, double, meta=lambda x: ok.empty(x.shape or (1,), x.dtype, "meta")),
        cpu(UNARY, double, meta=lambda x: same_meta(x.permute([*range(x.ndim)][::-1]))),
        cpu(UNARY, lambda x: x.exp(), meta=same_meta),
        cpu(BINARY, lambda a, b: a + b, meta=same_meta),
        cpu(BINARY, product, meta=same_meta, examples=MATRICES),
        general(lambda x: x.lens, lambda x: x.sum()),
        general(lambda x: x.lens[:3], lambda x: x),
    ],
    "wrong gradient": [
        cpu(
            "f(Tensor x, Tensor index) -> Tensor",
            lambda x, index: x[index],
            grad={"x": lambda grad, x, index: aten.index_put(x * 0, [index], grad)},
        ),
        cpu(UNARY, double, grad={"x": lambda grad: grad}),
        cpu(UNARY, double, grad={"x": lambda grad: grad * 2.02}),
        cpu(UNARY, double, grad={"x": lambda grad: grad * 0 + 2}),
        cpu(UNARY, double, grad={"x": lambda grad: grad.missing}),
        cpu(SCALED, lambda x, k: x * k, grad={"x": lambda grad: grad}),
        cpu(UNARY, lambda x: x.abs(), grad={"x": lambda grad: grad}),
        cpu(
            BINARY, lambda a, b: a * b, grad={"a": lambda grad, b: grad * b, "b": lambda grad: grad}
        ),
        catch_all(UNARY, lambda x: x * x.detach()),
        pattern(
            UNARY, kernels.INT_TO_FLOAT, np.tanh, grad={"x": lambda grad, x: grad * (1 - x * x)}
        ),
        pattern(UNARY, kernels.same((np.dtype("f4"),)), np.sin, grad={"x": lambda grad: grad}),
        cpu(IN_PLACE, lambda x: x.mul_(3), grad={"x": lambda grad: grad}),
        cpu(BINARY, product, grad={"a": lambda grad, b: grad @ b}),
    ],
    "optimized kernel disagrees": [pattern(UNARY, kernels.PROMOTE, np.abs, "x")],
    "overloads disagree": [with_functional(writes(lambda x, out: assign(out.numpy(), x.numpy())))],
    "result not written": [cpu(OUT, lambda x, *, out: out.add_(x))],
    "wrong result": [catch_all(UNARY, lambda x: x.exp() * 1.001, reference=np.exp)],
    "overflow": [
        catch_all(UNARY, lambda x: (1 + x.exp()).log(), reference=lambda x: np.logaddexp(0, x)),
        catch_all(UNARY, lambda x: (1 + (-x).exp()).log(), reference=lambda x: np.logaddexp(0, -x)),
        catch_all(
            UNARY, lambda x: x.exp().sum().log(), reference=lambda x: np.logaddexp.reduce(x.ravel())
        ),
    ],
    "crash": [
        cpu(BINARY, lambda a, b: a.missing, examples=MATRICES),
        cpu(OUT, lambda x, *, out: None),
        cpu(UNARY, lambda x: x.numpy() * 2),
    ],
}
CASES = [
    pytest.param(cause, plant, id=f"{cause} {number}")
    for cause, plants in PLANTED.items()
    for number, plant in enumerate(plants)
]


@pytest.mark.parametrize(("cause", "plant"), CASES)
def test_a_planted_bug_is_named_and_reproduced_in_a_small_case(lib, cause, plant):
    op, options = plant(lib)
    with pytest.raises(CheckError) as caught:
        check_op(op, **options)
    error = caught.value
    assert error.cause == cause, error
    assert len(error.reproduction) < 1400, error
    with pytest.raises(Exception) as again, np.errstate(all="ignore"):
        exec(error.reproduction, {})
    # The same error that the kernel raised, or else the script's own assertion.
    assert type(again.value) is AssertionError or f"raises {type(again.value).__name__}" in str(
        error
    )
