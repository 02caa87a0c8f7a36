"""`explain` foretells what `trace` then sees, and both have a text and a plain-data form."""

import gc
import inspect
import itertools
import json
import weakref

import pytest

import opkit as ok

aten = ok.ops.aten


def ones(*shape, dtype="float32", device="cpu"):
    return aten.full(shape, 1, dtype=dtype, device=device)


def chain(calls):
    """The first call and its redispatches, without the fresh calls that kernels make."""
    found = calls[:1]
    for call in calls[1:]:
        if call.redispatched and call.depth == found[-1].depth + 1 and call.op == found[0].op:
            found.append(call)
    return found


def check_against_trace(op, *args, **kwargs):
    with ok.trace() as calls:
        told = ok.explain(op, *args, **kwargs)
        assert calls == []
        try:
            op(*args, **kwargs)
            error = None
        except ok.OpkitError as raised:
            error = str(raised)
    seen = chain(calls)
    assert (told.op, told.call) == (seen[0].op, seen[0].arguments)
    assert told.path == [call.entry for call in seen]
    assert told.error == error
    if error is None:
        assert told.library == seen[-1].library
    assert not set(told.masked) & {entry.key for entry in told.path[:1]}
    json.dumps([told.to_dict(), calls.to_dict()])
    return told


CALLS = {
    "unary": lambda x: (aten.exp, [x], {}),
    "overload": lambda x: (aten.exp.default, [x], {}),
    "out": lambda x: (aten.exp, [x], {"out": ok.empty(0, device=x.device)}),
    "in place": lambda x: (aten.add_, [x, 1], {}),
    "promotion": lambda x: (aten.mul, [x, ok.tensor(2, "int8")], {}),
    "keyword": lambda x: (aten.add, [x, x], {"alpha": 2}),
    "reduction": lambda x: (aten.sum, [x, [0]], {}),
    "view": lambda x: (aten.permute, [x, [1, 0]], {}),
    "composite": lambda x: (aten.reshape, [x, [6]], {}),
    "matrix": lambda x: (aten.mm, [x, x.t()], {}),
    "copy": lambda x: (aten._to_copy, [x], {"device": "meta"}),
    "factory": lambda x: (aten.full, [[2], 1.0], {"device": x.device}),
    "factory by default": lambda x: (aten.full, [[2], 1], {}),
    "bad shapes": lambda x: (aten.add, [x, x.t()], {}),
    "bad view": lambda x: (aten.permute, [x, [0, 0]], {}),
    "bad out": lambda x: (aten.exp, [x], {"out": ok.empty(1, device=x.device, dynamism="static")}),
    "mixed devices": lambda x: (aten.add, [x, ones(2, 3)], {}),
}


@pytest.mark.parametrize("excluded", [(), ("Autograd",), ("Autograd", "ADInplaceOrView")])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_built_in_operators(make, device, excluded):
    op, args, kwargs = make(ones(2, 3, device=device))
    with ok.exclude_keys(*excluded):
        check_against_trace(op, *args, **kwargs)


def test_the_kernel_library(library):
    told = check_against_trace(aten.exp, ones(3))
    assert told.library in (library, "portable")  # portable where there is no compiler
    assert told.library_why


def test_under_autocast_the_arguments_own_dtypes_decide_nothing():
    a, b = ones(2, 2), ones(2, 2, dtype="bfloat16")
    assert check_against_trace(aten.mm, a, b).error
    with ok.autocast():
        told = check_against_trace(aten.mm, a, a)
        assert check_against_trace(aten.exp, a).masked["AutocastCPU"].endswith("fallthrough")
        assert ok.explain(aten.mm, a, b).error is None
        assert aten.mm(a, b).dtype == b.dtype
    assert told.winner.key == "AutocastCPU"
    assert told.dtype_why == (
        "AutocastCPU passes on (bfloat16[2, 2], bfloat16[2, 2]); "
        "tensors with dimensions give bfloat16"
    )


def test_an_autocast_kernel_of_a_users_leaves_the_dtype_open():
    def passes_on(op, keys, stack):
        return op.redispatch(keys.below("AutocastCPU"), stack)

    with ok.Library("aten", "test") as library, ok.autocast():
        library.impl("exp", passes_on, "AutocastCPU", boxed=True)
        assert ok.explain(aten.exp, ones(2)).dtype_why.endswith("may cast the arguments first")


def test_an_override_is_not_explained_by_the_definition_that_it_hides():
    with ok.Library("aten", "test") as library:
        library.impl("exp", lambda x: x, "CPU")
        told = check_against_trace(aten.exp, ones(3))
    assert (told.path[-1].kernel.site.file, told.library, told.dtype_why) == (__file__, None, None)


def passing_from(key):
    return lambda op, keys, stack: op.redispatch(keys.below(key), stack)


def test_every_mix_of_plain_passing_and_fallthrough_kernels():
    def ending(x):
        return 1

    choices = {
        "Autograd": [None, ending, ok.fallthrough, passing_from("Autograd")],
        "ADInplaceOrView": [None, ending, passing_from("ADInplaceOrView")],
        "BackendSelect": [None, ending],
        "CPU": [None, ending, ok.fallthrough],
        "CompositeImplicitAutograd": [None, ending, ok.fallthrough],
        "CompositeExplicitAutograd": [None, ending],
    }
    arguments = [ok.empty(1), ok.empty(1, device="meta"), None]
    for kernels in itertools.product(*choices.values()):
        with ok.Library("demo") as library:
            op = library.define("f(Tensor? x) -> int")
            for key, kernel in zip(choices, kernels, strict=True):
                if kernel is not None:
                    library.impl("f", kernel, key, boxed=kernel is not ending)
            for x in arguments:
                check_against_trace(op, x)


def test_other_backends_and_ambiguity(lib):
    lib.device("npu")
    lib.device("board", "FPGA")
    op = lib.define("f(Tensor x) -> int")
    npu, board = ok.empty(1, device="npu"), ok.empty(1, device="board")
    assert "needs a kernel for PrivateUse1" in check_against_trace(op, npu).error
    lib.fallback(lambda op, keys, stack: 1, "PrivateUse1")
    assert check_against_trace(op, npu).path[-1].source == "fallback"
    lib.impl("f", lambda x: 1)
    lib.impl("f", lambda x: 1, "FPGA")
    assert "ambiguous" in check_against_trace(op, board).error


def test_where_a_users_backend_select_goes_is_not_guessed(lib):
    op = lib.define("f() -> int")
    lib.impl("f", lambda op, keys, stack: 1, "BackendSelect", boxed=True)
    assert [entry.key for entry in check_against_trace(op).path] == ["BackendSelect"]


def test_the_text_and_the_data_of_an_explanation(lib):
    def on_meta(a, others):
        raise AssertionError("explain runs nothing")

    op = lib.define("f(Tensor a, Tensor[] others) -> ()")
    lib.impl("f", on_meta, "Meta")
    with ok.exclude_keys("Autograd"):
        told = ok.explain(op, ok.empty(2), [ok.empty(3, "int8", "meta")])
    line = on_meta.__code__.co_firstlineno
    assert repr(told).splitlines() == [
        "demo::f(float32[2], [int8[3]@meta])",
        "  keys     a brings {AutocastCPU, AutogradCPU, ADInplaceOrView, CPU}",
        "           others brings {AutogradMeta, ADInplaceOrView, Meta}",
        "           (thread) brings {ADInplaceOrView, BackendSelect}",
        "  masked   AutocastCPU: excluded on this thread, as it is outside autocast",
        "           AutogradMeta: excluded on this thread",
        "           AutogradCPU: excluded on this thread",
        "           ADInplaceOrView: its table entry is a fallthrough",
        "           BackendSelect: its table entry is a fallthrough",
        "           CPU: another argument's backend is higher",
        "  winner   Meta: registered on Meta itself",
        f"             runs {on_meta.__qualname__} ({__file__}:{line})",
    ]
    data = json.loads(json.dumps(told.to_dict()))
    assert data["brought"]["others"] == ["AutogradMeta", "ADInplaceOrView", "Meta"]
    assert data["path"] == [op.table().to_dict()["Meta"]]
    assert (data["path"][0]["file"], data["path"][0]["line"]) == (__file__, line)


def test_it_says_how_the_dtype_was_chosen_and_writes_nothing():
    x = ones(2, dtype="int32")
    assert "float32" in ok.explain(aten.mul, x, 2.5).dtype_why
    out = ok.empty(0)
    ok.explain(aten.exp, x, out=out)
    ok.explain(aten.add_, x, 1)
    assert (out.shape, out.storage.version, x.tolist()) == ((0,), 0, [1, 1])


def test_what_cannot_be_explained():
    with pytest.raises(ok.ArgumentError, match="expected an operator"):
        ok.explain(len, ones(1))
    with pytest.raises(ok.ArgumentError, match="'self' must be Tensor"):
        ok.explain(aten.exp, "x")


def test_the_text_of_a_table(lib):
    op = lib.op("f(Tensor x) -> ()", print)
    lib.impl("f", ok.fallthrough, "CUDA")
    name, header, *rows = repr(op.table()).splitlines()
    assert (name, header.split()) == ("demo::f", ["key", "source", "rule", "kernel"])
    by_key = {row.split()[0]: " ".join(row.split()[1:]) for row in rows}
    assert list(by_key) == list(op.table())
    assert by_key["CUDA"] == "CUDA kernel fallthrough"
    assert by_key["CPU"].startswith(f"CompositeImplicitAutograd math kernel print ({__file__}:")
    assert by_key["AutocastPrivateUse1"] == "- missing -"


def test_a_trace_shows_nested_calls_redispatches_and_errors(lib):
    inner = lib.define('inner(Tensor x, *, int n=1, str s="a") -> Tensor')
    lib.impl("inner", lambda x, n, s: [x][n - 1], "CPU")
    lib.impl("inner", passing_from("Autograd"), "Autograd", boxed=True)
    outer = lib.op("outer(Tensor x) -> Tensor", lambda x: inner(inner(x, s="b"), n=2))
    x = ok.empty(2)
    with pytest.raises(IndexError), ok.trace() as calls:
        outer(x)
    inner(x)
    assert repr(calls).splitlines() == [
        "demo::outer(float32[2]) -> raised IndexError  on AutogradCPU [CompositeImplicitAutograd]",
        "  demo::inner(float32[2], s='b') -> float32[2]  on AutogradCPU [Autograd]",
        "    redispatch to CPU",
        "  demo::inner(float32[2], n=2) -> raised IndexError  on AutogradCPU [Autograd]",
        "    redispatch to CPU",
    ]
    assert [call["depth"] for call in calls.to_dict()["calls"]] == [0, 1, 2, 1, 2]


def test_traces_nest_stay_short_and_keep_nothing_alive(lib):
    op = lib.op("f(Any x) -> ()", lambda x: None)
    x = ok.empty(1)
    alive = weakref.ref(x)
    with ok.trace() as outer:
        op(x)
        with ok.trace() as inner:
            op(lambda: None)
        for _ in range(100):
            op("long" * 1000)
    del x
    gc.collect()
    assert (len(outer), len(inner), inner[0].arguments, alive()) == (102, 1, "function", None)
    assert repr(outer).endswith("... and 42 more")
    assert len(repr(outer)) < 8000


def test_while_tracing_is_off_a_kernel_is_called_directly(lib):
    op = lib.op("f() -> int", lambda: len(inspect.stack(0)))
    never_traced = op()
    with ok.trace():
        assert op() > never_traced
    assert op() == never_traced
