"""The explorer of threads: its steps are an order that a GPU could take."""

import re

import numpy as np
import pytest

import opkit as ok
from opkit import viz
from opkit.viz.explorers.threads import steps_of

# One source for every case, since each takes a while to compile.
KERNEL = ok.cuda.Kernel(
    """__device__ int launches;
    __global__ void cases(int which, float* x, int n) {
        __shared__ float slots[64];
        int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
        if (which == 0) x[i] = 2;
        if (which == 1) {
            slots[t] = x[t];
            for (int half = 32; half > 0; half /= 2) {
                __syncthreads();
                if (t < half) slots[t] += slots[t + half];
            }
        }
        if (which == 2) {
            for (int k = 0; k < t % 3; k++) slots[t] = k;
            x[t] = 1;
        }
        if (which == 3)
            for (int turn = 0; turn < 4; turn++) {
                if (t % 32 == 3 - turn) slots[t / 32] = turn;
                __syncwarp();
                if (t % 32 == turn) x[t] = slots[t / 32];
                __syncwarp();
            }
        if (which == 4) for (int k = t; k < n; k += blockDim.x) x[0] * x[k];
        if (which == 5 && i < n) x[i] = atomicAdd(&launches, 1);
        if (which == 6) ((float4*)x)[t] = {1, 2, 3, 4};
        if (which == 7) x[-t] = 0;
        if (which == 8) x[0] = t;
        if (which == 9) {
            if (t != 2) slots[t] = 0;
            float mine = slots[t];
            x[t] = mine;
        }
    }""",
    "cases",
    strided=True,
)


def ones(*shape):
    return ok.tensor(np.ones(shape), "float32", device="sim")


def headlines(explorer):
    count = int(re.search(r"step \d+ of (\d+)", repr(explorer))[1])
    texts = [repr(explorer.set(step=step)) for step in range(1, count + 1)]
    return [re.search(r"step \d+ of \d+(.*)", text)[1] for text in texts]


def test_a_tree_halves_its_threads_between_barriers():
    found = headlines(viz.explore(KERNEL, 1, 64, 1, ones(64), 0))
    assert found[:2] == [": 64 of 64 threads read x", ": 64 of 64 threads write slots"]
    assert found[4::3] == [
        f", after {n} barrier{'s' * (n > 1)}: {64 >> n} of 64 threads write slots"
        for n in range(1, 7)
    ]


def test_threads_meet_again_after_loops_of_different_lengths():
    assert headlines(viz.explore(KERNEL.profile(1, 6, 2, ones(6), 0))) == [
        ": 4 of 6 threads write slots",
        ": 2 of 6 threads write slots",
        ": 6 of 6 threads write x",
    ]


@pytest.mark.parametrize("which", [1, 2, 3])
def test_steps_hold_each_access_once_and_keep_every_order_that_matters(which):
    record = KERNEL.profile(1, 64, which, ones(64), 0)._record
    steps, is_all = steps_of(record, 0)
    order = np.concatenate([step.places for step in steps])
    assert is_all and sorted(order) == list(range(len(record.touches)))
    touches, is_write = record.touches[order], record.accesses[order] != 0
    # With no race, accesses that conflict are ordered, and the simulator ran them in that order.
    same = {name: touches[name][:, None] == touches[name] for name in ("thread", "region", "at")}
    ordered = same["thread"] | same["region"] & same["at"] & (is_write[:, None] | is_write)
    assert not np.any(np.triu(ordered) & (order[:, None] > order))


def test_another_grid_shows_a_gap_and_then_a_fault_and_changes_nothing():
    x = ones(10)
    explorer = viz.explore(KERNEL, 2, 4, 0, x, 0).set(block_number=1, thread=2)
    assert "[0] - - - - 0 1 2 3 / /" in repr(explorer)
    assert "thread 2 writes element 6 of x" in repr(explorer)
    assert "out-of-bounds at line 5: thread 2 of block 2 writes x[10]" in repr(explorer.set(grid=3))
    assert explorer.settings["block_number"] == 2
    assert explorer.picture.png.startswith(b"\x89PNG")
    assert "block.x must be from 0 to 1024" in repr(explorer.set(block=2000))
    assert "type whole numbers" in repr(explorer.set(block="n"))
    assert "nothing runs" in repr(explorer.set(block=0))
    assert "fault" not in repr(explorer.set(grid="2", block="(5)"))
    assert x.tolist() == [1] * 10


@pytest.mark.parametrize(
    ("which", "grid", "length", "thread", "line", "mark"),
    [
        (0, 3, 10, 2, 5, "[10] ! past the end"),
        (0, 3, 8, 0, 5, "[8] ! past the end"),  # the block's very first access
        (0, 1, 0, 0, 5, "[0] ! past the end"),
        (7, 1, 4, 1, 27, "[-1] ! before the start"),
        (8, 1, 4, 1, 28, "!"),  # a race
        (9, 1, 4, 2, 31, "2!"),  # a read of what nothing wrote, with steps after it
    ],
)
def test_it_opens_on_the_thread_and_line_that_a_fault_names(
    which, grid, length, thread, line, mark
):
    explorer = viz.explore(KERNEL, grid, 4, which, ones(length), 0)
    text = repr(explorer)
    assert f"at line {line}: thread {thread} of block {grid - 1}" in text
    assert explorer.settings["thread"] == thread
    assert f"\n> {line}  " in text
    assert mark in text
    assert explorer.picture.png.startswith(b"\x89PNG")


def test_a_device_variable_is_neither_changed_nor_reset():
    def count():
        KERNEL.launch(1, 1, 5, x := ones(1), 1)
        return x.item()

    before = count()
    assert "update launches" in repr(viz.explore(KERNEL, 1, 4, 5, ones(4), 4))
    assert "fault" in repr(viz.explore(KERNEL, 1, 4, 0, ones(1), 0))
    assert count() == before + 1


def test_wide_accesses_and_negative_strides():
    assert "[0] 0 0 0 0 1 1 1 1 / /" in repr(viz.explore(KERNEL, 1, 2, 6, ones(10), 0))
    descriptor = ok.TensorDescriptor("float32", (4,), strides=(-1,))
    backwards = ok.Tensor(descriptor, ones(4).storage, 3, "static")
    text = repr(viz.explore(KERNEL, 1, 3, 7, backwards, 0))
    assert "[-3] / 2 1\n" in text and "[0] 0" in text


def test_a_huge_launch_is_cut_short():
    text = repr(viz.explore(KERNEL, 2**31 - 1, 32, 5, ones(5000), 5000))
    assert "only the first 1,024 of 2,147,483,647 blocks were run" in text
    explorer = viz.explore(KERNEL, 50, 64, 4, ones(600_000), 600_000).set(step=1000)
    for limit in ("first 1,000 steps", "first 1,048,576 accesses", "first 1 of 50 blocks"):
        assert limit in repr(explorer)
    assert len(repr(explorer)) < 3000


def test_the_still_explains_a_plus_only_where_it_shows_one():
    profile = KERNEL.profile(1, 4, 4, ones(4), 4)
    assert "+ means" in viz.draw(profile).text
    assert "+" not in viz.draw(KERNEL.profile(1, 4, 0, ones(4), 0)).text
