"""Seeded random graphs of aten calls: chains, views, casts and reductions that share values."""

import random

import numpy as np

import opkit as ok
from opkit import graph
from opkit.graph.ir.nodes import substituted

aten = ok.ops.aten
DTYPES = ["float32"] * 4 + ["float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool"]


def assert_same_bits(found, wanted):
    """But any NaN is as good as another."""
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        a, b = (each.numpy()[theirs.numpy() == theirs.numpy()] for each in (ours, theirs))
        np.testing.assert_array_equal(
            ours.numpy() != ours.numpy(), theirs.numpy() != theirs.numpy()
        )
        assert a.tobytes() == b.tobytes()


def _input(draw, numbers, shape):
    array = (numbers.standard_normal(shape) * 3).round(draw.choice([0, 3]))
    dtype = draw.choice(DTYPES)
    array = ok.tensor(np.abs(array) if dtype == "uint8" else array, dtype).numpy()
    if array.ndim and draw.random() < 0.4:
        array = draw.choice([array[::-1], array.T.copy().T, np.repeat(array, 2, 0)[::2]])
    array.flags.writeable = False
    return array


def _call(draw, pick):
    x, y = pick(), pick()
    number = draw.choice([2, 0.5, -1, 0.1, 0, -0.0, True])
    axis = draw.choice([0, -1])
    return draw.choice(
        [
            *[(op, x) for op in (aten.neg, aten.relu, aten.sigmoid, aten.tanh, aten.abs)],
            *[(op, x, y) for op in (aten.add, aten.sub, aten.mul, aten.maximum, aten.lt) * 2],
            *[(op, x, number) for op in (aten.add, aten.mul, aten.div, aten.ge)],
            (aten.remainder, x, 3),
            (aten.where, x, y, pick()),
            (aten.clamp, x, -1, 2),
            (aten.clone, x),
            (aten._to_copy, x),
            (aten.t, x),
            (aten.t, y),
            (aten.slice, x, axis, 1),
            (aten.select, x, axis, 0),
            (aten.reshape, x, [-1]),
            (aten.flip, x, [axis]),
            (aten.amax, x, [axis], True),
            (aten.cat, [x, y]),
            (aten.split, x, 2, axis),
            (aten.nonzero, x),
        ]
    )


def random_graph(seed, length=4, nodes=25, are_named=False):
    """A graph and its inputs. A call is kept if it runs."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    g, feed, tensors = graph.Graph(), {}, {}
    shapes = [(length, length)] * 3 + [(length, 1), (length,), (), (0, length)]
    for place in range(5):
        array = _input(draw, numbers, draw.choice(shapes))
        if place < 3:
            feed[f"x{place}"] = array
            node = g.pull(
                f"x{place}", array.dtype, [None] * array.ndim if are_named else array.shape
            )
        else:
            node = g.constant(array)
        tensors[node.outputs[0]] = ok.tensor(array)

    def pick():
        return draw.choice([*tensors, *list(tensors)[-3:] * 4])

    for _ in range(nodes):
        op, *args = _call(draw, pick)
        options = {"dtype": draw.choice(DTYPES[3:7])} if op is aten._to_copy else {}
        try:
            with ok.kernel_library("portable"):
                found = op(*substituted(args, graph.Value, tensors.get), **options)
            made = g.call(op, *args, **options)
        except ok.OpkitError:
            continue
        pairs = (
            zip(made, found, strict=True) if isinstance(made, tuple) else [(made.outputs[0], found)]
        )
        tensors.update(list(pairs)[:2])
    for place, value in enumerate([list(tensors)[-1], pick(), pick(), pick()]):
        g.push(f"y{place}", value)
    return g, feed
