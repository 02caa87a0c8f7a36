"""Lesson 06's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course
from opkit.course.lessons.lesson06 import first_key

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
CPU = ok.KeySet.of("CPU")


def by_listing(backends, excluded, fallthroughs):
    top = [key for key in ("Meta", "CUDA", "CPU") if key in backends][:1]
    keys = [*["Autograd"] * len(top), "ADInplaceOrView", "BackendSelect", *top, "Undefined"]
    key = next(key for key in keys if key not in excluded + fallthroughs)
    return key + top[0] if key == "Autograd" else key


def layer(clean, onward=lambda keys: keys.below("Python")):
    def kernel(op, keys, stack):
        return op.redispatch(onward(keys), [clean(x) if type(x) is ok.Tensor else x for x in stack])

    return kernel


def copied(x):
    return ok.tensor([0.0 if item != item else item for item in x.tolist()], x.dtype)


def in_place(x):
    x.numpy()[np.isnan(x.numpy())] = 0
    return x


def selecting(choose, key="BackendSelect"):
    def kernel(op, keys, stack):
        return op.redispatch(choose(keys, stack[0]), stack)

    return lambda lib: lib.impl("join", kernel, key, boxed=True)


def cpu_if_empty(keys, parts):
    return keys.below("BackendSelect") if parts else CPU


def only_if_empty(keys, parts):
    if parts:
        raise NotImplementedError("this backend has no kernel")
    return CPU


RIGHT = [
    ("first_key", by_listing),
    ("zero_nans", layer(copied)),
    ("zero_nans", layer(lambda x: in_place(x.clone()))),
    ("mend_join", selecting(lambda keys, parts: ok.KeySet(keys.below("BackendSelect") | CPU))),
    ("mend_join", selecting(only_if_empty, EXPLICIT)),
]

WRONG = [
    ("first_key", lambda backends, *masks: backends[0], "Autograd key"),
    ("first_key", lambda backends, *masks: first_key(backends[:1], *masks), "highest names"),
    ("first_key", lambda backends, *masks: first_key(backends or ["CPU"], *masks), "no tensor"),
    ("first_key", lambda backends, out, skipped: first_key(backends, out, []), "'Undefined'"),
    ("zero_nans", layer(copied, lambda keys: keys), "called itself again"),
    ("zero_nans", lambda op, keys, stack: op(*stack), "called itself again"),
    ("zero_nans", layer(copied, lambda keys: CPU), "Skip no key"),
    ("zero_nans", layer(in_place), "caller's tensor"),
    ("zero_nans", layer(lambda x: ok.tensor(np.nan_to_num(x.numpy()))), "an infinity too"),
    ("zero_nans", layer(lambda x: x), "counts as 0"),
    ("mend_join", lambda lib: None, "no tensor brings a backend"),
    ("mend_join", selecting(lambda keys, parts: CPU), "on meta]),\nit reached the CPU kernel"),
    ("mend_join", lambda lib: lib.impl("join", lambda parts: ok.tensor([])), "existing kernels"),
    ("mend_join", selecting(lambda keys, parts: CPU, EXPLICIT), "take over every backend"),
    ("mend_join", selecting(lambda keys, parts: CPU, IMPLICIT), "take over every backend"),
    ("mend_join", selecting(cpu_if_empty, IMPLICIT), "should still be refused"),
    ("mend_join", selecting(cpu_if_empty, EXPLICIT), "should still be refused"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(6).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(6).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
