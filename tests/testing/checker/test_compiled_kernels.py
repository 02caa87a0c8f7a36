"""check_op runs every kernel of an operator, at sizes past one block, or says that it did not."""

import numpy as np
import pytest

import opkit as ok
from opkit import kernels
from opkit.testing import CheckError, check_op
from opkit.testing.checker.checks import sizes

pytestmark = pytest.mark.slow

aten = ok.ops.aten
F32 = {"dtypes": ["float32"]}
UNARY = "f(Tensor x) -> Tensor"

# `bug` picks the fault, so that one compile serves all the tests.
TWICE = ok.cuda.Kernel(
    """__global__ void twice(const float* x, float* y, int n, int bug) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (bug == 1) y[i] = 2 * x[i];
  if (bug == 2) y[0] = x[i % n];
  if (i >= n) return;
  if (bug == 0) y[i] = 2 * x[i];
  if (bug == 3) y[i] = 2 * x[threadIdx.x];
  if (bug == 4) y[i] = n > 5000 ? 42 : 2 * x[i];
  if (bug == 5) for (int j = i; j < n; j += gridDim.x * blockDim.x) y[j] = 2 * x[i];
  if (bug == 6 && i % 4 == 0 && i + 4 <= n) *(float4*)(y + i) = *(const float4*)(x + i);
  if (bug == 6 && i >= n / 4 * 4) y[i] = x[i];
}""",
    "twice",
)
ROWS_CUDA = ok.cuda.Kernel(
    """__global__ void rows(const float* x, float* y, int rows, int n, int bug) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const float* in = x + (bug == 1 ? threadIdx.x : row) * n;
  float sum = 0;
  for (int i = 0; i < (bug == 2 ? min(n, 2048) : n); ++i) sum += in[i];
  y[row] = sum;
}""",
    "rows",
)
ROWS_CPP = ok.cpu.Kernel(
    """void rows(ok::Range rows, const float* x, float* y, ok::int64 n, int bug) {
  for (ok::int64 row = rows.begin; row < rows.end; ++row) {
    const float* in = x + (bug == 2 ? row - rows.begin : row) * n;
    float sum = 0;
    for (ok::int64 i = 0; i < (bug == 3 && n > 64 ? n / 64 * 64 : n); ++i) sum += in[i];
    for (ok::int64 k = 0; bug == 4 && k < n; ++row) sum += x[row * n + k];
    y[row] = bug == 1 ? 42 : sum;
  }
}""",
    "rows",
)


def twice(bug, most_blocks=2**31 - 1, dense=ok.Tensor.contiguous):
    def launch(x):
        y, n = ok.empty(x.shape, x.dtype, x.device), x.descriptor.numel
        TWICE.launch(min(-(-n // 256), most_blocks), 256, dense(x), y, n, bug)
        return y

    return launch


def as_it_is(x):
    return x


def cpp_rows(bug, takes=lambda x: True):
    def fit(x, out):
        is_taken = x.dtype == "float32" and x.is_contiguous and takes(x)
        return ROWS_CPP.fit(out.numel, x, out, x.lens[-1], bug) if is_taken else None

    return fit


def cuda_rows(bug):
    def launch(x, out):
        rows = out.descriptor.numel
        ROWS_CUDA.launch(-(-rows // 64), 64, x, out, rows, x.shape[-1], bug)

    return launch


def rowsum(lib, ranks=(2,), **parts):
    def shape(x):
        kernels.require(len(x.lens) in ranks, "'x' has the wrong rank.")
        return x.lens[:-1]

    kernels.general(lib, UNARY, kernels.same(kernels.FLOATS), shape, **parts)(lambda x: x.sum(-1))
    return ok.ops.demo.f


def failure(*args, **options):
    with pytest.raises(CheckError) as caught:
        check_op(*args, **options)
    return caught.value


def first_line(report):
    return str(report).splitlines()[0]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The largest sizes take most of the time, and no size may depend on the load."""
    monkeypatch.setattr(sizes, "FULL", sizes.FULL._replace(most=30_000))
    monkeypatch.setattr(sizes, "_SECONDS", np.inf)


@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_a_kernel_fault_is_a_fault_with_its_line(device):
    error = failure(twice(1), device=device)
    assert error.cause == "kernel fault"
    assert "out-of-bounds at line 3" in error.detail
    with pytest.raises(ok.cuda.KernelFault, match="line 3"):
        exec(error.reproduction, {})


def test_a_fault_that_is_passed_on_as_another_error_is_still_one():
    def wrapped(x):
        try:
            return twice(1)(x)
        except ok.OpkitError as error:
            raise ValueError("the launch failed") from error

    assert failure(wrapped, device="sim").cause == "kernel fault"


def test_a_vector_load_meets_an_unaligned_view():
    assert "misaligned at line 10" in failure(twice(6, dense=as_it_is), **F32).detail


@pytest.mark.parametrize(
    "launch",
    [twice(3), twice(4), twice(5, most_blocks=64), twice(0, most_blocks=1)],
    ids=["second block", "large path", "second turn", "one block"],
)
def test_a_kernel_that_is_wrong_only_at_large_sizes_needs_no_reference(launch):
    error = failure(launch, device="sim")
    assert error.cause in ("wrong at large sizes", "tail skipped")
    with pytest.raises(AssertionError):
        exec(error.reproduction, {})


def test_a_launch_with_a_thread_for_each_element_in_one_block_is_a_fault():
    def launch(x):
        y, n = ok.empty(x.shape, x.dtype, x.device), x.descriptor.numel
        TWICE.launch(1, n, x, y, n, 0)
        return y

    assert failure(launch).cause == "block too large"


def test_a_launcher_that_refuses_layouts_and_dtypes_is_not_accused():
    report = check_op(twice(0, dense=as_it_is), lambda x: 2 * x)
    assert first_line(report) == "launch: no fault found."
    assert report.ran == ("the CUDA function twice",)
    assert {"float64", "transposed tensors"} <= set(report.unchecked)


def test_an_operator_that_works_in_blocks_on_purpose_is_not_accused():
    def centred_blocks(x):
        kernels.require(x.ndim == 2, "'x' must be a matrix.")
        blocks = np.array_split(twice(0)(x).numpy(), range(32, x.shape[-1], 32), -1)
        parts = [each - each.sum(-1, keepdims=True) / 32 for each in blocks]
        return ok.tensor(np.concatenate(parts, -1), device=x.device)

    check_op(centred_blocks, examples=[np.ones((2, 5), "f")], device="sim", **F32)


@pytest.mark.parametrize(
    "fit",
    [
        cpp_rows(1),
        cpp_rows(2),
        cpp_rows(3),
        cpp_rows(1, lambda x: x.lens[1] % 16 == 0),
        cpp_rows(1, lambda x: x.lens[0] > 3000),
    ],
    ids=["everywhere", "second range", "tail", "whole vectors only", "many rows only"],
)
@pytest.mark.parametrize("examples", [None, [np.ones((4, 4), "float64")]], ids=["guessed", "given"])
def test_an_optimized_kernel_of_one_rank_is_run(lib, fit, examples):
    error = failure(rowsum(lib, optimized=fit), examples=examples)
    assert error.cause == "optimized kernel disagrees"
    with pytest.raises(AssertionError):
        exec(error.reproduction, {})


def test_a_call_is_sought_that_the_optimized_kernel_takes(lib):
    op = rowsum(lib, range(1, 9), optimized=cpp_rows(1, lambda x: len(x.lens) == 4))
    assert failure(op, examples=[np.ones(3, "f")]).cause == "optimized kernel disagrees"


def test_cpp_that_runs_away_is_reported_with_its_line(lib):
    error = failure(rowsum(lib, optimized=cpp_rows(4)))
    assert (error.cause, "out-of-bounds at line 6" in error.detail) == ("kernel fault", True)
    with pytest.raises(ok.cuda.KernelFault, match="line 6"):
        exec(error.reproduction, {})


@pytest.mark.parametrize("bug", [1, 2], ids=["many rows", "long rows"])
def test_a_cuda_kernel_runs_on_sim_along_each_axis(lib, bug):
    assert failure(rowsum(lib, cuda=cuda_rows(bug))).cause == "CUDA kernel disagrees"


def test_a_long_sum_is_checked_with_no_second_opinion():
    def total(x):
        kernels.require(x.ndim == 2, "'x' must be a matrix.")
        out = ok.empty(x.shape[:-1], x.dtype, x.device)
        cuda_rows(2)(x, out)
        return out

    assert failure(total, examples=[np.ones((2, 3), "f")]).cause == "wrong at large sizes"


def test_the_cpu_kernels_run_whichever_device_is_named(lib):
    op = rowsum(lib, optimized=cpp_rows(1), cuda=cuda_rows(0))
    assert failure(op.default, device="sim", **F32).cause == "optimized kernel disagrees"


def test_right_kernels_pass_and_are_listed(lib):
    report = check_op(rowsum(lib, optimized=cpp_rows(0), cuda=cuda_rows(0)))
    assert first_line(report) == "demo::f, demo::f.out: no fault found."
    assert {"the optimized kernel", "the CUDA kernel", "the C++ function rows"} <= set(
        report.checked
    )
    assert report.unchecked["the CUDA kernel in float64, bfloat16, float16"] == "refused"


@pytest.mark.parametrize("beside", ["CPU", None, "nothing"])
def test_a_kernel_on_the_cuda_key_is_run(lib, beside):
    op = lib.define(UNARY)
    if beside != "nothing":
        lib.impl("f", lambda x: x + x, beside)
    lib.impl("f", twice(2), "CUDA")
    assert "race at line 4" in failure(op).detail


def test_the_kernels_of_an_operator_inside_a_composite_are_run(lib):
    inner = rowsum(lib, optimized=cpp_rows(2))
    outer = lib.op("g(Tensor x) -> Tensor", lambda x: inner(x).clone())
    assert failure(outer, **F32).cause == "optimized kernel disagrees"
    inner = lib.define("h(Tensor x) -> Tensor")
    lib.impl("h", lambda x: x + x, "CPU")
    lib.impl("h", twice(3), "CUDA")
    assert failure(lambda x: inner(x), **F32).cause == "CUDA kernel disagrees"


def test_a_function_that_launches_only_on_a_device_is_run_there():
    launch = twice(3)
    error = failure(lambda x: x + x if x.device == "cpu" else launch(x), **F32)
    assert error.cause == "CUDA kernel disagrees"


def test_a_kernel_that_serves_the_gradient_is_run(lib):
    backward = lib.define("backward(Tensor x) -> Tensor")
    lib.impl("backward", lambda x: x + x, "CPU")
    lib.impl("backward", twice(3), "CUDA")
    op = lib.define(UNARY)
    lib.impl("f", lambda x: x + x, "CPU")
    lib.impl("f", twice(0), "CUDA")
    ok.register_gradient(lib, "f", {"x": lambda grad: backward(grad)})
    assert failure(op, examples=[np.ones(3, "f")], **F32).cause == "wrong gradient"


def test_an_expression_that_is_wrong_in_one_dtype_is_found(lib):
    rule = kernels.same([np.dtype("float32"), np.dtype("int16")])
    kernels.pointwise(lib, UNARY, rule, np.negative, "sizeof(T) == 2 ? x : -x")
    assert "int16" in failure(ok.ops.demo.f).reproduction


def test_a_random_kernel_is_held_to_the_distribution(lib):
    def noise(x):
        return np.random.default_rng().random(x.shape[:-1])

    rule, shape = kernels.same(kernels.FLOATS), lambda x: x.lens[:-1]
    kernels.general(lib, UNARY, rule, shape, optimized=cpp_rows(1))(noise)
    error = failure(ok.ops.demo.f, examples=[np.ones((2, 3), "f")])
    assert error.cause == "optimized kernel disagrees"


def test_what_did_not_run_is_named_in_the_first_line(lib, monkeypatch):
    op = rowsum(lib, optimized=cpp_rows(1), cuda=cuda_rows(1))
    with ok.kernel_library("portable"):
        report = check_op(op, **F32)
    assert "NOT RUN: the optimized kernel (ok.kernel_library('portable')" in first_line(report)
    assert "the CUDA kernel (" in first_line(report)
    assert first_line(report).endswith("no fault found in the portable kernel.")
    monkeypatch.setattr("opkit.kernels.libraries._why_no_compiler", lambda: "there is no compiler")
    lib.impl("f", lambda x: x.to("cpu").sum(-1).to("sim"), "CUDA")
    assert "the optimized kernel (there is no compiler)" in first_line(check_op(op.default, **F32))


def test_the_report_says_how_far_sizes_went_when_time_ran_out(lib, monkeypatch):
    op = rowsum(lib, cuda=cuda_rows(0)).default
    topic, options = "larger sizes in the CUDA kernel", {"examples": [np.ones((2, 3), "f")], **F32}
    assert topic not in check_op(op, **options).unchecked
    monkeypatch.setattr(sizes, "_SECONDS", 0)
    assert check_op(op, **options).unchecked[topic] == (
        "an axis stopped growing at (2, 1028): a larger call would take over a second"
    )


def test_a_kernel_that_declines_every_call_is_named(lib):
    report = check_op(rowsum(lib, optimized=cpp_rows(1, lambda x: x.lens == (77, 5))), **F32)
    assert report.not_run == ("the optimized kernel", "the C++ function rows")
    assert "give an example" in first_line(report)
    assert failure(ok.ops.demo.f, examples=[np.ones((77, 5), "f")]).cause.startswith("optimized")


def test_a_kernel_with_no_device_is_named(lib):
    op = lib.define(UNARY)
    lib.impl("f", lambda x: x + x, "CPU")
    lib.impl("f", lambda x: x, "PrivateUse1")
    assert check_op(op).not_run == ("the PrivateUse1 kernel",)


def test_errors_of_the_compiler_and_of_devices_are_no_refusals(lib):
    typo = ok.cuda.Kernel("__global__ void f(float* y) { y[0] = missing; }", "f")
    op = rowsum(lib, cuda=lambda x, out: typo.launch(1, 1, out))
    assert failure(op).cause == "does not compile"
    lib.impl("f", lambda x: cuda_rows(0)(x, ok.empty(x.shape[:1])), "CUDA")
    assert failure(op).cause == "wrong device"
