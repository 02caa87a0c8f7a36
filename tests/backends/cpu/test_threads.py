"""The thread pool, how many threads it gets, and kernels that users write for it."""

import threading
import time

import numpy as np
import pytest

import opkit as ok
from opkit.backends.cpu.threads import usable_cores
from opkit.core import progress
from opkit.testing import assert_equal, expect_failure

SOURCE = """
template <class T>
void affine(ok::Range rows, const T* x, T* out, ok::int64 n, float k, bool negate,
            const ok::int64* shifts, const T* bias) {
  for (ok::int64 row = rows.begin; row < rows.end; ++row)
    for (ok::int64 i = row * n; i < (row + 1) * n; ++i)
      out[i] = (negate ? -k : k) * x[i] + shifts[row % 2] + (bias ? *bias : 0);
}
void visit(ok::Range items, int* visits) {
  for (auto i = items.begin; i < items.end; ++i) __atomic_fetch_add(visits + i, 1, 0);
}
// Ends only once `threads` different threads are inside it.
void meet(ok::Range, int* arrived, int threads) {
  __atomic_fetch_add(arrived, 1, __ATOMIC_SEQ_CST);
  for (long long spin = 0; __atomic_load_n(arrived, __ATOMIC_SEQ_CST) < threads; ++spin) {
    if (spin >> 35) return void(arrived[1] = 1);
  }
}
"""
AFFINE, VISIT = ok.cpu.Kernel(SOURCE, "affine<float>"), ok.cpu.Kernel(SOURCE, "visit")


def zeros(count):
    return ok.from_numpy(np.zeros(count, np.int32))


def test_every_kind_of_argument_arrives():
    x = np.random.default_rng(0).integers(-9, 9, (1001, 77)).astype(np.float32)
    out, shifts = ok.empty((1001, 77)), np.resize([3, -(2**20)], 1001)[:, None]
    AFFINE.launch(1001, ok.from_numpy(x), out, 77, 2, True, (3, -(2**20)), None)
    assert_equal(out, (shifts - 2 * x).astype(np.float32))
    AFFINE.launch(1001, ok.from_numpy(x), out, 77, 0.5, False, (0, 0), ok.tensor([0.0, 4.0])[1:])
    assert_equal(out, x / 2 + 4)


@pytest.mark.parametrize("threads", [1, 2, 3, 9])
def test_each_item_is_visited_once(threads, set_threads):
    set_threads(threads)
    for count in [0, 1, 2, 7, 1000, 100_003] * 20:
        VISIT.launch(count, visits := zeros(count + 1), cost=1e5)
        assert visits.numpy()[:count].sum() == count and visits.numpy().max() <= 1


def test_workers_join_in_even_after_they_have_gone_to_sleep(set_threads):
    set_threads(3)
    for _ in range(2):
        ok.cpu.Kernel(SOURCE, "meet").launch(3, arrived := zeros(2), 3, cost=1e6)
        assert arrived.tolist() == [3, 0]
        time.sleep(0.05)


def test_calls_from_many_threads_share_the_pool(set_threads):
    set_threads(3)
    counters = [zeros(5000) for _ in range(4)]
    launch = VISIT.fit(5000, counters[0].descriptor, cost=100)
    callers = [
        threading.Thread(target=lambda each=each: [launch(each) for _ in range(500)])
        for each in counters
    ]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert all((each.numpy() == 500).all() for each in counters)


def test_what_a_kernel_would_misread_is_refused():
    read_only = np.zeros(4, np.int32)
    read_only.flags.writeable = False
    for call, cause in [
        (lambda: VISIT.launch(4), r"expected 1 arguments.*\nIt takes \(int\* visits\)"),
        (lambda: VISIT.launch(zeros(4)), "'count' must be an int"),
        (lambda: VISIT.launch(-1, zeros(4)), "'count' must be an int"),
        (lambda: VISIT.launch(4, ok.empty(4)), "cannot point at a tensor of float32"),
        (lambda: VISIT.launch(4, zeros(8)[::2]), "not contiguous"),
        (lambda: VISIT.launch(4, read_only), "needs a tensor, found ndarray"),
        (lambda: VISIT.launch(4, ok.from_numpy(read_only)), "read-only"),
        (lambda: VISIT.launch(4, zeros(4).to("meta")), "on 'meta'"),
        (lambda: VISIT.launch(4, zeros(4), cost=0), "'cost' must be above 0"),
        (lambda: VISIT.fit(4, zeros(4).descriptor)(zeros(3)), "was fitted to"),
        (lambda: ok.cpu.Kernel(SOURCE, "affine").launch(1), "all its arguments"),
        (lambda: ok.cpu.Kernel("\nvoid f(ok::Range) { y; }", "f").launch(1), "kernel.cpp:2:.*'y'"),
    ]:
        with pytest.raises(ok.OpkitError, match=cause):
            call()


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_bad_thread_count_changes_nothing(count):
    before = ok.cpu.get_num_threads()
    with expect_failure(match="the thread count must be"):
        ok.cpu.set_num_threads(count)
    assert ok.cpu.get_num_threads() == before


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "20000 100000"}, 1),
        ("0::/only/on/the/host", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        (
            "4:memory:/x\n3:cpu,cpuacct:/x",
            {"cpu/x/cpu.cfs_quota_us": "400", "cpu/x/cpu.cfs_period_us": "100"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("nonsense", {"cpu.max": "1 0"}, 8),
    ],
)
def test_a_container_s_ration_limits_the_cores(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_progress_shows_only_once_work_is_slow(monkeypatch, capsys):
    monkeypatch.delenv("OPKIT_PROGRESS")
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    now = 0
    with progress.slow("running", 1500) as advance:
        advance()
        assert not capsys.readouterr().err
        now = 3
        with progress.slow("compiling") as inner:
            inner()
        advance()
    assert capsys.readouterr().err == "opkit: running, 1 of 1,500 (3 s)\n"
