"""Attention and the KV cache, and why decoding waits for memory."""

import math

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


def _normal(attempt: Attempt, *shape: int) -> ok.Tensor:
    return ok.tensor(attempt.rng.standard_normal(shape), "float32")


def _check_attend_cached(attempt: Attempt) -> None:
    for past, new, note in (
        (5, 1, "One new token sees all the cached ones, and itself."),
        (0, 4, "With an empty cache, token i sees tokens 0 to i."),
        (3, 4, "New token i stands at position past + i, and sees every key up to that one."),
        (9, 2, "New token i stands at position past + i, and sees every key up to that one."),
    ):
        width = int(attempt.rng.integers(3, 9))
        tensors = [_normal(attempt, length, width) for length in (new, new, new, past, past)]
        attempt.compare(*tensors, note=note)


@exercise(
    "Attend with a cache",
    _check_attend_cached,
    hints=[
        "Join the cached keys and the new ones with ok.cat, in that order, and the values too.",
        "The scores have a row for each new token and a column for every token. Row i belongs to "
        "position len(past_k) + i, so that is what to compare the columns with.",
    ],
)
def attend_cached(
    q: ok.Tensor, k: ok.Tensor, v: ok.Tensor, past_k: ok.Tensor, past_v: ok.Tensor
) -> ok.Tensor:
    keys, values = ok.cat([past_k, k]), ok.cat([past_v, v])
    scores = q @ keys.T / math.sqrt(q.shape[1])
    future = ok.arange(len(keys)) > len(past_k) + ok.arange(len(q))[:, None]
    return scores.masked_fill(future, -math.inf).softmax(-1) @ values


def _check_absorb(attempt: Attempt) -> None:
    for levels, note in (
        ([0], "For the first block, sums / total must be scores.softmax(-1) @ values."),
        ([0, 3, 5], "When the top rises, what is in `total` and in `sums` must shrink to match."),
        ([2, 0, 1], "A block of lower scores leaves the top as it is."),
        ([300, 0, 301], "exp(300) overflows. Subtract the largest of all the scores so far."),
        ([-300, -299], "exp(-300) is 0. Subtract the largest of all the scores so far."),
    ):
        blocks = [(_normal(attempt, 4) + level, _normal(attempt, 4, 3)) for level in levels]
        state = ok.tensor(-math.inf), ok.tensor(0.0), ok.zeros(3)
        for block in blocks:
            state = attempt.call(*state, *(each.clone() for each in block))
            is_state = isinstance(state, tuple | list) and len(state) == 3
            attempt.require(is_state, "it should return (top, total, sums).")
        scores, values = (ok.cat(list(parts)) for parts in zip(*blocks, strict=True))
        attempt.case = f"{len(levels)} calls of absorb, on scores near {levels}"
        wanted = scores.softmax(-1) @ values
        attempt.expect(state[2] / state[1], wanted, "sums / total", note=note, rtol=1e-4)


@exercise(
    "One step of the online softmax",
    _check_absorb,
    hints=[
        "The new top is the larger of the old one and scores.max(). The block's weights are "
        "(scores - new_top).exp().",
        "`total` and `sums` hold terms exp(score - top). Multiplying them by exp(top - new_top) "
        "turns those into exp(score - new_top).",
    ],
)
def absorb(
    top: ok.Tensor, total: ok.Tensor, sums: ok.Tensor, scores: ok.Tensor, values: ok.Tensor
) -> tuple[ok.Tensor, ok.Tensor, ok.Tensor]:
    new_top = ok.maximum(top, scores.max())
    factor, weights = (top - new_top).exp(), (scores - new_top).exp()
    return new_top, total * factor + weights.sum(), sums * factor + weights @ values


def _check_tokens_a_second(attempt: Attempt) -> None:
    for weight_bytes, cache_bytes, sequences, note in (
        (4, 0, 1, "One token reads every weight, and memory is the limit."),
        (1, 0, 1, "The bytes of the weights are their number times the size of one."),
        (4, 0, 3, "The sequences share one reading of the weights, and each gets a token."),
        (
            4,
            0,
            500,
            "With many sequences, arithmetic is the limit. The two overlap: take the longer.",
        ),
        (2, 3e8, 3, "Each sequence has a cache of its own to read."),
    ):
        weights, bandwidth, arithmetic = attempt.rng.uniform(1, 2, 3) * [1e8, 2e10, 4e11]
        model = round(weights), weight_bytes, round(cache_bytes), sequences
        attempt.compare(*model, round(bandwidth), round(arithmetic), note=note, rtol=1e-6)


@exercise(
    "The speed limit of decoding",
    _check_tokens_a_second,
    hints=[
        "Work out the seconds of one step twice: its bytes over the bandwidth, and its flops over "
        "the arithmetic. It takes the longer of the two.",
        "A step reads the weights once and each sequence's cache once. It does 2 flops for each "
        "weight and each sequence, and gives `sequences` tokens.",
    ],
)
def tokens_a_second(
    weights: int,
    weight_bytes: float,
    cache_bytes: int,
    sequences: int,
    bandwidth: float,
    arithmetic: float,
) -> float:
    reading = (weights * weight_bytes + sequences * cache_bytes) / bandwidth
    computing = 2 * weights * sequences / arithmetic
    return sequences / max(reading, computing)
