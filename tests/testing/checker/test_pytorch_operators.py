"""check_op on PyTorch operators: planted faults, right operators, and PyTorch's own."""

import functools
import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import opkit as ok
from opkit.testing import CheckError, check_op

pytestmark = pytest.mark.slow

MANUAL = Path(ok.__file__).parent.parent / "docs" / "check-a-kernel.md"
FAKE = "the fake (Meta) kernel"
CAUSES = [
    *("strides ignored", "storage offset ignored", "wrong promotion", "NaN dropped"),
    *("crash on empty input", "crash on rank 0", "tail skipped", "write past out"),
    *("input mutated", "undeclared alias", "Meta kernel disagrees", "wrong gradient"),
    *("dtype ignored", "overloads disagree", "wrong at large sizes"),
]
# Each is a function and its arguments. `t` makes a random tensor, and `i` one of integers.
PYTORCHS_OWN = """
    aten.exp.default, t(3, 4)
    aten.exp.out, t(3, 4)
    aten.relu, t(3, 4)
    aten.add.Tensor, t(3, 4), t(4), {"alpha": 2}
    aten.mul_.Tensor, t(3, 4), t(3, 4)
    aten.div.Tensor_mode, t(5), t(5), {"rounding_mode": "floor"}
    aten.pow.Tensor_Scalar, t(3, 4), 2
    aten.clamp.default, t(3, 4), -1, 1
    aten.where.self, t(3, 4) > 0, t(3, 4), t(3, 4)
    aten.bitwise_xor.Tensor, i(6), i(6)
    aten.gelu.default, t(3, 4).bfloat16()
    aten.nan_to_num.default, t(5)
    aten.sum.dim_IntList, t(3, 4), [1], True
    aten.max.dim, t(3, 4), 1
    aten.argmin.default, t(3, 4)
    aten.var.correction, t(3, 4), [1]
    aten.cumsum.default, t(3, 4), 1
    aten._softmax.default, t(3, 4), 1, False
    aten.native_layer_norm.default, t(3, 4), [4], t(4), t(4), 1e-5
    aten.mm.default, t(2, 3), t(3, 4)
    aten.addmm.default, t(4), t(2, 3), t(3, 4)
    aten.view.default, t(3, 4), [-1]
    aten.permute.default, t(2, 3, 4), [2, 0, 1]
    aten.chunk.default, t(5, 3), 2
    aten.cat.default, [t(2, 3), t(4, 3)]
    aten.index_select.default, t(4, 3), 0, i(5)
    aten.gather.default, t(4, 3), 1, i(4, 2)
    aten.index.Tensor, t(4, 3), [None, i(2)]
    aten.nonzero.default, t(3, 4)
    aten.topk.default, t(3, 5), 2
    aten.constant_pad_nd.default, t(3, 4), [1, 1]
    aten._to_copy.default, t(5), {"dtype": torch.float16}
    aten.empty_like.default, t(5)
    aten.arange.default, 5
    aten.bernoulli.p, t(3, 4), 0.5
    torch.tanh, t(3, 4)
    torch.maximum, t(5), t(5)
    torch.logsumexp, t(3, 4), {"dim": 1}
    torch.sort, t(3, 4)
    torch.fliplr, t(3, 4)
    torch.diag_embed, t(3, 4), 2
    torch.einsum, "ij,j->i", t(3, 4), t(4)
    torch.Tensor.masked_fill, t(3, 4), t(3, 4) > 0, 2.0
    torch.linalg.cholesky, torch.eye(3) + 0.5
    torch.linalg.solve, t(2, 3, 3), t(2, 3, 4)
    torch.fft.rfft, t(6)
    F.linear, t(2, 3), t(4, 3), t(4)
    F.conv1d, t(1, 2, 5), t(4, 2, 3)
    F.max_pool2d, t(1, 4, 6), 2
    F.batch_norm, t(4, 3), t(3), t(3).abs(), {"training": True}
    F.embedding, i(5), t(4, 3)
    F.cross_entropy, t(4, 3), i(4)
    F.silu, t(3, 4), {"inplace": True}
    torch.nn.Linear(3, 4), t(2, 3)
    lambda x: x.transpose(0, 1), t(3, 4)
""".strip().splitlines()


@pytest.fixture
def planted(torch):
    return importlib.import_module("planted_in_pytorch")


def failure(op, *example, **options):
    with pytest.raises(CheckError) as caught:
        check_op(op, examples=[example], **options)
    return caught.value


@functools.cache
def planted_failure(planted, cause, number=0):
    op, example = planted.PLANTED[cause][number]
    return failure(op, *example)


@pytest.mark.parametrize("cause", CAUSES)
def test_a_planted_bug_is_named_and_reproduced_in_plain_pytorch(planted, torch, cause):
    assert list(planted.PLANTED) == CAUSES
    for number in range(len(planted.PLANTED[cause])):
        error = planted_failure(planted, cause, number)
        assert error.cause == cause, error
        assert not re.search(r"opkit|\bok\.", str(error)), error
        assert len(error.reproduction) < 1400 or cause == "wrong at large sizes", error
        with pytest.raises(Exception) as again:
            exec(error.reproduction, {})
        assert again.type is AssertionError or f"raises {again.type.__name__}" in str(error)
        assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("cause", [c for c in CAUSES[:12] if c != "undeclared alias"])
def test_a_reproduction_passes_once_the_operator_is_mended(planted, torch, cause):
    def double(x, out=None):
        return x * 2 if out is None else out.copy_(x * 2)

    mended = {
        "wrong promotion": torch.add,
        "NaN dropped": torch.relu,
        "input mutated": torch.neg,
        "wrong gradient": lambda x: x**3,
    }
    code = re.sub(r"(?m)^op = .*$", "", planted_failure(planted, cause).reproduction)
    exec(code, {"op": mended.get(cause, double)})


def test_the_manuals_example_gives_the_message_that_it_shows(torch):
    text = MANUAL.read_text("utf-8")
    code, message = re.search(r"(?s)```py\n(.*?)```.*?```text\n(.*?)\n```", text).groups()
    with pytest.raises(CheckError) as caught:
        exec(code, {})
    assert str(caught.value) == message


@pytest.mark.filterwarnings("ignore")
def test_the_manuals_table_is_true(planted, torch):
    def verdict(op, example):
        results = torch.library.opcheck(op, example, raise_exception=False)
        return "passes" if all(each == "SUCCESS" for each in results.values()) else "**finds it**"

    rows = re.findall(r"(?m)^\| `(.*)` \|.*\| (.*) \| (.*) \| (.*) \|$", MANUAL.read_text("utf-8"))
    measured = []
    for cause in planted.TWELVE:
        op, example = planted.PLANTED[cause][0]
        awkward = planted.AWKWARD.get(cause)
        plain = verdict(op, example)
        assert planted_failure(planted, cause).cause == cause
        measured.append((cause, "**finds it**", plain, verdict(op, awkward) if awkward else plain))
    assert [row for row in rows if row[0] in planted.TWELVE] == measured


@pytest.mark.parametrize("call", [line.strip() for line in PYTORCHS_OWN])
def test_no_false_alarm_on_pytorchs_own(planted, torch, call):
    names = {"torch": torch, "aten": torch.ops.aten, "F": torch.nn.functional, "t": planted.t}
    op, *example = eval(call, names | {"i": lambda *shape: planted.t(*shape).abs().long() % 3})
    report = check_op(op, examples=[tuple(example)], dtypes=["float32", "float64", "int64"])
    assert "writes and aliases" in report.checked
    assert not report.not_run


def test_faults_that_pytorch_really_has_are_not_excused(planted, torch):
    for op, example, cause in (
        (torch.ops.aten.median.dim, (*planted.X, 0), "strides ignored"),  # a stride of 0
        (torch.ops.aten.native_dropout.default, (*planted.X, 0.5, True), "Meta kernel disagrees"),
    ):
        assert failure(op, *example).cause == cause


def test_a_right_operator_gets_every_check(planted, torch):
    def fake(x, k=2.0):
        torch._check(x.is_floating_point())
        return planted.dense(x)

    op = planted.custom(
        planted.SCALED, lambda x, k=2.0: fake(x).copy_(x * k), fake, lambda g, x, k: (g * k, None)
    )
    x = planted.t(3, 4).requires_grad_()
    before, state = x.detach().clone(), torch.get_rng_state()
    with torch.inference_mode():
        report = check_op(op, lambda x, k: torch.mul(x, k), examples=[(x,)])
    assert set(report.checked) >= {
        *("tails", "strides", "storage offsets", "empty tensors", "rank 0", "NaN", "long axes"),
        *("bfloat16", "gradients", FAKE, "symbolic sizes", "the reference"),
    }
    assert set(report.unchecked) == {"bool", "uint8", "int8", "int16", "int32", "int64"}
    assert (report.ran, report.notes) == (("the CPU kernel",), ())
    assert torch.equal(x, before) and x.grad is None and torch.equal(state, torch.get_rng_state())
    assert failure(op, x, reference=torch.exp).cause == "wrong result"
    assert failure(op, x, reference=np.exp).cause == "wrong result"


def test_what_could_not_run_is_reported(planted, torch):
    op = planted.custom(planted.UNARY, lambda x: torch.as_tensor(np.abs(x.numpy())), fake=None)
    op.register_kernel("cuda")(lambda x: x.abs())
    report = check_op(op, examples=[planted.X])
    assert report.not_run == ("the CUDA kernel",)
    assert report.unchecked[FAKE] == "there is none"
    assert "no backward" in report.unchecked["the gradient for x"]
    assert report.unchecked["bfloat16"] == "it raises TypeError"
    assert "guard zones round its new results" in report.unchecked
    assert not {FAKE, "symbolic sizes", "gradients"} & set(report.checked)
    assert failure(op, *planted.X, dtypes=["bfloat16"]).cause == "crash on bfloat16"


def test_right_operators_of_many_kinds_are_not_accused(planted):
    for name, (op, example, topics) in planted.RIGHT.items():
        report = check_op(op, examples=[example], dtypes=["float32"])
        assert topics <= {*report.checked, *report.unchecked}, (name, report)


def test_fake_strides_that_are_wrong_only_for_other_layouts_are_noted(planted):
    op = planted.custom(planted.UNARY, lambda x: x.contiguous().clone(), planted.like)
    (note,) = check_op(op, examples=[planted.X], dtypes=["float32"]).notes
    assert note.startswith("For transposed inputs, the fake result has strides")


def test_a_module_is_left_as_it_was(planted, torch):
    module = torch.nn.BatchNorm1d(8)
    report = check_op(module, examples=[planted.X])
    assert "gradients" in report.checked and "the gradients of its parameters" in report.unchecked
    assert module.num_batches_tracked == 0 and not module.running_mean.any()
    assert module.weight.grad is None


def test_it_tells_whose_tensors_a_function_takes(planted, torch):
    for function in (lambda x: ok.tensor(x.numpy()), lambda x: x * x.descriptor.numel):
        assert FAKE not in check_op(function, examples=[planted.X], dtypes=["float32"]).unchecked
    for function in (lambda x: torch.sin(x) * x, torch.sin, torch.ops.aten.sin.default):
        assert check_op(function, dtypes=["float32"]).ran == ("the CPU kernel",)


@pytest.mark.skipif(sys.platform != "linux", reason="the call is tried in a fork only on Linux")
def test_a_kernel_that_follows_an_empty_tensors_null_pointer_does_not_kill_python(planted):
    error = failure(planted.custom(planted.UNARY, planted.reads_the_first), *planted.X)
    assert error.cause == "crash on empty input" and "SIGSEGV" in error.detail


def test_bad_examples_get_clear_errors(planted, torch):
    mm, (a, b) = torch.ops.aten.mm.default, planted.MATRICES
    with pytest.raises(ok.ArgumentError, match=r"example 0 does not fit.*'mat2' is missing"):
        check_op(mm, examples=[(a,)])
    with pytest.raises(ok.InvalidValueError, match=r"refuses the example:\n.*cannot be multiplied"):
        check_op(mm, examples=[(b, b)])
    with pytest.raises(ok.DTypeError, match=r"dtype torch\.complex64"):
        check_op(mm, examples=[(a.cfloat(), b.cfloat())])
    with pytest.raises(ok.DeviceError, match="cannot use the device 'sim'"):
        check_op(mm, examples=[(a, b)], device="sim")


def test_an_example_on_a_gpu_is_checked_there(planted, torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU that PyTorch can use")
    x = planted.t(3, 4).cuda()
    assert check_op(torch.ops.aten.exp.default, examples=[(x,)]).ran == ("the CUDA kernel",)
    assert failure(lambda x: planted.unstrided(x) * 2, x).cause == "strides ignored"
