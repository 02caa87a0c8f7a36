"""GPU: shared memory and races."""

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.launches import Launches, whole_numbers


def _check_differences(attempt: Attempt) -> None:
    note = "A block's first thread needs the last element of the block before, if there is one."
    for n in (64, 5, 1, 256, 257, 0, int(attempt.rng.integers(1100, 1500)) | 1, 4096):
        x, out = whole_numbers(attempt, n), ok.empty((n,), device="sim")
        wanted = np.diff(x.numpy(), prepend=np.float32(0))
        launches = Launches(attempt, out, x, out)
        launches.expect(wanted, note=note)
    reads = len(launches.global_readers())
    attempt.require(
        # Neighbouring threads that all read one element share a single trip to memory.
        reads <= 1.25 * n or launches.moves_little("read", 4 * n),
        f"the values are right, but it reads global memory {reads} times for {n} elements.\n"
        "Read each element once, into shared memory, and take its neighbour from there.",
    )
    launches.require_shared_work(64)


@exercise(
    "Borrow from a neighbour",
    _check_differences,
    hints=[
        "A block of 256 threads needs 257 values: its own, and the one before. Let thread 0 fetch "
        "the extra one.",
        "Thread t stores its element in tile[t + 1], and thread 0 also fills tile[0]. Then comes "
        "the barrier, outside any `if`. Then out[i] = tile[t + 1] - tile[t].",
    ],
)
def differences(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void differences(const float* x, float* out, int n) {
        __shared__ float tile[257];
        int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
        if (i < n) tile[t + 1] = x[i];
        if (t == 0) tile[0] = i > 0 ? x[i - 1] : 0;
        __syncthreads();
        if (i < n) out[i] = tile[t + 1] - tile[t];
    }"""
    n = len(x)
    ok.cuda.Kernel(source, "differences").launch((n + 255) // 256, 256, x, out, n)


def _check_histogram(attempt: Attempt) -> None:
    rng = attempt.rng
    cases = [rng.integers(10, size=n) for n in (256, 5, 1, 257, 0)]
    for digits in [*cases, np.full(300, 9), rng.integers(10, size=4001)]:
        x = ok.tensor(digits, "int32", device="sim")
        counts = ok.tensor([0] * 10, "int32", device="sim")
        launches = Launches(attempt, counts, x, counts)
        launches.expect(np.bincount(digits, minlength=10).astype("int32"), "counts")
    launches.require_shared_work(64)
    atomics = launches.count_global_atomics()
    attempt.require(
        atomics <= len(digits) // 2,
        f"the values are right, but {atomics} atomics queue at the same ten counters in global "
        "memory.\nCount in shared memory, and add to `counts` once for each block.",
    )


@exercise(
    "Count digits",
    _check_histogram,
    hints=[
        "Three phases: clear ten shared counters, count into them, and add them to `counts`. What "
        "must come between two phases?",
        "Threads 0 to 9 do the first and the last phase. Both additions need atomicAdd: the first "
        "races with other threads, and the second with other blocks.",
    ],
)
def histogram(x: ok.Tensor, counts: ok.Tensor) -> None:
    source = """__global__ void histogram(const int* x, int* counts, int n) {
        __shared__ int ours[10];
        int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
        if (t < 10) ours[t] = 0;
        __syncthreads();
        if (i < n) atomicAdd(&ours[x[i]], 1);
        __syncthreads();
        if (t < 10) atomicAdd(&counts[t], ours[t]);
    }"""
    n = len(x)
    ok.cuda.Kernel(source, "histogram").launch((n + 255) // 256, 256, x, counts, n)


def _check_row_sums(attempt: Attempt) -> None:
    note = "Start each thread's sum at 0, and add every column once, however long the row is."
    odd = int(attempt.rng.integers(1100, 1500)) | 1
    for rows, columns in [(1, 256), (3, 5), (2, 1), (5, 257), (0, 4), (3, 0), (8, 1024), (2, odd)]:
        x, out = whole_numbers(attempt, rows, columns), ok.empty((rows,), device="sim")
        wanted = x.numpy().sum(axis=1)
        launches = Launches(attempt, out, x, out)
        launches.expect(wanted, note=note)
    attempt.require(
        len(set(launches.global_readers())) > rows,
        "the values are right, but one thread adds up a whole row.\n"
        "Let the threads of a block share the row.",
    )
    for space in ("global", "shared"):
        for _, line in launches.usages(space, "atomic"):
            attempt.fail(
                f"the values are right, but atomics add in no fixed order.\n{line}\n"
                "Add in a tree, so that every run rounds alike."
            )


@exercise(
    "Sum each row",
    _check_row_sums,
    hints=[
        "Give each row a block. First each thread adds up its share of the row in a local "
        "variable; then the block adds those up as block_sum does.",
        "Thread t takes columns t, t + blockDim.x, and so on. A thread with no column brings a 0, "
        "and still goes to every barrier.",
    ],
)
def row_sums(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void row_sums(const float* x, float* out, int columns) {
        __shared__ float slots[128];
        int t = threadIdx.x, row = blockIdx.x;
        float mine = 0;
        for (int c = t; c < columns; c += 128) mine += x[row * columns + c];
        slots[t] = mine;
        __syncthreads();
        for (int step = 64; step > 0; step /= 2) {
            if (t < step) slots[t] += slots[t + step];
            __syncthreads();
        }
        if (t == 0) out[row] = slots[0];
    }"""
    rows, columns = x.shape
    ok.cuda.Kernel(source, "row_sums").launch(rows, 128, x, out, columns)
