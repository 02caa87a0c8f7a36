"""The calls that PyTorch's own operator samples make, replayed: functional, out= and Meta."""

from collections import Counter

import opinfo
from oracle import Oracle


def test_the_recorded_calls_are_the_pinned_ones(recorded_calls):
    opinfo.assert_pinned("recorded.txt", opinfo.summary(recorded_calls))
    assert len(recorded_calls) == 23_221  # as the README says


def test_replay(torch, recorded_calls, library):
    oracle = Oracle(torch)
    found = [(call, why) for call in recorded_calls if (why := opinfo.disagreement(oracle, call))]
    kinds = dict(Counter(call.name for call, _ in found))
    print(f"{library}: {len(found)} of {len(recorded_calls):,} calls differ: {kinds}")
    unexplained = [f"{c}: {why}" for c, why in found if not opinfo.is_explained(oracle, c, why)]
    assert not unexplained, "\n".join(unexplained[:20])
    # Where opkit is nearer the truth than PyTorch, the calls depend on PyTorch's vector paths.
    ties = [c for c, _ in found if opinfo.KNOWN_KINDS[c.name] is not opinfo.is_pytorchs_rounding]
    opinfo.assert_pinned("differing.txt", sorted(map(opinfo.outline, ties)))
