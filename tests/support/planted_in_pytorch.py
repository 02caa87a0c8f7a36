"""Faults planted in PyTorch operators. Importing this needs PyTorch.

The first operator of each kind is a `custom_op` with an ordinary example. Those of the first twelve
kinds are the rows of the manual's table.
"""

import ctypes
import itertools

import numpy as np
import torch

UNARY = "(Tensor x) -> Tensor"
SCALED = "(Tensor x, float k=2.) -> Tensor"
BINARY = "(Tensor a, Tensor b) -> Tensor"
OUT = "(Tensor x, Tensor(a!) out) -> ()"
_numbers = itertools.count()
_library = torch.library.Library("planted", "FRAGMENT")


def t(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


X, PAIR, MATRICES = (t(4, 8),), (t(4, 8), t(4, 8) + 1), (t(2, 3), t(3, 4))
WITH_OUT = t(4, 8), torch.empty(4, 8)


def like(x, *rest, **options):
    return torch.empty_like(x)


def dense(x, *rest, **options):
    return x.new_empty(x.shape)


def custom(schema, kernel, fake=dense, backward=None, writes=()):
    name = f"planted::f{next(_numbers)}"
    op = torch.library.custom_op(name, kernel, mutates_args=writes, schema=schema)
    if fake and not writes:
        op.register_fake(fake)
    if backward:

        def save(ctx, inputs, output):
            ctx.inputs = inputs

        op.register_autograd(lambda ctx, grad: backward(grad, *ctx.inputs), setup_context=save)
    return op


def defined(schema, kernel, fake=None, key="CPU", name=None):
    name = name or f"f{next(_numbers)}"
    _library.define(name + schema)
    _library.impl(name, kernel, key)
    if fake:
        torch.library.register_fake(f"planted::{name}", fake, lib=_library)
    return getattr(torch.ops.planted, name.partition(".")[0])


def with_functional(kernel):
    name = f"f{next(_numbers)}"
    defined(UNARY, lambda x: x * 2, name=name)
    return defined("(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", kernel, name=f"{name}.out")


def function(forward, backward):
    class Planted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Planted.apply


class Layer(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel, self.weight = kernel, torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.kernel(x) * self.weight


def floats(x, extra=0):
    """What a C kernel sees: float32 elements from the data pointer on."""
    if not x.numel():
        return np.zeros(0, np.float32)
    return np.ctypeslib.as_array((ctypes.c_float * (x.numel() + extra)).from_address(x.data_ptr()))


def by_pointer(x, prepare=lambda x: x, extra=0, dtype=torch.float32):
    torch._check(dtype in (None, x.dtype))
    x, result = prepare(x), dense(x)
    floats(result, extra)[:] = 0
    floats(result)[:] = floats(x) * 2
    return result


def unstrided(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


def unshifted(x):
    return x.as_strided(x.shape, x.stride(), 0)


def vectorised(start, width=8):
    def kernel(x):
        result, whole = start(x), x.numel() // width * width
        result.view(-1)[:whole] = x.reshape(-1)[:whole] * 2
        return result

    return kernel


def in_numpy(allocate, done=lambda size: size // 4 * 4):
    def kernel(x):
        flat = x.numpy().ravel()
        result = allocate(flat)
        result[: done(flat.size)] = flat[: done(flat.size)] * 2
        return torch.from_numpy(result).view(x.shape)

    return kernel


def fill_whole_vectors(x, out):
    whole = x.numel() // 4 * 4
    out.numpy().flat[:whole] = x.numpy().flat[:whole] * 2


def last_vector_too_far(x, out):
    torch._check(out.is_contiguous())
    ctypes.memset(out.data_ptr(), 0, -(-x.numel() // 8) * 8 * out.element_size())
    out.copy_(x * 2)


def last_vector_in_storage(x, out):
    """The same, but never past the storage, so that it is safe to run without guard zones."""
    torch._check(out.is_contiguous())
    storage = torch.empty(0, dtype=out.dtype).set_(out.untyped_storage())
    storage[out.storage_offset() :][: -(-x.numel() // 8) * 8] = 0
    out.copy_(x * 2)


def view_too_far(x, out):
    out.as_strided((out.numel() + 1,), (1,)).zero_()
    out.copy_(x * 2)


def starts_early(x, out):
    if x.numel() % 8:
        ctypes.memset(out.data_ptr() - 1, 0, 1)
    out.copy_(x * 2)


def raises_on_empty(x):
    if not x.numel():
        raise RuntimeError("no data")
    return x * 2


def asserts_an_axis(x):
    assert x.ndim
    return x * 2


def reads_the_first(x):
    ctypes.c_int8.from_address(x.data_ptr()).value  # noqa: B018
    return x * 2


def promoted(a, b):
    return torch.empty_like(a + b)


def specialised(x):
    return x.new_empty([n if isinstance(n, int) else n + 1 for n in x.shape])


def wanting_gradients(example):
    return tuple(each.clone().requires_grad_() for each in example)


PLANTED = {
    "strides ignored": [
        (custom(UNARY, by_pointer), X),
        (custom(UNARY, lambda x: unstrided(x) * 2), X),
        (custom(UNARY, lambda x: (x.view(-1) * 2).view(x.shape)), X),
        (custom(UNARY, lambda x: torch.tensor(x.numpy().ravel("K")).view(x.shape)), X),
        (custom(BINARY, lambda a, b: a @ unstrided(b), lambda a, b: a @ b), MATRICES),
        (
            custom(OUT, lambda x, out: unstrided(out).copy_(x) is None or None, writes=["out"]),
            WITH_OUT,
        ),
        (custom("(Tensor[] xs) -> Tensor", lambda xs: xs[0] + unstrided(xs[1]), None), ([*PAIR],)),
        (lambda x: unstrided(x).exp(), (t(6, dtype=torch.bfloat16),)),
        (Layer(unstrided), X),
    ],
    "storage offset ignored": [
        (custom(UNARY, lambda x: unshifted(x) * 2, like), X),
        (defined("(Tensor x, Tensor? y=None) -> Tensor", lambda x, y: x + unshifted(y)), PAIR),
        (lambda x, *, k: unshifted(x) * k, (t(5), {"k": 3})),
    ],
    "wrong promotion": [
        (custom(BINARY, lambda a, b: (a + b).to(a.dtype), like), PAIR),
        (custom(BINARY, lambda a, b: torch.tensor(a.numpy() + b.numpy()), promoted), PAIR),
        (custom(UNARY, lambda x: x.float() * 2, None), X),
        (custom(UNARY, lambda x: x.exp().to(x.dtype), like), X),
        (lambda x: x.double().exp(), X),
    ],
    "NaN dropped": [
        (custom(UNARY, lambda x: torch.where(x > 0, x, torch.zeros_like(x)), like), X),
        (custom(UNARY, lambda x: x.nansum(), lambda x: x.new_empty(())), X),
        (lambda a, b: torch.fmax(a, b), PAIR),
    ],
    "crash on empty input": [
        (custom(UNARY, lambda x: x - x.max(), like), X),
        (custom(UNARY, raises_on_empty, like), X),
        (custom(UNARY, lambda x: x.sum() * (1 / x.numel()), None), X),
        (custom(BINARY, lambda a, b: (a.flatten()[0], a @ b)[1], None), MATRICES),
        (lambda x: x / x.abs().max(), X),
    ],
    "crash on rank 0": [
        (custom(UNARY, lambda x: (x.shape[-1], x * 2)[1], like), X),
        (custom(UNARY, lambda x: torch.from_numpy(x.numpy() * 2), like), X),
        (custom(UNARY, asserts_an_axis, like), X),
        (lambda x: x.sum() / max(len(x), 1), X),
    ],
    "tail skipped": [
        (custom(UNARY, vectorised(lambda x: x.new_zeros(x.shape))), X),
        (custom(UNARY, vectorised(dense, 16)), X),
        (custom(UNARY, in_numpy(lambda flat: np.empty_like(flat))), X),
        (custom(UNARY, in_numpy(lambda a: np.empty(a.size, a.dtype), lambda n: n - 1)), X),
        (custom(OUT, fill_whole_vectors, writes=["out"]), WITH_OUT),
        (custom("(Tensor(a!) x) -> ()", lambda x: fill_whole_vectors(x, x), writes=["x"]), X),
        (with_functional(lambda x, *, out: (fill_whole_vectors(x, out), out)[1]), X),
        (vectorised(dense), (t(8, dtype=torch.int32),)),
        (lambda x: x.flatten()[: x.numel() // 8 * 8].sum(), X),
    ],
    "write past out": [
        (custom(OUT, last_vector_in_storage, writes=["out"]), WITH_OUT),
        (custom(OUT, last_vector_too_far, writes=["out"]), WITH_OUT),
        (custom(OUT, view_too_far, writes=["out"]), WITH_OUT),
        (custom(OUT, starts_early, writes=["out"]), WITH_OUT),
        (custom(UNARY, lambda x: by_pointer(x, torch.Tensor.contiguous, extra=1)), X),
        (with_functional(lambda x, *, out: (last_vector_too_far(x, out), out)[1]), X),
        (lambda x, out: last_vector_too_far(x, out), WITH_OUT),
    ],
    "input mutated": [
        (custom(UNARY, lambda x: x.mul_(2).clone(), like), X),
        (custom(UNARY, lambda x: torch.tensor(np.nan_to_num(x.numpy(), copy=False)), None), X),
        (defined(BINARY, lambda a, b: a + b.unsqueeze_(0)[0]), PAIR),
        (Layer(torch.relu_), X),
    ],
    "undeclared alias": [
        (custom(UNARY, lambda x: x.contiguous()), X),
        (custom(SCALED, lambda x, k=2: x if k == 1 else x * k, None), X),
        (custom(UNARY, lambda x: torch.from_numpy(x.numpy().T), None), X),
        (defined("(Tensor x) -> (Tensor, Tensor)", lambda x: (x * 2, x.reshape(-1))), X),
        (lambda x: x.contiguous(), X),
    ],
    "Meta kernel disagrees": [
        (custom(UNARY, lambda x: x * 2, lambda x: x.new_empty(x.shape[::-1])), X),
        (custom(UNARY, lambda x: x * 2, lambda x: torch.empty(x.shape)), X),
        (custom(UNARY, lambda x: x * 2, lambda x: dense(x.mT).mT), X),
        (custom(UNARY, lambda x: x * 2, dense), (t(4, 8).t(),)),
        (custom(UNARY, lambda x: x * 2, lambda x: torch.empty_like(x, device="meta")), X),
        (custom(UNARY, lambda x: x * 2, lambda x: torch.tensor(x.numpy())), X),
        (custom(UNARY, lambda x: x * 2, specialised), X),
        (custom(UNARY, lambda x: x[x > 0], lambda x: x.new_empty(x.numel())), X),
        (custom(BINARY, lambda a, b: a + b, like), PAIR),
        (custom("(Tensor x, int dim) -> Tensor", torch.sum, lambda x, dim: x.sum(0)), (t(4, 4), 1)),
        (defined("(Tensor x) -> Tensor[]", lambda x: [x * 2, x * 3], lambda x: [like(x)]), X),
    ],
    "wrong gradient": [
        (custom(UNARY, lambda x: x * x * x, like, lambda g, x: g * 3 * x), wanting_gradients(X)),
        (custom(SCALED, lambda x, k=2: x * k, None, lambda g, x, k: (g * 2, None)), X),
        (custom(UNARY, lambda x: x * 2, like, lambda g, x: g.missing), X),
        (custom(BINARY, torch.mul, None, lambda g, a, b: (g * b, None)), wanting_gradients(PAIR)),
        (custom(UNARY, lambda x: x * 2, like, lambda g, x: unstrided(g) * 2), X),
        (function(torch.tanh, lambda g, x: g * (1 - x * x)), X),
        (defined(UNARY, lambda x: x * x.detach(), key="CompositeImplicitAutograd"), X),
    ],
    "dtype ignored": [
        (custom(UNARY, lambda x: by_pointer(x, torch.Tensor.contiguous, dtype=None)), X),
    ],
    "overloads disagree": [(with_functional(lambda x, *, out: out.copy_(x)), X)],
    "wrong at large sizes": [
        (lambda x: torch.cat([x.flatten()[:5000] * 2, x.flatten()[5000:]]).view(x.shape), X)
    ],
}
TWELVE = list(PLANTED)[:12]
# An input on which each of the twelve goes wrong, where its plain example does not show the fault.
AWKWARD = {
    "strides ignored": (t(8, 4).t(),),
    "storage offset ignored": (t(5, 8)[1:],),
    "wrong promotion": (t(4, 8), t(4, 8, dtype=torch.float64)),
    "NaN dropped": (torch.tensor([1.0, torch.nan]),),
    "crash on empty input": (t(0, 8),),
    "crash on rank 0": (t(),),
    "tail skipped": (t(3, 3),),
    "write past out": (t(3, 3), torch.zeros(16)[:9].view(3, 3)),
}


def contiguous_floats(x):
    assert x.is_contiguous()
    if x.dtype != torch.float32:
        raise RuntimeError("only float32")
    return by_pointer(x)


def positives(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def softmax(x):
    torch._check(x.is_floating_point())
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def weighted(xs, bias=None, *, weights=(1, 2)):
    total = xs[0] * weights[0] + xs[1] * weights[1]
    return total if bias is None else total + bias


def grown(x):
    result = x.new_empty(1).resize_(x.numel() + 100)
    return result.zero_()[: x.numel()].view(x.shape).copy_(x)


def correlated(x):
    torch._check(x.ndim > 0)
    spectrum = torch.fft.fft(x)
    return torch.fft.ifft(spectrum * spectrum.conj()).real.contiguous()


def column_major(a, b):
    torch._check(b.ndim == 2 and b.mT.is_contiguous() and not b.is_contiguous())
    return a @ b


def both(x):
    return x.sum(-1), x.argmax(-1)


LISTED = "(Tensor[] xs, Tensor? bias=None, *, int[] weights=[1, 2]) -> Tensor"
# Each with an example, and what its report has to mention.
RIGHT = {
    "ctypes": (custom(UNARY, contiguous_floats), X, {"storage offsets", "transposed tensors"}),
    "data-dependent": (custom(UNARY, lambda x: x[x > 0], positives), X, {"symbolic sizes"}),
    "softmax": (custom(UNARY, softmax, like), X, {"long axes"}),
    "lists": (defined(LISTED, weighted, weighted), ([*PAIR], t(8), {"weights": [3, 1]}), set()),
    "two results": (custom("(Tensor x) -> (Tensor, Tensor)", both, both), X, {"strides"}),
    "random": (custom(UNARY, lambda x: x * torch.rand_like(x), like), X, {"values"}),
    "adds to out": (
        custom(OUT, lambda x, out: out.add_(x) is None or None, writes=["out"]),
        PAIR,
        set(),
    ),
    "resizes": (custom(UNARY, grown), X, {"tails"}),
    "complex inside": (custom(UNARY, correlated, None), (t(6),), {"strides"}),
    "one layout": (column_major, (t(2, 3), t(4, 3).t()), {"writes and aliases"}),
    "float8": (lambda x: (x * 2).to(torch.float8_e4m3fn), X, {"strides"}),
    "Function": (function(torch.sin, lambda g, x: g * x.cos()), X, {"gradients"}),
    "*args": (
        lambda *xs, **options: {"sum": torch.add(*xs, **options)},
        (*PAIR, {"alpha": 2}),
        set(),
    ),
}
