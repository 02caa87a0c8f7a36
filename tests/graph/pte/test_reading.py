"""Reading the program that the course ships, with no ExecuTorch: results, limits and damage."""

import json
import pickle
import random
import struct

import numpy as np
import pytest

import opkit as ok
from opkit import course, graph, kernels, viz
from opkit.cli import main

FILE = course.pte_file()


def circle(points, activation=lambda x: np.maximum(x, 0)):
    angles = np.arange(8) * np.pi / 4
    hidden = activation(points @ (8 * np.stack([np.cos(angles), np.sin(angles)])))
    return 1 / (1 + np.exp(np.pi / 8 * hidden.sum(1, keepdims=True) - 8))


def points(count):
    return np.random.default_rng(count).uniform(-1, 1, (count, 2)).astype("float32")


def assert_gives(results, wanted):
    np.testing.assert_allclose(results[0].numpy(), wanted, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 5, 64])
def test_it_runs_at_every_size_up_to_its_bound(count):
    g, inputs = graph.from_pte(FILE), {"input_0": points(count)}
    assert_gives(graph.run(g, inputs), circle(points(count)))
    assert_gives(graph.compile(g)(inputs), circle(points(count)))
    assert_gives(graph.run(pickle.loads(pickle.dumps(g)), inputs), circle(points(count)))


def test_a_size_past_the_bound_is_refused():
    g = graph.from_pte(str(FILE))
    for run in (lambda inputs: graph.run(g, inputs), graph.compile(g)):
        with pytest.raises(ok.ShapeError, match="input_0_0 <= 64, but input_0_0 is 65"):
            run({"input_0": points(65)})
    with pytest.raises(ok.ShapeError, match="<= 64"):
        graph.infer(graph.from_pte(FILE, {"input_0": (65, 2)}))


def test_only_the_axis_that_can_vary_is_a_symbol():
    g = graph.from_pte(FILE, {"input_0": ("n", 2)})
    report = graph.infer(g)
    assert str(report.values["sigmoid_5"]) == "float32[n, 1]"
    assert [each.holds for each in report.conditions] == ["n <= 64"]
    assert g.bounds == {"input_0": (64, 2)}
    with pytest.raises(ok.ArgumentError, match="Only dynamic lengths can change"):
        graph.from_pte(FILE, {"input_0": (4, 1)})


def test_an_unknown_method_or_operator_is_named():
    with pytest.raises(ok.ArgumentError, match=r"no method 'smoth'; it has \['forward', 'smooth'"):
        graph.from_pte(FILE, method="smoth")
    g = graph.from_pte(FILE, method="smooth")
    assert "circle::squareplus.out" in g.operators
    assert "no operator circle::squareplus.out" in graph.infer(g).summary()
    with pytest.raises(ok.UnsupportedError, match=r"no operator circle::squareplus\.out"):
        graph.run(g, {"input_0": points(2)})


def squareplus(x):
    return (x + np.sqrt(x * x + 1)) / 2


def by_pattern(lib, **options):
    schema = "squareplus(Tensor self) -> Tensor"
    kernels.pointwise(lib, schema, kernels.same(), numpy=squareplus, **options)


def only_out(lib):
    def kernel(self, *, out):
        kernels.resize_out(out, self.shape)
        return out.copy_(ok.from_numpy(squareplus(self.numpy())))

    lib.define("squareplus.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)")
    lib.impl("squareplus.out", kernel, "CPU")


@pytest.mark.parametrize("define", [by_pattern, lambda lib: by_pattern(lib, out=None), only_out])
def test_a_custom_operator_runs_on_the_users_kernel(define):
    with ok.Library("circle", "a test") as lib:
        define(lib)
        g = graph.from_pte(FILE, method="smooth")
        compiled = graph.compile(g)
        for x in (points(3), points(9)):
            assert_gives(graph.run(g, {"input_0": x}), circle(x, squareplus))
            assert_gives(compiled({"input_0": x}), circle(x, squareplus))


def test_the_plan_is_drawn_beside_ours():
    g = graph.from_pte(FILE)
    blocks = {block.values[0]: block for block in g.plan.blocks}
    assert blocks["addmm_1"][2:] == (64 * 8 * 4, 1, 2)
    assert (g.plan.nbytes, g.plan.peak) == (4096, 4096)
    ours = graph.passes.plan_memory(g, g.bounds)
    picture = viz.draw(g.plan, ours, titles=("$theirs$", "ours"))
    assert f"ours\n{ours.summary()}" in picture.text
    assert picture.png.startswith(b"\x89PNG")
    with pytest.raises(ok.ArgumentError, match="must be a memory plan"):
        viz.draw(g.plan, g)


def test_the_shapes_command_lists_the_operators(capsys):
    assert main(["shapes", str(FILE)]) == 0
    assert "  aten::relu.out\n    v1/6;0,1|6;0,1|6;0,1\n" in capsys.readouterr().out
    assert main(["shapes", str(FILE), "--method", "smooth", "--json"]) == 0
    assert "circle::squareplus.out" in json.loads(capsys.readouterr().out)["operators"]


def replacing(old, new):
    """A vector of sizes is its length and then its items."""
    return lambda data: data.replace(struct.pack("<3i", *old), struct.pack("<3i", *new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is not an ExecuTorch program"),
        (lambda data: data.replace(b"ET12", b"ET13"), "has format ET13, but opkit reads ET12"),
        (lambda data: data[:20], "damaged: its header needs bytes"),
        (lambda data: data[:-1], "damaged: a segment needs bytes"),
        (replacing((2, 64, 8), (2, 64, 9)), "lies outside its arena"),
        (
            replacing((2, 2, 8), (2, 2, 7)),
            r"damaged: node 'permute_copy_0' .* gives float32\[2, 8\], .* planned float32\[2, 7\]",
        ),
    ],
)
def test_damage_is_named(tmp_path, change, message):
    (tmp_path / "a.pte").write_bytes(change(FILE.read_bytes()))
    with pytest.raises(ok.OpkitError, match=message):
        graph.from_pte(tmp_path / "a.pte")


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(ok.GraphError, match="cannot read"):
        graph.from_pte(tmp_path / "missing.pte")
    with pytest.raises(ok.ArgumentError, match="expected the path of a file, found bytes"):
        graph.from_pte(FILE.read_bytes())


def test_a_mutated_file_runs_or_raises_an_opkit_error(tmp_path):
    rng, sound, refused = random.Random(0), FILE.read_bytes(), 0
    for _ in range(150):
        data, place = bytearray(sound), rng.randrange(len(sound) // 4) * 4
        data[place : place + 4] = struct.pack("<I", rng.choice([0, 1, 7, 2**30, 2**32 - 1]))
        (tmp_path / "a.pte").write_bytes(data)
        try:
            graph.run(graph.from_pte(tmp_path / "a.pte"), {"input_0": points(3)})
        except ok.OpkitError:
            refused += 1
    assert 25 < refused < 150
