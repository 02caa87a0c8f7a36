"""Lesson 26's checks reject plausible wrong answers, and what it says of other systems is so."""

import re

import nbformat
import numpy as np
import onnx
import pytest

import opkit as ok
from opkit import course, graph, kernels
from opkit.course import notebooks
from opkit.course.lessons.lesson26 import register_skip_norm, swiglu_gradient

CELLS = nbformat.read(next(notebooks.folder().glob("26_*.ipynb")), as_version=4).cells


def edited(name, *edits):
    """The solution, as a learner would paste it, with each (old, new) replaced."""
    code = course.Lesson(26).solution(name).code
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"ok": ok, "np": np, "aten": ok.ops.aten, "graph": graph, "kernels": kernels}
    exec(code, names)
    return names[name]


EVEN, SPLIT = "kernels.require(n % 2 == 0,", "np.split(x, 2, axis=-1)"
SILU, SLOPE, SUM = "a / (1 + np.exp(-a))", "(s + a * s * (1 - s))", "x + skip + bias"
RETURN, B_GRADIENT = "return ok.ops.own.squared_distance", '"b": lambda grad, a, b: 2 *'
RIGHT = [
    ("define_swiglu", [(SILU, "a * (1 + np.tanh(a / 2)) / 2"), ("n % 2 == 0", "n // 2 * 2 == n")]),
    ("swiglu_gradient", [(SLOPE, "s * (1 + a * (-a).sigmoid())")]),
    ("swiglu_cuda", [("(count + 255) // 256, 256", "count // 32 + 1, 32")]),
    ("register_skip_norm", [("*, ", ""), ("None, None, total", "x, x, total")]),
]
WRONG = [
    ("define_swiglu", [('"swiglu(', '"glu(')], "called swiglu"),
    ("define_swiglu", [("a, b =", "b, a =")], "first half"),
    ("define_swiglu", [(SPLIT, "x[..., ::2], x[..., 1::2]")], "first half"),
    ("define_swiglu", [(SPLIT, "np.split(x, 2)")], "shape rule says"),
    ("define_swiglu", [(SILU, "a * np.exp(a) / (1 + np.exp(a))")], "overflows"),
    ("define_swiglu", [("n % 2 == 0", "True")], "no halves"),
    ("define_swiglu", [("len(x.lens) >= 1", "True")], "shape ()"),
    ("define_swiglu", [("kernels.same(kernels.FLOATS)", "kernels.INT_TO_FLOAT")], "floating"),
    ("define_swiglu", [(EVEN, "if n % 2: kernels.require(False,")], "with no `if`"),
    ("define_swiglu", [("n % 2 == 0", "not kernels.known(n % 2 == 1)")], "should record"),
    ("swiglu_gradient", [(SLOPE, "s")], "product rule"),
    ("swiglu_gradient", [(SLOPE, "a * s * (1 - s)")], "product rule"),
    ("swiglu_gradient", [("grad * a * s", "a * s")], "differs"),
    ("swiglu_gradient", [("], -1)", "])")], "has shape (8, 2)"),
    ("swiglu_gradient", [("a.sigmoid()", "a.exp() / (1 + a.exp())")], "overflows"),
    ("swiglu_gradient", [("a.sigmoid()", "ok.tensor(a.numpy()).sigmoid()")], "not NumPy"),
    ("swiglu_cuda", [("i / n * 2 * n", "i / n * n")], "twice as long"),
    ("swiglu_cuda", [("i >= count", "i > count")], "out-of-bounds"),
    ("swiglu_cuda", [("(count + 255) // 256", "min(count, 1)")], "found nan"),
    ("swiglu_cuda", [("out.shape[-1]", "count")], "shape (4, 6)"),
    ("register_skip_norm", [("com.microsoft.", "")], "should register a function as"),
    ("register_skip_norm", [("graph.register_onnx", "")], "should register a function as"),
    ("register_skip_norm", [("None, None, total", "total")], "2 of its 4 outputs"),
    ("register_skip_norm", [("bias=None", "bias")], "'bias'"),
    ("register_skip_norm", [("weight, epsilon)", "weight)")], "pass epsilon on"),
    ("register_skip_norm", [("1e-12", "1e-6")], "default epsilon"),
    ("register_skip_norm", [(SUM, "x + skip")], "part of the sum"),
    ("register_skip_norm", [("None, total", "None, x + skip")], "output 3"),
    ("register_skip_norm", [("x + skip", "x.add_(skip)")], "avoid +="),
    ("my_operator", [("], reference", "]")], "its examples and a reference"),
    ("my_operator", [(RETURN, "return kernel")], "not an operator"),
    ("my_operator", [(RETURN, "return aten.mul")], "aten::mul is borrowed"),
    ("my_operator", [("[(ok.randn(3, 5), ok.randn(3, 5))]", "[]")], "needs an example"),
    ("my_operator", [("ok.randn", "ok.zeros")], "nothing but zeros"),
    ("my_operator", [("], reference", "], kernel")], "a second way"),
    ("my_operator", [("], reference", "], lambda a, b: kernel(a, b)")], "a second way"),
    ("my_operator", [("], reference", "], ok.ops.own.squared_distance")], "a second way"),
    ("my_operator", [("], reference", "], lambda a: a")], "reference raises"),
    ("my_operator", [("return np.linalg", "np.linalg")], "returns None"),
    ("my_operator", [("(a - b) ** 2", "abs(a - b)")], "reference"),
    ("my_operator", [("(b - a)", "(a - b)")], "wrong gradient"),
    ("my_operator", [(B_GRADIENT, "#")], "missing:\n- the gradient for b"),
]


@pytest.mark.parametrize(("name", "edits"), RIGHT)
def test_another_right_answer_is_accepted(name, edits):
    verdict = course.Lesson(26).check(edited(name, *edits))
    assert verdict, verdict


@pytest.mark.parametrize(("name", "edits", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, edits, complaint):
    verdict = course.Lesson(26).check(edited(name, *edits))
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


def by_hand(lib, kernel):
    lib.define("count(Tensor x) -> Tensor")
    lib.impl("count", kernel, "CPU")
    return ok.ops.own.count, [(ok.tensor([1.0, -2.0, 3.0]),)], None


def test_every_missing_part_of_an_own_operator_is_listed():
    def cubed(x):
        return ok.tensor(x.numpy() ** 3, x.dtype)

    verdict = course.Lesson(26).check(lambda lib: by_hand(lib, cubed), "my_operator")
    for part in ("a reference", "a Meta kernel", "the gradient for x"):
        assert f"\n- {part}" in verdict.message
    assert ok.find_op("own::count") is None


def test_an_operator_under_a_new_name_is_borrowed():
    def norm(lib):
        op = lib.op(
            "norm(Tensor x, Tensor w) -> Tensor",
            lambda x, w: x / (x * x).mean(-1, keepdim=True).sqrt() * w,
        )
        return op, [(ok.arange(6.0).view(2, 3), ok.ones(3))], None

    def soft(lib):
        return lib.op("soft(Tensor x) -> Tensor", lambda x: x.softmax(-1)), [(ok.ones(3),)], None

    for answer, complaint in [
        (lambda lib: by_hand(lib, ok.exp), "what aten::exp gives"),
        (norm, "rms_norm gives"),
        (soft, "is call aten::softmax"),
    ]:
        assert complaint in course.Lesson(26).check(answer, "my_operator").message


def test_the_template_can_be_filled_in_step_by_step():
    (code,) = [cell.source for cell in CELLS if "def my_operator(" in cell.source]
    formula = "lambda x: np.sinh(x / 30.0) / np.cosh(x / 30.0) * 30"
    gradient = '{"x": lambda grad, x: grad * (1 - (x / 30).tanh() ** 2)}'
    for old, new, said in [
        ("raise NotImplementedError", "return x.lens", "not solved yet"),
        ("raise NotImplementedError", "return 30 * np.tanh(x / 30)", "- a reference"),
        ("reference = None", f"reference = {formula}", "missing:\n  - the gradient for x"),
        ("gradients = None", f"gradients = {gradient}", "my_operator: solved"),
    ]:
        code = code.replace(old, new, 1)
        names = {"ok": ok, "np": np, "kernels": kernels, "lesson": course.Lesson(26)}
        exec(code.replace("lesson.check", "verdict = lesson.check"), names)
        assert said in repr(names["verdict"])


def test_an_own_operator_with_two_results_and_no_floats_needs_no_gradient():
    def my_operator(lib):
        schema = "digits(Tensor x, *, int base=10) -> (Tensor, Tensor)"

        def shape_rule(x, base):
            kernels.require(1 < base < 100, "'base' must be from 2 to 99.")
            return x.lens, x.lens

        define = kernels.general(lib, schema, kernels.same([ok.int64]), shape_rule, out=None)
        define(lambda x, base: np.divmod(x, base))
        examples = [(ok.tensor([17, 250, -3]), {"base": 7})]
        return ok.ops.own.digits, examples, lambda x, base=10: (x // base, x - x // base * base)

    verdict = course.Lesson(26).check(my_operator)
    assert verdict, verdict


def test_the_lesson_imports_only_public_modules():
    code = "\n".join(cell.source for cell in CELLS if cell.cell_type == "code")
    assert set(re.findall(r"(?:from|import) (opkit[\w.]*)", code)) == {"opkit", "opkit.testing"}
    assert not re.search(r"\w\._", code)


@pytest.fixture
def lesson_names():
    """What the lesson's cells define, up to its portable kernel and for ONNX."""
    names = {}
    wanted = ("import opkit", "def by_parts", "def shape_rule", "def portable", "parse_model")
    for cell in (cell for cell in CELLS if cell.cell_type == "code"):
        if any(piece in cell.source for piece in (*wanted, "def onnx_rms_norm")):
            exec(cell.source.replace("viz.draw", "id"), names)
    yield names
    names["onnx_lib"].close()
    ok.Library("mine", "lesson 26").close()


def test_the_model_runs_as_in_onnx_runtime(lesson_names, onnxruntime):
    x = np.random.default_rng(0).normal(size=(2, 3, 64)).astype("float32") / 300  # so eps counts
    file = lesson_names["file"]
    for _ in ("with its attributes", "with their defaults"):
        theirs = onnx.load_from_string(file.SerializeToString())  # it has its own name for RMSNorm
        theirs.graph.node[0].domain = ""
        theirs.graph.node[0].op_type = "SimplifiedLayerNormalization"
        (wanted,) = onnxruntime.InferenceSession(theirs.SerializeToString()).run(None, {"x": x})
        (found,) = graph.run(graph.from_onnx(file), {"x": x})
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-5)
        file.graph.node[0].ClearField("attribute")


@pytest.mark.parametrize("call", ["(x, s, w)", "<epsilon = 0.5>(x, s, w, b)"])
def test_the_skip_norm_is_onnx_runtimes(lesson_names, onnxruntime, call):
    file = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[1, 3, 4] x, float[1, 3, 4] s, float[4] w, float[4] b)
        => (float[1, 3, 4] y, float[1, 3, 4] sum)
        {{ y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization{call} }}""")
    rng, shapes = np.random.default_rng(0), {"x": (1, 3, 4), "s": (1, 3, 4), "w": 4, "b": 4}
    feed = {name: rng.normal(0, 1e-6, shape).astype("float32") for name, shape in shapes.items()}
    register_skip_norm(lesson_names["onnx_lib"], lesson_names["rms_norm"])
    wanted = onnxruntime.InferenceSession(file.SerializeToString()).run(None, feed)
    for ours, theirs in zip(graph.run(graph.from_onnx(file), feed), wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4)


def test_the_swiglu_gradient_is_pytorchs(torch):
    rng = np.random.default_rng(0)
    x, grad = torch.tensor(rng.normal(size=(3, 8)), requires_grad=True), rng.normal(size=(3, 4))
    a, b = x.chunk(2, -1)
    (torch.nn.functional.silu(a) * b).backward(torch.tensor(grad))
    found = swiglu_gradient(ok.tensor(grad), ok.tensor(x.detach().numpy()))
    np.testing.assert_allclose(found.numpy(), x.grad.numpy())


def test_onnx_runtime_fuses_the_parts_into_that_operator(onnxruntime, tmp_path):
    file = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, 4] x) => (float[1, 3, 4] y)
        <float two = {2}, float eps = {0.001}, float[4] w = {1, 2, 3, 4}> {
        squares = Pow(x, two)  mean = ReduceMean<axes = [-1]>(squares)  sum = Add(mean, eps)
        root = Sqrt(sum)  unit = Div(x, root)  y = Mul(unit, w) }""")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(file.SerializeToString(), options)
    (node,) = onnx.load(tmp_path / "fused.onnx").graph.node
    assert (node.domain, node.op_type) == ("", "SimplifiedLayerNormalization")
    assert not onnx.defs.has(node.op_type)


def test_the_pytorch_code_runs_and_does_what_the_lesson_says(torch):
    text = "\n".join(cell.source for cell in CELLS if cell.cell_type == "markdown")
    shown = {"__name__": __name__}
    torch.manual_seed(0)
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), shown)
    op, builtin = shown["rms_norm"], torch.nn.functional.rms_norm
    assert torch.ops.mine.rms_norm.overloads() == ["default", "out"]

    words, ones = torch.tensor([[1, -2, 3, 4], [1, -2, 300, 4]]).half(), torch.ones(4).half()
    assert not (words * torch.rsqrt((words * words).mean(-1, keepdim=True) + 1e-6))[1].any()
    torch.testing.assert_close(op(words, ones), builtin(words, [4], ones, 1e-6))
    x, weight = (each.detach().double().requires_grad_() for each in shown["example"])
    torch.testing.assert_close(op(x, weight, 0.5), builtin(x, [5], weight, 0.5))
    assert torch.autograd.gradcheck(op, [x, weight, 0.5])

    def hasty(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight * shown["scale_of"](x, ctx.eps), *shown["backward"](ctx, grad)[1:]

    op.register_autograd(hasty, setup_context=shown["setup_context"])
    torch.library.opcheck(op, shown["example"])
    assert not torch.autograd.gradcheck(op, [x, weight], raise_exception=False)
