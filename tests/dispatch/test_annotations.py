"""Schemas inferred from a kernel's annotations, and kernels checked against a written schema."""

import functools
import re
from typing import Any, Optional

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok

T = ok.Tensor


def kernel_from(signature):
    names = {"T": T, "np": np, "Any": Any}
    exec(f"def kernel{signature}: ...", names)
    return names["kernel"]


@pytest.mark.parametrize(
    ("python", "schema"),
    [
        ("(x: T) -> T", "(Tensor x) -> Tensor"),
        ("() -> None", "() -> ()"),
        ("(x: 'T', n: 'int | None' = None) -> 'T'", "(Tensor x, int? n=None) -> Tensor"),
        (
            "(x: T, /, *, k: float = 2.0) -> tuple[T, int]",
            "(Tensor x, *, float k=2.0) -> (Tensor, int)",
        ),
        ("(s: tuple[int, int] = (1, 2)) -> tuple[T, ...]", "(int[2] s=[1, 2]) -> Tensor[]"),
        ("(k: float = -float('inf')) -> tuple[()]", "(float k=-1e999) -> ()"),
        ("(t: np.dtype = np.dtype('int8')) -> None", '(ScalarType t="int8") -> ()'),
    ],
)
def test_inference(lib, python, schema):
    assert str(lib.op("f.named", kernel_from(python)).schema) == f"demo::f.named{schema}"


def test_the_older_spelling_of_optional(lib):
    def kernel(x: Optional[T]) -> None: ...  # noqa: UP045

    assert str(lib.op("f", kernel).schema) == "demo::f(Tensor? x) -> ()"


@given(st.text())
def test_any_text_survives_as_a_default(text):
    def kernel(s: str = text) -> str:
        return s

    with ok.Library("demo") as library:
        op = library.op("f", kernel)
        assert op() == ok.parse_schema(str(op.schema)).arguments[0].default == text


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("(x) -> T", "argument 'x' has no annotation"),
        ("(x: T)", "the result has no annotation"),
        ("(*xs: T) -> T", "any number of arguments"),
        ("(x: np.float32) -> T", "numpy.float32, which is no schema type"),
        ("(x: list[np.int32]) -> T", "no schema type"),
        ("(x: bytes) -> T", "bytes, which is no schema type"),
        ("(x: list) -> T", "no schema type"),
        ("(x: Any) -> T", "no schema type"),
        ("(x: int | str) -> T", "no schema type"),
        ("(x: 'Nowhere') -> T", "cannot be evaluated"),
        ("(x: dict[list[int], int]) -> T", "cannot be a key"),
        ("(x: int = None) -> T", "'int?'"),
    ],
)
def test_what_cannot_be_inferred(lib, python, message):
    with pytest.raises(ok.SchemaError, match=re.escape(message)):
        lib.op("f", kernel_from(python))
    assert ok.find_op("demo::f") is None


@pytest.mark.parametrize("define_first", [True, False])
@pytest.mark.parametrize(
    ("python", "difference"),
    [
        ("(x: str) -> None", "the schema has 2 arguments, the kernel 1"),
        ("(x: str, n: str) -> None", "the schema has 1 returns, the kernel 0"),
        ("(x: T, n: int) -> tuple[T, T]", "the schema has 1 returns, the kernel 2"),
        ("(x: str, n: str) -> str", "argument 1 ('x') is Tensor in the schema, str in the kernel"),
        ("(x: T, n: float) -> str", "argument 2 ('n') is int in the schema, float in the kernel"),
        ("(x, n: int | None)", "argument 2 ('n') is int in the schema, int? in the kernel"),
        ("(x: np.ndarray, n)", "is Tensor in the schema, numpy.ndarray in the kernel"),
        ("(x: list, n)", "is Tensor in the schema, Any[] in the kernel"),
        ("(x: int, *rest)", "argument 1 ('x') is Tensor in the schema, int in the kernel"),
        ("(x: T, n: int) -> str", "return 1 is Tensor in the schema, str in the kernel"),
    ],
)
def test_the_first_difference_is_reported_at_whichever_comes_second(
    lib, python, difference, define_first
):
    steps = [
        lambda: lib.define("f(Tensor x, int n) -> Tensor"),
        lambda: lib.impl("f", kernel_from(python), "CPU"),
    ]
    first, second = steps if define_first else reversed(steps)
    first()
    with pytest.raises(ok.SchemaError, match=re.escape(difference)):
        second()
    op = ok.find_op("demo::f")
    assert op.table()["CPU"].source is None if define_first else op is None


def test_a_pytorch_tensor_annotation_is_no_opkit_tensor(lib, torch):
    def kernel(x: torch.Tensor): ...

    with pytest.raises(ok.SchemaError, match=r"torch\.Tensor in the kernel"):
        lib.op("f(Tensor x) -> ()", kernel)


@pytest.mark.parametrize(
    ("schema", "python"),
    [
        ("(Tensor(a!) x, int n=3) -> Tensor(a!)", "(other: T, names: int = 7) -> T"),
        ("(SymInt[2] s, Device d, Scalar k) -> ()", "(s: list[int], d: str, k: float) -> None"),
        ("(int[] s, Dict(str, int) d) -> int[2]", "(s: list, d: dict) -> tuple[int, int]"),
        ("(Tensor x) -> (Tensor, Tensor)", "(x: Any) -> tuple[T, ...]"),
        ("(Tensor x) -> (Tensor, Tensor)", "(x: object)"),
        ("(Tensor x, Generator? g) -> ()", "(x: 'Unknown', g: np.random.Generator | None)"),
        ("(*, int a, str b) -> ()", "(*, b: str, a: int) -> None"),
        ("(Tensor x, int n) -> ()", "(*args: Any, **kwargs: Any) -> Any"),
    ],
)
def test_what_is_no_difference(lib, schema, python):
    assert lib.op(f"f{schema}", kernel_from(python)).table()["CPU"].kernel is not None


def test_a_kernel_may_name_keyword_only_arguments_in_its_own_way(lib):
    def kernel(first: int, second: int) -> int:
        return first - second

    assert lib.op("f(int a, *, int b) -> int", kernel)(5, b=3) == 2


def test_boxed_kernels_are_not_checked(lib):
    def kernel(op: Any, keys: int, stack: list) -> int:
        return len(stack)

    op = lib.define("f(str a) -> int")
    lib.impl("f", kernel, boxed=True)
    assert op("a") == 1


def test_methods_partials_and_decorated_functions(lib):
    class Counter:
        total = 0

        def add(self, n: int) -> int:
            self.total += n
            return self.total

    def scaled(n: int, factor: int) -> int:
        return n * factor

    add = lib.op("add", Counter().add)
    triple = lib.op("triple", functools.partial(scaled, factor=3))
    cached = lib.op("cached", functools.cache(scaled))
    assert (add(2), add(3), triple(2), cached(2, 4)) == (2, 5, 6, 8)
    for op in (triple, cached):
        kernel = op.table()["CPU"].kernel
        assert kernel.name == scaled.__qualname__
        assert kernel.site == (__file__, scaled.__code__.co_firstlineno)
