"""The calls that PyTorch's own operator samples make, replayed: functional, out= and Meta."""

from collections import Counter

import numpy as np
from opinfo import disagreement
from oracle import Oracle, run_on

import opkit as ok


def both_results(oracle, call):
    op = ok.find_op(f"aten::{call.name}")
    found = run_on("cpu", op, call.args, call.kwargs), oracle.run_torch(op, call.args, call.kwargs)
    return [[x.numpy().astype(np.float64) for x in results] for results in found]


def is_another_order_of_ties(oracle, call):
    """The same values, and indices that do lead to them."""
    (values, indices), (theirs, _) = both_results(oracle, call)
    dim = call.args[2] if len(call.args) > 2 else -1
    picked = np.take_along_axis(call.args[0].numpy(), indices.astype(int), dim).astype(np.float64)
    return np.array_equal(np.sort(values, dim), np.sort(theirs, dim)) and (picked == values).all()


def is_pytorchs_rounding(oracle, call):
    """In 16 bits, and opkit is at least as near as PyTorch to what PyTorch gives in float64."""
    if call.args[0].dtype.itemsize != 2:
        return False
    wide = [x.to("float64") if isinstance(x, ok.Tensor) else x for x in call.args]
    truth = both_results(oracle, call._replace(args=wide))[1][0]
    (ours, *_), (theirs, *_) = both_results(oracle, call)
    differs = ours != theirs
    return np.abs(ours - truth)[differs].sum() <= np.abs(theirs - truth)[differs].sum()


# Each is explained in docs/differences.md.
KNOWN_KINDS = {
    "topk": is_another_order_of_ties,
    "add.Tensor": is_pytorchs_rounding,
    "sub.Tensor": is_pytorchs_rounding,
    "floor_divide": is_pytorchs_rounding,
    "native_layer_norm": is_pytorchs_rounding,
}


def test_the_samples_reach_most_operators(recorded_calls):
    assert len(recorded_calls) > 10_000
    assert len({call.name for call in recorded_calls}) > 170


def test_replay(torch, recorded_calls, library):
    oracle = Oracle(torch)
    found = [(call, why) for call in recorded_calls if (why := disagreement(oracle, call))]
    kinds = dict(Counter(call.name for call, _ in found))
    print(f"{library}: {len(found)} of {len(recorded_calls):,} calls differ: {kinds}")
    unexplained = [
        f"{call}: {why}"
        for call, why in found
        if not (
            why.startswith("values")
            and call.name in KNOWN_KINDS
            and KNOWN_KINDS[call.name](oracle, call)
        )
    ]
    assert not unexplained, "\n".join(unexplained[:20])
    assert len(found) <= 0.005 * len(recorded_calls)
