"""Every argument type goes into a kernel and comes out of it, however the kernel was registered."""

import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pytest

import opkit as ok

T = ok.Tensor
CPU, CPU2, META = ok.empty(1), ok.empty(2), ok.empty(1, device="meta")
# For each plain type: its annotation, and the values that go in and that come out.
PLAIN = {
    "float": (float, [1.5, 2.5], [3.5, 4.5]),
    "int": (int, [1, 2], [3, 4]),
    "bool": (bool, [True, False], [False, True]),
    "str": (str, ["string1", "string2"], ["string3", "string4"]),
    "Tensor": (T, [CPU, CPU2], [META, CPU]),
}


def cases():
    """The schema type, its annotation, a value to pass and a value to return."""
    for name, (cls, given, returned) in PLAIN.items():
        yield name, cls, given[0], returned[0]
        yield name, cls, given[1], returned[1]
        yield f"{name}?", cls | None, given[0], returned[0]
        yield f"{name}?", cls | None, None, None
        for annotation in (list[cls], Sequence[cls]):  # the second stands for a borrowed list
            yield f"{name}[]", annotation, [], []
            yield f"{name}[]", annotation, given, returned
        yield f"{name}[0]", Annotated[list[cls], 0], [], []
        yield f"{name}[2]", Annotated[list[cls], 2], given, returned
    for given, returned in ((None, None), ([], []), ([1, 2], [3, 4])):
        yield "int[]?", list[int] | None, given, returned
    for given, returned in (([], []), ([3, None, 2], [None, 1, None])):
        yield "int?[]", list[int | None], given, returned
    yield "Dict(str, str)", dict[str, str], {"a": "b", "c": "d"}, {"e": "f", "g": "h"}
    yield "Dict(int, Tensor)", dict[int, T], {1: CPU, 2: META}, {3: META, 4: CPU}
    yield "Dict(float, int)", dict[float, int], {1.5: 1}, {2.5: 2}
    yield "Dict(bool, int)", dict[bool, int], {True: 1}, {False: 2}
    yield (
        "Dict(str, Dict(int, str)?[])[]",
        list[dict[str, list[dict[int, str] | None]]],
        [{"key": [{1: "leaf"}, None]}],
        [{"other": [None, {2: "leaf"}]}],
    )
    yield "Scalar", int | float, 1, 2.5
    yield "ScalarType", np.dtype, np.dtype("float16"), np.dtype("int8")


def exactly(value):
    """A form in which 1, 1.0 and True differ, and a tensor equals only itself."""
    if isinstance(value, list):
        return [exactly(item) for item in value]
    if isinstance(value, dict):
        return {exactly(key): exactly(item) for key, item in value.items()}
    return id(value) if isinstance(value, T) else (type(value), value)


def as_function(annotations, seen, result):
    def kernel(x):
        seen.append(x)
        return result

    kernel.__annotations__ = annotations
    return kernel


def as_object(annotations, seen, result):
    class Kernel:
        def __init__(self):
            self.seen, self.result = seen, result

        def __call__(self, x):
            self.seen.append(x)
            return self.result

        __call__.__annotations__ = annotations

    return Kernel()


@pytest.mark.parametrize("make", [as_function, as_object])
@pytest.mark.parametrize("way", ["written", "inferred", "no return", "two returns"])
@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case[0])
def test_in_and_out(case, way, make):
    name, annotation, given, returned = case
    returns, result_annotation, result, stack = {
        "no return": ("()", None, None, []),
        "two returns": (f"(int, {name})", tuple[int, annotation], (3, returned), [3, returned]),
    }.get(way, (name, annotation, returned, [returned]))
    schema, seen = f"_test::my_op({name} x) -> {returns}", []
    kernel = make({"x": annotation, "return": result_annotation}, seen, result)

    with ok.Library("_test") as library:
        library.op(schema if way == "written" else "my_op", kernel)
        op = ok.find_op("_test::my_op")
        assert str(op.schema) == schema
        assert exactly(op.call_boxed([given])) == exactly(stack)
        plain = ok.ops._test.my_op(given)
        assert exactly(list(plain) if way == "two returns" else plain) == exactly(
            stack if way == "two returns" else result
        )
        assert exactly(seen) == exactly([given, given])
    assert ok.find_op("_test::my_op") is None


REFUSED = object()
# Values that PyTorch and opkit treat alike.
COERCIONS = [
    ("float", 1, 1.0),
    ("float", True, 1.0),
    ("float", 2**70, 2.0**70),
    ("float", np.float32(1.5), 1.5),
    ("float", "1", REFUSED),
    ("float", None, REFUSED),
    ("float", 10**400, REFUSED),
    ("int", True, 1),
    ("int", np.int32(3), 3),
    ("int", -(2**63), -(2**63)),
    ("int", 1.5, REFUSED),
    ("int", 2**63, REFUSED),
    ("bool", 1, True),
    ("bool", np.False_, False),
    ("bool", "yes", REFUSED),
    ("str", 1, REFUSED),
    ("Scalar", True, True),
    ("Scalar", 2, 2),
    ("Scalar", "2", REFUSED),
    ("int[]", (1, 2), [1, 2]),
    ("int[]", range(2), [0, 1]),
    ("int[]", np.array([1, 2]), [1, 2]),
    ("int[]", 3, REFUSED),
    ("int[]", [1, 2.5], REFUSED),
    ("int[2]", 3, [3, 3]),
    ("int[2]", [1, 2, 3], [1, 2, 3]),
    ("float[2]", 1.5, [1.5, 1.5]),
    ("bool[2]", True, REFUSED),
    ("Tensor", 1.0, REFUSED),
    ("Dict(str, int)", [1], REFUSED),
]
# PyTorch takes these, and then reads None as False, 2 as True, 1.5 as 1 and "ab" as ["a", "b"].
STRICTER = [
    ("bool", None),
    ("bool", 2),
    ("Tensor", None),
    ("int", np.float32(1.5)),
    ("str[]", "ab"),
]


@pytest.fixture
def through_pytorch(torch):
    library = torch.library.Library("demo", "FRAGMENT")

    def call(type_, value):
        seen = []
        library.define(f"f({type_} x) -> ()")
        library.impl("f", seen.append, "CompositeImplicitAutograd")
        try:
            torch.ops.demo.f(value)
        except (RuntimeError, TypeError):
            return REFUSED
        return seen[0]

    yield call
    library._destroy()


@pytest.mark.parametrize(("type_", "value", "wanted"), COERCIONS)
def test_coercion(lib, type_, value, wanted):
    seen = []
    op = lib.op(f"f({type_} amount) -> ()", seen.append)
    if wanted is REFUSED:
        with pytest.raises(ok.ArgumentError, match=re.escape(f"'amount' must be {type_}, found")):
            op(value)
    else:
        op(value)
    assert exactly(seen) == exactly([] if wanted is REFUSED else [wanted])


@pytest.mark.parametrize(("type_", "value", "wanted"), COERCIONS)
def test_pytorch_coerces_the_same(through_pytorch, type_, value, wanted):
    assert exactly(through_pytorch(type_, value)) == exactly(wanted)


@pytest.mark.parametrize(("type_", "value"), STRICTER)
def test_where_opkit_is_stricter(lib, through_pytorch, type_, value):
    assert through_pytorch(type_, value) is not REFUSED
    with pytest.raises(ok.ArgumentError, match="argument 'x'"):
        lib.op(f"f({type_} x) -> ()", lambda x: None)(value)


@pytest.mark.parametrize(
    ("type_", "good", "plain", "bad"),
    [
        ("ScalarType", "Half", np.dtype("float16"), "float8"),
        ("Device", "meta", "meta", "gpu"),
        ("Layout", "strided", "strided", "sparse"),
        ("MemoryFormat", "channels_last", "channels_last", "NHWC"),
    ],
)
def test_types_that_are_spelled_as_text(lib, type_, good, plain, bad):
    op = lib.op(f"f({type_} x) -> {type_}", lambda x: x)
    assert exactly(op(good)) == exactly(plain)
    with pytest.raises(ok.ArgumentError, match=f"'x' must be {type_}, found str '{bad}'"):
        op(bad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(), "argument 'x' is missing"),
        (lambda f: f(CPU, [], 1), "takes 2 positional arguments, found 3.\nPass 'mode' by keyword"),
        (lambda f: f(CPU, x=CPU), "argument 'x' is given twice"),
        (lambda f: f(CPU, mod="a"), "no argument 'mod'. Did you mean 'mode'?"),
        (lambda f: f(CPU, mode=1), "'mode' must be str, found int 1"),
        (lambda f: f(CPU, [[1], [2, "3"]]), "found str '3' at [1][1]"),
        (lambda f: f(np.ones(2)), "Wrap it with ok.from_numpy"),
        (lambda f: f([1.0]), "Make one with ok.tensor"),
        (lambda f: f(CPU, [[10**5000]]), "must fit in 64 bits"),
    ],
)
def test_a_wrong_call_is_refused_by_name(lib, call, message):
    op = lib.op('f(Tensor x, int[][] rows=[], *, str mode="a") -> ()', lambda *_, **__: None)
    for target in (op, ok.ops.demo.f):
        with pytest.raises(ok.ArgumentError, match=f"(?s)^demo::f: .*{re.escape(message)}") as info:
            call(target)
        assert isinstance(info.value, TypeError)
        assert len(str(info.value).splitlines()) <= 5


def test_a_kernel_gets_every_argument_and_defaults_of_its_own(lib):
    def kernel(self, dims, *, k):
        dims.append(0)
        return f"{self} {dims} {k}"

    op = lib.op("f(int self, int[] dims=[1], *, float k=2.) -> str", kernel)
    assert op(5) == op(self=5) == "5 [1, 0] 2.0"
    mine = [7]
    assert op(k=3, dims=mine, self=5) == "5 [7, 0] 3.0"
    assert mine == [7]


def test_a_boxed_call_takes_keyword_only_arguments_in_place(lib):
    op = lib.op("f(int a, *, int b=2) -> int", lambda a, *, b: 10 * a + b)
    stack = [1, 3]
    assert (op.call_boxed(stack), op.call_boxed((1,)), stack) == ([13], [12], [1, 3])
    for bad, message in (([1, 2, 3], "takes 2 values"), ([], "'a' is missing"), (1, "is a list")):
        with pytest.raises(ok.ArgumentError, match=message):
            op.call_boxed(bad)


@pytest.mark.parametrize(
    ("returns", "result"),
    [("Tensor", np.ones(1)), ("int", 1.5), ("()", 1), ("(int, int)", (1,)), ("(int, str)", (1, 2))],
)
def test_a_wrong_result_is_refused(lib, returns, result):
    with pytest.raises(ok.ArgumentError, match="demo::f: the kernel must return"):
        lib.op(f"f() -> {returns}", lambda: result)()


def test_a_kernel_that_cannot_take_the_arguments_is_named_as_the_cause(lib):
    op = lib.op("f(int a, int b=1) -> int", lambda a: a)
    with pytest.raises(ok.ArgumentError, match="demo::f: its kernel cannot take"):
        op(1)


def test_a_kernels_own_error_comes_through_unchanged(lib):
    with pytest.raises(TypeError, match="has no len") as caught:
        lib.op("f(int a) -> int", lambda a: len(a))(1)
    assert not isinstance(caught.value, ok.OpkitError)
