"""Lesson 23's checks accept other right answers, and say what is wrong with plausible ones."""

import pytest

import opkit as ok
from opkit import course


def coded(x, scale, rounds=True):
    return ((x / scale).round() if rounds else x / scale).to("int8"), scale


def top(bits):
    return 2 ** (bits - 1) - 1


def there_and_back(w, size, largest, least=1e-30):
    blocks = w.reshape(-1, size)
    scale = (largest(blocks) / 7).clamp(least)
    return ((blocks / scale).round() * scale).reshape(w.shape)


def magnitudes(blocks):
    return blocks.abs().amax(-1, keepdim=True)


RIGHT = [
    ("to_codes", lambda x, bits: coded(x, ok.maximum(x.max(), -x.min()) / top(bits))),
    ("in_blocks", lambda w, size: there_and_back(w, size, magnitudes)),
    ("corrected", lambda total, a, b, n, p, q: total - q * a - p * (b - n * q)),
]

WRONG = [
    ("to_codes", lambda x, bits: coded(x, x.abs().max() / 127), "largest code is 7"),
    ("to_codes", lambda x, bits: coded(x, x.abs().max() / 7), "largest code is 127"),
    ("to_codes", lambda x, bits: coded(x, x.abs().max() / top(bits), False), "cuts towards 0"),
    ("to_codes", lambda x, bits: coded(x, x.max() / top(bits)), "negative number"),
    ("to_codes", lambda x, bits: coded(x, x.abs().max() / top(bits))[0], "two things"),
    ("in_blocks", lambda w, size: there_and_back(w, w.shape[1], magnitudes), "of its own"),
    ("in_blocks", lambda w, size: there_and_back(w, size, lambda b: b.amax(-1, True)), "negative"),
    ("in_blocks", lambda w, size: there_and_back(w, size, magnitudes, 0), "0 / 0"),
    ("corrected", lambda total, a, b, n, p, q: total - p * a - q * b, "p times the sum of b"),
    ("corrected", lambda total, a, b, n, p, q: total - p * b, "q times the sum of a"),
    ("corrected", lambda total, a, b, n, p, q: total - q * a - p * b + p * q, "Each of the n"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(23).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(23).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
