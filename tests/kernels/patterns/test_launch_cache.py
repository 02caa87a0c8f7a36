"""A call that is repeated finds its launches in the cache, and acts as the first one did."""

import numpy as np
import pytest

import opkit as ok
from opkit.kernels import PROMOTE, general
from opkit.kernels.patterns.definition import cache
from opkit.testing import assert_equal, expect_failure

aten = ok.ops.aten
SCALE = """
void scale(ok::Range items, const float* x, float* out, float k) {
  for (auto i = items.begin; i < items.end; ++i) out[i] = x[i] * k;
}
"""


@pytest.fixture(autouse=True, params=["portable", "optimized"])
def library(request):
    with ok.kernel_library(request.param):
        yield request.param


def heated(op, *args, **kwargs):
    op(*args, **kwargs)
    entries = len(cache)
    op(*args, **kwargs)
    assert 0 < entries == len(cache)
    return op


def ramp(count=6, dtype="float32"):
    return ok.tensor(np.arange(count), dtype)


def test_other_tensors_numbers_and_offsets_are_used():
    add = heated(aten.add.out, ramp(), 1.5, out=ok.empty(6))
    wide, out = ramp(9), ok.tensor([-1.0] * 9)
    assert add(wide[3:], 0.25, out=out[1:7]).tolist() == [3.25, 4.25, 5.25, 6.25, 7.25, 8.25]
    assert out.tolist()[::7] == [-1, -1]
    assert add(ramp(), 2.0, alpha=3, out=ok.empty(6)).tolist() == [6, 7, 8, 9, 10, 11]
    assert add(ramp(), other=2.0, out=ok.empty(0)).tolist() == [2, 3, 4, 5, 6, 7]


def test_each_new_result_has_memory_of_its_own():
    x = ramp()
    first, second = heated(aten.abs.default, x)(x), aten.abs(x)
    first.numpy()[:] = 9
    assert_equal(second, x)
    assert x.tolist()[0] == 0 and first.dynamism == "unbound"


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((2**70,), {}, "64 bits"),
        (("1",), {}, "must be Tensor"),
        ((), {}, "missing"),
        ((1, 1), {}, "positional"),
        ((1,), {"beta": 1}, "no argument"),
        ((1,), {"alpha": 1.0}, "must be an int"),
        ((1,), {"alpha": True}, "found a bool"),
    ],
)
def test_bad_arguments_are_still_refused(args, kwargs, cause):
    x, out = ramp(dtype="int64"), ok.empty(6, "int64")
    add = heated(aten.add.out, x, 1, out=out)
    with expect_failure(match=cause):
        add(x, *args, **kwargs, out=out)


def test_overlap_and_read_only_memory_are_still_seen():
    memory = np.arange(7, dtype=np.float32)
    neg = heated(aten.neg.out, ramp(), out=ok.empty(6))
    neg(ok.from_numpy(memory[:6]), out=ok.from_numpy(memory[1:]))
    assert memory.tolist() == [0, 0, -1, -2, -3, -4, -5]
    memory.flags.writeable = False
    with expect_failure(match="read-only"):
        neg(ramp(), out=ok.from_numpy(memory[1:]))


def test_a_storage_that_has_moved_is_followed():
    base = ramp()
    view, out = base[:], ok.empty(6)
    neg = heated(aten.neg.out, view, out=out)
    aten.neg.out(ramp(5000), out=base)
    assert neg(view, out=out).tolist() == [0, 1, 2, 3, 4, 5]


def test_writes_are_counted_and_gradients_recorded():
    y = ramp()
    heated(aten.neg_.default, y)
    x = ok.tensor([1.0] * 6, requires_grad=True)
    z = heated(aten.mul.Tensor, y, y)(x, y).sum()
    assert z.grad_fn is not None
    aten.neg_(y)
    with pytest.raises(ok.AutogradError):
        z.backward()


def test_traces_modes_devices_and_libraries_still_count(library):
    x = ramp()
    exp = heated(aten.exp.default, x)
    with ok.trace() as calls:
        exp(x)
    assert f"CPU [{library}]" in str(calls)
    seen = []

    class Watch(ok.DispatchMode):
        def dispatch(self, op, args, kwargs):
            seen.append(op)
            return op(*args, **kwargs)

    with Watch():
        exp(x)
    assert seen == [exp] and exp(x.to("meta")).device == "meta"
    with ok.kernel_library("auto"):
        assert ok.explain(exp, x).library == "portable"


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU", "ADInplaceOrView", "BackendSelect"])
def test_an_override_is_called_every_time(key):
    x, count = ramp(), []
    exp = heated(aten.exp.default, x)
    builtin = exp.table()["CPU"].kernel.function

    def counting(op, keys, stack):
        count.append(1)
        return builtin(op, keys, stack)

    with ok.Library("aten", "override") as lib:
        lib.impl("exp", counting, key, boxed=True)
        for _ in range(100):
            exp(x)
    assert len(count) == 100


def test_a_handwritten_kernel_is_specialized_again_for_a_zero_of_the_other_sign(lib, library):
    kernel = ok.cpu.Kernel(SCALE, "scale")

    def fit(x, k, out):
        return kernel.fit(x.numel, x, out, k) if x.is_contiguous else None

    general(lib, "f(Tensor x, float k) -> Tensor", PROMOTE, lambda x: x.lens, optimized=fit)(
        lambda x, k: x * k
    )
    f, x = ok.ops.demo.f, ramp()
    for _ in range(3):
        assert not np.signbit(f(x, 0.0).numpy()).any()
    assert np.signbit(f(x, -0.0).numpy()).all()
    assert ok.explain(f, x, 2.0).library == library
    assert ok.explain(f, x[::2], 2.0).library == "portable"
    for _ in range(3):  # `out` is the input, strided, or too small
        assert f.out(y := ramp(), 2.0, out=y).tolist() == [0, 2, 4, 6, 8, 10]
        assert f.out(x, 2.0, out=ok.empty(12)[::2]).tolist() == [0, 2, 4, 6, 8, 10]
        assert f.out(x, 2.0, out=ok.empty(0)).tolist() == [0, 2, 4, 6, 8, 10]
