"""An ExecuTorch program."""

from collections.abc import Sequence

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.graph.compiler.memory import Block


def _check_clash(attempt: Attempt) -> None:
    def block(name: str, numbers: Sequence[int]) -> Block:
        return Block((name,), *map(int, numbers))

    cases: list[tuple[Sequence[int], Sequence[int], str]] = [
        ((0, 64, 0, 2), (0, 64, 1, 3), "They have the same bytes at the same time."),
        ((0, 64, 0, 1), (0, 64, 2, 3), "Blocks may share bytes if they take turns."),
        ((0, 64, 0, 2), (64, 64, 1, 3), "One ends just where the other begins."),
        ((0, 64, 0, 1), (0, 64, 1, 2), "A block is still in use during its last step."),
        ((0, 64, 0, 5), (16, 16, 2, 3), "One may lie inside the other."),
    ]
    cases += [(b, a, note) for a, b, note in cases]
    for _ in range(30):
        offsets, sizes, firsts, lives = attempt.rng.integers(1, 5, (4, 2))
        one, other = zip(16 * offsets, 16 * sizes, firsts, firsts + lives // 2, strict=True)
        cases.append((one, other, ""))
    for a, b, note in cases:
        attempt.compare(block("a", a), block("b", b), note=note)


@exercise(
    "Find a clash in a plan",
    _check_clash,
    hints=[
        "Two blocks clash only if they share a step and also share a byte.",
        "Step `last` belongs to a block, but byte `offset + nbytes` does not.",
    ],
)
def clash(a: Block, b: Block) -> bool:
    same_step = a.first <= b.last and b.first <= a.last
    same_byte = a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
    return same_step and same_byte


def _check_dtypes_to_keep(attempt: Attempt) -> None:
    cases = [
        (["v1/6;0,1|6;0,1"], "The numbers after a semicolon are axes, and not dtypes."),
        (["v1/4;0|6;0"], "Each tensor of a key has a dtype of its own."),
        (["v1/6;0|6;0", "v1/5;0|5;0"], "An operator has a key for each kind of call."),
        (["v1/11;0,2,3,1|15;|6;0"], "A dtype may have two digits, and a 0-dim tensor has no axes."),
        ([], ""),
    ]
    for keys, note in cases:
        attempt.compare(keys, note=note)


@exercise(
    "Which dtypes must the build keep?",
    _check_dtypes_to_keep,
    hints=[
        'key.removeprefix("v1/").split("|") has one part for each tensor.',
        'In a part, the dtype is int(part.split(";")[0]).',
    ],
)
def dtypes_to_keep(keys: list[str]) -> list[int]:
    parts = [part for key in keys for part in key.removeprefix("v1/").split("|")]
    return sorted({int(part.split(";")[0]) for part in parts})


def _check_squareplus_out(attempt: Attempt) -> None:
    for rows in (4, 1, 3):
        x = ok.tensor(attempt.rng.normal(size=(rows, 2)) * 3, "float32")
        given, out = x.clone(), ok.tensor(np.full((4, 2), np.nan), "float32")
        wanted = attempt.solution(x, out=ok.empty((4, 2)))
        found = attempt.call(given, out=out)
        attempt.require(found is out, "it should write into `out`, and return that very tensor.")
        note = "" if rows == 4 else "`out` comes with the shape of the upper bound. Resize it."
        attempt.expect(out, wanted, "`out`", note=note)
        attempt.expect(given, x, "the input afterwards", note="A later instruction may read it.")


@exercise(
    "Bring the missing kernel",
    _check_squareplus_out,
    hints=[
        "Follow relu_out: resize `out`, copy the result into it, and return it.",
        "The result is (x + (x * x + 1).sqrt()) / 2.",
    ],
)
def squareplus_out(x: ok.Tensor, *, out: ok.Tensor) -> ok.Tensor:
    ok.kernels.resize_out(out, x.shape)
    return out.copy_((x + (x * x + 1).sqrt()) / 2)
