"""PyTorch's own operator samples, on every operator that has a CUDA kernel.

A seeded few of each by default. For all of them:

    OPKIT_ALL_CALLS=1 pytest -s tests/kernels/cuda/test_opinfo_replay.py
"""

import os
import random
from collections import defaultdict

import opinfo
import pytest
from oracle import Oracle, aten_operators, each_tensor, run_on

import opkit as ok

pytestmark = pytest.mark.slow

CALLS_EACH = 4


def definition_of(call):
    return ok.find_op(f"aten::{call.name}").definition


def kinds(call):
    """Calls that agree in this mostly share one compiled kernel."""
    found = [str(call.kwargs.get("dtype"))]
    each_tensor(lambda x: found.append(x.dtype.name), call.args)
    return tuple(dict.fromkeys(found))


def has_elements(call):
    sizes = []
    each_tensor(lambda x: sizes.append(x.descriptor.numel), call.args)
    return all(sizes)


def sample(oracle, calls):
    """For each definition, a few calls in one dtype. The first is one that runs its kernel."""
    groups = defaultdict(list)
    for call in calls:
        groups[definition_of(call)].append(call)
    for definition, group in groups.items():
        random.Random(definition.schema.full_name).shuffle(group)
        accepted = (call for call in group if has_elements(call) and not is_refused(oracle, call))
        first = next(accepted, group[0])
        others = [call for call in group if call is not first and kinds(call) == kinds(first)]
        yield from [first, *others[: CALLS_EACH - 1]]


def is_refused(oracle, call):
    op = ok.find_op(f"aten::{call.name}")
    return isinstance(oracle.run_torch(op, call.args, call.kwargs), Exception)


def is_as_on_the_cpu(call, device):
    """To the bit. Where the CPU's values differ from PyTorch's, its own replay says why."""
    op = ok.find_op(f"aten::{call.name}")
    found = [run_on(each, op, call.args, call.kwargs) for each in (device, "cpu")]
    return all(a.numpy().tobytes() == b.numpy().tobytes() for a, b in zip(*found, strict=True))


def test_recorded_calls_agree_with_pytorch(torch, cuda_device, recorded_calls):
    oracle = Oracle(torch)
    definitions = {op.definition for op in aten_operators()}
    with_kernel = {each for each in definitions if getattr(each, "has_cuda", False)}
    calls = [call for call in recorded_calls if definition_of(call) in with_kernel]
    few = list(sample(oracle, calls))
    opinfo.assert_pinned("cuda.txt", opinfo.summary(few))  # an operator that loses its kernel shows
    calls = calls if os.environ.get("OPKIT_ALL_CALLS") else few
    problems, known, ran = [], [], set()
    for call in calls:
        with ok.trace() as trace:
            found = opinfo.disagreement(oracle, call, cuda_device)
        if found:
            is_known = opinfo.is_explained(oracle, call, found) and is_as_on_the_cpu(
                call, cuda_device
            )
            (known if is_known else problems).append(f"{call}\n    {found}")
        if any(each.library == "CUDA" and each.op == f"aten::{call.name}" for each in trace):
            ran.add(definition_of(call))
    print(f"{len(calls) - len(problems) - len(known):,} of {len(calls):,} calls agree with PyTorch")
    print(f"{len(known)} differ exactly as the CPU's do; {len(ran)} definitions ran")
    assert not problems, "\n".join(problems[:20])
    assert [definition.schema.full_name for definition in with_kernel - ran] == []
