"""Folding keeps no more copies of a weight than the program reads."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.core.storage import read_only_map, release_pages
from opkit.graph import passes
from opkit.graph.ir.nodes import constant_of

aten = ok.ops.aten
SIDE = 512


def layers(count):
    """Products by bfloat16 weights that are widened and transposed first."""
    g, rng = graph.Graph(), np.random.default_rng(0)
    x = g.pull("x", "float32", ("n", SIDE))
    for _ in range(count):
        weight = (rng.standard_normal((SIDE, SIDE)) / 20).astype(ml_dtypes.bfloat16)
        wide = g.call(
            aten._to_copy, g.constant(constant_of(ok.from_numpy(weight))), dtype="float32"
        )
        x = g.call(aten.mm, x, g.call(aten.t, wide))
    g.push("y", x)
    return g


def test_only_the_packed_weights_take_memory_and_programs_share_them():
    feeds = [{"x": np.ones((n, SIDE), np.float32)} for n in (8, 1)]
    for feed in feeds:  # what is loaded at first use is not to be counted
        graph.compile(layers(1))(feed)
    g, packed = layers(12), 12 * SIDE * SIDE * 4
    compiled = graph.compile(g)
    tracemalloc.start()
    try:
        results = [compiled(feed)[0] for feed in feeds]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert packed < peak < 1.3 * packed
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_allclose(result.numpy(), graph.run(g, feed)[0].numpy(), atol=1e-3)


def test_a_long_chain_whose_values_are_each_read_twice():
    g = graph.Graph()
    x = g.constant(np.ones((SIDE, SIDE), np.float32))
    for _ in range(40):
        x = g.call(aten.sub, g.call(aten.mul, x, 2), g.call(aten.abs, x))
    g.push("y", x)
    assert (graph.run(passes.fold_constants(passes.lower(g)), {})[0].numpy() == 1).all()


@pytest.mark.parametrize("mode", ["r", "c", "r+"])
def test_only_a_read_only_map_gives_its_pages_back(tmp_path, mode):
    np.arange(9000, dtype=np.float32).tofile(tmp_path / "weights")
    array = np.memmap(tmp_path / "weights", np.float32, mode, offset=4400)
    if mode != "r":
        array[2000] = -1
    wanted, array.flags.writeable = array[7:].tolist(), False
    tensor = ok.from_numpy(array[7:])
    assert (read_only_map(tensor.storage) is not None) == (mode == "r")
    release_pages(tensor.storage)
    assert tensor.tolist() == wanted
