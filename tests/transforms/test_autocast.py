"""Autocast, held to torch.autocast."""

import threading

import numpy as np
import pytest

import opkit as ok
from opkit.dispatch import registry
from opkit.transforms.autocast import POLICY_LISTS

aten = ok.ops.aten

CALLS = {
    "mm": lambda aten, a, b: aten.mm(a, b),
    "bmm": lambda aten, a, b: aten.bmm(a.unsqueeze(0), b.unsqueeze(0)),
    "addmm": lambda aten, a, b: aten.addmm(a, a, b),
    "matmul": lambda aten, a, b: a.unsqueeze(0) @ b,
    "cat": lambda aten, a, b: aten.cat([a, b]),
    "add": lambda aten, a, b: a + b,
    "exp": lambda aten, a, b: a.exp(),
    "pow": lambda aten, a, b: a**2,
    "sum": lambda aten, a, b: a.sum(),
    "sum with a dtype": lambda aten, a, b: a.sum([0], dtype=b.dtype),
    "prod": lambda aten, a, b: aten.prod(a),
    "prod along an axis": lambda aten, a, b: aten.prod(a, 0),
    "cumsum": lambda aten, a, b: aten.cumsum(a, 0),
    "layer norm": lambda aten, a, b: aten.native_layer_norm(a, a.shape, None, None, 0.1)[0],
    "softmax": lambda aten, a, b: aten._softmax(a @ b, 0, False),
    "out": lambda aten, a, b: aten.mm(a, a, out=a.clone()),
    "in place": lambda aten, a, b: aten.addmm_(a.clone(), a, a),
    "convolution": lambda aten, a, b: aten.convolution(
        a.unsqueeze(0), a.unsqueeze(2), None, [1], [0], [1], False, [0], 1
    ),
}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def pairs(narrow):
    return [("float32",) * 2, (narrow,) * 2, ("float32", narrow), ("float64",) * 2]


@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CALLS)
def test_cpu_results_are_pytorchs(torch, name, narrow):
    data = np.random.default_rng(0).normal(size=(2, 3, 3))
    for dtypes in pairs(narrow):
        ours = [ok.tensor(x, dtype) for x, dtype in zip(data, dtypes, strict=True)]
        theirs = [torch.from_dlpack(x) for x in ours]
        with ok.autocast("cpu", narrow):
            found = CALLS[name](aten, *ours)
        with torch.autocast("cpu", getattr(torch, narrow)):
            expected = CALLS[name](torch.ops.aten, *theirs)
        torch.testing.assert_close(torch.from_dlpack(found), expected)


@pytest.fixture
def gpu(lib):
    """A device with the CUDA key, whose operators run on the CPU."""
    lib.device("mock", "CUDA")
    with ok.Library("aten", "mock") as library:
        for op in [op for ops in registry.overloads.values() for op in ops]:
            if op.name.startswith("aten::") and op.table()["CPU"].source == "CPU":
                library.impl(op.name, ok.cpu_fallback, "CUDA", boxed=True)
        yield "mock"


@pytest.mark.parametrize("name", CALLS)
def test_cuda_dtypes_are_pytorchs(torch, gpu, name):
    from torch._subclasses.fake_tensor import FakeTensorMode

    for dtypes in pairs("float16"):
        with ok.autocast(gpu):
            found = CALLS[name](aten, *(aten.ones([3, 3], dtype=d, device=gpu) for d in dtypes))
        torch.set_autocast_enabled("cuda", True)  # torch.autocast declines without a GPU
        try:
            with FakeTensorMode():
                theirs = [torch.ones(3, 3, dtype=getattr(torch, d), device="cuda") for d in dtypes]
                expected = CALLS[name](torch.ops.aten, *theirs)
        finally:
            torch.set_autocast_enabled("cuda", False)
        assert name_of(found.dtype) == name_of(expected.dtype)


@pytest.mark.parametrize("key", ["AutocastCPU", "AutocastCUDA"])
def test_the_lists_name_the_operators_that_pytorchs_do(torch, key):
    theirs = set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
    ours = {f"aten::{name}" for k, _, names in POLICY_LISTS if k == key for name in names.split()}
    assert ours <= theirs
    assert {name for name in theirs if ok.find_op(name)} <= ours


def test_an_operator_that_is_defined_later_gets_its_policy():
    """The lists are registered on import, and the operators on first use."""
    on_cpu = [(p, names.split()) for key, p, names in POLICY_LISTS if key == "AutocastCPU"]
    (policy,) = (p for p, names in on_cpu if "prod" in names)
    x = ok.tensor([2.0, 3.0], "bfloat16")
    with ok.Library("later") as library, ok.autocast():
        library.impl("prod", policy, "AutocastCPU", boxed=True)
        op = library.op("prod(Tensor self) -> Tensor", lambda x: x[0] * x[1])
        assert op(x).dtype == aten.prod(x).dtype == np.float32


def test_gradients_flow_back_through_the_casts(torch):
    def gradients(system):
        data = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
        x, w1, w2 = (system.tensor(array).requires_grad_() for array in data)
        with system.autocast("cpu"):
            loss = ((x @ w1).relu() @ w2 * x).sum()
        loss.backward()
        return [torch.from_dlpack(leaf.grad) for leaf in (x, w1, w2)]

    torch.testing.assert_close(gradients(ok), gradients(torch))


def product_dtype(device="cpu"):
    x = aten.ones([1, 1], device=device)
    return (x @ x).dtype.name


def test_nesting_exceptions_and_decorating():
    with pytest.raises(KeyError), ok.autocast(dtype="half"):
        with ok.autocast(enabled=False):
            assert product_dtype() == "float32"
            with ok.autocast():
                assert product_dtype() == "float16"
        assert ok.autocast(dtype="bfloat16")(product_dtype)() == "bfloat16"
        assert product_dtype() == "float16"
        raise KeyError
    assert product_dtype() == "float32"
    region = ok.autocast()
    with region, region:
        assert product_dtype() == "bfloat16"
    assert (region(product_dtype)(), product_dtype()) == ("bfloat16", "float32")


def test_other_threads_devices_and_integers_are_left_alone(gpu):
    found = []
    with ok.autocast():
        thread = threading.Thread(target=lambda: found.append(product_dtype()))
        thread.start()
        thread.join()
        found += [product_dtype("meta"), product_dtype(gpu)]
        assert (ok.tensor([[1]]) @ ok.tensor([[2]])).dtype == np.int64
    with ok.autocast("cuda"):
        found.append(product_dtype())
    assert found == ["float32"] * 4


def test_a_mode_sees_the_casts_once():
    x = aten.ones([1, 1])
    with ok.autocast(), ok.LoggingMode() as log:
        x @ x.t()
    assert [line.partition("(")[0] for line in log.lines] == [
        "aten::t",
        "aten::_to_copy",
        "aten::_to_copy",
        "aten::mm",
    ]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "float32"}, ok.DTypeError),
        ({"device": "gpu"}, ok.DeviceError),
        ({"device": "meta"}, ok.UnsupportedError),
        ({"enabled": "no"}, ok.ArgumentError),
    ],
)
def test_mistakes(options, error):
    with pytest.raises(error):
        ok.autocast(**options)
