"""A graph from torch.export takes the inputs that the exported program takes, and no others."""

import io
import itertools
import math
import pickle
import warnings
from functools import partial

import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.graph import passes


def export(torch, function, examples, dynamic, **options):
    class Wrapper(torch.nn.Module):
        def forward(self, *xs):
            return function(*xs)

    with warnings.catch_warnings(action="ignore"):
        shapes = dynamic and {"xs": tuple(dynamic)}
        return torch.export.export(Wrapper(), examples, dynamic_shapes=shapes, **options)


def ramps(torch, *lengths):
    return tuple(torch.arange(length) + 1.0 for length in lengths)


def hold_to_the_program(torch, program, sizes):
    """Returns, for each set of lengths, whether the program takes it."""
    module, g = program.module(), graph.from_torch(program)
    rewritten = passes.remove_dead_nodes(passes.merge_repeated_nodes(passes.fold_constants(g)))
    runs = [partial(graph.run, g), graph.compile(pickle.loads(pickle.dumps(rewritten)))]
    taken = {}
    for lengths in sizes:
        inputs = ramps(torch, *lengths)
        feed = {f"xs_{place}": x for place, x in enumerate(inputs)}
        try:
            wanted = module(*inputs)
        except (AssertionError, RuntimeError):
            wanted = None
        taken[lengths] = wanted is not None
        for run in runs:
            if wanted is None:
                with pytest.raises(
                    ValueError, match=r"exported for|cannot be|d is|must be true|asserts"
                ):
                    run(feed)
            else:
                np.testing.assert_array_equal(run(feed)[0].numpy(), wanted.numpy())
    assert set(taken.values()) == {True, False}
    return g, taken


def hold_the_report_too(torch, program, sizes):
    g, taken = hold_to_the_program(torch, program, sizes)
    conditions = graph.infer(g).conditions
    for lengths, is_taken in taken.items():
        named = {f"xs_{place}_0": length for place, length in enumerate(lengths)}
        assert all(graph.at(conditions, **named)) == is_taken
    return g


def test_a_branch_on_a_length_is_a_condition(torch):
    dynamic = [{0: torch.export.Dim.DYNAMIC}]
    program = export(
        torch, lambda x: x * 2 if x.shape[0] > 4 else x + 100, ramps(torch, 8), dynamic
    )
    g = hold_the_report_too(torch, program, [(n,) for n in range(7)])
    report = graph.infer(g)
    assert report.conditions == [("xs_0_0 >= 5", "xs_0")]
    assert graph.at(graph.shape_get(g.pushes[0]), xs_0_0=5) == (5,)
    with pytest.raises(ok.ShapeError, match="needs xs_0_0 >= 5"):
        graph.at(graph.shape_get(g.pushes[0]), xs_0_0=3)
    with pytest.raises(ok.ShapeError, match="exported for xs_0_0 >= 5, but xs_0_0 is 3"):
        passes.lower(g, {"xs_0": (3,)})


@pytest.mark.parametrize("how", ["saved", "strict", "deferred"])
def test_guards_that_no_range_expresses(torch, how):
    def function(x, y):
        n, m = x.shape[0], y.shape[0]
        return x * 2 if n % 2 == 0 and n > m and m != 4 else y

    options = {
        "strict": how == "strict",
        "prefer_deferred_runtime_asserts_over_guards": how == "deferred",
    }
    program = export(
        torch, function, ramps(torch, 8, 3), [{0: torch.export.Dim.DYNAMIC}] * 2, **options
    )
    if how == "saved":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    hold_the_report_too(torch, program, itertools.product((2, 5, 6), (1, 3, 4, 7)))


def test_guards_through_floats_and_bits(torch):
    def function(x):
        n = x.shape[0]
        return x * 2 if n**0.5 > 1.5 and math.ceil(n / 3) % 2 and n & (n - 1) == 0 else x

    program = export(torch, function, ramps(torch, 8), [{0: torch.export.Dim.DYNAMIC}])
    hold_the_report_too(torch, program, [(n,) for n in (2, 3, 4, 7, 8, 16, 32)])


def test_derived_lengths_and_their_bounds(torch):
    d = torch.export.Dim("d", max=5)
    program = export(torch, lambda x, y: x.sum() + y, ramps(torch, 8, 5), [{0: 2 * d}, {0: d + 1}])
    sizes = [(2, 2), (4, 3), (5, 3), (6, 3), (10, 6), (12, 7)]
    g, _ = hold_to_the_program(torch, program, sizes)
    assert graph.infer(g).conditions == [("d <= 5", "xs_0")]
    assert [str(graph.shape_get(pull)) for pull in g.pulls] == ["float32[2*d]", "float32[d + 1]"]
    torch.export.save(program, file := io.BytesIO())  # which drops the name
    hold_the_report_too(torch, torch.export.load(io.BytesIO(file.getvalue())), sizes)


@pytest.mark.parametrize("strict", [False, True])
def test_lengths_have_the_users_names(torch, strict):
    Dim = torch.export.Dim
    batch, taken = Dim("batch"), Dim("xs_0_1")
    dynamic = [{0: batch, 1: Dim.DYNAMIC}, {0: batch + 2, 1: taken}]
    examples = torch.ones(3, 4), torch.ones(5, 6)
    program = export(torch, lambda x, y: x.sum(1) + y[2:].sum(1), examples, dynamic, strict=strict)
    g = graph.from_torch(program)
    graph.infer(g)
    shapes = [str(graph.shape_get(each)) for each in (*g.pulls, *g.pushes)]
    assert shapes == ["float32[batch, xs_0_1_1]", "float32[batch + 2, xs_0_1]", "float32[batch]"]
    with pytest.raises(ok.ShapeError, match="batch is 2 in 'xs_0'"):
        graph.run(g, {"xs_0": torch.ones(2, 2), "xs_1": torch.ones(3, 2)})


@pytest.mark.parametrize("least", [1, 2])
def test_a_stated_minimum_of_1_or_2_is_a_condition(torch, least):
    dynamic = [{0: torch.export.Dim("n", min=least)}]
    g = graph.from_torch(export(torch, torch.neg, ramps(torch, 4), dynamic))
    graph.run(g, {"xs_0": torch.ones(least)})
    with pytest.raises(ok.ShapeError, match=f"exported for n >= {least}"):
        graph.run(g, {"xs_0": torch.ones(least - 1)})


def test_a_size_oblivious_export_keeps_a_branch_on_1(torch):
    dynamic = [{0: torch.export.Dim.AUTO}]
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = export(torch, lambda x: x if x.shape[0] == 1 else -x, ramps(torch, 4), dynamic)
    _, taken = hold_to_the_program(torch, program, [(1,), (2,)])
    assert not taken[1,]


@pytest.mark.parametrize(
    ("after", "is_taken"),
    [
        (lambda y: y.softmax(-1).mean(-1) * 2, True),
        (lambda y: y / y.shape[0], False),
        (lambda y: y.exp()[..., 0], False),
        (lambda y: y.view(-1, 4), False),
    ],
)
def test_squeezing_a_batch_of_1_gives_the_models_answer_or_is_refused(torch, after, is_taken):
    dynamic, x = [{0: torch.export.Dim("n")}], torch.arange(4.0).view(1, 1, 4)
    g = graph.from_torch(
        export(torch, lambda x: after(x.squeeze()), (torch.ones(3, 1, 4),), dynamic)
    )
    assert graph.infer(g).conditions == ([] if is_taken else [("n != 1", "assert")])
    if is_taken:
        np.testing.assert_allclose(graph.run(g, {"xs_0": x})[0].numpy(), after(x.squeeze()), 1e-6)
    else:
        with pytest.raises(ok.InvalidValueError, match="squeeze would drop it"):
            graph.run(g, {"xs_0": x})


def test_a_length_is_rounded_and_divided_by(torch):
    def function(x):
        return x + round(x.shape[0] / 4) + 2 / x.shape[0]

    g = graph.from_torch(export(torch, function, ramps(torch, 8), [{0: torch.export.Dim.AUTO}]))
    for run in (partial(graph.run, g), graph.compile(g)):
        np.testing.assert_allclose(run({"xs_0": torch.ones(10)})[0].numpy(), [3.2] * 10, 1e-6)
    with pytest.raises(ok.OpkitError, match="divides by 0"):
        graph.run(g, {"xs_0": torch.ones(0)})


def test_assertions_about_data_are_checked_in_each_run(torch):
    def function(x):
        torch._check(x[x > 3].shape[0] >= 2)
        torch.sym_constrain_range(x.sum().int().item(), max=30)
        torch._assert_async((x != 7).all(), "no sevens")
        return x + 1

    program = export(torch, function, ramps(torch, 6), [{0: torch.export.Dim.DYNAMIC}])
    g, _ = hold_to_the_program(torch, program, [(n,) for n in range(3, 10)])
    assert "no sevens" in str(graph.infer(g).to_dict()["checks"])


def test_python_inputs_are_fixed_or_guarded(torch):
    def function(x, n, negate, scale):
        return -x * n * scale if negate and n > 3 else x

    dynamic = [None, torch.export.Dim.DYNAMIC, None, None]
    g = graph.from_torch(export(torch, function, (torch.ones(1), 5, True, 0.5), dynamic))
    assert graph.at(graph.infer(g).conditions[0], xs_1=3) is False
    feed = {"xs_0": [1.0], "xs_1": 4}
    for run in (partial(graph.run, g), graph.compile(g), partial(graph.run, passes.lower(g))):
        assert run(feed)[0].tolist() == run(feed | {"xs_2": True, "xs_3": 0.5})[0].tolist() == [-2]
        with pytest.raises(ok.ShapeError, match="exported for xs_1 >= 4"):
            run(feed | {"xs_1": 3})
        with pytest.raises(ok.ArgumentError, match="'xs_2' cannot be changed: export has fixed it"):
            run(feed | {"xs_2": False})


def test_guards_find_inputs_inside_containers_and_keywords(torch):
    class Model(torch.nn.Module):
        def forward(self, batch, *, mask):
            ids = batch["ids"][1]
            return ids * 2 if ids.shape[0] % 3 == 0 and mask.shape[0] != 4 else ids

    dynamic = {0: torch.export.Dim.DYNAMIC}
    shapes = {"batch": {"ids": [None, dynamic]}, "mask": dynamic}
    examples = ({"ids": list(ramps(torch, 2, 6))},), {"mask": torch.ones(5)}
    g = graph.from_torch(torch.export.export(Model(), *examples, dynamic_shapes=shapes))
    found = [holds for holds, _ in graph.infer(g).conditions]
    assert found == ["batch_ids_1_0 % 3 == 0", "mask_0 != 4"]


def test_one_example_for_two_inputs_makes_them_one(torch):
    same = torch.ones(1)
    g = graph.from_torch(export(torch, lambda a, b: a - 2 * b, (same, same), None))
    assert graph.run(g, {"xs_0": [3.0], "xs_1": [3.0]})[0].tolist() == [-3]
    with pytest.raises(ok.InvalidValueError, match="one example for both"):
        graph.run(g, {"xs_0": [1.0], "xs_1": [3.0]})


def test_a_change_to_an_input_is_refused(torch):
    with pytest.raises(ok.UnsupportedError, match="the program changes 'xs_0'"):
        graph.from_torch(export(torch, lambda x: x.add_(1) * 2, ramps(torch, 2), None))
