"""The explorer of dispatch, against registering the same kernels for real."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ipywidgets import Checkbox

import opkit as ok
from opkit import viz
from opkit.dispatch.local import local

aten = ok.ops.aten
KERNELS = ["CPU", "CUDA", "Meta", "AutogradCPU", "Autograd"]
KERNELS += ["CompositeImplicitAutograd", "CompositeExplicitAutograd"]


def path(explorer):
    return re.findall(r"^\d+\. (\w+): ", repr(explorer), re.MULTILINE)


def kernel_on(key):
    def kernel(op, keys, stack):
        return op.redispatch(keys.below("Autograd"), stack) if key.startswith("Auto") else stack[0]

    return kernel


@given(st.sets(st.sampled_from(KERNELS)), st.sampled_from(["cpu", "sim", "meta"]), st.booleans())
def test_the_path_is_what_runs_once_those_kernels_are_registered(kernels, device, autograd):
    with ok.Library("demo", "test") as lib:
        op, x = lib.define("f(Tensor x) -> Tensor"), ok.tensor([1.0])
        explorer = viz.explore(op, x)
        explorer.set(kernels=kernels, device=device, keys={"Autograd": autograd})
        shown, moved = path(explorer), x.to(device)
        assert op.kernels == []
        for key in kernels:
            lib.impl("f", kernel_on(key), key, boxed=True)
        keys = contextlib.nullcontext() if autograd else ok.exclude_keys("Autograd")
        with keys, ok.trace() as calls:
            try:
                op(moved)
            except ok.UnsupportedError:
                assert "refused: demo::f needs a kernel" in repr(explorer)
            else:
                assert "refused" not in repr(explorer)
        assert shown == [call.key for call in calls if call.op == "demo::f"]


def test_only_the_rows_that_change_are_starred(lib):
    op = lib.op("f(Tensor x) -> Tensor", lambda x: x)
    explorer = viz.explore(op).set(kernels={"CPU": True})
    assert list(explorer.settings) == ["kernels"]
    assert re.findall(r"^\* ([A-Z]\w+)", repr(explorer), re.MULTILINE) == ["AutogradCPU", "CPU"]
    lib.close()
    assert "*" not in repr(explorer.set(kernels={"CPU": False}))


def test_no_two_boxes_have_one_label():
    def labels(widget):
        own = [widget.description] if isinstance(widget, Checkbox) else []
        return own + [text for child in getattr(widget, "children", ()) for text in labels(child)]

    found = labels(viz.explore(aten.t, ok.empty((2, 2))).widget)
    assert {"on Autograd", "use Autograd", "on ADInplaceOrView"} <= set(found)
    assert len(set(found)) == len(found)


def test_a_caption_speaks_only_of_its_own_row(lib):
    """Beside a catch-all, the Autograd alias gets just the rows of backends that have a kernel."""
    op = lib.op("f(Tensor x) -> Tensor", lambda x: x)
    explorer = viz.explore(op, ok.empty(1)).set(kernels={"CPU": True, "Autograd": True})
    assert "1. AutogradCPU: nothing else serves it, so the kernel registered on" in repr(explorer)
    assert "1. AutogradCUDA: CompositeImplicitAutograd serves" in repr(explorer.set(device="sim"))


def test_the_registry_the_thread_and_the_arguments_are_left_alone():
    op, out = aten.exp.out, ok.empty(0)
    state = local.state
    before = repr(op.table()), state.included, state.allowed, out.descriptor, out.storage.version
    explorer = viz.explore(aten.exp, ok.tensor([1.0, 2.0]), out=out)
    for device in ("as given", "meta", "sim"):
        assert path(explorer.set(device=device, keys=["Python", "Autocast"]))[0] == "Python"
    assert "has no kernel at all" in repr(explorer.set(kernels=[], device="cpu"))
    after = repr(op.table()), state.included, state.allowed, out.descriptor, out.storage.version
    assert after == before


def test_it_keeps_the_keys_of_the_block_and_the_thread_that_made_it():
    x = ok.empty((2, 2))
    with ok.autocast():
        explorer = viz.explore(aten.mm, x, x)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(path, explorer).result() == ["AutocastCPU", "AutogradCPU", "CPU"]
    assert path(explorer.set(keys={"Autocast": False, "Autograd": False})) == ["CPU"]


@pytest.mark.parametrize(
    ("op", "arguments", "keys"),
    [
        (aten.full, ((2,), 1.0), ["BackendSelect", "CUDA"]),
        (aten.cat, ([ok.empty(1), ok.empty(2)],), ["AutogradCUDA", "CUDA"]),
        (aten.add, (ok.empty((10**9, 10**9), device="meta"), 1), ["AutogradCUDA", "CUDA"]),
    ],
)
def test_the_device_reaches_factories_lists_and_tensors_too_large_to_make(op, arguments, keys):
    assert path(viz.explore(op, *arguments).set(device="sim")) == keys


def test_a_name_with_no_plain_overload_needs_a_call():
    assert repr(viz.explore(aten.exp)).startswith("aten::exp\n")
    with pytest.raises(ok.ArgumentError, match=r"has the overloads .*\nName one"):
        viz.explore(aten.add)
