"""A user's backend on PrivateUse1 that falls back to the CPU."""

import numpy as np
import pytest

import opkit as ok

aten = ok.ops.aten


class Bytes:
    """Memory that is no NumPy array, and that hands out only copies."""

    def allocate(self, nbytes):
        return bytearray(nbytes)

    def read(self, buffer):
        return np.frombuffer(buffer, np.uint8).copy()

    def write(self, buffer, data):
        buffer[: len(data)] = data.tobytes()


@pytest.fixture(params=[Bytes(), None], ids=["own memory", "host memory"], autouse=True)
def npu(request, lib):
    lib.device("npu", memory=request.param)
    lib.fallback(ok.cpu_fallback, "PrivateUse1")


def on_npu(data, **options):
    return ok.tensor(data, device="npu", **options)


def test_functional_calls_keep_the_cpus_layout():
    x = on_npu([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    y = x.t() * ok.tensor(2.0) + 1
    assert (y.device, y.strides, y.tolist()) == ("npu", (1, 3), [[3, 9], [5, 11], [7, 13]])
    assert aten.cat([x[0], x[1, :1]]).tolist() == [1, 2, 3, 4]


def test_factories():
    made = [aten.arange(3, device="npu"), aten.ones([2], out=ok.empty((0,), device="npu"))]
    assert [(x.device, x.tolist()) for x in made] == [("npu", [0, 1, 2]), ("npu", [1, 1])]
    assert aten.zeros([0, 2], device="npu").shape == (0, 2)


def test_in_place_through_a_view():
    x = on_npu([[1.0, 2.0], [3.0, 4.0]])
    column = x[:, 1]
    assert column.mul_(x[0, 0] * 10) is column
    assert (x.tolist(), x.storage.version) == ([[1, 20], [3, 40]], 1)


def test_out_is_resized_by_its_own_rule():
    x = on_npu([1.0, 2.0, 3.0])
    unbound = ok.empty((1, 1), device="npu")
    bound = ok.empty((4,), device="npu", dynamism="bound")
    for out in (unbound, bound):
        assert aten.neg(x, out=out) is out
        assert out.tolist() == [-1, -2, -3]
    with pytest.raises(ok.ShapeError, match="static"):
        aten.neg(x, out=x[:2])
    assert x.tolist() == [1, 2, 3]


def test_devices_do_not_mix():
    with pytest.raises(ok.DeviceError, match=r"aten::add\.Tensor: 'other' must be on 'npu'"):
        on_npu([1.0]) + ok.tensor([1.0])
    with pytest.raises(ok.DeviceError):
        ok.tensor(1.0).add_(on_npu(1.0))


def test_autograd_crosses_devices():
    def function(x, scale):
        y = (x.to("npu") @ x.to("npu").t()).tanh() * scale
        y[0].mul_(x[:, 0].to("npu"))
        return y

    x = ok.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], "float64", requires_grad=True)
    scale = ok.tensor(2.0, "float64", requires_grad=True)
    assert ok.gradcheck(function, [x, scale])
    weight = on_npu([1.0, 2.0], requires_grad=True)
    (weight * weight * scale).sum().backward()
    assert (weight.grad.device, weight.grad.tolist()) == ("npu", [4, 8])
    assert (scale.grad.device, scale.grad.item()) == ("cpu", 5)


def test_a_users_operators_with_lists_views_and_writes(lib):
    def split(x, counters):
        for counter in counters:
            counter.add_(1)
        return [x[:1], x[1:]], len(counters)

    op = lib.define("split(Tensor(a) x, Tensor(b!)[] counters) -> (Tensor(a)[], int)")
    lib.impl("split", split, "CPU")
    x, counters = on_npu([1.0, 2.0]), on_npu([0, 10])
    parts, count = op(x, list(counters))
    parts[1].fill_(7)
    assert (x.tolist(), counters.tolist(), count) == ([1, 7], [1, 11], 2)


def test_a_kernel_of_the_backend_outranks_the_fallback():
    with ok.Library("aten", "npu") as library:
        library.impl("neg", lambda x: x * -1, "PrivateUse1")
        x = on_npu([1.0])
        with ok.trace() as calls:
            assert (-x).tolist() == [-1]
    assert [(call.op, call.key) for call in calls if "Autograd" not in call.key] == [
        ("aten::neg", "PrivateUse1"),
        ("aten::mul.Tensor", "PrivateUse1"),
        ("aten::mul.Tensor", "CPU"),
    ]


def test_memory_without_its_methods_is_refused_at_once():
    with ok.Library("half_made") as lib:
        with pytest.raises(ok.ArgumentError, match="bytearray has no method 'allocate'"):
            lib.device("half_made", memory=bytearray(8))
        with pytest.raises(ok.DeviceError):
            ok.empty(1, device="half_made")
