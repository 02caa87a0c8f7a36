"""Schemas, registration and boxing."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt, show
from opkit.course.exercises import exercise
from opkit.dispatch.schema import Schema


def _check_pool_schema(attempt: Attempt) -> None:
    text = attempt.call()
    attempt.require(isinstance(text, str), f"it should return a string, not {show(text)}.")
    found, wanted = ok.parse_schema(text), ok.parse_schema(pool_schema())
    attempt.expect(found.full_name.rpartition("::")[2], "pool.out", "the name")
    attempt.expect(
        [a.name for a in found.arguments], [a.name for a in wanted.arguments], "the row of names"
    )
    for have, want in zip(found.arguments, wanted.arguments, strict=True):
        writes, by_keyword = want.type.is_written, want.kwarg_only
        attempt.require(
            have.type.is_written == writes,
            f"the operator {'writes to' if writes else 'only reads'} {want.name!r}, "
            "but the schema says otherwise.",
        )
        attempt.require(
            have.kwarg_only == by_keyword,
            f"{want.name!r} should come {'after' if by_keyword else 'before'} the *.",
        )
        attempt.require(
            have.type.kind == "Tensor" if writes else have.type == want.type,
            f"{have.type} is not the type that the text asks for {want.name!r}.",
        )
        attempt.require(
            (have.default_text is None, have.default) == (want.default_text is None, want.default),
            f"the default of {want.name!r} is not as the text asks.",
        )
    out = found.arguments[-1].type
    attempt.require(
        [result.type for result in found.returns] == [out] and out.alias and out.alias.sets,
        "the one result is `out` itself, so both need the same mark, with a letter in it.",
    )


@exercise(
    "Write a schema",
    _check_pool_schema,
    hints=[
        "aten.exp.out.schema has the same outline: a name and an overload, a *, and a marked out.",
        "`T?` may be None, `int[2]` lets one number stand for two, and defaults follow an =.",
    ],
)
def pool_schema() -> str:
    return (
        "pool.out(Tensor x, Tensor? mask=None, int[2] size=[2, 2], *, "
        "float scale=1., Tensor(a!) out) -> Tensor(a!)"
    )


def _check_make_stack(attempt: Attempt) -> None:
    a, b, c = attempt.rng.choice(range(10, 99), 3, replace=False).tolist()
    plain = ok.parse_schema("f(int a, int b=7, int? c=None, *, int? d=5) -> ()")
    late = ok.parse_schema("g(int n=1, *, int out) -> ()")
    order = "A stack has one value for each argument, in the schema's order."
    calls: list[tuple[Any, ...]] = [
        (plain, (a, b, c), {"d": a}, order),
        (plain, (), {"d": a, "c": b, "b": c, "a": a}, order),
        (plain, (a, b), {}, "None is a default like any other."),
        (plain, (a,), {"b": 0, "d": None}, "0 and None are values too."),
        (late, (), {"out": b}, order),
    ]
    for *call, note in calls:
        try:
            attempt.compare(*call, note=note)
        except TypeError as error:
            attempt.fail(f"it raised {error!r}, but this call is right.\n{note}")
    refusals: list[tuple[Any, ...]] = [
        (plain, (), {"b": b}, "'a' has no default and is not given."),
        (late, (a,), {}, "'out' has no default and is not given."),
        (plain, (a, b, c, a), {}, "'d' comes after the *, so it cannot be given by position."),
        (plain, (a,), {"a": b}, "'a' is given twice."),
        (plain, (a,), {"e": b}, "there is no argument 'e'."),
    ]
    for *call, why in refusals:
        attempt.expect_error(TypeError, lambda call=call: attempt.call(*call), why)  # type: ignore[misc]


@exercise(
    "Bind a call",
    _check_make_stack,
    hints=[
        "First make one dict from names to values, out of args and kwargs. Then walk the schema.",
        "An argument has no default if its .default_text is None. Its .default may well be None.",
    ],
)
def make_stack(schema: Schema, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
    positional = [a.name for a in schema.arguments if not a.kwarg_only]
    given = dict(zip(positional, args, strict=False))
    if len(args) > len(positional) or given.keys() & kwargs.keys():
        raise TypeError("too many arguments, or one given twice")
    defaults = {a.name: a.default for a in schema.arguments if a.default_text is not None}
    values = defaults | given | kwargs
    if values.keys() != {a.name for a in schema.arguments}:
        raise TypeError("an argument is missing or unknown")
    return [values[a.name] for a in schema.arguments]


def _doubling(*places: int) -> Callable[..., None]:
    def kernel(*stack: Any) -> None:
        for place in places:
            stack[place].numpy()[-1] *= 2

    return kernel


def _check_unmarked_writes(attempt: Attempt) -> None:
    unseen = (
        "A kernel can write through NumPy, which no version counts. "
        "Compare with a copy from before the call: .numpy() alone shares the memory."
    )
    cases = [
        ("Tensor x, Tensor y", (1,), unseen),
        ("Tensor x, Tensor y", (), ""),
        ("Tensor(a!) x, Tensor y", (0,), "A write that the schema marks is no fault."),
        ("Tensor(a!) x, Tensor y, Tensor z", (0, 1, 2), "Name every one, in the schema's order."),
        ("Tensor(a) x, Tensor y", (0,), "A mark with no ! does not allow a write."),
        ("float k, Tensor? bias, *, Tensor out", (2,), ""),
    ]
    for arguments, places, note in cases:
        with ok.Library("exercise", "lesson 04") as lib:
            op = lib.define(f"suspect({arguments}) -> ()")
            lib.impl("suspect", _doubling(*places), "CPU")
            declared = op.schema.arguments
            others = {"float": 0.5, "Optional": None}
            stack = [
                others.get(a.type.kind, ok.tensor(attempt.rng.uniform(1, 2, 3))) for a in declared
            ]
            wanted = [declared[i].name for i in places if not declared[i].type.is_written]
            attempt.expect(attempt.call(op, stack), wanted, note=note)


@exercise(
    "Catch a schema that lies",
    _check_unmarked_writes,
    hints=[
        "Copy each tensor's elements, run op.call_boxed(stack), and compare.",
        "x.numpy() shares x's memory, so it is no copy. argument.type.is_written reads the mark.",
    ],
)
def unmarked_writes(op: ok.Operator, stack: list[object]) -> list[str]:
    watched = [
        (argument.name, value, value.numpy().copy())
        for argument, value in zip(op.schema.arguments, stack, strict=True)
        if isinstance(value, ok.Tensor) and not argument.type.is_written
    ]
    op.call_boxed(stack)
    return [name for name, x, old in watched if not np.array_equal(x.numpy(), old, equal_nan=True)]
