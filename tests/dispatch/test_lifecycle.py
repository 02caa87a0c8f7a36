"""Defining, overriding, removing and finding operators, in any order."""

import copy
import inspect
import itertools
import pickle

import pytest

import opkit as ok
from opkit.dispatch import registry

X = ok.tensor([0.0])


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_leaving_a_library_undoes_everything_even_after_an_error():
    with pytest.raises(KeyError), ok.Library("demo") as library:
        op = library.op("f() -> int", lambda: 1)
        library.device("npu")
        library.fallback(print, "PrivateUse1")
        overloads = ok.ops.demo.f
        assert overloads() == overloads.default() == 1
        raise KeyError
    assert ok.find_op("demo::f") is None
    assert ok.find_op("aten::exp").table()["PrivateUse1"].source is None
    for stale in (op, overloads, lambda: ok.ops.demo.f, lambda: ok.empty(1, device="npu")):
        with pytest.raises(ok.OpkitError):
            stale()
    with pytest.raises(ok.RegistrationError, match="was closed"):
        library.define("g() -> ()")
    library.close()


def test_a_second_definition_cites_both_places_even_if_identical(lib):
    first = next_line()
    op = lib.define("f() -> ()")
    with ok.Library("demo", "other") as other, pytest.raises(ok.RegistrationError) as caught:
        second = next_line()
        other.define("f() -> ()")
    assert f"first at {first}\n  again at {second}\n" in str(caught.value)
    assert ok.find_op("demo::f") is op


def test_fallbacks_do_not_stack(lib):
    first = next_line()
    lib.fallback(lambda op, keys, stack: None, "FPGA")
    with pytest.raises(ok.RegistrationError, match="do not stack") as caught:
        second = next_line()
        lib.fallback(lambda op, keys, stack: None, "FPGA")
    assert f"first at {first}\n  again at {second}\n" in str(caught.value)


def test_a_kernel_may_come_first_and_a_late_definition_can_be_retried(lib):
    def kernel(n: int) -> int:
        return n + 1

    lib.impl("f", kernel)
    assert ok.find_op("demo::f") is None
    with pytest.raises(ok.UnknownOperatorError, match=r"still needs Library\.define"):
        ok.ops.demo.f(1)
    with pytest.raises(ok.SchemaError):
        lib.define("f(str n) -> int")
    assert lib.define("f(int n) -> int")(1) == 2


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_newest_kernel_that_is_left_is_active(lib, order):
    op = lib.op("f(Tensor x) -> int", lambda x: -1)
    left = {n: lib.impl("f", lambda x, n=n: n, "CPU") for n in range(4)}
    for n in order:
        assert op(X) == max(left)
        left[n].remove()
        left.pop(n).remove()  # again, to no effect
    assert op(X) == -1


@pytest.mark.parametrize("opening", list(itertools.permutations("dab")), ids="".join)
@pytest.mark.parametrize("closing", list(itertools.permutations("dab")), ids="".join)
def test_a_definition_and_two_kernels_come_and_go_in_any_order(opening, closing):
    libraries = {}

    def check():
        op, kernels = ok.find_op("demo::f"), [name for name in libraries if name != "d"]
        assert (op is not None) == ("d" in libraries)
        if op is not None and kernels:
            assert ok.ops.demo.f(X) == ok.ops.demo.f.default(X) == kernels[-1]
        elif op is not None:
            with pytest.raises(ok.UnsupportedError, match="no kernel at all"):
                op(X)

    for name in opening:
        library = libraries[name] = ok.Library("demo", name)
        if name == "d":
            library.define("f(Tensor x) -> str")
        else:
            library.impl("f", lambda x, name=name: name, "CPU")
        check()
    for name in closing:
        libraries.pop(name).close()
        check()
    assert "f" not in dir(ok.ops.demo)


def test_the_name_goes_with_its_last_registration():
    with ok.Library("demo") as library:
        library.impl("brief", print)
        assert registry.find("demo::brief") is not None
    assert registry.find("demo::brief") is None


def test_a_cell_can_be_run_twice_and_old_handles_follow(lib):
    def cell(schema, kernel):
        return ok.Library("demo").op(schema, kernel)

    lib.op("kept() -> int", lambda: 7)
    old, overloads = cell("f() -> int", lambda: 1), ok.ops.demo.f
    assert old() == 1
    cell("f(int n) -> int", lambda n: n)
    assert (old(2), overloads(3), overloads.default(4), ok.ops.demo.kept()) == (2, 3, 4, 7)
    ok.Library("demo").close()
    assert ok.find_op("demo::f") is None


@pytest.mark.parametrize("name", [None, "aten", "builtin"])
def test_a_built_in_kernel_is_overridden_and_restored_but_never_erased(name):
    before = ok.find_op("aten::exp").table().to_dict()
    for _ in range(2):
        library = ok.Library("aten", name)
        library.impl("exp", lambda x: ok.tensor([42.0]), "CPU")
        assert ok.ops.aten.exp(X).item() == 42
    with pytest.raises(ok.RegistrationError, match="defined twice"):
        library.define("exp(Tensor self) -> Tensor")
    library.close()
    assert ok.ops.aten.exp(X).item() == 1
    assert ok.find_op("aten::exp").table().to_dict() == before


def test_a_failed_registration_leaves_nothing(lib):
    def kernel(x: str) -> str: ...

    with pytest.raises(ok.SchemaError):
        lib.op("f(int x) -> int", kernel)
    assert ok.find_op("demo::f") is None
    assert lib.op("f(int x) -> int", abs)(-1) == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda lib: lib.define("other::f() -> ()"), "outside the namespace"),
        (lambda lib: lib.impl("other::f", print), "outside the namespace"),
        (lambda lib: lib.define("f.default() -> ()"), "cannot be called 'default'"),
        (lambda lib: lib.define(None), "a schema is a str"),
        (lambda lib: lib.impl("f", "CPU", print), "demo::f: a kernel must be callable"),
        (lambda lib: lib.impl("f", print, ["CPU"]), "demo::f: cannot register under key"),
        (lambda lib: lib.impl("f", print, "sim"), "a device, whose key is 'CUDA'"),
        (lambda lib: lib.impl("f() -> ()", print), "the name alone"),
        (lambda lib: lib.op(None, print), "is a str"),
        (lambda lib: lib.device("cpu"), "already"),
        (lambda lib: lib.device("a:0"), "identifier"),
        (lambda lib: lib.device("npu", "CPU"), "PrivateUse1, FPGA or CUDA"),
        (lambda lib: ok.Library("a::b"), "identifier"),
        (lambda lib: ok.Library("demo", 1), "str or None"),
        (lambda lib: ok.find_op(None), "is a str"),
        (lambda lib: ok.ops.aten.expp, "Did you mean 'exp'"),
        (lambda lib: ok.ops.aten.exp.outt, "it has default, out"),
    ],
)
def test_bad_requests(lib, action, message):
    with pytest.raises(ok.OpkitError, match=message):
        action(lib)


@pytest.mark.parametrize(
    ("raised", "shown"),
    [
        ("too short.", "demo::f.one: too short."),
        ("f: too short.", "f: too short."),
        ("aten::mm: too short.", "aten::mm: too short."),
    ],
)
def test_a_kernels_error_names_one_operator(lib, raised, shown):
    def kernel(x):
        raise ok.ShapeError(raised)

    op = lib.define("f.one(Tensor x) -> Tensor")
    lib.impl("f.one", kernel, "CPU")
    with pytest.raises(ok.ShapeError) as caught:
        op(ok.tensor([1.0]))
    assert str(caught.value) == shown
    assert caught.traceback[-1].name == "kernel"


def test_lookup_by_name():
    assert ok.find_op("aten::exp") is ok.find_op("aten::exp.default") is ok.ops.aten.exp.default
    assert ok.find_op("aten::exp.out") is ok.ops.aten.exp.out
    for absent in ("aten::nope", "aten::exp.nope", "exp", "", "::", "a::b::c"):
        assert ok.find_op(absent) is None
    assert "exp" in dir(ok.ops.aten)
    assert not hasattr(ok.ops.aten, "_repr_html_")


@pytest.mark.parametrize("name", ["_name", "_prefix", "_overloads", "__and__", "schema", "table"])
def test_no_name_clashes_with_the_lookup_objects(lib, name):
    overload = name.replace("__", "_")
    lib.op(f"{name}.{overload}() -> int", lambda: 1)
    overloads = getattr(ok.ops.demo, name)
    assert overloads() == getattr(overloads, overload)() == 1


def test_a_call_goes_to_the_first_overload_that_takes_it(lib):
    overloads = {"int": "int x", "float": "float x", "two": "int x, int y"}
    for name, arguments in (overloads | {"out": "int x, *, str out"}).items():
        lib.op(f"f.{name}({arguments}) -> str", lambda *_, name=name, **__: name)
    f = ok.ops.demo.f
    assert [f(1), f(1.5), f(1, 2), f(1, y=2), f(1, out="")] == ["int", "float", "two", "two", "out"]
    with pytest.raises(ok.ArgumentError, match=r"(?s)no overload.*must be int.*must be float"):
        f("a")
    with pytest.raises(ok.ArgumentError, match=r"^demo::f\.out: argument 'out' must be str"):
        f(1, out=1)
    with pytest.raises(ok.ArgumentError, match="'x' is missing"):
        f()
    lib.op("f.late(str x) -> str", lambda x: "late")
    assert f("a") == "late"


def test_copies_of_an_operator_are_that_operator():
    exp = ok.ops.aten.exp
    for duplicate in (copy.copy, copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))):
        assert duplicate(exp.out) is exp.out
        assert duplicate(exp).out is exp.out


def test_reprs_hold_no_addresses(lib):
    class Stateful:
        def __call__(self): ...

    op = lib.define("f() -> ()")
    shown = [lib, op, op.schema, lib.impl("f", Stateful()), op.table(), ok.explain(op), ok.ops]
    for thing in (*shown, ok.ops.demo, ok.ops.demo.f):
        assert "0x" not in repr(thing)
