"""The calls that PyTorch's own operator samples make, replayed: functional, out= and Meta."""

from collections import Counter

import opinfo
import pytest
from oracle import Oracle

import opkit as ok
from opkit.dispatch.binding import tensors_in
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.view import View

pytestmark = pytest.mark.slow


def test_the_recorded_calls_are_the_pinned_ones(recorded_calls):
    opinfo.assert_pinned("recorded.txt", opinfo.summary(recorded_calls))
    assert len(recorded_calls) == 38_343  # as the README says


def test_every_overload_is_replayed_but_these(recorded_calls):
    """For a new one, name a neighbour in `opinfo.NEIGHBOURS` if PyTorch's samples miss it."""
    names = {op.name.removeprefix("aten::") for op in opinfo.functional_and_in_place()}
    assert names - {call.name for call in recorded_calls} == {
        "norm.ScalarOpt_dim_dtype",
        "norm.ScalarOpt_dtype",
        "view_as_real",  # it needs a complex tensor
        "view_as_real_copy",
    }


def tries_an_optimized_kernel(call):
    """Each mix of dtypes is a kernel to compile, so composites and borrowers run in float32."""
    op = ok.find_op(f"aten::{call.name}")
    if isinstance(op.definition, View) or not getattr(op.definition, "has_optimized", True):
        return False
    has_its_own = isinstance(op.definition, Computation) and not call.is_borrowed
    only_copies = op.tags & {ok.Tag.data_movement, ok.Tag.reads_storage}
    return (
        has_its_own or only_copies or all(x.dtype == "float32" for x in tensors_in(call.args)[:1])
    )


def test_replay(torch, recorded_calls, library):
    """What is the same on both libraries, as Meta forms and views are, is replayed on one."""
    oracle, is_portable = Oracle(torch), library == "portable"
    calls = [call for call in recorded_calls if is_portable or tries_an_optimized_kernel(call)]
    replayed = ((call, opinfo.disagreement(oracle, call, on_meta=is_portable)) for call in calls)
    found = [(call, why) for call, why in replayed if why]
    kinds = dict(Counter(call.name for call, _ in found))
    print(f"{library}: {len(found)} of {len(calls):,} calls differ: {kinds}")
    unexplained = [f"{c}: {why}" for c, why in found if not opinfo.is_explained(oracle, c, why)]
    assert not unexplained, "\n".join(unexplained[:20])
    # Where opkit is nearer the truth than PyTorch, the calls depend on PyTorch's vector paths.
    ties = [c for c, _ in found if opinfo.KNOWN_KINDS[c.name] is opinfo.is_another_order_of_ties]
    if is_portable:
        opinfo.assert_pinned("differing.txt", sorted(map(opinfo.outline, ties)))
    else:
        assert not [
            call for call in ties if opinfo.outline(call) not in opinfo.pinned("differing.txt")
        ]
