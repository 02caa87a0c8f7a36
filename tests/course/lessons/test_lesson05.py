"""Lesson 05's checks accept other right answers, and say what is wrong with plausible ones."""

import pytest

import opkit as ok
from opkit import course
from opkit.course.lessons.lesson05 import serves

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"


def by_rules(key, registered):
    is_backend = key in ("CPU", "CUDA")
    hides = not is_backend and {key[8:], EXPLICIT} & set(registered)
    rules = {key: True, EXPLICIT: is_backend, IMPLICIT: not hides, "Autograd": not is_backend}
    found = [source for source, applies in rules.items() if applies and source in registered]
    return found[0] if found else None if is_backend else "fallback"


def autograd_first(key, registered):
    wins = key.startswith("Autograd") and key not in registered and "Autograd" in registered
    return "Autograd" if wins else serves(key, registered)


def never_steps_aside(key, registered):
    return serves(key, [k for k in registered if k != key.removeprefix("Autograd") or k == key])


def placing(record, fast, general):
    def answer(lib, *kernels):
        for kernel, keys in zip(kernels, (record, fast, general), strict=True):
            for key in keys.split():
                lib.impl("blur", kernel, key)

    return answer


def choosing(key, is_general=lambda x: x.requires_grad):
    def answer(lib, general, fast):
        lib.impl("curve", lambda x: general(x) if is_general(x) else fast(x), key)

    return answer


def passing_on(lib, general, fast):
    def kernel(op, keys, stack):
        if stack[0].requires_grad:
            return general(*stack)
        return op.redispatch(keys.below("Autograd"), stack)

    lib.impl("curve", kernel, "AutogradCPU", boxed=True)


def guessing(lib, general, fast):
    ok.register_gradient(lib, "curve", {"x": lambda grad, x: grad * 2 * x})


EACH_AUTOGRAD = "AutogradCPU AutogradCUDA AutogradMeta AutogradPrivateUse1 AutogradOther"


RIGHT = [
    ("serves", by_rules),
    ("place_kernels", placing(EACH_AUTOGRAD, "CPU", IMPLICIT)),
    ("keep_gradient", choosing("Autograd")),
    ("keep_gradient", passing_on),
]

WRONG = [
    ("serves", lambda key, registered: key if key in registered else None, "fallback"),
    ("serves", autograd_first, f"should be '{IMPLICIT}'.\nThe catch-all hides no"),
    ("serves", never_steps_aside, "should be 'fallback'.\nOnly the fallback"),
    ("place_kernels", placing("Autograd", "CPU", IMPLICIT), "AutogradCUDA should run record"),
    ("place_kernels", placing("AutogradCPU", "CPU", EXPLICIT), "fills many rows"),
    ("place_kernels", placing("Autograd", "CPU", "CUDA Meta"), "PrivateUse1 should run general"),
    ("place_kernels", placing("Autograd", "", EXPLICIT), "CPU should run fast"),
    ("keep_gradient", choosing("CPU"), "only from an Autograd key"),
    ("keep_gradient", choosing(IMPLICIT), "on meta"),
    ("keep_gradient", choosing("AutogradCPU", lambda x: True), "should be ['fast']"),
    ("keep_gradient", choosing("AutogradCPU", lambda x: False), "no gradient"),
    ("keep_gradient", guessing, "the gradient differs"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(5).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(5).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
