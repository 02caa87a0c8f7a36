"""If, Loop and Scan against ONNX Runtime: sound at every size, and as resolved as can be."""

import numpy as np
import pytest
from onnx_models import check_named, parse

import opkit as ok
from opkit import graph

LENGTH = "shape = Shape(x) zero = Constant<value_int=0>() n = Gather(shape, zero)"
LONG = f"{LENGTH} two = Constant<value_int=2>() c = Greater(n, two)"
DOUBLED = "t () => (float[] a) { a = Concat<axis=0>(x, x) }"
NEGATED = "e () => (float[] b) { b = Neg(x) }"
FIVE_ROWS = "t () => (float[] a) { s = Constant<value_ints=[5, 3]>() a = Reshape(x, s) }"
BROKEN = "t () => (float[] a) { s = Constant<value_ints=[-1, -1]>() a = Reshape(x, s) }"


def choice(then_branch, before="", inputs="", else_branch=NEGATED):
    branches = f"then_branch={then_branch}, else_branch={else_branch}"
    return parse(f"g (float[N, 3] x{inputs}) => (y) {{ {before} y = If<{branches}>(c) }}", 17)


def shape(report, name="y"):
    return report.to_dict()["values"][name]["shape"]


def flags(onnxruntime, model, **options):
    for flag in (False, True):
        report = check_named(
            onnxruntime, model, feed=lambda _, c=flag: {"c": np.array(c)}, **options
        )
    return report


def test_a_known_condition_takes_its_branch_and_ignores_the_other():
    report = graph.infer(graph.from_onnx(choice(BROKEN, "c = Constant<value=bool {0}>()")))
    assert (shape(report), report.conditions) == (["N", 3], [])


def test_a_condition_on_lengths_gives_an_expression(onnxruntime):
    report = check_named(onnxruntime, choice(DOUBLED, LONG))
    assert [eval(shape(report)[0], {"N": n}) for n in (2, 3)] == [2, 6]


def test_a_branch_binds_only_the_sizes_that_take_it(onnxruntime):
    check_named(onnxruntime, choice(FIVE_ROWS, LONG), (0, 1, 2, 3, 5, 6), exact=True)


def test_when_data_decides_only_the_differing_length_is_fresh(onnxruntime):
    report = flags(onnxruntime, choice(FIVE_ROWS, inputs=", bool c"))
    assert shape(report)[0] != "N" and shape(report)[0].isidentifier() and shape(report)[1] == 3
    assert report.conditions == []


def test_a_branch_that_cannot_fit_does_not_fail_the_model():
    report = graph.infer(graph.from_onnx(choice(BROKEN, inputs=", bool c")))
    assert (shape(report), report.conditions) == (["N", 3], [])
    report = graph.infer(graph.from_onnx(choice(BROKEN, LONG)))
    assert [eval(report.conditions[0].holds, {"N": n}) for n in (2, 3)] == [True, False]


def test_two_branches_that_cannot_fit_do():
    with pytest.raises(ok.ShapeError, match="-1"):
        graph.infer(graph.from_onnx(choice(BROKEN, inputs=", bool c", else_branch=BROKEN)))


def test_branches_of_different_ranks_leave_the_rank_unknown(onnxruntime):
    total = "t () => (float[] a) { a = ReduceSum<keepdims=0>(x) }"
    assert shape(flags(onnxruntime, choice(total, inputs=", bool c"))) is None


def looping(step, trips="n", before=LENGTH, inputs="", cond="", going="Identity(on)"):
    return parse(
        f"""g (float[N, 3] x{inputs}) => (y, rows) {{ {before}
        y, rows = Loop<body = b (int64 i, bool on, float[R, 3] v)
            => (bool go, float[] w, float[] r) {{
            {step} go = {going} r = ReduceMax<axes=[0], keepdims=0>(x)
        }}>({trips}, {cond or '""'}, x) }}""",
        17,
    )


SIZES = (1, 2, 5)


def test_a_loop_keeps_what_does_not_change(onnxruntime):
    report = check_named(onnxruntime, looping("w = Add(v, x)"), SIZES)
    assert (shape(report), shape(report, "rows")) == (["N", 3], ["N", 3])


def test_steady_growth_is_a_product(onnxruntime):
    report = check_named(onnxruntime, looping("w = Concat<axis=0>(v, x)"), SIZES)
    assert eval(shape(report)[0], {"N": 4}) == 20


def test_other_growth_is_a_fresh_symbol(onnxruntime):
    report = check_named(onnxruntime, looping("w = Concat<axis=0>(v, v)"), SIZES)
    assert shape(report)[0] != "N" and shape(report)[0].isidentifier() and shape(report)[1] == 3


def test_a_short_loop_is_followed_step_by_step(onnxruntime):
    model = looping("w = Concat<axis=0>(v, v)", before="n = Constant<value_int=3>()")
    report = check_named(onnxruntime, model, SIZES)
    assert (shape(report), shape(report, "rows")) == (["8*N", 3], [3, 3])


@pytest.mark.parametrize("trips", [-1, 0, 1, 3])
def test_a_trip_count_from_data(onnxruntime, trips):
    model = looping("w = Concat<axis=0>(v, x)", before="", inputs=", int64 n")
    check_named(onnxruntime, model, SIZES, lambda _: {"n": np.array(trips)})


def test_the_body_ends_the_loop_even_with_no_cond_input(onnxruntime):
    model = looping("w = Neg(v) one = Constant<value_int=1>()", going="Less(i, one)")
    assert shape(check_named(onnxruntime, model, SIZES), "rows")[0] != "N"


def test_a_loop_that_may_not_run_imposes_nothing_then(onnxruntime):
    step = "s = Constant<value_ints=[5, 3]>() w = Reshape(v, s)"
    check_named(onnxruntime, looping(step, before=LONG, cond="c"), (1, 2, 3, 5), exact=True)
    assert not flags(
        onnxruntime, looping(step, inputs=", bool c", cond="c"), sizes=SIZES
    ).conditions


@pytest.mark.parametrize("trips", [0, 2])
def test_with_no_trips_a_named_length_of_a_scanned_value_is_zero(onnxruntime, trips):
    model = parse("""g (float[N, 3] x, int64 n) => (y, rows) {
        y, rows = Loop<body = b (int64 i, bool on, float[R, 3] v)
            => (bool go, float[] w, float[] r) {
            go = Identity(on) w = Neg(v) r = Abs(v) }>(n, "", x) }""")
    check_named(onnxruntime, model, SIZES, lambda _: {"n": np.array(trips)})


def test_carried_elements_are_forgotten_once_they_change(onnxruntime):
    model = parse(f"""g (float[N] x) => (y) {{ {LENGTH} start = Constant<value_ints=[1, 4]>()
        last = Loop<body = b (int64 i, bool on, int64[2] v)
            => (bool go, int64[2] w) {{
            go = Identity(on) step = Constant<value_ints=[1, 0]>()
            w = Add(v, step) }}>(n, "", start)
        y = ConstantOfShape(last) }}""")
    assert shape(check_named(onnxruntime, model))[1] == 4


@pytest.mark.parametrize(
    "options",
    [
        "",
        ", scan_input_directions=[1, 0], scan_output_directions=[1]",
        ", scan_output_axes=[-1]",
    ],
)
def test_scan(onnxruntime, options):
    model = parse(f"""g (float[K] s, float[T, K] x, float[K, U] z) => (y, rows) {{
        y, rows = Scan<num_scan_inputs=2, scan_input_axes=[0, 1]{options},
            body = b (float[K] v, float[K] p, float[K] q) => (float[K] w, float[K] r) {{
                r = Mul(v, p) w = Add(r, q) }}>(s, x, z) }}""")
    report = check_named(onnxruntime, model, (1, 3), exact=True)
    assert shape(report) == ["K"]


def test_a_body_that_does_not_match_its_loop_is_refused():
    model = parse("""g (float[2] x, int64 n) => (y) {
        y = Loop<body = b (int64 i, bool on) => (bool go) { go = Identity(on) }>(n, "", x) }""")
    with pytest.raises(ok.GraphError, match="needs 3 inputs"):
        graph.infer(graph.from_onnx(model))


def test_a_branch_inside_a_loop_reads_values_from_both_outer_graphs(onnxruntime):
    step = """two = Constant<value_int=2>() early = Less(i, two)
        w = If<then_branch = t () => (float[] a) { a = Concat<axis=0>(v, x) },
            else_branch = e () => (float[] b) { b = Neg(v) }>(early)"""
    assert shape(check_named(onnxruntime, looping(step), SIZES))[1] == 3


def test_a_loop_that_never_runs_gives_empty_rows(onnxruntime):
    model = looping("w = Neg(v)", before="n = Constant<value_int=0>()")
    assert shape(check_named(onnxruntime, model, SIZES), "rows") == [0, 3]
