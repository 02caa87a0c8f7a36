"""The operators through which shapes flow, against ONNX Runtime with named lengths."""

import itertools
import random

import numpy as np
import pytest
from onnx_models import check_named, named, one_node, parse, run_in_runtime

import opkit as ok
from opkit import graph

END = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def model_of(op_type, shapes, *constants, opset=19, **options):
    inputs = [np.zeros([1] * len(shape), np.float32) for shape in shapes]
    model, _ = one_node(op_type, inputs, opset, constants, **options)
    return named(model, **{f"x{place}": list(shape) for place, shape in enumerate(shapes)})


def case(op_type, *args, **options):
    return pytest.param(model_of(op_type, *args, **options), id=op_type)


CASES = [
    case("Shape", [("A", 3, "B")]),
    case("Shape", [("A", 3, "B")], start=-2, end=7),
    case("Shape", [("A", 3)], start=2, end=1),
    case("Size", [("A", 3, "B")]),
    case("Gather", ["AB"], ints(2, -1), axis=1),
    case("Gather", ["AB"], np.array(-2), axis=-2),
    case("Gather", ["AB"], np.array([[0, 1], [1, -2]], np.int32)),
    case("Gather", ["AB"], ints()),
    case("Slice", ["AB"], opset=9, starts=[1, -3], ends=[-1, 1000]),
    case("Slice", ["AB"], ints(-1, 1), ints(-END, END), ints(1, 0), ints(-2, 3)),
    case("Slice", ["A"], ints(-1), ints(2**31 - 1), ints(0), ints(-1)),
    case("Slice", [("A", 3)], ints(1), ints(END), ints(0), ints(END)),
    *(case("Reshape", ["AB"], ints(*to)) for to in [(0, -1), (-1, 2), (-1, 0), (2, 5), (0, 0, 1)]),
    *(case("Reshape", ["AB"], ints(*to), allowzero=1) for to in [(2, -1), (0, 5)]),
    *(case("Flatten", ["AB"], axis=axis) for axis in (0, 1, 2, -1)),
    case("Squeeze", ["AB"], ints(-1)),
    case("Squeeze", [("A", 1)], opset=11, axes=[1]),
    case("Unsqueeze", ["AB"], ints(-1, 0)),
    case("Transpose", ["AB"]),
    *(case("Expand", ["AB"], ints(*to)) for to in [(2, 1, 5), (1,), (0,), ()]),
    case("Tile", ["AB"], ints(2, 0)),
    case("Tile", ["AB"], ints(1, 3)),
    case("Split", ["AB"], opset=11, outputs=2, axis=1),
    case("Split", ["AB"], opset=11, outputs=2, split=[2, 3]),
    case("Split", ["AB"], ints(0, 2), opset=13, outputs=2, axis=-1),
    *(case("Split", ["A"], outputs=count, num_outputs=count) for count in (1, 2, 3, 4)),
    case("Concat", ["AB", "CB"], axis=0),
    case("Pad", ["AB"], opset=9, pads=[1, 0, 2, 1], value=1.5),
    case("Pad", ["AB"], ints(-3, 1, 2, -2), np.float32(7)),
    *(case("Pad", ["AB"], ints(1, -1, 1, 2), mode=mode) for mode in ("edge", "reflect")),
    *(case("Cast", ["A"], to=code) for code in (3, 6, 7, 9, 10, 11)),
    case("CastLike", ["A"], ints(1)),
    case("NonZero", ["AB"]),
    case("NonZero", [""]),
]


@pytest.mark.parametrize("model", CASES)
def test_shapes_values_and_conditions_are_the_runtimes(onnxruntime, model):
    check_named(onnxruntime, model, exact=True)


def test_wrapping_pads_go_round_more_than_once(onnxruntime):
    check_named(onnxruntime, model_of("Pad", ["AB"], ints(4, -1, 3, 6), mode="wrap"), (1, 2, 5))


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize("parts", ["s, free", "free, s, two", "less, two", "two, less, s"])
def test_a_computed_length_may_turn_out_0_or_minus_1(onnxruntime, parts, allowzero):
    text = f"""g (float[A, B] x, float[C] z) => (y)
        <int64[1] free = {{-1}}, int64[1] two = {{2}}> {{
        s = Shape(z) less = Add(s, free) t = Concat <axis=0> ({parts})
        y = Reshape <allowzero={allowzero}> (x, t) }}"""
    check_named(onnxruntime, parse(text, 19), (0, 1, 2, 3, 4), exact=True)


def test_a_tensor_that_adds_nothing_joins_whatever_its_other_lengths(onnxruntime):
    model = model_of("Concat", ["AB", "CD"], axis=0)
    rows = [(0, 2, 3, 4), (3, 4, 0, 2), (0, 2, 0, 3), (2, 0, 0, 3), (1, 2, 3, 2), (1, 2, 1, 3)]
    sizes = [dict(zip("ABCD", row, strict=True)) for row in rows]
    check_named(onnxruntime, model, sizes, exact=True)


def test_every_kind_of_slice(onnxruntime):
    places = [-END, -3, -1, 0, 2, END]
    for start, end, step in itertools.product(places, places, [1, 2, -1, -3]):
        model = model_of("Slice", ["A"], ints(start), ints(end), ints(0), ints(step))
        check_named(onnxruntime, model, range(6), exact=True)


def test_ranges_of_floats_have_the_runtimes_length(onnxruntime):
    draw = random.Random(0)
    for _ in range(150):
        limits = [np.float32(draw.randint(-30, 30) / 10) for _ in "ab"]
        delta = np.float32(draw.choice([0.1, 0.3, -0.2, 0.7]))
        check_named(onnxruntime, model_of("Range", [], *limits, delta))


@pytest.mark.parametrize(
    ("given", "shape", "allowzero", "wanted"),
    [((2, 3, 4), [0, -1], 0, (2, 12)), ((0, 6), [0, 2, -1], 0, None), ((3, 0), [0, 5], 1, (0, 5))],
)
def test_reshape_with_0_and_minus_1(given, shape, allowzero, wanted):
    g = graph.from_onnx(model_of("Reshape", [given], ints(*shape), allowzero=allowzero))
    feed = {"x0": np.zeros(given, np.float32)}
    for shape_by in (lambda: graph.infer(g).values["y0"].dims, lambda: graph.run(g, feed)[0].shape):
        if wanted is None:
            with pytest.raises(ok.ShapeError, match="-1 could be any length"):
                shape_by()
        else:
            assert shape_by() == wanted


def test_two_symbols_broadcast_to_neither_the_first_nor_the_larger():
    report = graph.infer(graph.from_onnx(model_of("Add", ["A", "B"]))).to_dict()
    (length,), (condition,) = report["values"]["y0"]["shape"], report["conditions"]
    for a, b, wanted in [(1, 3, 3), (3, 1, 3), (0, 1, 0), (2, 3, None)]:
        sizes = {"A": a, "B": b}
        assert (eval(length, sizes) if eval(condition["holds"], sizes) else None) == wanted


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = Slice(x, k, ends, one)", "float32[A, u0, 4]"),
        ("y = Slice(x, one, ends, k)", "float32[u0, u1, u2]"),
        ("p = Concat <axis=0> (k, one) y = Pad(x, p, , one)", "float32[A, u0, 4]"),
        ("s = Concat <axis=0> (k, one, one) y = Tile(x, s)", "float32[A*u0, 6, 4]"),
        ("s = Concat <axis=0> (one, k) y = Expand(x, s)", "float32[A, 6, 4]"),
        ("s = Concat <axis=0> (k, one) y = Reshape(x, s)", "float32[24*A, 1]"),
        ("s = Concat <axis=0> (one, k) y = ConstantOfShape(s)", "float32[1, u0]"),
        ("y = Unsqueeze(x, k)", "float32[u0, u1, u2, u3]"),
        ("s = Concat <axis=0> (k, k) z, y = Split <axis=1> (x, s)", "float32[A, 6 - u0, 4]"),
    ],
)
def test_an_unknown_operand_costs_only_the_lengths_that_it_decides(body, wanted):
    constants = "<int64[1] one = {1}, int64[1] ends = {5}>"
    model = parse(f"g (float[A, 6, 4] x, int64[1] k) => (y) {constants} {{ {body} }}", 19)
    assert str(graph.infer(graph.from_onnx(model)).values["y"]) == wanted


def test_where_broadcasts_three_ways(onnxruntime):
    text = "g (bool[A] c, float[B] a, float[C, 1] b) => (y) { y = Where(c, a, b) }"
    check_named(onnxruntime, parse(text, 16), exact=True)


@pytest.mark.parametrize(
    "model",
    [
        case("Gather", [(3,)], ints(3)),
        case("Slice", [(3,)], ints(0), ints(1), ints(0), ints(0)),
        case("Slice", [(3, 3)], ints(0, 0), ints(1, 1), ints(0, 0)),
        case("Reshape", [(6,)], ints(-1, -1)),
        case("Reshape", [(6,)], ints(-2, 3)),
        case("Squeeze", [(2,)], ints(0)),
        case("Expand", [(1,)], ints(-1)),
        case("Tile", [(2,)], ints(1, 2)),
        case("Split", [(5,)], outputs=4, num_outputs=4),
        case("Pad", [(3,)], ints(3, 0), mode="reflect"),
        case("Pad", [(3,)], ints(1)),
        case("Concat", [(2, 3), (0, 3)], axis=1),
        case("Range", [], np.float32(0), np.float32(1), np.float32(0)),
        case("Range", [], np.int64(0), np.int64(1), np.int64(0)),
    ],
)
def test_what_the_runtime_refuses_is_refused(onnxruntime, model):
    g = graph.from_onnx(model)
    feed = {pull.name: np.zeros(pull.attributes["shape"].dims, np.float32) for pull in g.pulls}
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_in_runtime(onnxruntime, model, feed)
    for action in (lambda: graph.infer(g), lambda: graph.run(g, feed)):
        with pytest.raises(ok.OpkitError, match=r"^node 'y0' \("):
            action()
