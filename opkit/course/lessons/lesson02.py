"""Layouts."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise

Ints: TypeAlias = Sequence[int]

_ORDERS = ["".join(letters) for letters in itertools.permutations("NCHW")]


def _distinct_lens(rng: np.random.Generator) -> tuple[int, ...]:
    """No two are equal, so that mixing up two axes shows."""
    return tuple(rng.permutation([2, 3, 4, 5, 7])[:4].tolist())


def _numbered(rng: np.random.Generator, shape: Ints, dtype: str = "int32") -> ok.Tensor:
    return ok.tensor(rng.permutation(int(np.prod(shape))).reshape(shape) + 1, dtype)


def _check_layout_strides(attempt: Attempt) -> None:
    note = "Both the shape and the strides are in the order N, C, H, W, whatever the layout."
    attempt.compare((2, 8, 3, 5), "NCHW")
    for letters in ("NHWC", "CHWN", *_ORDERS):
        attempt.compare(_distinct_lens(attempt.rng), letters, note=note)


@exercise(
    "From a layout's name to its strides",
    _check_layout_strides,
    hints=[
        "Read the name from the right. The last letter has stride 1, and each letter before it "
        "steps over everything after it.",
        "Collect the strides in a dict by letter, then return them in the order 'NCHW'.",
    ],
)
def layout_strides(shape: Ints, letters: str) -> tuple[int, ...]:
    strides, step = {}, 1
    for letter in reversed(letters):
        strides[letter] = step
        step *= shape["NCHW".index(letter)]
    return tuple(strides[letter] for letter in "NCHW")


def _check_as_nchw(attempt: Attempt) -> None:
    note = (
        "reshape cannot reorder axes. "
        "Entry k of permute's argument says which OLD axis becomes axis k."
    )
    for letters in ("NHWC", "CHWN", *_ORDERS):
        x = _numbered(attempt.rng, _distinct_lens(attempt.rng))
        result = attempt.compare(x, letters, note=note)
        attempt.require(result.storage is x.storage, "the values are right, but they are a copy.")


@exercise(
    "Take any loader's batch, without a copy",
    _check_as_nchw,
    hints=[
        "It is one permute. For 'NHWC' that is (0, 3, 1, 2): where do those numbers come from?",
        "The new axis 1 must be C, and C is now at letters.index('C').",
    ],
)
def as_nchw(x: ok.Tensor, letters: str) -> ok.Tensor:
    return x.permute([letters.index(letter) for letter in "NCHW"])


def _check_fits(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[tuple[Ints, Ints, str, str]] = [
        ((2, 3, 4, 5), (60, 1, 15, 3), "NHWC", ""),
        ((2, 3, 4, 5), (60, 1, 15, 3), "NCHW", "It has no gaps, but the order is another."),
        ((2, 3, 4, 2), (60, 1, 15, 3), "NHWC", "The order is right, but it is a crop with gaps."),
        ((4, 1, 2, 3), (6, 1, 3, 1), "NCHW", "The stride of a length-1 axis is never used."),
        ((2, 3, 1, 1), (3, 1, 1, 1), "NHWC", "Any axis can have length 1, not only C."),
    ]
    for _ in range(60):
        shape = tuple(rng.integers(1, 4, 4).tolist())
        made, asked = (str(name) for name in rng.choice(["NCHW", "NHWC", "CHWN"], 2))
        roomy = np.array(shape) + (rng.random(4) < 0.1)
        strides = np.where(roomy == 1, rng.integers(1, 40, 4), layout_strides(roomy.tolist(), made))
        cases.append((shape, tuple(strides.tolist()), asked, ""))
    for lens, steps, letters, note in cases:
        attempt.compare(lens, steps, letters, note=note)


@exercise(
    "The guard for a kernel that assumes a layout",
    _check_fits,
    hints=[
        "Your layout_strides gives the strides that the kernel assumes.",
        "Compare them with the real ones axis by axis, and excuse any axis of length 1.",
    ],
)
def fits(shape: Ints, strides: Ints, letters: str) -> bool:
    assumed = layout_strides(shape, letters)
    return all(n == 1 or s == a for n, s, a in zip(shape, strides, assumed, strict=True))


def _check_pack(attempt: Attempt) -> None:
    cases: list[tuple[Ints, int]] = [((1, 8, 1, 3), 4), ((2, 8, 3, 5), 4)]
    cases += [((2, 16, 2, 3), 8), ((2, 3, 4, 5), 4)]
    cases += [(_distinct_lens(attempt.rng), lanes) for lanes in (2, 4, 8) * 3]
    for number, (shape, lanes) in enumerate(cases):
        x = _numbered(attempt.rng, shape, "float32" if number % 3 < 2 else "int32")
        x = ok.to_layout(x, "NHWC") if number % 2 else x
        note = "Channel c belongs in block c // lanes, lane c % lanes; spare lanes hold 0."
        result = attempt.compare(x, lanes, note=note)
        attempt.require(
            result.descriptor.is_contiguous,
            f"the values are right, but the strides are {result.strides}: the data has not moved.",
        )


@exercise(
    "Pack any number of channels into vectors",
    _check_pack,
    hints=[
        "Pad, split, move, copy. To pad, make zeros with enough channels and assign to [:, :c].",
        "view(n, blocks, lanes, h, w) splits the channels. Then permute the lanes to the end, and "
        "call contiguous().",
    ],
)
def pack(x: ok.Tensor, lanes: int) -> Any:
    n, c, h, w = x.shape
    blocks = (c + lanes - 1) // lanes
    padded = ok.zeros(n, blocks * lanes, h, w, dtype=x.dtype)
    padded[:, :c] = x
    return padded.view(n, blocks, lanes, h, w).permute(0, 1, 3, 4, 2).contiguous()
