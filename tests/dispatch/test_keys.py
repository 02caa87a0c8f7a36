"""Which key a call lands on: from its arguments, its thread, fallthroughs and redispatches."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import opkit as ok
from opkit.core.keys import KEY_BITS

CPU, META = ok.empty(1), ok.empty(1, device="meta")
EXPLICIT = "CompositeExplicitAutograd"


def naming(library, schema, *keys):
    """An operator whose kernel on each key returns that key."""
    op = library.define(f"f({schema}) -> str")
    for key in keys:
        library.impl("f", lambda *_, key=key: key, key)
    return op


@pytest.fixture
def torch_lib(torch):
    library = torch.library.Library("demo", "FRAGMENT")
    yield library
    library._destroy()


@pytest.fixture
def devices(lib):
    lib.device("card", "CUDA")
    lib.device("npu")
    names = {"CPU": "cpu", "CUDA": "card", "PrivateUse1": "npu", "Meta": "meta"}
    return {key: ok.empty(1, device=name) for key, name in names.items()}


def test_priorities_are_pytorchs(torch):
    def theirs(key):
        return torch.DispatchKeySet(getattr(torch.DispatchKey, key))

    keys = [key for key in KEY_BITS if key not in ("Undefined", "FPGA")]  # Python lacks FPGA
    for a, b in itertools.combinations(keys, 2):
        highest = (theirs(a) | theirs(b)).highestPriorityTypeId().name
        assert ok.KeySet.of(a, b).reachable()[0] == highest


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tensor_carries_pytorchs_keys(torch, device):
    theirs = str(torch._C._dispatch_keys(torch.empty(1, device=device)))
    assert set(ok.empty(1, device=device).keys) == set(theirs[15:-1].split(", "))


def test_the_highest_backend_wins_and_mixing_is_no_error(lib, devices):
    op = naming(lib, "Tensor a, Tensor b", *devices)
    for a, b in itertools.product(devices, repeat=2):
        assert op(devices[a], devices[b]) == max(a, b, key=list(devices).index)


@pytest.mark.parametrize(
    ("type_", "wrap", "brings"),
    [
        ("Tensor", lambda x: x, True),
        ("Tensor?", lambda x: x, True),
        ("Tensor?", lambda x: None, False),
        ("Tensor[]", lambda x: [x], True),
        ("Tensor[]", lambda x: [], False),
        ("Tensor?[]", lambda x: [None, x], True),
        ("Tensor[]?", lambda x: [x], False),
        ("Tensor[][]", lambda x: [[x]], False),
        ("Dict(int, Tensor)", lambda x: {1: x}, False),
        ("Any", lambda x: x, False),
    ],
)
def test_which_arguments_bring_keys(lib, torch, torch_lib, type_, wrap, brings):
    op = naming(lib, f"{type_} x", "CPU", EXPLICIT)
    naming(torch_lib, f"{type_} x", "CPU", EXPLICIT)
    assert op(wrap(CPU)) == torch.ops.demo.f(wrap(torch.ones(1))) == ("CPU" if brings else EXPLICIT)


MASKS = [
    ((), ()),
    ((), ("AutogradCPU",)),
    ((), ("AutogradCUDA",)),
    ((), ("AutogradCPU", "ADInplaceOrView")),
    ((), ("AutogradCPU", "ADInplaceOrView", "BackendSelect")),
    ((), ("AutogradCPU", "ADInplaceOrView", "BackendSelect", "CPU")),
    (("Meta",), ()),
    (("Meta",), ("AutogradCPU", "ADInplaceOrView", "BackendSelect")),
    (("AutocastCPU",), ()),
    (("AutogradCPU",), ("AutogradCPU",)),
]


@pytest.mark.parametrize(("included", "excluded"), MASKS)
@pytest.mark.parametrize("skipped", [None, "AutogradCPU", "ADInplaceOrView", "CPU"])
def test_the_thread_and_fallthroughs_act_as_in_pytorch(
    lib, torch, torch_lib, included, excluded, skipped
):
    keys = ["CPU", "Meta", "BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutogradMeta"]
    keys = [key for key in (*keys, "AutocastCPU", EXPLICIT) if key != skipped]
    op = naming(lib, "Tensor x", *keys)
    naming(torch_lib, "Tensor x", *keys)
    if skipped:
        lib.impl("f", ok.fallthrough, skipped)
        torch_lib.impl("f", torch.library.fallthrough_kernel, skipped)
    x = torch.ones(1)
    with contextlib.ExitStack() as guards:
        for key in included:
            guards.enter_context(torch._C._IncludeDispatchKeyGuard(getattr(torch.DispatchKey, key)))
        for key in excluded:
            key_set = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
            guards.enter_context(torch._C._ExcludeDispatchKeyGuard(key_set))
        theirs = torch.ops.demo.f(x)
    with ok.include_keys(*included), ok.exclude_keys(*excluded):
        assert op(CPU) == theirs


def test_guards_nest_survive_errors_and_stay_on_their_thread(lib):
    op = naming(lib, "Tensor x", "CPU", "Meta", "AutogradCPU")
    with contextlib.suppress(KeyError), ok.exclude_keys("Autograd"), ok.include_keys("Meta"):
        with ok.exclude_keys("Autograd"), ok.include_keys("Meta"):
            pass
        with ThreadPoolExecutor() as pool:
            seen = op(CPU), pool.submit(op, CPU).result()
        raise KeyError
    assert (*seen, op(CPU)) == ("Meta", "AutogradCPU", "AutogradCPU")


def test_autograd_runs_without_any_gradient_and_redispatches_down(lib):
    ran = []

    def passing(key):
        def kernel(op, keys, stack):
            ran.append((key, list(keys)))
            return op.redispatch(keys.below(key), stack)

        return kernel

    op = naming(lib, "Tensor x", "CPU")
    for key in ("Autograd", "ADInplaceOrView"):
        lib.impl("f", passing(key), key, boxed=True)
    assert op(CPU) == "CPU"
    assert ran == [
        ("Autograd", ["AutogradCPU", "ADInplaceOrView", "BackendSelect", "CPU"]),
        ("ADInplaceOrView", ["ADInplaceOrView", "BackendSelect", "CPU"]),
    ]


def test_without_tensors_a_backend_kernel_is_found_only_through_backend_select(lib):
    op = naming(lib, "Device device", "CPU", "Meta")
    with pytest.raises(ok.UnsupportedError, match="no tensor brings a backend"):
        op("cpu")

    def select(op, keys, stack):
        return op.redispatch(ok.KeySet.of({"cpu": "CPU", "meta": "Meta"}[stack[0]]), stack)

    selector = lib.impl("f", select, "BackendSelect", boxed=True)
    assert (op("cpu"), op("meta")) == ("CPU", "Meta")
    selector.remove()
    lib.impl("f", lambda device: "catch-all")
    assert op("cpu") == "catch-all"


def test_a_backend_of_ones_own_has_its_own_fallback(lib):
    def on_cpu(op, keys, stack):
        ran.append(op.name)
        moved = [ok.tensor(v.numpy()) if isinstance(v, ok.Tensor) else v for v in stack]
        return ok.tensor(op.call_boxed(moved)[0], device="npu")

    ran = []
    lib.device("npu")
    x = ok.tensor([1.0, 2.0], device="npu")
    fallback = lib.fallback(on_cpu, "PrivateUse1")
    result = ok.ops.aten.add(x, x)
    assert (result.device, result.tolist(), ran) == ("npu", [2, 4], ["aten::add.Tensor"])
    assert naming(lib, "Tensor x", "CompositeImplicitAutograd")(x) == "CompositeImplicitAutograd"
    fallback.remove()
    with pytest.raises(ok.UnsupportedError, match="needs a kernel for PrivateUse1"):
        ok.ops.aten.add(x, x)


def test_a_fallback_may_be_a_fallthrough(lib):
    lib.device("board", "FPGA")
    op, board = naming(lib, "Tensor a, Tensor b", "CPU"), ok.empty(1, device="board")
    lib.fallback(ok.fallthrough, "FPGA")
    assert op(CPU, board) == "CPU"


def test_a_missing_kernel_says_what_to_do_in_five_lines(lib):
    op = naming(lib, "Tensor x", "CUDA")
    with pytest.raises(NotImplementedError) as caught:
        op(CPU)
    problem, _, example = str(caught.value).splitlines()
    assert "demo::f needs a kernel for CPU" in problem
    assert "has kernels for CUDA" in problem
    assert caught.value.code == ok.ErrorCode.OperatorMissing
    exec(example.strip(), {"ok": ok, "kernel": lambda x: "mended"})
    try:
        assert op(CPU) == "mended"
    finally:
        ok.Library("demo", "f on CPU").close()


def test_other_ways_to_miss(lib):
    op = lib.define("f(Tensor x) -> str")
    with pytest.raises(ok.UnsupportedError, match="no kernel at all"):
        op(CPU)
    with pytest.raises(ok.UnsupportedError, match="a Meta kernel"):
        op(META)
    lib.impl("f", ok.fallthrough, "CPU")
    with pytest.raises(ok.UnsupportedError, match="its backend is masked"):
        op(CPU)


def test_bad_keys_are_refused(lib):
    with pytest.raises(ok.InvalidValueError, match="Did you mean 'CPU'"), ok.exclude_keys("cpu"):
        pass
    with pytest.raises(ok.InvalidValueError, match="Did you mean 'CUDA'"):
        lib.impl("f", print, "cuda")
    with pytest.raises(ok.InvalidValueError, match="AutogradCPU"):
        lib.fallback(print, "Autograd")
    op = naming(lib, "Tensor x", "CPU")
    for context in (contextlib.nullcontext(), ok.trace()):
        with context, pytest.raises(ok.ArgumentError, match="takes a KeySet"):
            op.redispatch("CPU", [CPU])
