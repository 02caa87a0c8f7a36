"""Quantization."""

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


def _check_to_codes(attempt: Attempt) -> None:
    cases: list[tuple[object, int, str]] = [
        ([7, 2, -3], 4, "With 4 bits the largest code is 7."),
        ([7, 2.9, -0.8], 4, "Round to the nearest code. A cast alone cuts towards 0."),
        ([1, -14, 4], 4, "The largest magnitude may be that of a negative number."),
        ([127, 50, -3], 8, "With 8 bits the largest code is 127."),
    ]
    for bits in (8, 4, 3, 6):
        cases.append((attempt.rng.normal(size=(2, 5)) * 10 ** attempt.rng.uniform(-3, 2), bits, ""))
    for values, bits, note in cases:
        x = ok.tensor(values, "float32")
        found = attempt.call(x.clone(), bits)
        is_pair = isinstance(found, tuple) and len(found) == 2
        attempt.require(is_pair, "it should return two things: the codes and the scale.")
        codes, scale = attempt.solution(x, bits)
        attempt.expect(found[1], scale, "the scale", note=note)
        attempt.expect(found[0], codes, "the tensor of codes", note=note)


@exercise(
    "Codes of any width",
    _check_to_codes,
    hints=[
        "One bit is for the sign, so the largest code is 2 ** (bits - 1) - 1.",
        "The scale takes x.abs().max() to that code. Divide by it, round, and then convert.",
    ],
)
def to_codes(x: ok.Tensor, bits: int) -> tuple[ok.Tensor, ok.Tensor]:
    scale = x.abs().max() / (2 ** (bits - 1) - 1)
    return (x / scale).round().to("int8"), scale


def _check_in_blocks(attempt: Attempt) -> None:
    cases: list[tuple[object, int, str]] = [
        ([[7, 2.2, 700, 120]], 2, "Each block has a scale of its own."),
        ([[7, 2.2], [-700, 120]], 2, "A block lies along a row, and its largest may be negative."),
        ([[0, 0, 7, 2.2]], 2, "A block of zeros has the scale 0, and 0 / 0 is NaN."),
    ]
    for rows, blocks, size in ((3, 2, 4), (4, 1, 8), (2, 5, 3)):
        cases.append((attempt.rng.normal(size=(rows, blocks * size)), size, ""))
    for values, size, note in cases:
        attempt.compare(ok.tensor(values, "float32"), size, note=note)


@exercise(
    "A block of zeros",
    _check_in_blocks,
    hints=[
        "w.reshape(-1, size) has a row for each block, and amax(-1, keepdim=True) its largest.",
        "Any scale will do for a block of zeros: ok.where(scale == 0, 1, scale).",
    ],
)
def in_blocks(w: ok.Tensor, size: int) -> ok.Tensor:
    blocks = w.reshape(-1, size)
    scale = blocks.abs().amax(-1, keepdim=True) / 7
    scale = ok.where(scale == 0, 1, scale)
    return ((blocks / scale).round() * scale).reshape(w.shape)


def _check_corrected(attempt: Attempt) -> None:
    cases = [
        (3, 0, "p times the sum of b has been added to the total."),
        (0, 2, "q times the sum of a has been added to the total."),
        (3, 2, "Multiply out (a - p) * (b - q). Each of the n terms has a p * q."),
        *((p, q, "") for p, q in attempt.rng.integers(-128, 128, (8, 2)).tolist()),
    ]
    for p, q, note in cases:
        n = int(attempt.rng.integers(2, 9))
        a, b = attempt.rng.integers(1, 128, (2, n))
        found = attempt.call(int(a @ b), int(a.sum()), int(b.sum()), n, p, q)
        attempt.expect(found, int(np.dot(a - p, b - q)), note=note)


@exercise(
    "Take the zero points out afterwards",
    _check_corrected,
    hints=[
        "(a - p) * (b - q) is a * b - q * a - p * b + p * q.",
        "Sum each of those four over the n terms. The last is the same in every term.",
    ],
)
def corrected(total: int, sum_a: int, sum_b: int, n: int, p: int, q: int) -> int:
    return total - q * sum_a - p * sum_b + n * p * q
