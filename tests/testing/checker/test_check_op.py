"""How check_op is called, what it lets pass, what it reports and what it leaves alone."""

import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import opkit as ok
from opkit import kernels
from opkit.testing import CheckError, check_op, guarded_memory

aten = ok.ops.aten
A, B = np.ones((2, 3), "float32"), np.ones((3, 4), "float32")


@pytest.fixture(autouse=True)
def portable():
    """These tests lean on aten operators, whose other kernels would each cost a compile."""
    with ok.kernel_library("portable"):
        yield


def like(x, array):
    return ok.tensor(np.asarray(array), x.dtype)


def floats_only(function, error=ok.DTypeError):
    def kernel(*tensors):
        if any(x.dtype not in kernels.FLOATS or x.dtype != tensors[0].dtype for x in tensors):
            raise error("it takes floats of one dtype.")
        wide = "float64" if tensors[0].dtype == "float64" else "float32"
        return like(tensors[0], function(*(x.numpy().astype(wide) for x in tensors)))

    return kernel


def matrices_only(x):
    if x.ndim != 2:
        raise ValueError("x must be a matrix.")
    return x.t().clone()


def contiguous_only(x):
    if not x.descriptor.is_contiguous:
        raise ok.ShapeError("x must be contiguous.")
    return like(x, x.storage.numpy(x.dtype)[x.offset :][: x.descriptor.numel].reshape(x.shape))


def softmax(x):
    exps = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return exps / exps.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("schema", "kernel", "options"),
    [
        ("(Tensor x, float k=2.)", lambda x, k: x * k, {}),
        ("(Tensor x, float k=2.)", lambda x, k: x * k, {"reference": lambda x, k: x * k}),
        ("(Tensor x, float k=2.)", lambda x, k: x * k, {"reference": lambda x: x * 2.0}),
        ("(Tensor x, int n)", lambda x, n: x + n, {"reference": np.add}),
        ("(Tensor x)", floats_only(np.exp), {"reference": np.exp}),
        ("(Tensor x)", floats_only(np.log, TypeError), {"reference": np.log}),
        ("(Tensor x)", floats_only(np.sum), {"reference": np.sum}),
        ("(Tensor x)", floats_only(softmax), {}),
        ("(Tensor x)", floats_only(softmax), {"reference": softmax}),
        ("(Tensor x)", floats_only(np.sign), {}),
        ("(Tensor x)", floats_only(np.nansum), {"reference": np.nansum}),
        ("(Tensor x)", floats_only(lambda x: x.ravel()[::2]), {}),
        ("(Tensor x)", floats_only(lambda x: np.sort(x, None)), {}),
        ("(Tensor x)", floats_only(lambda x: x + np.random.default_rng().random(x.shape)), {}),
        ("(Tensor x)", lambda x: x - x.amax(), {}),
        ("(Tensor x)", lambda x: x * x.sigmoid(), {"reference": lambda x: x / (1 + np.exp(-x))}),
        ("(Tensor x)", lambda x: x.exp(), {"reference": lambda x: x.exp()}),
        ("(Tensor x)", lambda x: x.exp(), {"reference": aten.exp}),
        ("(Tensor x)", lambda x: x.exp() * 1.001, {"reference": np.exp, "rtol": 0.05}),
        ("(Tensor x)", matrices_only, {"reference": np.transpose}),
        ("(Tensor x)", contiguous_only, {}),
        ("(Tensor a, Tensor b)", floats_only(np.hypot), {"reference": np.hypot}),
        ("(Tensor a, Tensor b)", floats_only(np.matmul), {}),
        ("(Tensor a, Tensor b)", floats_only(np.matmul), {"examples": [(A, B)]}),
        ("(Tensor a, Tensor b)", lambda a, b: aten.where(a > b, a + 0 * b, b + 0 * a), {}),
        ("(Tensor[] xs)", lambda xs: sum(xs[1:], xs[0] * 1), {}),
        ("(Tensor x, Tensor? bias=None)", lambda x, b: x * 1 if b is None else x + b, {}),
        (
            "(Tensor table, Tensor rows)",
            lambda table, rows: like(table, table.numpy()[rows.numpy()]),
            {"examples": [(B, np.array([2, 0, 2, 1, 1]))], "reference": lambda t, r: t[r]},
        ),
    ],
)
@pytest.mark.parametrize("key", ["CPU", None])
def test_a_right_kernel_passes(lib, schema, kernel, options, key):
    op = lib.define(f"f{schema} -> Tensor")
    lib.impl("f", kernel, key)
    report = check_op(op, **options)
    assert "writes and aliases" in report.checked
    assert ("the reference" in report.checked) == ("reference" in options)


NUMPY_NAMES = {"neg": "negative", "sub": "subtract", "div": "divide", "lt": "less", "mm": "matmul"}


@pytest.mark.parametrize(
    "name", [*NUMPY_NAMES, "exp", "reciprocal", "isinf", "floor", "maximum", "mean", "cumsum"]
)
def test_numpy_is_a_reference_despite_its_own_promotion(name):
    report = check_op(getattr(aten, name), getattr(np, NUMPY_NAMES.get(name, name)))
    assert "the reference" in report.checked


def test_pytorch_is_a_reference_in_every_spelling(torch):
    spellings = [torch.exp, torch.ops.aten.exp, torch.ops.aten.exp.default, torch.Tensor.exp]
    for reference in [*spellings, lambda x: torch.exp(x)]:
        assert "the reference" in check_op(aten.exp.default, reference).checked
        with pytest.raises(CheckError, match="wrong result"):
            check_op(aten.tanh.default, reference)
    example = torch.ones(2, 3, requires_grad=True), torch.ones(3, 4)
    assert "the reference" in check_op(aten.mm, torch.mm, examples=[example]).checked


def test_opcheck_passes_a_wrong_gradient_that_check_op_catches(lib, torch):
    with torch.library._scoped_library("opkit_cube", "DEF") as theirs:
        theirs.define("cube(Tensor x) -> Tensor")
        theirs.impl("cube", lambda x: x**3, "CPU")
        torch.library.register_fake("opkit_cube::cube", lambda x: torch.empty_like(x), lib=theirs)
        torch.library.register_autograd(
            "opkit_cube::cube",
            lambda ctx, grad: grad * 3 * ctx.saved_tensors[0],
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
            lib=theirs,
        )
        x = torch.tensor([0.5, -2.0], dtype=torch.float64, requires_grad=True)
        verdicts = torch.library.opcheck(torch.ops.opkit_cube.cube.default, (x,))
        assert set(verdicts.values()) == {"SUCCESS"}
        assert not torch.autograd.gradcheck(torch.ops.opkit_cube.cube, x, raise_exception=False)
    cube = lib.define("cube(Tensor x) -> Tensor")
    lib.impl("cube", lambda x: x**3, "CPU")
    ok.register_gradient(lib, "cube", {"x": lambda grad, x: grad * 3 * x})
    with pytest.raises(CheckError, match="wrong gradient"):
        check_op(cube)


@pytest.mark.parametrize(
    "examples",
    [
        [(A, B)],
        (A, B),
        [A, B],
        [[A, B]],
        [(ok.tensor(A), {"mat2": B})],
        {"self": A, "mat2": B},
        [(A, B, {"out": ok.empty(0)}), (B.T, A.T)],
    ],
)
def test_an_example_can_be_written_in_several_ways(examples):
    assert check_op(aten.mm, examples=examples).names == ("aten::mm", "aten::mm.out")


def test_a_plain_number_is_compared_by_its_value(lib):
    op = lib.op("total(Tensor x) -> float", lambda x: x.numpy().astype(float).sum())
    assert "the reference" in check_op(op, np.sum).checked
    with pytest.raises(CheckError, match="wrong result"):
        check_op(op, np.prod)


def test_a_packet_covers_its_out_and_in_place_overloads(lib):
    kernels.pointwise(lib, "twice(Tensor x) -> Tensor", kernels.PROMOTE, lambda x: x + x)
    assert check_op(ok.ops.demo.twice).names == ("demo::twice", "demo::twice.out", "demo::twice_")
    lib.impl("twice_", lambda x: x, "CPU")
    with pytest.raises(CheckError, match="demo::twice_: overloads disagree"):
        check_op(ok.ops.demo.twice)


def test_an_out_overload_answers_for_its_own_crashes_alone(lib):
    def into(x, *, out):
        return out.copy_(x + 0 * len(x.numpy()))

    lib.op("f(Tensor x) -> Tensor", lambda x: into(x, out=ok.empty(x.shape, x.dtype)))
    op = lib.op("f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", into)
    with pytest.raises(CheckError, match=r"f\.out: crash on rank 0"):
        check_op(op)
    lib.impl("f.out", lambda x, *, out: out.copy_(x))
    assert "rank 0" in check_op(op).checked


def test_a_bare_function_takes_its_schema_from_its_signature():
    def annotated(x: ok.Tensor, k: float, *, dim: int = 0) -> ok.Tensor:
        return (x * k).sum(dim)

    def into(x, *, out):
        return out.copy_(x)

    def halve_(x):
        return x.div_(2)

    for kernel in (annotated, into, halve_, lambda x, dim, k=3: x.sum(dim) * k):
        assert "strides" in check_op(kernel).checked
    report = check_op(lambda x, how: getattr(x, how)(), examples=[(A, "exp")])
    assert "gradients" in report.checked


def test_the_report_says_what_was_not_checked(lib):
    op = lib.define("f(Tensor x) -> Tensor")
    lib.impl("f", floats_only(np.exp), "CPU")
    report = check_op(op)
    assert {"float32", "NaN", "tails", "rank 0", "empty tensors"} <= set(report.checked)
    assert report.unchecked["int64"] == "refused"
    assert {"the Meta kernel", "the gradient for x", "the formula itself"} <= set(report.unchecked)
    assert str(report).startswith("demo::f: no fault found.\nChecked: ")
    assert "values" in check_op(aten.randn).unchecked


def refuse(x):
    raise ok.ShapeError("never.")


@pytest.mark.parametrize(
    ("op", "options", "words"),
    [
        (refuse, {}, "nothing was checked.*\n.*never.*\n.*needs an example"),
        (lambda x: x.missing, {}, "nothing was checked"),
        (aten.mm, {"examples": [(A, A)]}, "refuses the example"),
        (aten.mm, {"examples": [(A,)]}, "example 0 does not fit"),
        (aten.exp, {"reference": lambda: 1}, "the reference takes"),
        (aten.exp, {"reference": A}, "examples="),
        (aten.exp, {"dtypes": []}, "empty"),
        (aten.exp, {"dtypes": ["flaot32"]}, "float32"),
        (aten.exp, {"rtol": -1}, "rtol"),
        (aten.exp, {"seed": "one"}, "seed"),
        (aten.exp, {"device": "meta"}, "must hold data"),
        (np.exp, {}, "reference="),
        ("aten::exp", {}, "find_op"),
    ],
)
def test_a_call_that_checks_nothing_is_an_error_but_no_accusation(op, options, words):
    with pytest.raises(ok.OpkitError, match=words) as caught:
        check_op(op, **options)
    assert not isinstance(caught.value, AssertionError)


def test_a_dtype_that_is_asked_for_must_not_crash():
    def negated(x):
        return like(x, -x.numpy())

    assert check_op(negated).unchecked["bool"] == "it raises TypeError"
    with pytest.raises(CheckError, match="crash on bool"):
        check_op(negated, dtypes=["float32", "bool"])


def failure(*args, **options):
    with pytest.raises(CheckError) as caught:
        check_op(*args, **options)
    return caught.value


def test_the_error_is_the_same_each_time_and_can_be_pickled():
    def kernel(x):
        return like(x, x.numpy().ravel("K").reshape(x.shape))

    error = failure(kernel)
    assert isinstance(error, AssertionError)
    assert isinstance(error, ok.OpkitError)
    assert str(error) == str(failure(kernel)) == str(pickle.loads(pickle.dumps(error)))
    assert "as_strided((2, 2), (1, 2), 0)" in error.reproduction


def test_the_code_passes_once_the_kernel_is_mended(lib):
    op = lib.define("f(Tensor x) -> Tensor")
    lib.impl("f", lambda x: aten.where(x > 0, x, aten.full_like(x, 0)), "CPU")
    code = failure(op).reproduction
    with pytest.raises(AssertionError):
        exec(code, {})
    lib.impl("f", aten.relu, "CPU")
    exec(code, {})


def test_text_stays_text_in_the_code(lib):
    text, seen = "');\nraise SystemExit  # \"\\ \u2028 {x}", []
    op = lib.define("f(Tensor lambda, Tensor op, str mode, *, float from) -> Tensor")
    lib.impl("f", lambda x, y, mode, **rest: seen.append((mode, rest)) or x, "CPU")
    code = failure(op, examples=[(A, A, text, {"from": -np.inf})]).reproduction
    seen.clear()
    with pytest.raises(AssertionError):
        exec(code, {})
    assert seen == [(text, {"from": -np.inf})]


def test_it_leaves_examples_random_state_and_registry_alone():
    def careless(x):
        random.random(), np.random.random()  # noqa: NPY002
        return x.add_(aten.rand(x.shape)).clone()

    def draws():
        return random.random(), np.random.random(), aten.rand([]).item()  # noqa: NPY002

    def seed():
        random.seed(5), np.random.seed(5), ok.manual_seed(5)  # noqa: NPY002

    x, namespaces = ok.tensor(A, requires_grad=True), dir(ok.ops)
    seed()
    expected = draws()
    seed()
    assert failure(careless, examples=[x]).cause == "input mutated"
    check_op(aten.exp.default, examples=[x])
    assert draws() == expected
    assert (x.tolist(), x.grad, x.storage.version) == (A.tolist(), None, 0)
    assert dir(ok.ops) == namespaces


def test_it_runs_on_another_device():
    def copy(x):
        flat = x.storage.numpy(x.dtype)[x.offset :][: x.descriptor.numel]
        return ok.tensor(flat.reshape(x.shape), device="npu")

    with ok.Library("aten", "npu") as npu:
        npu.device("npu")
        npu.fallback(ok.cpu_fallback, "PrivateUse1")
        assert "gradients" in check_op(aten.tanh, np.tanh, device="npu").checked
        npu.impl("clone", lambda x, memory_format: copy(x), "PrivateUse1")
        error = failure(aten.clone.default, device="npu")
        assert error.cause == "strides ignored"
        with pytest.raises(AssertionError):
            exec(error.reproduction, {})


def test_it_needs_neither_pytorch_nor_a_test_runner():
    code = (
        "import sys, numpy as np, opkit as ok\n"
        "ok.testing.check_op(lambda x: x.exp(), np.exp)\n"
        "assert not {'torch', 'hypothesis', 'pytest'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_guarded_memory_fills_this_threads_tensors_and_watches_their_margins():
    elsewhere = []
    with guarded_memory(7):
        with guarded_memory(9):
            assert ok.empty(2, "uint8").tolist() == [9, 9]
        assert ok.empty(2, "uint8").tolist() == [7, 7]
        thread = threading.Thread(target=lambda: elsewhere.append(ok.empty(2)))
        thread.start()
        thread.join()
    assert elsewhere[0].storage.buffer.base is ok.empty(2).storage.buffer.base is None
    with (
        pytest.raises(AssertionError, match="past the end of an allocation of 8"),
        guarded_memory(),
    ):
        np.lib.stride_tricks.as_strided(ok.empty(2).numpy(), (3,))[2] = 0


def test_a_kernel_that_does_not_compile_is_reported_with_the_compilers_words():
    with ok.Library("typo") as lib, ok.kernel_library("auto"):
        kernels.pointwise(lib, "f(Tensor x) -> Tensor", kernels.INT_TO_FLOAT, np.tanh, "tnah(x)")
        with pytest.raises(CheckError, match=r"error: .*tnah"):
            check_op(ok.ops.typo.f, dtypes=["float32"])


@pytest.mark.parametrize("share", ["from_dlpack", "from_numpy"])
def test_a_function_that_hands_its_input_to_pytorch_is_not_accused(torch, share):
    def theirs(x):
        return torch.from_dlpack(x) if share == "from_dlpack" else torch.from_numpy(x.numpy())

    report = check_op(lambda x: ok.from_dlpack(theirs(x).exp()), np.exp)
    assert "strides" in report.checked
    assert "reversed tensors" in report.unchecked


def test_a_composite_may_pass_on_a_refusal_of_strides(lib):
    inner = lib.op("f(Tensor x) -> Tensor", contiguous_only)
    assert (
        "transposed tensors"
        in check_op(lib.op("g(Tensor x) -> Tensor", lambda x: inner(x))).unchecked
    )


def summed_in_float(lib, gradient):
    def squares(x):
        kernels.require(x.ndim > 0, "'x' must have an axis.")
        return (100 + x * x).astype("float32").sum(-1)

    rule, shape = kernels.same(kernels.FLOATS), lambda x: x.lens[:-1]
    kernels.general(lib, "f(Tensor x) -> Tensor", rule, shape, grad={"x": gradient})(squares)
    return ok.ops.demo.f.default


@pytest.mark.parametrize("dtypes", [["float32"], None])
def test_a_kernel_that_sums_in_float_has_its_gradient_judged_fairly(lib, dtypes):
    right = summed_in_float(lib, lambda grad, x: grad.unsqueeze(-1) * x * 2)
    assert "gradients" in check_op(right, dtypes=dtypes).checked
    with ok.Library("demo", "test") as again:
        wrong = summed_in_float(again, lambda grad, x: grad.unsqueeze(-1) * x * 2.5)
        assert failure(wrong, dtypes=dtypes).cause == "wrong gradient"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["tanh", "exp", "abs", "_softmax", "amax", "sum", "mm"])
def test_a_gradient_is_checked_in_16_bits(dtype, name):
    op = getattr(aten, name).default

    def doubled(*args):  # the same values, with twice the gradient
        result = op(*args)
        return result + (result - result.detach())

    extra = {"_softmax": (1, False), "amax": ([1],), "mm": (B.astype(ok.empty(0, dtype).dtype),)}
    example = (A.astype(ok.empty(0, dtype).dtype), *extra.get(name, ()))
    assert "gradients" in check_op(op, examples=[example], dtypes=[dtype]).checked
    wrong = [lambda a: doubled(a), lambda a, b: doubled(a, b), lambda a, b, c: doubled(a, b, c)]
    assert (
        failure(wrong[len(example) - 1], examples=[example], dtypes=[dtype]).cause
        == "wrong gradient"
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["fmod.Tensor", "_softmax"])
def test_teeth_and_lost_changes_are_no_wrong_gradient_in_16_bits(dtype, name):
    assert "gradients" in check_op(ok.find_op(f"aten::{name}"), dtypes=[dtype]).checked


def test_results_that_vary_do_not_excuse_a_kernel_whose_reference_is_steady():
    noisy = floats_only(lambda x: x + np.random.default_rng().random(x.shape))
    assert failure(lambda x: noisy(x), lambda x: x).cause == "wrong result"


def test_a_random_operator_must_write_its_whole_result():
    def half(x):
        result = ok.empty(x.shape, "float32")
        flat = result.numpy().reshape(-1)
        flat[::2] = np.random.default_rng().random(flat[::2].shape)
        return result

    assert failure(half).cause in ("result not written", "tail skipped")
