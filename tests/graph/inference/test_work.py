"""Inference does work in proportion to a graph's size, however its lengths grow."""

import itertools
import sys

import pytest
from onnx_models import check_named, parse, random_feed, runtime_session

import opkit as ok
from opkit import graph
from opkit.core.symbolic import terms

CONSTANTS = """<int64[1] one = {1}, int64[1] last = {-1}, int64[1] zero = {0},
    int64[1] huge = {1000000000000}, int64[2] pads = {0, 1}>"""


def each(pattern, count, between=" "):
    """The pattern for each number, with that in place of @ and the next in place of $."""
    numbers = range(count) if isinstance(count, int) else count
    return between.join(pattern.replace("@", str(i)).replace("$", str(i + 1)) for i in numbers)


def wide(op, dims, count, extra=""):
    inputs, names = each(f"float[{dims}] x@", count, ", "), each("x@", count, ", ")
    extra_input = extra and f", float[{extra}] z"
    return parse(f"g ({inputs}{extra_input}) => (y) {{ y = {op}({names}{extra and ', z'}) }}", 19)


def chain(inputs, first, step, count, last="Identity"):
    body = f"{first} {each(step, count)} y = {last}(v{count})"
    return parse(f"g ({inputs}) => (y) {CONSTANTS} {{ {body} }}", 19)


def equalities(step, count):
    """Each length is tied to the one before it, from the last to the first."""
    inputs, body = each("float[A@] x@", count + 1, ", "), each(step, range(count)[::-1])
    return parse(f"g ({inputs}) => ({each('y@', count, ', ')}) {CONSTANTS} {{ {body} }}", 19)


def infer(model):
    return graph.infer(graph.from_onnx(model))


def calls(model):
    """How many Python functions inference calls, with nothing cached from earlier expressions."""
    for function in vars(terms).values():
        getattr(function, "cache_clear", list)()
    g, counter = graph.from_onnx(model), itertools.count()
    sys.setprofile(lambda *event: next(counter))
    try:
        graph.infer(g)
    finally:
        sys.setprofile(None)
    return next(counter)


def undecided(count):
    """Each Squeeze imposes nothing in the end, after a growing number of conditions."""
    step = "v$ = MatMul(v@, x$) s$ = Reshape(x$, k)"
    inputs = each("float[?, ?] x@", count + 1, ", ")
    return chain(f"{inputs}, int64[K] k", "v0 = Relu(x0)", step, count)


@pytest.mark.parametrize(
    "make",
    [
        lambda count: wide("Concat <axis=1>", "?, 3", count),
        lambda count: wide("Concat <axis=0>", "?, 3", count),
        lambda count: wide("Concat <axis=1>", "?, ?", count),
        lambda count: equalities("y@ = MatMul(x@, x$)", count),
        undecided,
    ],
    ids=["equal", "summed", "excused", "equalities", "undecided"],
)
def test_four_times_the_size_is_about_four_times_the_work(make):
    infer(make(2))
    assert calls(make(48)) < 5 * calls(make(12))


def test_a_wide_concat_has_a_known_shape_and_plain_equalities():
    report = infer(wide("Concat <axis=1>", "?, 3", 60))
    assert str(report.values["y"]) == "float32[x0_0, 180]" and not report.unknowns
    for sizes in ({}, *({f"x{place}_0": 3} for place in range(60))):
        sizes = {f"x{place}_0": 2 for place in range(60)} | sizes
        assert all(graph.at(report.conditions, **sizes)) == (3 not in sizes.values())
    assert [holds.split()[1:2] for holds, _ in report.conditions] == [["=="]] * 59
    assert all(len(holds.split()) == 3 for holds, _ in report.conditions)


@pytest.mark.parametrize("op", ["Sum", "Max"])
def test_a_wide_broadcast_allows_just_the_sizes_that_work(onnxruntime, op):
    rows = [(1,) * 7, (1, 1, 1, 1, 1, 0, 1), (1, 3, 1, 1, 1, 3, 3), (1, 1, 1, 1, 2, 1, 3)]
    rows += [(2, 1, 1, 1, 1, 1, 0), (1, 1, 1, 1, 1, 1, 4)]
    sizes = [{f"x{place}_0": length for place, length in enumerate(row)} for row in rows]
    model = wide(op, "x@_0, 2", 7)
    assert not check_named(onnxruntime, model, sizes, exact=True).unknowns


def test_a_very_wide_broadcast_gets_a_fresh_symbol():
    report = infer(wide("Sum", "?", 130))
    assert "too long to keep" in report.why("y")[0].why


@pytest.mark.parametrize("operands", ["one, last", "last, one, zero, last"])
def test_a_chain_of_slices_keeps_one_short_length(operands):
    model = chain("float[N] x", "v0 = Relu(x)", f"v$ = Slice(v@, {operands})", 12)
    assert str(infer(model).values["y"]) == "float32[max(N - 24, 0)]"


def test_a_long_chain_of_equalities_needs_no_deep_stack():
    report = infer(equalities("p@ = Pad(x@, pads) y@ = MatMul(p@, x$)", 200))
    assert str(report.values["p199"]) == "float32[A0 + 200]"


@pytest.mark.parametrize("other", ["v@", "huge"])
def test_a_length_that_is_multiplied_again_and_again_becomes_unknown(other):
    model = chain("float[N] x", "v0 = Shape(x)", f"v$ = Mul(v@, {other})", 400, "ConstantOfShape")
    assert infer(model).to_dict()["values"]["y"]["shape"] == ["u0"]


def test_a_length_that_conditions_square_is_refused():
    with pytest.raises(ok.ShapeError, match="more than 1000 factors"):
        infer(equalities("s@ = Shape(x@) t@ = Tile(x@, s@) y@ = MatMul(t@, x$)", 40))


def test_a_product_of_many_sums_is_not_multiplied_out():
    inputs, first = f"float[{each('?', 30, ', ')}] x", "s = Shape(x) v0 = Add(s, one)"
    assert str(infer(chain(inputs, first, "", 0, "ReduceProd")).values["y"]) == "int64[1]"
    report = infer(chain(inputs, first, "", 0, "ConstantOfShape"))
    assert "more than 500 terms" in report.why("y")[0].why


def test_a_rank_that_doubles_becomes_unknown():
    report = infer(chain("int64[1, 1] x", "v0 = Abs(x)", "v$ = Gather(v@, v@)", 40))
    assert "stops at 64" in report.why("y")[0].why


def test_huge_constants_are_never_made():
    first = "c = ConstantOfShape(huge) t = Tile(one, huge) e = Expand(one, huge) "
    report = infer(chain("", first + "v0 = Range(zero, huge, one)", "", 0))
    assert {report.values[name].dims for name in "ctey"} == {(10**12,)}


@pytest.mark.parametrize("op", ["Concat <axis=1>", "Sum"])
def test_a_mismatch_among_many_inputs_is_explained(op):
    with pytest.raises(ok.ShapeError, match="the 3 on axis 0 comes from axis 0 of input 'z'"):
        infer(wide(op, "2, 4", 60, extra="3, 4"))


@pytest.mark.parametrize(
    "inputs",
    [
        "float[A, 2] a, float[B, 1] b, float[C, 3] c",
        "float[A, D] a, float[B, 1] b, float[C, D] c",
        "float[A, D] a, float[B, E] b, float[C, D] c",
        "float[A, 1, D] a, float[B, 2, D] b, float[A, C, E] c",
    ],
)
def test_a_concat_of_several_has_the_runtimes_shape_where_it_is_allowed(onnxruntime, inputs):
    model = parse(f"g ({inputs}) => (y) {{ y = Concat <axis=1> (a, b, c) }}")
    g, session = graph.from_onnx(model), runtime_session(onnxruntime, model)
    report, names = graph.infer(g), sorted(g.symbols())
    for row in itertools.product(range(3), repeat=len(names)):
        sizes = dict(zip(names, row, strict=True))
        feed = random_feed(model, sizes)
        try:
            (result,) = session.run(None, feed)
        except Exception as error:
            assert "ONNXRuntimeError" in str(error)
            continue
        if result.size == sum(each.size for each in feed.values()):  # else part is uninitialised
            assert all(graph.at(report.conditions, **sizes)), sizes
            assert graph.at(report.values["y"], **sizes) == result.shape, sizes
            assert graph.run(g, feed)[0].shape == result.shape
