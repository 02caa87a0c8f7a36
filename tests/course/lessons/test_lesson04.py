"""Lesson 04's checks accept other right answers, and say what is wrong with plausible ones."""

import inspect

import pytest

import opkit as ok
from opkit import course
from opkit.course.lessons.lesson04 import pool_schema


def edited(old, new):
    assert old in pool_schema()
    return lambda: pool_schema().replace(old, new)


def through_inspect(schema, args, kwargs):
    kind = inspect.Parameter
    signature = inspect.Signature(
        kind(
            a.name,
            kind.KEYWORD_ONLY if a.kwarg_only else kind.POSITIONAL_OR_KEYWORD,
            default=kind.empty if a.default_text is None else a.default,
        )
        for a in schema.arguments
    )
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return list(bound.arguments.values())


def unchecked(schema, args, kwargs):
    return [*args, *(kwargs.get(a.name, a.default) for a in schema.arguments[len(args) :])]


def falsy_is_absent(schema, args, kwargs):
    return unchecked(schema, args, {name: value for name, value in kwargs.items() if value})


def none_is_no_default(schema, args, kwargs):
    if any(a.default is None and a.name not in kwargs for a in schema.arguments[len(args) :]):
        raise TypeError("missing")
    return through_inspect(schema, args, kwargs)


def keywords_by_position(schema, args, kwargs):
    if len(args) == len(schema.arguments):
        return list(args)
    return through_inspect(schema, args, kwargs)


def watching(read, is_allowed=lambda type_: type_.is_written):
    def answer(op, stack):
        pairs = zip(op.schema.arguments, stack, strict=True)
        old = [(a, x, read(x)) for a, x in pairs if isinstance(x, ok.Tensor)]
        op.call_boxed(stack)
        return [a.name for a, x, was in old if not is_allowed(a.type) and read(x) != was]

    return answer


RIGHT = [
    ("pool_schema", edited("pool.out", "demo::pool.out")),
    ("pool_schema", edited("[2, 2]", "2")),
    ("pool_schema", edited("1.", "1")),
    ("pool_schema", edited("a!", "b!")),
    ("make_stack", through_inspect),
    ("unmarked_writes", watching(ok.Tensor.tolist)),
]

WRONG = [
    ("pool_schema", edited("pool.out", "pool"), "'pool.out'"),
    ("pool_schema", edited("Tensor(a!) out", "Tensor out"), "writes to 'out'"),
    ("pool_schema", edited("Tensor x", "Tensor(b!) x"), "only reads 'x'"),
    ("pool_schema", edited("-> Tensor(a!)", "-> Tensor"), "the same mark"),
    ("pool_schema", edited("*, float scale=1.", "float scale=1., *"), "after the *"),
    ("pool_schema", edited("int[2]", "int[]"), "not the type"),
    ("pool_schema", edited("float", "double"), "'float'"),
    ("pool_schema", edited("=[2, 2]", "=3"), "default of 'size'"),
    ("make_stack", lambda schema, args, kwargs: [*args, *kwargs.values()], "schema's order"),
    ("make_stack", falsy_is_absent, "values too"),
    ("make_stack", none_is_no_default, "this call is right.\nNone is a default"),
    ("make_stack", unchecked, "'a' has no default"),
    ("make_stack", keywords_by_position, "after the *"),
    ("unmarked_writes", watching(lambda x: x.storage.version), "no version counts"),
    ("unmarked_writes", watching(lambda x: x.tolist()[0]), "should be ['y']"),
    ("unmarked_writes", watching(ok.Tensor.tolist, lambda type_: False), "no fault"),
    ("unmarked_writes", watching(ok.Tensor.tolist, lambda type_: type_.alias), "no !"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(4).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(4).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
