"""One block's accesses, put in step: a step is one load, store or atomic by all who reach it.

The simulator runs a thread as far as it can go before the next, which would be dull to watch. This
is another order that a GPU could take: it keeps each thread's own, and every barrier.
"""

from typing import NamedTuple

import numpy as np

from opkit.backends.cuda.profile import Record
from opkit.core.dtypes import Array

MOST_STEPS = 1000
WARP = 32
_NEVER = np.iinfo(np.int64).max


class Step(NamedTuple):
    """`places` are those of its accesses in the record, in the order of their threads."""

    barriers: int  # how many the block has passed
    places: Array


def steps_of(record: Record, block: int) -> tuple[list[Step], bool]:
    """The block's first steps, and whether those are all."""
    places = np.flatnonzero(record.touches["block"] == block)
    if not len(places):
        return [], True
    places = places[np.argsort(record.touches["thread"][places], kind="stable")]
    touches = record.touches[places]
    groups, times = _groups(touches), touches["time"].astype(np.int64)
    waiting = np.bincount(groups)
    threads, heads = np.unique(touches["thread"], return_index=True)
    ends, warps = np.append(heads[1:], len(places)), threads // WARP
    steps: list[Step] = []
    while (live := np.flatnonzero(heads < ends)).size and len(steps) < MOST_STEPS:
        barriers = touches["barriers"][heads[live]]
        live = live[barriers == barriers.min()]
        earliest = np.full(warps[-1] + 1, _NEVER)  # no lane may pass a warp's barrier early
        np.minimum.at(earliest, warps[live], times[heads[live]])
        live = live[times[heads[live]] == earliest[warps[live]]]
        # Wait for stragglers where that is possible, so that threads meet again after a branch.
        at = groups[heads[live]]
        found, inverse, counts = np.unique(at, return_inverse=True, return_counts=True)
        is_partial = (counts < waiting[found])[inverse]
        group = at[np.lexsort((places[heads[live]], is_partial))[0]]
        moving = live[at == group]
        steps.append(Step(int(barriers.min()), places[heads[moving]]))
        waiting[group] -= len(moving)
        heads[moving] += 1
    return steps, not live.size


def _groups(touches: Array) -> Array:
    """A number for each access, shared by the nth runs of one instruction between two barriers."""
    sites = touches["barriers"].astype(np.int64) * (touches["site"].max() + 1) + touches["site"]
    order = np.argsort(sites, kind="stable")  # by thread and in program order within each
    ranks = np.cumsum(np.diff(sites[order], prepend=sites.min()) != 0)
    is_first = np.diff(ranks * 1024 + touches["thread"][order], prepend=-1) != 0
    position = np.arange(len(order))
    nth = position - np.maximum.accumulate(np.where(is_first, position, 0))
    groups = np.empty(len(order), np.int64)
    groups[order] = np.unique(ranks * len(order) + nth, return_inverse=True)[1]
    return groups
